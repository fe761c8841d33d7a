//! What a fetch asks for. In a session the client names only what has changed, and is told only what has.
//!
//! A session belongs to its connection. Clients open a new one whenever they connect, and it then needs no cache, no
//! eviction and no other shard.

use std::collections::BTreeMap;

use kafka_protocol::messages::{FetchRequest, TopicName};
use ringwake_runtime::random;
use ringwake_runtime::sync::Charge;
use ringwake_wire::codec::topic_name;
use ringwake_wire::{Epoch, ErrorCode, Offset};
use uuid::Uuid;

use crate::api::Context;
use crate::shard::Read;

const TOPIC_IDS_FROM: i16 = 13;
const OPEN: i32 = 0;
const NO_SESSION: i32 = -1;

pub struct Wanted {
    pub name: TopicName,
    /// In the versions that name topics by it.
    pub id: Option<Uuid>,
    pub index: i32,
    pub read: Read,
    /// The high watermark and the log's start that the client was last given.
    pub told: Option<[Offset; 3]>,
}

pub struct Session {
    /// Zero for a fetch outside any session.
    pub id: i32,
    is_incremental: bool,
    /// In the order that they are served in.
    pub wanted: Vec<Wanted>,
    next_epoch: i32,
    by_topic_id: bool,
    memory: Charge,
}

impl Session {
    /// Takes the connection's session, brought up to date, or begins one. Give it back with [`Session::keep`].
    pub fn take(context: &Context, request: &FetchRequest, version: i16) -> Result<Self, ErrorCode> {
        let (mut kept, by_topic_id) = (context.client.fetch_session.borrow_mut(), version >= TOPIC_IDS_FROM);
        let (budget, named) =
            (&context.shard.budgets.fetch_sessions, kept.as_ref().filter(|kept| kept.id == request.session_id));
        let mut session = match (request.session_epoch, named) {
            (OPEN | NO_SESSION, _) => {
                kept.take_if(|kept| kept.id == request.session_id);
                let id = if request.session_epoch == OPEN { (random() % i32::MAX as u64) as i32 + 1 } else { 0 };
                Self {
                    id,
                    is_incremental: false,
                    wanted: vec![],
                    next_epoch: OPEN,
                    by_topic_id,
                    memory: budget.charge(0),
                }
            }
            (_, None) => return Err(ErrorCode::FetchSessionIdNotFound),
            (epoch, Some(named)) if epoch != named.next_epoch => return Err(ErrorCode::InvalidFetchSessionEpoch),
            (_, Some(named)) if named.by_topic_id != by_topic_id => return Err(ErrorCode::FetchSessionTopicIdError),
            _ => Self { is_incremental: true, ..kept.take().expect("it was named") },
        };
        session.update(request);
        session.memory.set(session.wanted.iter().map(|wanted| size_of::<Wanted>() + wanted.name.len()).sum());
        if budget.available() == 0 && session.is_incremental {
            return Err(ErrorCode::FetchSessionIdNotFound);
        } else if budget.available() == 0 || (session.is_incremental && session.wanted.is_empty()) {
            session.id = 0;
        }
        Ok(session)
    }

    fn update(&mut self, request: &FetchRequest) {
        let id = |id: Uuid| self.by_topic_id.then_some(id);
        let partitions =
            request.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |partition| (topic, partition)));
        let mut changes = BTreeMap::new();
        for (place, (topic, partition)) in partitions.enumerate() {
            let (epoch, offset) =
                (Epoch(partition.current_leader_epoch).max(Epoch::NONE), Offset(partition.fetch_offset));
            let read = Read { epoch, offset, max_bytes: partition.partition_max_bytes.max(0) as usize };
            changes.insert((topic.topic.clone(), id(topic.topic_id), partition.partition), Some((place, read)));
        }
        for topic in request.forgotten_topics_data.iter().filter(|_| self.is_incremental) {
            changes
                .extend(topic.partitions.iter().map(|index| ((topic.topic.clone(), id(topic.topic_id), *index), None)));
        }
        self.wanted.retain_mut(|wanted| {
            let change = (!changes.is_empty()).then(|| changes.remove(&(wanted.name.clone(), wanted.id, wanted.index)));
            change.flatten().is_none_or(|change| change.inspect(|(_, read)| wanted.read = *read).is_some())
        });
        let mut new: Vec<_> = changes.into_iter().filter_map(|(key, change)| Some((change?, key))).collect();
        new.sort_by_key(|((place, _), _)| *place);
        for ((_, read), (name, id, index)) in new {
            // A name that is kept must not keep the buffer that it came in.
            let name = if self.id == 0 { name } else { topic_name(&name) };
            self.wanted.push(Wanted { name, id, index, read, told: None });
        }
    }

    pub fn keep(mut self, context: &Context) {
        if self.id != 0 {
            self.next_epoch = self.next_epoch.checked_add(1).unwrap_or(1);
            context.client.fetch_session.replace(Some(self));
        }
    }
}
