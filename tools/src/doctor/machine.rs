//! The kernel, and the limits of this process.

use std::path::Path;
use std::time::Duration;

use indicatif::BinaryBytes;
use procfs::process::Process;
use procfs::{Current, Meminfo};

use super::Check;

/// Half go to clients, and the rest to peers and to each active partition's segment.
const ENOUGH_OPEN_FILES: usize = 16_384;

pub fn io_uring() -> Check {
    const NAME: &str = "io_uring";
    let kernel = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    match ringwake_runtime::run(async { ringwake_runtime::sleep(Duration::from_millis(1)).await }) {
        Ok(()) => Check::ok(NAME, format!("works on {kernel}")),
        Err(error) => {
            // The runtime names the fix after the cause.
            let text = error.to_string();
            let (cause, fix) = text.split_once(": ").unwrap_or((&text, "allow io_uring_enter in the seccomp profile"));
            Check::failed(NAME, format!("{cause} on {kernel}"), fix)
        }
    }
}

pub fn open_files(limit: usize) -> Check {
    let fix =
        format!("raise the hard limit to {ENOUGH_OPEN_FILES} or more (`ulimit -Hn`, or LimitNOFILE under systemd)");
    Check::ok("open files", format!("up to {limit}")).warn_if(limit < ENOUGH_OPEN_FILES, fix)
}

/// The least `memory.max` of this process's control group and those above it.
fn control_group_limit() -> Option<u64> {
    let group = Process::myself().ok()?.cgroups().ok()?.into_iter().find(|group| group.hierarchy == 0)?;
    let limit = |group: &Path| {
        let text = std::fs::read_to_string(format!("/sys/fs/cgroup{}/memory.max", group.display())).ok()?;
        text.trim().parse().ok()
    };
    Path::new(&group.pathname).ancestors().filter_map(limit).min()
}

pub fn memory(budget_bytes: usize) -> Check {
    let limit = Meminfo::current().ok().map(|memory| memory.mem_total).into_iter().chain(control_group_limit()).min();
    let (budget, fix) = (budget_bytes as u64, "lower memory.bytes to half of what there is, or give the broker more");
    let known = limit.map_or("an unknown amount".into(), |limit| BinaryBytes(limit).to_string());
    let found = format!("memory.bytes is {} of {known}", BinaryBytes(budget));
    match limit {
        Some(limit) if budget > limit => Check::failed("memory", found, fix),
        _ => Check::ok("memory", found).warn_if(limit.is_some_and(|limit| budget > limit / 4 * 3), fix),
    }
}
