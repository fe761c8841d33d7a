//! The data directory, its free space, and how long a flush takes there.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::BinaryBytes;
use ringwake_log::DataDirectory;
use ringwake_runtime::buffer::{self, BLOCK};
use ringwake_server::Config;
use rustix::fs::{OFlags, fcntl_setfl, statfs, statvfs};

use super::Check;

const FLUSHES: usize = 200;
const FLUSHING_FOR: Duration = Duration::from_secs(2);
const SLOW_FLUSH: Duration = Duration::from_millis(5);
/// The magic numbers of tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

pub fn is_in_use(directory: &Path) -> bool {
    let lock = File::open(DataDirectory::lock_path(directory));
    lock.is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

pub fn check(config: &Config, is_running: bool) -> Vec<Check> {
    const NAME: &str = "data directory";
    let directory = &config.data_directory;
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let names: Vec<_> = entries.map(|entry| entry.file_name().display().to_string()).collect();
    if DataDirectory::check_names(directory, &names).is_err() {
        let found = format!("{} holds files that are not Ringwake's", directory.display());
        return vec![Check::failed(NAME, found, "set log.dirs to an empty directory")];
    }
    // A broker creates what is missing.
    let nearest = directory.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let file = match tempfile::tempfile_in(nearest) {
        Ok(file) => file,
        Err(error) => {
            let found = format!("cannot write in {}: {}", nearest.display(), error.kind());
            let fix = "run doctor as the broker's user; give that user the directory, or set log.dirs to another";
            return vec![Check::failed(NAME, found, fix)];
        }
    };
    let state = match (is_running, directory.exists()) {
        (true, _) => "has a broker running on it",
        (false, true) => "can be written to",
        (false, false) => "can be created",
    };
    let is_in_memory = statfs(nearest).is_ok_and(|system| IN_MEMORY.contains(&(system.f_type as u32)));
    let place = Check::ok(NAME, format!("{} {state}", directory.display()))
        .warn_if(is_in_memory, "set log.dirs to a disk; this file system is in memory, and a restart empties it");
    let journals = config.journal_bytes * config.shards.len() as u64;
    let needed = if DataDirectory::lock_path(directory).exists() { 0 } else { journals };
    let failed = |name, error: io::Error| Check::failed(name, error, "check the disk, or set log.dirs to another");
    vec![
        place,
        space(nearest, needed).unwrap_or_else(|error| failed("disk space", error)),
        flush_time(&file).unwrap_or_else(|error| failed("flush time", error)),
    ]
}

fn space(directory: &Path, needed_bytes: u64) -> io::Result<Check> {
    let system = statvfs(directory)?;
    let (free, total) = (system.f_bavail * system.f_frsize, system.f_blocks * system.f_frsize);
    let found = format!("{} of {} is free", BinaryBytes(free), BinaryBytes(total));
    Ok(if free <= needed_bytes {
        Check::failed("disk space", found, "free some, or lower journal.bytes, which each shard takes at the start")
    } else {
        Check::ok("disk space", found).warn_if(free < total / 10, "free some, or lower retention.ms or retention.bytes")
    })
}

/// Writes as a journal does: one block at a time, over blocks that were written before.
#[allow(clippy::disallowed_methods, reason = "the runtime's clock needs io_uring")]
fn flush_time(file: &File) -> io::Result<Check> {
    file.write_all_at(&vec![0; FLUSHES * BLOCK], 0)?;
    file.sync_all()?;
    let is_direct = fcntl_setfl(file, OFlags::DIRECT).is_ok();
    let (mut block, mut times, began) = (buffer::aligned(BLOCK), vec![], Instant::now());
    block.resize(BLOCK, 1);
    while times.is_empty() || (times.len() < FLUSHES && began.elapsed() < FLUSHING_FOR) {
        let flush_began = Instant::now();
        file.write_all_at(&block, (times.len() * BLOCK) as u64)?;
        file.sync_data()?;
        times.push(flush_began.elapsed());
    }
    times.sort();
    let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
    let manner = if is_direct { "" } else { ", without direct I/O" };
    let found = format!("median {median:.1?}, slowest {slowest:.1?} of {}{manner}", times.len());
    let fix = "every acknowledgement waits for a flush; put log.dirs on a local SSD, best with power-loss protection";
    Ok(Check::ok("flush time", found).warn_if(median > SLOW_FLUSH, fix))
}
