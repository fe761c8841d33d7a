//! The rules of one transactional id. CONCURRENT_TRANSACTIONS from any of them means to ask again once the markers
//! are written.

use std::collections::BTreeSet;

use ringwake_wire::batch::{Marker, Outcome};
use ringwake_wire::{ErrorCode, PartitionId, Producer, ProducerId, TransactionSerial};
use serde::{Deserialize, Serialize};

/// Kafka's names. The last two never last long enough to be seen.
pub const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareAbort",
    "PrepareCommit",
    "CompleteAbort",
    "CompleteCommit",
    "Dead",
    "PrepareEpochFence",
];
/// Past this many partitions, a transaction grows only while there is memory.
const SMALL_TRANSACTION: usize = 16;

/// What the rules are given for one event.
pub struct Turn<'a> {
    pub now_ms: i64,
    pub new_producer_id: &'a dyn Fn() -> Option<ProducerId>,
    pub has_room: bool,
    /// Set if the transaction must be written to the log.
    pub has_changed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum State {
    /// There is no such id.
    #[default]
    Unknown,
    Empty,
    Ongoing,
    Ending(Marker),
    Ended(Outcome),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transaction {
    pub producer: Producer,
    /// What the producer was before it last got a new epoch, since it may not have heard.
    previous: Option<Producer>,
    state: State,
    serial: TransactionSerial,
    #[serde(with = "super::by_topic")]
    pub partitions: BTreeSet<PartitionId>,
    /// Metadata of this version has all those partitions, so one that later metadata lacks was deleted.
    pub(super) image_version: u64,
    pub timeout_ms: i32,
    pub started_ms: Option<i64>,
    pub(super) changed_ms: i64,
}

impl Transaction {
    pub fn state(&self) -> Option<&'static str> {
        let place = match self.state {
            State::Unknown => return None,
            State::Empty => 0,
            State::Ongoing => 1,
            State::Ending(marker) => 2 + marker.outcome as usize,
            State::Ended(outcome) => 4 + outcome as usize,
        };
        Some(STATES[place])
    }

    pub(super) fn is_ongoing(&self) -> bool {
        self.state == State::Ongoing
    }

    pub(super) fn unwritten_marker(&self) -> Option<Marker> {
        if let State::Ending(marker) = self.state { Some(marker) } else { None }
    }

    /// The producer whose records in its partitions it will end, unless it is idle.
    pub(super) fn writer(&self) -> Option<ProducerId> {
        self.unwritten_marker().map(|marker| marker.producer.id).or(self.is_ongoing().then_some(self.producer.id))
    }

    /// Starts a producer, and fences any earlier one. One that names itself only recovers from an error.
    pub fn init(
        &mut self,
        turn: &mut Turn<'_>,
        known: Option<Producer>,
        timeout_ms: i32,
    ) -> Result<Producer, ErrorCode> {
        let is_retry = known.is_some() && known == self.previous && !self.is_ongoing();
        match self.state {
            State::Unknown if !turn.has_room => return Err(ErrorCode::CoordinatorNotAvailable),
            State::Unknown => self.producer = new_producer(turn)?,
            _ if known.is_some_and(|known| known != self.producer) && !is_retry => {
                return Err(ErrorCode::ProducerFenced);
            }
            State::Ending(_) => return Err(ErrorCode::ConcurrentTransactions),
            State::Ongoing => {
                self.decide(turn, Outcome::Abort, true)?;
                self.previous = known;
                return Err(ErrorCode::ConcurrentTransactions);
            }
            _ if is_retry => {}
            _ => {
                self.raise_epoch(turn)?;
                self.previous = known;
            }
        }
        (self.timeout_ms, self.started_ms) = (timeout_ms, None);
        self.enter(turn, State::Empty);
        Ok(self.producer)
    }

    pub fn add(
        &mut self,
        turn: &mut Turn<'_>,
        producer: Producer,
        partitions: &[PartitionId],
        image_version: u64,
    ) -> Result<TransactionSerial, ErrorCode> {
        match self.verify(producer, partitions) {
            Err(ErrorCode::TransactionAbortable) => {}
            outcome => return outcome,
        }
        if !turn.has_room && self.partitions.len() + partitions.len() > SMALL_TRANSACTION {
            return Err(ErrorCode::CoordinatorNotAvailable);
        } else if !self.is_ongoing() {
            (self.serial, self.started_ms) = (self.serial.next(), Some(turn.now_ms));
        }
        self.partitions.extend(partitions);
        self.image_version = self.image_version.max(image_version);
        self.enter(turn, State::Ongoing);
        Ok(self.serial)
    }

    /// The ongoing transaction, if it is this producer's and has these partitions.
    pub(super) fn verify(
        &self,
        producer: Producer,
        partitions: &[PartitionId],
    ) -> Result<TransactionSerial, ErrorCode> {
        self.check(producer)?;
        match self.state {
            State::Ending(_) => Err(ErrorCode::ConcurrentTransactions),
            State::Ongoing if partitions.iter().all(|id| self.partitions.contains(id)) => Ok(self.serial),
            _ => Err(ErrorCode::TransactionAbortable),
        }
    }

    /// Gives the producer as it is to go on. In the newer protocol it `takes_new_epoch`, and may abort with nothing
    /// begun, since it cannot know whether a write of its own began a transaction.
    pub fn end(
        &mut self,
        turn: &mut Turn<'_>,
        producer: Producer,
        outcome: Outcome,
        takes_new_epoch: bool,
    ) -> Result<Producer, ErrorCode> {
        let decided = match self.state {
            State::Ending(Marker { outcome, .. }) | State::Ended(outcome) => Some(outcome),
            _ => None,
        };
        let has_missed_epoch = takes_new_epoch && self.previous == Some(producer) && decided.is_some();
        if !has_missed_epoch {
            self.check(producer)?;
        }
        match self.state {
            State::Ongoing => self.decide(turn, outcome, takes_new_epoch)?,
            _ if has_missed_epoch || !takes_new_epoch => {
                decided.filter(|decided| *decided == outcome).ok_or(ErrorCode::InvalidTxnState)?;
            }
            State::Ending(_) => return Err(ErrorCode::ConcurrentTransactions),
            _ if outcome == Outcome::Commit => return Err(ErrorCode::InvalidTxnState),
            _ => {
                self.raise_epoch(turn)?;
                self.started_ms = Some(turn.now_ms);
                self.enter(turn, State::Ended(outcome));
            }
        }
        Ok(self.producer)
    }

    pub(super) fn is_overdue(&self, now_ms: i64) -> bool {
        self.is_ongoing() && self.started_ms.is_some_and(|started_ms| now_ms - started_ms > self.timeout_ms.into())
    }

    /// The new epoch keeps out whatever its producer has yet to send.
    pub(super) fn time_out(&mut self, turn: &mut Turn<'_>) -> Result<(), ErrorCode> {
        if self.is_overdue(turn.now_ms) { self.decide(turn, Outcome::Abort, true) } else { Ok(()) }
    }

    pub(super) fn note_markers_written(&mut self, turn: &mut Turn<'_>) {
        if let State::Ending(marker) = self.state {
            self.partitions.clear();
            self.enter(turn, State::Ended(marker.outcome));
        }
    }

    /// Removes the id, unless it has been used since `idle_since_ms`.
    pub(super) fn forget(&mut self, turn: &mut Turn<'_>, idle_since_ms: i64) {
        if self.writer().is_none() && self.changed_ms <= idle_since_ms {
            self.enter(turn, State::Unknown);
        }
    }

    fn check(&self, producer: Producer) -> Result<(), ErrorCode> {
        if self.state == State::Unknown || (producer.id != self.producer.id && Some(producer) != self.previous) {
            Err(ErrorCode::InvalidProducerIdMapping)
        } else if producer != self.producer {
            Err(ErrorCode::ProducerFenced)
        } else {
            Ok(())
        }
    }

    fn decide(&mut self, turn: &mut Turn<'_>, outcome: Outcome, raises_epoch: bool) -> Result<(), ErrorCode> {
        let producer = if raises_epoch { self.raise_epoch(turn)? } else { self.producer };
        self.enter(turn, State::Ending(Marker { producer, outcome, serial: self.serial }));
        Ok(())
    }

    /// Gives the epoch that fences the old one. The last epoch is only for that, and the producer gets a new id.
    fn raise_epoch(&mut self, turn: &Turn<'_>) -> Result<Producer, ErrorCode> {
        let raised = Producer { epoch: self.producer.epoch + 1, ..self.producer };
        let next = if raised.epoch == i16::MAX { new_producer(turn)? } else { raised };
        self.previous = Some(std::mem::replace(&mut self.producer, next));
        Ok(raised)
    }

    fn enter(&mut self, turn: &mut Turn<'_>, state: State) {
        (self.state, self.changed_ms, turn.has_changed) = (state, turn.now_ms, true);
    }
}

