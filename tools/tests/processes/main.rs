//! Real broker processes on io_uring, with real clients.

mod admin;
mod backup;
mod bench;
mod commands;
mod doctor;
mod faults;
mod formats;
mod librdkafka;
mod limits;
mod log;
mod moves;
mod running;
mod tls;
mod transactions;
mod zero_copy;

use std::path::Path;

use ringwake::local_cluster::{LocalCluster, Ports};
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_ringwake");

fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Three brokers with one, two and three shards. The directory must outlive them.
fn three_brokers(directory: &TempDir) -> LocalCluster {
    let settings =
        |node: usize| vec![("num.shards".into(), node.to_string()), ("journal.bytes".into(), "4194304".into())];
    let mut cluster =
        LocalCluster::configure(Path::new(BINARY), directory.path(), 3, Ports::free().unwrap(), settings).unwrap();
    cluster.start(&[1, 2, 3]).unwrap();
    cluster
}
