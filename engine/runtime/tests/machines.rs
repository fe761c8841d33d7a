//! What both machines must do alike, and what only the simulated one can.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use ringwake_runtime::buffer::{self, BLOCK};
use ringwake_runtime::fs::{self, File, OpenMode};
use ringwake_runtime::mesh::{self, Mesh, Switch};
use ringwake_runtime::sim::{self, Machine};
use ringwake_runtime::{sleep, spawn_thread};

fn blocks(byte: u8, count: usize) -> Bytes {
    let mut buffer = buffer::aligned(count * BLOCK);
    buffer.resize(count * BLOCK, byte);
    buffer.freeze()
}

async fn use_files(root: PathBuf) {
    let directory = root.join("a/b");
    fs::create_directory(&directory).await.unwrap();
    let file = File::open(&directory.join("old"), OpenMode::Create).await.unwrap();
    file.allocate(0, 4 * BLOCK as u64).await.unwrap();
    file.write_durably(BLOCK as u64, vec![blocks(1, 1), blocks(2, 1)]).await.unwrap();
    assert_eq!(file.read_at(2 * BLOCK as u64 - 1, 2).await.unwrap(), [1, 2][..]);
    assert_eq!(file.read_at(4 * BLOCK as u64 - 1, 9).await.unwrap(), [0][..]);
    fs::rename(&directory.join("old"), &directory.join("new")).await.unwrap();
    assert_eq!(fs::list(&directory).await.unwrap(), ["new"]);
    let again = File::open(&directory.join("new"), OpenMode::Existing).await.unwrap();
    assert!(file.try_lock().unwrap() && !again.try_lock().unwrap());
    drop(file);
    assert!(again.try_lock().unwrap());
}

#[test]
fn files_behave_alike_on_disk_in_memory_and_simulated() {
    for parent in [env!("CARGO_TARGET_TMPDIR"), "/dev/shm"] {
        let root = tempfile::tempdir_in(parent).unwrap();
        ringwake_runtime::run(use_files(root.path().into())).unwrap();
    }
    sim::run(0, use_files("/".into()));
}

/// Many times more calls at once than a queue holds.
async fn flood_a_mesh() {
    let (mut seats, done) = (mesh::seats::<RefCell<u32>>(2).unwrap(), Switch::default());
    let (seat, ended) = (seats.pop().unwrap(), done.clone());
    let counter = move || async move {
        let _serving = Mesh::new(seat).serve(Some(Rc::default()));
        ended.wait().await;
    };
    spawn_thread("counter".into(), None, counter).unwrap();
    let mesh = Mesh::new(seats.pop().unwrap());
    let _serving = mesh.serve(None);
    for round in 0..20 {
        let calls = (0..5000).map(|_| mesh.call(1, |count, reply| reply.send(count.replace_with(|count| *count + 1))));
        assert_eq!(join_all(calls).await, Vec::from_iter((round * 5000..(round + 1) * 5000).map(Some)));
    }
    assert_eq!(mesh.call(1, |_, _: mesh::Reply<_, ()>| {}).await, None);
    done.set();
}

#[test]
fn calls_between_threads_keep_their_order() {
    ringwake_runtime::run(flood_a_mesh()).unwrap();
    sim::run(0, flood_a_mesh());
}

#[test]
fn a_power_cut_tears_a_write_in_flight_and_keeps_a_flushed_one() {
    let torn = (0..40).filter(|seed| {
        let content = sim::run(*seed, async {
            let machine = Machine::new("disk");
            machine.start(async move {
                let file = File::open(Path::new("/file"), OpenMode::Create).await.unwrap();
                fs::sync_directory(Path::new("/")).await.unwrap();
                file.write_durably(0, vec![blocks(1, 1)]).await.unwrap();
                machine.cut_power_after_disk_steps(Some(1));
                file.write_durably(BLOCK as u64, vec![blocks(2, 1)]).await.unwrap();
            });
            sleep(Duration::from_secs(1)).await;
            machine.disk(|disk| disk.files()[0].1.to_vec())
        });
        let (flushed, in_flight) = content.0.split_at(BLOCK);
        assert_eq!(flushed, [1; BLOCK]);
        in_flight.contains(&0) && in_flight.contains(&2)
    });
    assert!(torn.count() > 0);
}
