//! Stopping on a signal.

use std::io;

use ringwake_runtime::mesh::Switch;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// A switch that SIGHUP, SIGINT and SIGTERM set. A second SIGINT ends the process at once.
pub fn stop_on_signal() -> io::Result<Switch> {
    // Under `nohup` a hang-up is meant to be ignored.
    let ignored = procfs::process::Process::myself()
        .and_then(|process| process.status())
        .map_or(u64::MAX, |status| status.sigign);
    let hang_up = (ignored & 1 << (SIGHUP - 1) == 0).then_some(SIGHUP);
    let (stop, mut signals) = (Switch::default(), Signals::new([SIGINT, SIGTERM].into_iter().chain(hang_up))?);
    let switch = stop.clone();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        for signal in &mut signals {
            if signal == SIGINT && switch.is_set() {
                remark!("Ended at once. What it was about to remove is left behind.");
                std::process::exit(128 + SIGINT);
            }
            switch.set();
        }
    })?;
    Ok(stop)
}
