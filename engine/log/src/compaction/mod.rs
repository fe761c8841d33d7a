//! Compaction: keeping only each key's last record. A pass notes the keys that are new since the last pass, then
//! rewrites the sealed segments a few at a time. Appends and reads go on meanwhile.

mod keys;
mod pass;
mod progress;
mod survivors;

use std::rc::Rc;

use ringwake_runtime::wall_clock_ms;
use ringwake_wire::Offset;

pub use progress::Progress;
pub use survivors::Survivors;

use crate::ReadError;
use crate::log::Log;

#[derive(Clone, Copy, Debug)]
pub struct Compaction {
    /// No record younger than this is removed.
    pub min_lag_ms: i64,
    /// A pass is due once anything has waited this long, or once this share of the log is waiting.
    pub max_lag_ms: i64,
    pub dirty_ratio: f64,
    /// How long a tombstone stays after the pass that found it.
    pub tombstone_ms: i64,
}

impl Log {
    /// How far a leader should have compacted by now. Its followers go as far as it has gone.
    pub fn compaction_target(&self, rules: &Compaction) -> Offset {
        let (state, now_ms, last_stable) = (self.state.borrow(), wall_clock_ms(), self.last_stable());
        let (segments, compacted) = (&state.segments, state.segments.compaction.compacted);
        let sealed_end = segments.active.as_ref().map_or(segments.end, |(active, _)| active.offsets.start);
        let (mut target, mut clean_bytes, mut dirty_bytes, mut is_overdue) = (compacted, 0, 0, false);
        for segment in segments.by_offset() {
            let is_young = rules.min_lag_ms > 0 && now_ms.saturating_sub(segment.newest_ms()) < rules.min_lag_ms;
            if segment.offsets.end <= compacted {
                clean_bytes += segment.size;
            } else if is_young || segment.offsets.end > sealed_end.min(last_stable) {
                break;
            } else {
                (target, dirty_bytes) = (target.max(segment.offsets.end), dirty_bytes + segment.size);
                is_overdue |= now_ms - segment.written_ms.0 >= rules.max_lag_ms;
            }
        }
        let is_due = is_overdue || dirty_bytes as f64 > rules.dirty_ratio * (clean_bytes + dirty_bytes) as f64;
        if is_due { target } else { compacted }
    }

    pub fn note_compacted_everywhere(&self, offset: Offset) {
        let progress = &mut self.state.borrow_mut().segments.compaction;
        progress.compacted_everywhere = progress.compacted_everywhere.max(offset);
    }

    /// What this replica's last pass kept, or the leader's.
    pub fn survivors(&self) -> Rc<Survivors> {
        self.state.borrow().survivors.clone()
    }

    pub fn note_survivors(&self, survivors: Survivors) {
        self.state.borrow_mut().survivors = survivors.into();
    }

    /// Compacts up to `target`, if all that is stable, and removes the tombstones whose time has come. Keys take at
    /// most `key_bytes` of memory; more keys take more passes. One call may run at a time.
    pub async fn compact(self: &Rc<Self>, target: Offset, rules: &Compaction, key_bytes: usize) {
        loop {
            // An aborted transaction must be forgotten before its marker goes.
            self.state.borrow_mut().settle_transactions();
            let progress = self.state.borrow().segments.compaction.clone();
            let purge_below = progress.purgeable_below(wall_clock_ms().saturating_sub(rules.tombstone_ms));
            let is_stable = target <= self.last_stable().min(self.durable_end());
            let target = if is_stable { target.max(progress.compacted) } else { progress.compacted };
            let is_needed = target > progress.compacted || purge_below.is_some();
            // What a damaged range holds may supersede other records, or be superseded itself.
            if !is_needed || self.damaged().iter().any(|range| range.start < target) || !self.seal_below(target).await {
                return;
            }
            match pass::run(self, target, purge_below.unwrap_or_default(), key_bytes).await {
                Ok(()) | Err(pass::PutOff::Read(ReadError::Expired)) => {}
                Err(cause) => return tracing::warn!("{}: compaction is put off: {cause}", self.directory.display()),
            }
        }
    }
}
