//! Decides when a broker gives its free memory back to the kernel, which costs it its huge pages.

use std::time::Duration;

use procfs::WithCurrentSystemInfo;
use procfs::process::Process;
use ringwake_runtime::memory;
use ringwake_server::Metrics;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// In this many looks an idle log has dropped its cached tail.
const LOOKS_PER_PERIOD: usize = 25;
/// Less than this in a period is no load that huge pages would help.
const BUSY_BYTES: u64 = 64 << 20;

/// Free memory is kept under load, as long as the process is smaller than one and a half times its budget.
pub fn start(budget_bytes: usize, metrics: Metrics) -> std::io::Result<()> {
    let appended = move || metrics.total(|shard| &shard.appended_bytes);
    let resident = || Process::myself().and_then(|process| process.stat()).map_or(0, |stat| stat.rss_bytes().get());
    let keep_tidy = move || {
        loop {
            let before = appended();
            for _ in 0..LOOKS_PER_PERIOD {
                std::thread::sleep(LOOK_INTERVAL);
                if resident() > budget_bytes as u64 / 2 * 3 {
                    memory::release_unused();
                }
            }
            if appended() - before < BUSY_BYTES {
                memory::release_unused();
            }
        }
    };
    std::thread::Builder::new().name("janitor".into()).spawn(keep_tidy).map(drop)
}
