//! Appending batches from a backup at their own offsets.

use std::rc::Rc;
use std::time::Instant;

use ringwake_runtime::timeout_at;
use ringwake_wire::batch::Entry;
use ringwake_wire::{Epoch, ErrorCode, PartitionId, Refusal};

use super::{Acks, Phase, Receipt, Shard};

impl Shard {
    /// `entries` are consecutive, and answered once committed. The log must end where they begin, or else in one of
    /// them, as it does when the request is sent again.
    pub async fn restore(
        self: Rc<Self>,
        id: PartitionId,
        (entries, deadline): (Vec<Entry>, Instant),
    ) -> Result<Receipt, Refusal> {
        let partition = self.leader_of(id, Epoch::NONE).await?;
        let (log, epoch) = (&partition.log, partition.leading().expect("it leads").rules.epoch());
        let (first, end, log_end) = (entries[0].offset, entries[entries.len() - 1].end(), log.end());
        let held = entries.partition_point(|entry| entry.end() <= log_end);
        let fits = match entries[..held].last() {
            None => first == log_end,
            Some(last) if last.end() == log_end => {
                let stored = log.read(last.offset..log_end, 0).await.map_err(|error| partition.refuse_read(&error))?;
                stored
                    .first()
                    .is_some_and(|stored| stored.offset == last.offset && stored.batch.body() == last.batch.body())
            }
            Some(_) => false,
        };
        let written = self.lead(&partition, |leading| {
            if leading.rules.epoch() != epoch
                || log.end() != log_end
                || leading.handover.is_some()
                || self.phase.get() != Phase::Serving
            {
                return Err(ErrorCode::NotLeaderOrFollower.into());
            } else if !fits {
                let reason =
                    format!("{partition} ends at offset {log_end}, not {first}; has something else written to it?");
                return Err(Refusal::new(ErrorCode::InvalidRecord, reason));
            }
            self.check(&partition, leading, &entries[0].batch, Acks::All)?;
            entries.into_iter().skip(held).for_each(|entry| self.write(&partition, leading, entry.batch));
            Ok(())
        });
        written.unwrap_or(Err(ErrorCode::NotLeaderOrFollower.into()))?;
        self.stir(&partition);
        let outcome = || match partition.leads_in(epoch) {
            true => (log.high_watermark() >= end).then_some(Ok(())),
            false => Some(Err(ErrorCode::NotLeaderOrFollower)),
        };
        timeout_at(deadline, partition.progress.wait_for(outcome)).await.unwrap_or(Err(ErrorCode::RequestTimedOut))?;
        Ok(Receipt { offset: first, append_time: None, log_start: log.start() })
    }
}
