//! Retention, compaction and starting afresh on a simulated disk, crashed at every step of their I/O.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use ringwake_log::{Compaction, DataDirectory, Log, Store, recover};
use ringwake_replica::History;
use ringwake_runtime::buffer::Counter;
use ringwake_runtime::sim::Machine;
use ringwake_runtime::{sim, sleep};
use ringwake_wire::batch::{BatchBuilder, Entry};
use ringwake_wire::{Epoch, NodeId, Offset, PartitionId, TopicId};

const RULES: Compaction = Compaction { min_lag_ms: 0, max_lag_ms: i64::MAX, dirty_ratio: 0.0, tombstone_ms: 0 };
const KEYS: u8 = 12;
/// Room for a few keys, so that a compaction takes several passes.
const KEY_BYTES: usize = 400;

/// A record's key, and its value's size unless it is a tombstone. Its offset gives the value's content.
type Written = (u8, Option<usize>);

#[derive(Default)]
struct Model {
    /// From offset 0.
    appended: Vec<Written>,
    durable_end: Offset,
    /// The start is one of these, or between them.
    durable_start: Offset,
    asked_start: Offset,
}

fn last_values(records: impl Iterator<Item = (i64, Written)>) -> BTreeMap<u8, i64> {
    let last: BTreeMap<_, _> = records.map(|(offset, (key, size))| (key, size.and(Some(offset)))).collect();
    last.into_iter().filter_map(|(key, offset)| Some((key, offset?))).collect()
}

async fn open_and_check(model: &RefCell<Model>) -> (DataDirectory, Rc<Log>) {
    let directory = DataDirectory::open(Path::new("/data"), NodeId(1)).await.unwrap();
    let mut recovered = recover(&directory, 1, 256 << 10).await.unwrap();
    let store = Store::start(&directory.partitions(), recovered.journals.remove(0), 64 << 10, Counter::default());
    let log = match recovered.logs.pop() {
        Some(stored) => store.adopt(stored),
        None => store.create(PartitionId { topic: TopicId::default(), index: 0 }, "t").await,
    };
    log.set_segment_bytes(30_000);
    let mut found = vec![];
    let collect = |entry: &Entry| {
        let walked = entry.batch.for_each_record(|record, _| {
            let offset = entry.offset.0 + record.offset_delta;
            assert!(record.value.into_iter().flatten().all(|byte| *byte == offset as u8));
            found.extend(
                (offset >= log.start().0).then(|| (offset, (record.key.unwrap()[0], record.value.map(<[u8]>::len)))),
            );
        });
        walked.is_ok()
    };
    log.visit(log.start()..log.end(), collect).await.unwrap();

    let model = &mut *model.borrow_mut();
    assert!(log.end() >= model.durable_end && (model.durable_start..=model.asked_start).contains(&log.start()));
    assert!(found.iter().all(|(offset, written)| model.appended[*offset as usize] == *written));
    model.appended.truncate(log.end().0 as usize);
    let expected = (0..).zip(model.appended.iter().copied()).skip(log.start().0 as usize);
    assert_eq!(last_values(found.into_iter()), last_values(expected));
    (model.durable_end, model.durable_start, model.asked_start) = (log.end(), log.start(), log.start());
    (directory, log)
}

async fn work(model: Rc<RefCell<Model>>, seed: u64, steps: usize) {
    let ((_directory, log), mut random) = (open_and_check(&model).await, fastrand::Rng::with_seed(seed));
    for _ in 0..steps {
        let mut batch = BatchBuilder::new(0);
        for offset in (log.end().0..).take(random.usize(1..4)) {
            let (key, size) = (random.u8(..KEYS), (random.u8(..5) > 0).then(|| random.usize(..4000)));
            let value = vec![offset as u8; size.unwrap_or(0)];
            batch.push_keyed(0, Some(&[key]), size.and(Some(&[&value[..]])));
            model.borrow_mut().appended.push((key, size));
        }
        log.append(Entry { offset: log.end(), epoch: Epoch(0), batch: batch.into_batch() });
        log.wait_durable(log.end()).await;
        log.raise_high_watermark(log.end());
        model.borrow_mut().durable_end = log.end();
        match random.u8(..40) {
            0..4 => {
                log.note_compacted_everywhere(log.bounds().compacted);
                log.compact(log.end(), &RULES, KEY_BYTES).await;
                assert_eq!(log.bounds().compacted, log.end());
            }
            4..7 => {
                let start = log.start() + random.i64(0..=(log.end() - log.start()) / 2);
                model.borrow_mut().asked_start = start;
                log.raise_start(start);
            }
            7 => {
                let first = log.end() + 5;
                model.borrow_mut().appended.extend([(0, None); 5]);
                model.borrow_mut().asked_start = first;
                log.start_afresh(first, &History::default()).await;
            }
            _ => {}
        }
        model.borrow_mut().durable_start = log.durable_bounds().start;
    }
    log.settle().await;
    sleep(Duration::from_millis(100)).await;
}

async fn run_on(machine: Machine, process: impl Future<Output = ()> + 'static) {
    machine.start(process);
    while machine.is_running() {
        sleep(Duration::from_millis(5)).await;
    }
}

#[test]
fn rule_20_a_power_cut_at_any_step_of_a_cleanup_keeps_each_keys_last_value() {
    for step in 0.. {
        let story = async move {
            let (machine, model) = (Machine::new("broker"), Rc::<RefCell<Model>>::default());
            machine.cut_power_after_disk_steps(Some(step));
            run_on(machine, work(model.clone(), 3, 70)).await;
            let was_cut = machine.disk_steps() > step;
            machine.cut_power_after_disk_steps(Some(step % 61 + 20));
            run_on(machine, work(model.clone(), step, 15)).await;
            machine.cut_power_after_disk_steps(None);
            run_on(machine, work(model, 0, 0)).await;
            was_cut
        };
        if !sim::run(step, story).0 {
            assert!(step > 400, "the work took only {step} steps");
            break;
        }
    }
}

#[test]
fn what_is_compacted_or_expired_leaves_the_disk() {
    sim::run(0, async {
        let machine = Machine::new("broker");
        run_on(machine, work(Rc::default(), 1, 2000)).await;
        let in_the_partition = |(path, _): &(PathBuf, &[u8])| path.starts_with("/data/partitions");
        let bytes: usize =
            machine.disk(|disk| disk.files().into_iter().filter(in_the_partition).map(|(_, bytes)| bytes.len()).sum());
        assert!(bytes < 300_000, "{bytes} of about 6 MB are left");
    });
}
