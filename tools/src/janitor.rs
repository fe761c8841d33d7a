//! Decides when a broker gives its free memory back to the kernel, which costs it its huge pages.

use std::time::Duration;

use procfs::process::{Process, VmFlags};
use procfs::{ProcResult, WithCurrentSystemInfo};
use ringwake_runtime::memory;
use ringwake_server::Metrics;
use ringwake_server::config::Memory;

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// Less than this between two looks is no load that huge pages would help.
const BUSY_BYTES: u64 = 2 << 20;
/// By then an idle log has dropped its cached tail.
const QUIET_LOOKS: usize = 50;
/// A load touches more memory for a while, so pages are mended this many times.
const MENDS: usize = 3;

/// Call it before other threads start. With little memory, huge pages would round it all up and hoard what is free.
pub fn prepare(memory: &Memory) {
    if memory.is_tight() {
        let _the_janitor_still_looks = rustix::thread::disable_transparent_huge_pages(true);
    } else {
        memory::keep_huge_pages();
    }
}

/// Free memory is kept under load, until the process is half as large again as its buffers, or three times as large
/// if that is well within its budget.
pub fn start(memory: &Memory, metrics: Metrics) -> std::io::Result<()> {
    let kept_bytes = (memory.budget_bytes / 4).clamp(memory.buffer_bytes / 2 * 3, memory.buffer_bytes * 3) as u64;
    let keep_tidy = move || {
        let (mut appended, mut quiet_looks, mut mends_due) = (0, 0, 0);
        loop {
            std::thread::sleep(LOOK_INTERVAL);
            let before = std::mem::replace(&mut appended, metrics.total(|shard| &shard.appended_bytes));
            quiet_looks = if appended - before < BUSY_BYTES { quiet_looks + 1 } else { 0 };
            if resident_bytes().is_ok_and(|bytes| bytes > kept_bytes) {
                memory::release_unused();
            } else if quiet_looks == QUIET_LOOKS {
                memory::release_unused();
                (quiet_looks, mends_due) = (0, MENDS);
            } else if quiet_looks == 0 && mends_due > 0 {
                let _only_speed_depends_on_it = mend();
                mends_due -= 1;
            }
        }
    };
    std::thread::Builder::new().name("janitor".into()).spawn(keep_tidy).map(drop)
}

fn resident_bytes() -> ProcResult<u64> {
    Ok(Process::myself()?.stat()?.rss_bytes().get())
}

fn mend() -> ProcResult<()> {
    for mapping in Process::myself()?.smaps()?.iter().filter(|map| map.extension.vm_flags.contains(VmFlags::HG)) {
        memory::mend_huge_pages(mapping.address.0 as usize..mapping.address.1 as usize);
    }
    Ok(())
}
