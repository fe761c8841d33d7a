//! The replicated state, which is an image, and its snapshots.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership};
use ringwake_log::note;
use ringwake_runtime::sync::{Budget, Event};
use serde::{Deserialize, Serialize};

use super::Types;
use super::log::outlast_shortage;
use crate::protocol::Update;
use crate::{Image, Record};

/// A broker that is further behind than this is sent a whole image.
const RECENT_DECISIONS: usize = 128;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    last_log_id: Option<LogIdOf<Types>>,
    membership: StoredMembershipOf<Types>,
    image: Arc<Image>,
}

impl State {
    pub fn from_snapshot(meta: SnapshotMetaOf<Types>, image: Arc<Image>) -> Self {
        Self { last_log_id: meta.last_log_id, membership: meta.last_membership, image }
    }

    pub fn into_snapshot(self) -> SnapshotOf<Types, Arc<Image>> {
        let meta = SnapshotMeta { last_log_id: self.last_log_id, last_membership: self.membership };
        Snapshot { meta, snapshot: self.image }
    }
}

pub struct Applied {
    state: RefCell<State>,
    recent: RefCell<VecDeque<Arc<Vec<Record>>>>,
    pub changed: Event,
    snapshot: RefCell<Option<State>>,
    snapshot_path: PathBuf,
    snapshot_turn: Rc<Budget>,
}

impl Applied {
    pub fn image(&self) -> Arc<Image> {
        self.state.borrow().image.clone()
    }

    pub fn update_since(&self, version: u64) -> Update {
        let (image, recent) = (self.image(), self.recent.borrow());
        match recent.len().checked_sub((image.version - version) as usize) {
            Some(first) => Update::Decisions(recent.range(first..).cloned().collect()),
            None => Update::Image(image),
        }
    }

    async fn save(&self, state: State) -> io::Result<()> {
        let _turn = self.snapshot_turn.acquire(1).await;
        if self.snapshot.borrow().as_ref().is_none_or(|saved| saved.last_log_id < state.last_log_id) {
            outlast_shortage(async || note::write(&self.snapshot_path, &state).await)
                .await
                .map_err(io::Error::other)?;
            self.snapshot.replace(Some(state));
        }
        Ok(())
    }
}

pub struct Machine(Rc<Applied>);

pub struct SnapshotBuilder(Rc<Applied>, State);

impl Machine {
    pub async fn open(directory: &Path) -> ringwake_log::Result<Self> {
        let snapshot_path = directory.join("snapshot");
        let snapshot: Option<State> = note::read(&snapshot_path).await?;
        Ok(Self(Rc::new(Applied {
            state: snapshot.clone().unwrap_or_default().into(),
            recent: RefCell::default(),
            changed: Event::default(),
            snapshot: snapshot.into(),
            snapshot_path,
            snapshot_turn: Budget::new(1),
        })))
    }

    pub fn applied(&self) -> Rc<Applied> {
        self.0.clone()
    }
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Arc<Image>;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Arc<Image>>> {
        self.0.save(self.1.clone()).await.map(|()| self.1.clone().into_snapshot())
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<Image>;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let state = self.0.state.borrow();
        Ok((state.last_log_id, state.membership.clone()))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        while let Some((entry, responder)) = entries.try_next().await? {
            let (mut state, mut recent) = (self.0.state.borrow_mut(), self.0.recent.borrow_mut());
            let version = state.image.version;
            state.last_log_id = Some(entry.log_id);
            match entry.payload {
                EntryPayload::Normal(proposal) if proposal.based_on == version => {
                    Arc::make_mut(&mut state.image).apply(&proposal.records);
                    if recent.len() == RECENT_DECISIONS {
                        recent.pop_front();
                    }
                    recent.push_back(proposal.records);
                }
                EntryPayload::Membership(membership) => {
                    state.membership = StoredMembership::new(state.last_log_id, membership)
                }
                _ => {}
            }
            if let Some(responder) = responder {
                responder.send(state.image.version > version);
            }
            self.0.changed.notify();
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        SnapshotBuilder(self.0.clone(), self.0.state.borrow().clone())
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, image: Arc<Image>) -> io::Result<()> {
        let state = State::from_snapshot(meta.clone(), image);
        self.0.save(state.clone()).await?;
        self.0.state.replace(state);
        self.0.recent.take();
        self.0.changed.notify();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Arc<Image>>>> {
        Ok(self.0.snapshot.borrow().clone().map(State::into_snapshot))
    }
}
