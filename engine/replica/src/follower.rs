//! Where a follower cuts its log.

use ringwake_wire::{LogEnd, Offset};

use crate::Epochs;

/// The leader lacks records that this replica knows to be committed.
#[derive(Debug, PartialEq, Eq)]
pub struct WouldLoseCommitted {
    pub cut: Offset,
    pub high_watermark: Offset,
}

/// The offset to truncate to after the leader answered that its epoch ends at `leader`. The follower then asks
/// again, until the leader finds no divergence. `unclean` says that an unclean election has come between the two logs.
pub fn truncation_point(
    epochs: &Epochs,
    log_end: Offset,
    high_watermark: Offset,
    leader: LogEnd,
    unclean: bool,
) -> Result<Offset, WouldLoseCommitted> {
    let cut = epochs.end_of(leader.epoch, log_end).offset.min(leader.offset);
    if cut < high_watermark && !unclean { Err(WouldLoseCommitted { cut, high_watermark }) } else { Ok(cut) }
}
