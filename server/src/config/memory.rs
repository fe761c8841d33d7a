//! The memory budget, and every limit that follows from it. `docs/architecture.md` has the shares.

use ringwake_wire::codec::FIELD_COST_BYTES;
use ringwake_wire::compression::MAX_DECOMPRESSED_BYTES;

use super::properties::{ConfigError, Properties, invalid};
use super::{Host, MIB};

const KEY: &str = "memory.bytes";
const LEAST_PER_SHARD: usize = 32 * MIB;
/// No more shards are started unasked than can each have this much.
const WANTED_PER_SHARD: usize = 64 * MIB;
/// Below this there is no room for huge pages, or for keeping free memory.
const ROOMY_PER_SHARD: usize = 256 * MIB;
/// More gains nothing unless consumers lag, so buffers go past this only when a budget is set.
const USUAL_BUFFERS_PER_SHARD: usize = 192 * MIB;

const CONNECTION_BYTES: usize = 6 << 10;
const REPLICA_BYTES: usize = 4 << 10;
const PRODUCER_BYTES: usize = 360;

#[derive(Clone, Debug)]
pub struct Memory {
    /// What the whole process may take.
    pub budget_bytes: usize,
    /// For requests, answers and caches, on all shards together.
    pub buffer_bytes: usize,
    shards: usize,
}

/// The budget, before it is known how many shards share it.
pub(super) struct Total {
    bytes: usize,
    is_given: bool,
}

impl Total {
    /// The rest of the host's memory is for the kernel, whose sockets and inodes count against a cgroup too.
    pub fn take(given: &mut Properties, host: &Host) -> Result<Self, ConfigError> {
        let (asked, most) = (given.number(KEY, 1..=usize::MAX)?, host.memory_bytes / 8 * 7);
        if let Some(asked) = asked.filter(|asked| *asked > most) {
            let cause = format!(
                "{} MiB does not fit in the {} MiB that this process may use, an eighth of which the kernel needs; \
                 set at most {most}, or leave it unset",
                asked / MIB,
                host.memory_bytes / MIB
            );
            return Err(invalid(KEY, cause));
        }
        Ok(Self { bytes: given.or(KEY, asked, host.memory_bytes / 4 * 3), is_given: asked.is_some() })
    }

    pub fn affordable_shards(&self) -> usize {
        (self.bytes / WANTED_PER_SHARD).max(1)
    }

    pub fn among(self, shards: usize) -> Result<Memory, ConfigError> {
        if self.bytes < LEAST_PER_SHARD * shards {
            let cause = format!(
                "a budget of {} MiB is too small for num.shards={shards}, as each shard needs {} MiB; {}{}",
                self.bytes / MIB,
                LEAST_PER_SHARD / MIB,
                if self.is_given { "raise it" } else { "give the process more memory" },
                if shards > 1 { ", or lower num.shards" } else { "" }
            );
            return Err(invalid(KEY, cause));
        }
        let most = if self.is_given { usize::MAX } else { USUAL_BUFFERS_PER_SHARD * shards };
        Ok(Memory { budget_bytes: self.bytes, buffer_bytes: (self.bytes / 4).min(most), shards })
    }
}

impl Memory {
    fn sixteenth(&self) -> usize {
        self.budget_bytes / 16
    }

    pub fn is_tight(&self) -> bool {
        self.budget_bytes < ROOMY_PER_SHARD * self.shards
    }

    /// What a shard has for each of these: one request beyond its buffers, decoded requests, decompression, the
    /// cleaner's keys, and producers.
    pub fn shard_share_bytes(&self) -> usize {
        self.sixteenth() / self.shards
    }

    pub fn max_request_fields(&self) -> usize {
        self.shard_share_bytes() / FIELD_COST_BYTES
    }

    /// Half the share, since a decoder keeps a window of what it has put out.
    pub fn max_decompressed_bytes(&self) -> usize {
        (self.shard_share_bytes() / 2).min(MAX_DECOMPRESSED_BYTES)
    }

    pub fn max_producers_per_shard(&self) -> usize {
        (self.shard_share_bytes() - self.transaction_bytes_per_shard()) / PRODUCER_BYTES
    }

    /// A part of the producers' share.
    pub fn transaction_bytes_per_shard(&self) -> usize {
        self.shard_share_bytes() / 4
    }

    pub(super) fn max_connections(&self) -> usize {
        2 * self.sixteenth() / CONNECTION_BYTES
    }

    pub(super) fn max_replicas(&self) -> usize {
        self.sixteenth() / REPLICA_BYTES
    }

    pub(super) fn take_group_bytes(&self, given: &mut Properties) -> Result<usize, ConfigError> {
        self.take_part(given, "group.memory.bytes", 1024..=usize::MAX, 256 * MIB, self.sixteenth())
    }

    /// Recovery holds every journal in memory, with copies of what it writes out, before anything else runs.
    pub(super) fn take_journal_bytes(&self, given: &mut Properties) -> Result<u64, ConfigError> {
        let share = self.budget_bytes / 4 / self.shards / MIB * MIB;
        self.take_part(given, "journal.bytes", 256 << 10..=1 << 30, 64 * MIB, share).map(|bytes| bytes as u64)
    }

    fn take_part(
        &self,
        given: &mut Properties,
        key: &'static str,
        range: std::ops::RangeInclusive<usize>,
        usual: usize,
        share: usize,
    ) -> Result<usize, ConfigError> {
        let bytes = given.number_or(key, range, usual.min(share))?;
        if bytes > share {
            let budget = self.budget_bytes / MIB;
            let cause = format!("a memory budget of {budget} MiB allows at most {share}; lower this, or raise {KEY}");
            return Err(invalid(key, cause));
        }
        Ok(bytes)
    }
}
