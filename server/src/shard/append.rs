//! A produce request's part on an owner shard: appending, and answering once the batch is flushed or committed.

use crate::transactions::Claim;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringwake_replica::Admission;
use ringwake_runtime::now;
use ringwake_wire::batch::{Batch, Entry};
use ringwake_wire::{ErrorCode, Offset, PartitionId, Refusal, TransactionSerial};

use super::{Leading, Partition, Phase, Reply, Shard};

/// While followers are far behind, a producer that needs only a flush waits for them too: this long at most, and no
/// longer than [`STANDSTILL`] after they last made headway.
const SLOWDOWN: Duration = Duration::from_secs(5);
const STANDSTILL: Duration = Duration::from_millis(400);

/// What an answer waits for. With `acks=0` it is never sent, and only frees the request's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Acks {
    Leader,
    All,
}

#[derive(Clone, Copy)]
pub struct Receipt {
    /// Of the batch's first record.
    pub offset: Offset,
    pub append_time: Option<i64>,
    pub log_start: Offset,
}

pub type Appended = Vec<Result<Receipt, Refusal>>;

/// Sent when the last batch has its outcome.
struct Outcomes(RefCell<Appended>, Option<Reply<Appended>>);

impl Drop for Outcomes {
    fn drop(&mut self) {
        self.1.take().expect("sent once").send(self.0.take());
    }
}

/// One batch's place in the answer. Left unset, it says that this broker is not the leader.
struct Ticket(Rc<Outcomes>, usize);

impl Ticket {
    fn set(self, outcome: Result<Receipt, Refusal>) {
        self.0.0.borrow_mut()[self.1] = outcome;
    }
}

pub(super) struct Append {
    batch: Batch,
    /// For a batch of a transaction, with what its coordinator has said.
    pub claim: Option<Claim>,
    pub verdict: Option<Result<TransactionSerial, Refusal>>,
    acks: Acks,
    since: Instant,
    deadline: Instant,
    ticket: Ticket,
}

pub(super) struct Waiter {
    receipt: Receipt,
    pub end: Offset,
    pub needs_commit: bool,
    since: Instant,
    deadline: Instant,
    ticket: Ticket,
}

impl Waiter {
    /// `committed_at` is when the high watermark last moved.
    pub fn is_overdue(&self, committed_at: Instant, now: Instant) -> bool {
        self.deadline <= now || (!self.needs_commit && self.since.max(committed_at) + STANDSTILL <= now)
    }

    pub fn succeed(self) {
        self.ticket.set(Ok(self.receipt));
    }

    pub fn fail(self, refusal: Refusal) {
        self.ticket.set(Err(refusal));
    }

    pub fn enqueue(self, queue: &mut VecDeque<Self>) {
        queue.insert(queue.partition_point(|other| other.end <= self.end), self);
    }

    pub fn take_reached(queue: &mut VecDeque<Self>, reached: Offset) -> impl Iterator<Item = Self> {
        queue.drain(..queue.partition_point(|waiter| waiter.end <= reached))
    }
}

pub(super) fn out_of_space() -> Refusal {
    Refusal::new(ErrorCode::KafkaStorageError, "the broker is out of disk space or of file descriptors")
}

impl Shard {
    pub fn append(
        &self,
        batches: Vec<(PartitionId, (Batch, Option<Claim>))>,
        acks: Acks,
        timeout: Duration,
        reply: Reply<Appended>,
    ) {
        let unset = vec![Err(ErrorCode::NotLeaderOrFollower.into()); batches.len()];
        let (outcomes, since) = (Rc::new(Outcomes(unset.into(), Some(reply))), now());
        for (place, (id, (batch, claim))) in batches.into_iter().enumerate() {
            // A transaction must not commit without a batch that it was told is stored.
            let (acks, ticket) = (if claim.is_some() { Acks::All } else { acks }, Ticket(outcomes.clone(), place));
            self.append_one(id, Append { batch, claim, verdict: None, acks, since, deadline: since + timeout, ticket });
        }
    }

    pub(super) fn unpark(&self, id: PartitionId) {
        let parked = self.parked.borrow_mut().remove(&id);
        parked.into_iter().flatten().for_each(|append| self.append_one(id, append));
    }