fn new_producer(turn: &Turn<'_>) -> Result<Producer, ErrorCode> {
    Ok(Producer { id: (turn.new_producer_id)().ok_or(ErrorCode::CoordinatorLoadInProgress)?, epoch: 0 })
}

#[test]
fn a_producer_that_runs_out_of_epochs_goes_on_under_a_new_id() {
    let (ids, partitions) = (std::cell::Cell::new(7), [PartitionId { topic: Default::default(), index: 0 }]);
    let new_producer_id = || Some(ProducerId(ids.replace(ids.get() + 1)));
    let turn = &mut Turn { now_ms: 0, new_producer_id: &new_producer_id, has_room: true, has_changed: false };
    let mut transaction = Transaction::default();
    let mut producer = transaction.init(turn, None, 1000).unwrap();
    while producer.epoch < i16::MAX - 1 {
        producer = transaction.end(turn, producer, Outcome::Abort, true).unwrap();
    }
    transaction.add(turn, producer, &partitions, 0).unwrap();
    for _first_try_and_retry in 0..2 {
        assert_eq!(transaction.end(turn, producer, Outcome::Commit, true), Ok(Producer::new(8, 0)));
    }
    assert_eq!(transaction.unwritten_marker().unwrap().producer, Producer::new(7, i16::MAX));
    transaction.note_markers_written(turn);
    assert_eq!(transaction.add(turn, producer, &partitions, 0), Err(ErrorCode::ProducerFenced));
    assert_eq!(transaction.add(turn, Producer::new(8, 0), &partitions, 0), Ok(TransactionSerial(2)));
}
