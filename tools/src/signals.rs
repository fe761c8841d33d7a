//! Stopping on a signal.

use std::io;

use ringwake_runtime::mesh::Switch;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// A switch that SIGHUP, SIGINT and SIGTERM set. A second SIGINT ends the process at once.
pub fn stop_on_signal() -> io::Result<Switch> {
    let (stop, mut signals) = (Switch::default(), Signals::new([SIGHUP, SIGINT, SIGTERM])?);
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
