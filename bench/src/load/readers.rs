//! A run's consumers.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use ringwake_runtime::{Task, now, sleep, spawn};
use ringwake_wire::Offset;
use ringwake_wire::client::{Cluster, Group, LATEST};

use super::plan::Plan;
use super::tally::Tally;
use crate::consumer::{Arrival, Consumer, Reading};
use crate::router::BACKOFF;

const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// With `acks=0` or `1`, a message may be committed this long after the last one was.
const SETTLING: Duration = Duration::from_secs(3);

pub struct Readers {
    consumers: Vec<Rc<Consumer>>,
    _committing: Vec<Task>,
}

impl Readers {
    /// `groups` commit what is read, and may be empty.
    pub fn start(
        cluster: &Cluster,
        topic: &str,
        from: &[Offset],
        plan: &Plan,
        groups: &[Rc<Group>],
        tally: &Rc<RefCell<Tally>>,
    ) -> Self {
        let (members, mut consumers, mut committing) = (plan.consumers.clamp(1, from.len()), vec![], vec![]);
        for (group, member) in (0..plan.groups.max(1)).flat_map(|group| (0..members).map(move |member| (group, member)))
        {
            let reading = Reading {
                from: from.iter().copied().enumerate().skip(member).step_by(members).collect(),
                ..Reading::default()
            };
            let tally = tally.clone();
            let note =
                move |partition, arrival: Arrival<'_>| tally.borrow_mut().note_arrival(group, partition, arrival);
            let consumer = Rc::new(Consumer::start(cluster, topic, reading, note));
            committing.extend(
                groups.get(group).map(|group| spawn(keep_committing(group.clone(), topic.into(), consumer.clone()))),
            );
            consumers.push(consumer);
        }
        Self { consumers, _committing: committing }
    }

    pub async fn read_to(&self, ends: &[Offset], patience: Duration) -> Result<(), String> {
        try_join_all(self.consumers.iter().map(|consumer| consumer.read_to(ends, patience))).await.map(drop)
    }

    /// Reads until nothing acknowledged is missing, or the log has stopped growing.
    pub async fn read_all(
        &self,
        cluster: &Cluster,
        topic: &str,
        tally: &RefCell<Tally>,
        patience: Duration,
    ) -> Result<(), String> {
        let (mut read_before, mut grew_at) = (0, now());
        loop {
            let ends = Cluster::retry(patience, async || cluster.offsets_at(topic, LATEST).await).await;
            let ends = ends.map_err(|error| error.to_string())?;
            self.read_to(&ends, patience).await?;
            // Others may be writing to the topic too, so only this run's messages count as growth.
            let read = tally.borrow().audit.findings.read;
            if std::mem::replace(&mut read_before, read) < read {
                grew_at = now();
            }
            if tally.borrow().audit.unread() == 0 || now() > grew_at + SETTLING {
                return Ok(());
            }
            sleep(BACKOFF).await;
        }
    }
}

async fn keep_committing(group: Rc<Group>, topic: String, consumer: Rc<Consumer>) {
    loop {
        sleep(COMMIT_INTERVAL).await;
        let positions = consumer.positions().into_iter().map(|(index, offset)| (index as i32, offset)).collect();
        let _the_next_will_do = group.commit(&[(topic.clone(), positions)].into()).await;
    }
}
