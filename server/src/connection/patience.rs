//! When to give up on a client. Each of these ends only with the error that closes its connection.

use std::io;
use std::time::Duration;

use ringwake_runtime::{now, sleep, sleep_until};

use crate::shard::Shard;

/// While memory is spent, a client that holds some may stand still this long, and take this long over one frame.
pub const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_PER_FRAME: Duration = Duration::from_secs(10);
/// How long a connection that has asked nothing keeps its place, once places are short.
const PATIENCE_WITH_SILENCE: Duration = Duration::from_secs(3);

/// For a client that holds no memory.
pub async fn idle(shard: &Shard, has_asked_nothing: bool) -> io::Error {
    let deadline = now() + shard.config.max_idle;
    while has_asked_nothing && now() + PATIENCE_WITH_SILENCE < deadline {
        sleep(PATIENCE_WITH_SILENCE).await;
        if shard.is_crowded() {
            return io::ErrorKind::TimedOut.into();
        }
    }
    sleep_until(deadline).await;
    io::ErrorKind::TimedOut.into()
}

/// For a client whose frame holds memory, and has already `taken` so long. A stranger is sending its first large request.
pub async fn stalled(shard: &Shard, taken: Duration, is_stranger: bool) -> io::Error {
    let deadline = now() + shard.config.max_idle;
    if taken < PATIENCE_PER_FRAME {
        sleep(if is_stranger { shard.budgets.patience_with_strangers() } else { PATIENCE }).await;
    }
    let is_in_the_way = || shard.budgets.are_spent() || (is_stranger && shard.is_crowded());
    while !is_in_the_way() && now() < deadline {
        sleep(PATIENCE).await;
    }
    shard.budgets.note_stall();
    io::Error::new(io::ErrorKind::InvalidData, "it stood still in the middle of a frame")
}
