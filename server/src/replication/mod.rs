//! Replication links. A follower's shard connects straight to the leader's owner shard and says where each of its
//! logs ends. The leader then streams batches as they arrive, and the follower reports what it has flushed. Neither
//! waits for the other; a follower whose disk is behind stops reading, and TCP holds the leader back.

mod calls;
mod feed;
mod link;
mod protocol;
mod repair;
mod throttle;
mod watermarks;

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringwake_controller::peer;
use ringwake_runtime::net::Socket;
use ringwake_runtime::sync::Budget;
use ringwake_runtime::{now, sleep_until, timeout};
use ringwake_wire::frame::{Frame, FrameReader};

pub use calls::Line;
pub use feed::{Feed, Subscription};
pub use link::{Link, LinkKey};
pub use repair::repair;
pub use throttle::Pacer;
pub use watermarks::all_watermarks;

use crate::shard::Shard;
use protocol::{Hello, Purpose};

/// Serves a connection that another broker has opened to this shard.
pub async fn serve_peer(shard: Rc<Shard>, socket: Socket) {
    let mut frames = frame_reader(&shard);
    let Some(Ok(mut frame)) = timeout(shard.config.defaults.session_timeout, frames.next(&socket)).await else {
        return;
    };
    let outcome = match peer::decode::<Hello>(&mut frame.bytes) {
        Ok(hello) if hello.cluster != shard.cluster => return tracing::warn!("refused a broker of another cluster"),
        Ok(Hello { purpose: Purpose::Follow { node, run, serial }, .. }) => {
            Feed::new(&shard, node, run, serial).serve(&shard, &socket, frames).await
        }
        Ok(Hello { purpose: Purpose::Repair(partition, offsets), .. }) => {
            repair::serve(&shard, &socket, partition, offsets).await
        }
        Ok(Hello { purpose: Purpose::Watermarks, .. }) => watermarks::serve(&shard, &socket).await,
        Ok(Hello { purpose: Purpose::Questions, .. }) => calls::serve(&shard, &socket, frames).await,
        Err(error) => Err(error),
    };
    if let Err(error) = outcome {
        tracing::debug!("a connection from another broker ended: {error}");
    }
}

fn frame_reader(shard: &Shard) -> FrameReader {
    FrameReader::new(peer::MAX_FRAME_BYTES, Budget::new(usize::MAX), shard.metrics.copied_bytes.clone())
}

/// The next frame, noting when any of its bytes arrive.
async fn receive(socket: &Socket, frames: &mut FrameReader, heard_at: &Cell<Instant>) -> io::Result<Frame> {
    loop {
        if let Some(frame) = frames.take()? {
            return Ok(frame);
        }
        frames.fill(socket).await?;
        heard_at.set(now());
    }
}

fn ping_interval(shard: &Shard) -> Duration {
    shard.session_timeout() / 4
}

/// Both ends send something at every ping interval, so long silence means that the connection is dead.
async fn fall_silent(shard: &Shard, heard_at: &Cell<Instant>) -> io::Result<()> {
    while let deadline = heard_at.get() + shard.session_timeout() * 2
        && now() < deadline
    {
        sleep_until(deadline).await;
    }
    Err(io::Error::new(io::ErrorKind::TimedOut, "it fell silent"))
}
