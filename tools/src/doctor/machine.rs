//! The kernel, and the limits of this process.

use std::time::Duration;

use indicatif::BinaryBytes;
use ringwake_server::config::Memory;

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

/// A budget that does not fit has been refused with the settings.
pub fn memory(budget: &Memory, limit_bytes: usize) -> Check {
    let (used, limit) = (BinaryBytes(budget.budget_bytes as u64), BinaryBytes(limit_bytes as u64));
    let fix = "for full speed, give the broker more memory or fewer shards";
    Check::ok("memory", format!("takes up to {used} of {limit}")).warn_if(budget.is_tight(), fix)
}
