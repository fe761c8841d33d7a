//! What is asked of a partition's leader, wherever that is. Any question may be asked twice.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringwake_runtime::{now, sleep};
use ringwake_wire::batch::Marker;
use ringwake_wire::{ErrorCode, PartitionId, Producer, ProducerId, Refusal, TransactionSerial};
use serde::{Deserialize, Serialize};

use crate::internal::Internal;
use crate::shard::Shard;

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// What a write says of its transaction.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Claim {
    pub transactional_id: Arc<str>,
    pub producer: Producer,
    /// In the newer protocol the write itself adds its partition. In the older the client has done so.
    pub adds_partition: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// To a coordinator: may these partitions take the write?
    Enlist { claim: Claim, partitions: Vec<PartitionId>, image_version: u64 },
    /// To a coordinator: which partitions does it owe a marker of these producers?
    Owed(BTreeSet<ProducerId>),
    /// Answered once the marker is committed.
    Mark(Marker),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Enlisted(TransactionSerial),
    Owed(Vec<(ProducerId, PartitionId)>),
    Marked,
}

impl Shard {
    pub async fn answer_question(self: &Rc<Self>, id: PartitionId, question: Question) -> Result<Answer, Refusal> {
        match question {
            Question::Enlist { claim, partitions, image_version } => {
                let enlisting =
                    self.serve_transaction(id, &claim.transactional_id, claim.adds_partition, |transaction, turn| {
                        match claim.adds_partition {
                            true => transaction.add(turn, claim.producer, &partitions, image_version),
                            false => transaction.verify(claim.producer, &partitions),
                        }
                    });
                enlisting.await.map(Answer::Enlisted)
            }
            Question::Owed(producers) => self.owed_markers(id, &producers).await.map(Answer::Owed),
            Question::Mark(marker) => self.write_marker(id, marker).await.map(|()| Answer::Marked),
        }
    }

    /// Asks the coordinator for the transaction that a write to these partitions belongs to.
    pub async fn enlist(
        self: &Rc<Self>,
        claim: &Claim,
        partitions: &[PartitionId],
        deadline: Instant,
    ) -> Result<TransactionSerial, Refusal> {
        loop {
            let image = self.image();
            let question =
                Question::Enlist { claim: claim.clone(), partitions: partitions.into(), image_version: image.version };
            let answer = match Internal::Transactions.partition_for(&image, &claim.transactional_id) {
                Some(coordinator) => self.ask_leader(coordinator, question).await,
                None => Err(ErrorCode::CoordinatorNotAvailable.into()),
            };
            let explain = |code, cause: &str| Err(Refusal::new(code, cause));
            match answer.map_err(|refusal| refusal.kind()) {
                Ok(Answer::Enlisted(serial)) => return Ok(serial),
                Err(ErrorCode::ProducerFenced) => {
                    return explain(
                        ErrorCode::InvalidProducerEpoch,
                        "the transaction has ended or timed out, or a newer producer has its id",
                    );
                }
                Err(code @ ErrorCode::TransactionAbortable) => {
                    return explain(code, "the partition was not added to the transaction");
                }
                Err(code @ ErrorCode::InvalidProducerIdMapping) => {
                    return explain(code, "the transactional id has expired, or is another producer's");
                }
                _ if now() >= deadline => {
                    return explain(
                        ErrorCode::CoordinatorNotAvailable,
                        "the transaction's coordinator did not confirm it in time",
                    );
                }
                _ => sleep(RETRY_PAUSE).await,
            }
        }
    }
}
