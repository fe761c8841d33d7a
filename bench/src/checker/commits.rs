//! Commits a rising offset for a group, and reads it back.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use ringwake_runtime::sleep;
use ringwake_wire::Offset;
use ringwake_wire::client::{ClientError, Cluster, Group, Offsets};

const PAUSE: Duration = Duration::from_millis(100);

pub struct Committer {
    group: Group,
    topic: String,
    next: Cell<Offset>,
    acknowledged: Cell<Option<Offset>>,
    /// A commit that failed may have taken effect, or still may.
    in_doubt: RefCell<BTreeSet<Offset>>,
}

impl Committer {
    pub fn new(cluster: &Cluster, topic: &str) -> Self {
        let (next, acknowledged, in_doubt) = Default::default();
        Self { group: Group::new(cluster, topic), topic: topic.into(), next, acknowledged, in_doubt }
    }

    /// Returns only with a violation.
    pub async fn keep_committing(&self) -> String {
        loop {
            let offset = self.next.replace(self.next.get() + 1);
            self.in_doubt.borrow_mut().insert(offset);
            if self.group.commit(&Offsets::from([(self.topic.clone(), [(0, offset)].into())])).await.is_ok() {
                self.in_doubt.borrow_mut().remove(&offset);
                self.acknowledged.set(Some(offset));
            }
            // It asks until it is answered, since the next commit would hide a loss.
            sleep(PAUSE).await;
            if let Ok(Some(violation)) = Cluster::retry(Duration::from_secs(3600), async || self.look().await).await {
                return violation;
            }
        }
    }

    /// Gives the violation, if there is one.
    pub async fn look(&self) -> Result<Option<String>, ClientError> {
        let found = self.group.offsets().await?.get(&self.topic).and_then(|offsets| offsets.get(&0).copied());
        let acknowledged = self.acknowledged.get();
        let is_right = found == acknowledged || found.is_some_and(|found| self.in_doubt.borrow().contains(&found));
        Ok((!is_right).then(|| format!("the group committed offset {acknowledged:?}, and has {found:?}")))
    }
}