    pub(super) fn append_one(&self, id: PartitionId, append: Append) {
        let partition = self.partition(id);
        let must_wait = match &partition {
            None => self.opening.borrow().contains(&id) && !self.store.is_short_of_space(),
            Some(partition) => partition
                .leading()
                .is_some_and(|leading| leading.handover.is_some() || self.phase.get() == Phase::Draining),
        };
        if must_wait {
            self.parked.borrow_mut().entry(id).or_default().push(append);
        } else if let Some(partition) = partition {
            self.lead(&partition, |leading| {
                let ready = self.unless_enlisting(&partition, leading, append);
                ready.map(|append| self.admit(&partition, leading, append))
            });
            self.stir(&partition);
        } else if self.opening.borrow().contains(&id) {
            append.ticket.set(Err(out_of_space()));
        }
    }

    /// A transaction's first batch here waits until its coordinator has confirmed it.
    fn unless_enlisting(&self, partition: &Partition, leading: &Leading, append: Append) -> Option<Append> {
        let Some(claim) = append.claim.clone().filter(|_| append.verdict.is_none()) else { return Some(append) };
        self.enlisting.hold(partition.id, &claim, append, |append| {
            !partition.has_open(claim.producer)
                && self.check(partition, leading, &append.batch, append.acks) == Ok(Admission::Append)
        })
    }

    fn admit(
        &self,
        partition: &Partition,
        leading: &mut Leading,
        Append { batch, claim, verdict, acks, since, mut deadline, ticket }: Append,
    ) {
        let (log, span) = (&partition.log, i64::from(batch.span()));
        let mut receipt = Receipt { offset: log.end(), append_time: batch.append_time(), log_start: log.start() };
        let needs_commit = match self.check(partition, leading, &batch, acks) {
            Err(refusal) => return ticket.set(Err(refusal)),
            // A retry is answered as its first try would have been with acks=all.
            Ok(Admission::Duplicate { offset, max_timestamp }) => {
                (receipt.offset, receipt.append_time) = (offset, receipt.append_time.and(Some(max_timestamp)));
                true
            }
            Ok(Admission::Append) => {
                if let Some(claim) = claim
                    && let Err(refusal) = verdict.transpose().and_then(|enlisted| {
                        partition.check_first_sequence(&claim, &batch)?;
                        self.enter_transaction(partition, leading, claim.producer, enlisted)
                    })
                {
                    return ticket.set(Err(refusal));
                }
                // Letting the transaction in may have taken a marker.
                receipt.offset = log.end();
                self.write(partition, leading, batch);
                acks == Acks::All
            }
        };
        let slowed = !needs_commit && leading.rules.has_min_isr() && self.budgets.uncommitted.available() == 0;
        if slowed {
            deadline = deadline.min(since + SLOWDOWN);
        }
        let queue = if needs_commit || slowed { &mut leading.awaiting_commit } else { &mut leading.awaiting_flush };
        Waiter { receipt, end: receipt.offset + span, needs_commit, since, deadline, ticket }.enqueue(queue);
    }

    /// Appends a batch that needs no further checks.
    pub fn write(&self, partition: &Partition, leading: &mut Leading, batch: Batch) {
        let (log, size) = (&partition.log, batch.size());
        log.append(Entry { offset: log.end(), epoch: leading.rules.epoch(), batch });
        self.metrics.appended_bytes.add(size);
        leading.subscriptions.iter().for_each(|subscription| subscription.note_appended(size));
        if leading.rules.has_min_isr() {
            leading.uncommitted.push_back((log.end(), self.budgets.uncommitted.charge(size)));
        }
    }

    pub(super) fn check(
        &self,
        partition: &Partition,
        leading: &Leading,
        batch: &Batch,
        acks: Acks,
    ) -> Result<Admission, Refusal> {
        let assignment = leading.rules.assignment();
        if !self.is_in_touch(leading) {
            Err(Refusal::new(
                ErrorCode::NotLeaderOrFollower,
                "this broker is cut off from the controller and its followers",
            ))
        } else if acks == Acks::All && !leading.rules.has_min_isr() {
            let reason = format!("the ISR is {:?}, and min.insync.replicas is {}", assignment.isr, assignment.min_isr);
            Err(Refusal::new(ErrorCode::NotEnoughReplicas, reason))
        } else if self.store.is_short_of_space() {
            Err(out_of_space())
        } else if batch.sequence().is_some() && partition.awaits_history() {
            Err(Refusal::new(ErrorCode::KafkaStorageError, "duplicates cannot be told until the log is repaired"))
        } else if batch.transactional_writer().is_none()
            && batch.sequence().is_some_and(|sequence| partition.has_open(sequence.writer()))
        {
            Err(Refusal::new(
                ErrorCode::InvalidTxnState,
                "the producer has a transaction open, and the batch is not part of it",
            ))
        } else {
            partition.log.history().producers.admit(batch, partition.inherited_producers_below)
        }
    }
}
