//! Segments, indexes, journals and checkpoints, changed while their broker is down.

use std::path::{Path, PathBuf};

use bytes::BufMut;
use fastrand::Rng;
use ringwake_log::note;
use ringwake_runtime::buffer::{self, BLOCK};
use ringwake_runtime::fs::{File, OpenMode};
use ringwake_runtime::{sim, sleep};

use super::{Raw, each_seed, mutate};
use crate::cluster::{BOTH, Sim, TOPIC, eventually, ms};
use crate::requests::{ALL, fetch, offset_at, produce};

const RECORDS: i64 = 40;

fn value(offset: i64) -> String {
    format!("<{offset}>").repeat(if offset % 13 == 0 { 20_000 } else { 30 })
}

fn damage(random: &mut Rng, bytes: &mut Vec<u8>) {
    // Headers start blocks, and frames start with their magic.
    let is_header = |at: &usize| bytes[*at..].starts_with(b"RWfr") || (at.is_multiple_of(BLOCK) && bytes[*at] != 0);
    let Some(at) = random.choice((0..bytes.len()).filter(is_header).collect::<Vec<_>>()) else { return };
    let (end, block, other) =
        ((at + 100).min(bytes.len()), at / BLOCK * BLOCK, random.usize(..bytes.len()) / BLOCK * BLOCK);
    match random.u8(..8) {
        0 => bytes.truncate(block),
        1 => bytes.copy_within(block..block + BLOCK, other),
        2 => bytes[block..block + BLOCK].fill(0),
        _ => {
            let mut header = bytes[at..end].to_vec();
            mutate(random, &mut header);
            header.resize(end - at, 0);
            bytes[at..end].copy_from_slice(&header);
        }
    }
}

async fn replace(sim: &Sim, path: PathBuf, bytes: Vec<u8>) {
    sim.machine(1).start(async move {
        let (file, mut blocks) = (File::open(&path, OpenMode::Replace).await.unwrap(), buffer::aligned(bytes.len()));
        blocks.put_slice(&bytes);
        file.write_durably(0, vec![blocks.freeze()]).await.unwrap();
    });
    eventually("the file is written", async || !sim.machine(1).is_running()).await;
}

/// Fills a broker's log, has `change` rewrite some files, and reads every offset. Gives how many were served.
fn read_back(seed: u64, mut random: Rng, is_chosen: fn(&Path) -> bool, change: fn(&mut Rng, &mut Vec<u8>)) -> usize {
    let story = async move {
        let sim = Sim::new(&[BOTH], &[("log.segment.bytes", "65536"), ("num.shards", "1")]);
        sim.start_all().await;
        sim.create(TOPIC, &[1], &[]).await;
        for offset in 0..RECORDS {
            assert_eq!(produce(1, ALL, &[&value(offset)]).await, Ok(offset));
        }
        if random.bool() {
            sim.stop(1).await;
        }
        sim.machine(1).kill();
        for _ in 0..random.usize(1..4) {
            let (path, mut bytes) = sim.machine(1).disk(|disk| {
                let files = disk.files().into_iter().filter(|(path, _)| is_chosen(path));
                random.choice(files.collect::<Vec<_>>()).map(|(path, bytes)| (path, bytes.to_vec())).unwrap()
            });
            change(&mut random, &mut bytes);
            replace(&sim, path, bytes).await;
        }
        sim.start(1);
        sleep(ms(5000)).await;
        let mut served = 0;
        for offset in 0..RECORDS {
            if let Some(first) = fetch(1, offset).await.unwrap_or_default().first() {
                assert!(*first == value(offset), "offset {offset} holds something else");
                served += 1;
            }
        }
        let _may_be_refused =
            (offset_at(1, 1).await, ringwake_runtime::timeout(ms(1000), produce(1, ALL, &["more"])).await);
        assert!(sim.machine(1).is_running(), "{:?}", sim.node(1).failure.borrow());
        served
    };
    sim::run(seed, story).0
}

#[test]
fn damaged_files_are_never_served() {
    let (served, runs) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    each_seed(0..30, |seed, random| {
        let is_chosen =
            |path: &Path| path.starts_with("/data/partitions") || path.extension().is_some_and(|end| end == "journal");
        served.set(served.get() + read_back(seed, random, is_chosen, damage));
        runs.set(runs.get() + RECORDS as usize);
    });
    assert!(served.get() > runs.get() / 2, "only {served:?} of {runs:?} were served");
}

#[test]
fn a_checkpoint_that_is_wrong_under_a_right_checksum_does_not_stop_the_broker() {
    each_seed(0..30, |seed, random| {
        read_back(
            seed,
            random,
            |path| path.starts_with("/data/partitions") && path.ends_with("checkpoint"),
            |random, bytes| {
                let mut payload = note::intact_copies(bytes)[0].to_vec();
                mutate(random, &mut payload);
                *bytes = note::encode(&Raw(payload)).to_vec();
            },
        );
    });
}
