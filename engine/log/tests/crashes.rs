//! One shard's storage on a simulated disk, crashed at every step of its I/O.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use bytes::Buf;
use ringwake_log::{DataDirectory, Log, ReadError, Store, recover};
use ringwake_runtime::buffer::{self, Counter};
use ringwake_runtime::sim::{self, Machine};
use ringwake_runtime::sleep;
use ringwake_wire::batch::{Batch, BatchBuilder, Entry};
use ringwake_wire::frame::Backing;
use ringwake_wire::{Epoch, NodeId, Offset, PartitionId, TopicId};

const PARTITIONS: usize = 2;

/// An entry whose content follows from its epoch and size.
fn entry(offset: Offset, (epoch, size): Written) -> Entry {
    let mut builder = BatchBuilder::new(size);
    builder.push(0, &[&vec![epoch as u8; size]]);
    // At a known place in its block, as in a socket's buffer.
    let (sent, mut buffer) = (builder.finish(None), buffer::aligned(size + 5000));
    buffer.resize(size % 4096, 0);
    buffer.extend_from_slice(&sent);
    buffer.advance(size % 4096);
    let bytes = buffer.freeze();
    Entry {
        offset,
        epoch: Epoch(epoch),
        batch: Batch::from_producer(bytes.clone(), Backing::of(&bytes), |_, _| {}).unwrap(),
    }
}

/// An entry's epoch and size.
type Written = (i32, usize);

/// What a log must hold after a crash: all of `durable`, and no more than `appended`.
#[derive(Default)]
struct Model {
    appended: Vec<Written>,
    durable: usize,
    epoch: i32,
}

type Models = Rc<RefCell<[Model; PARTITIONS]>>;

async fn open() -> (DataDirectory, Vec<Rc<Log>>) {
    let directory = DataDirectory::open(Path::new("/data"), NodeId(1)).await.unwrap();
    let mut recovered = recover(&directory, 1, 256 << 10).await.unwrap();
    let (store, mut logs) =
        (Store::start(&directory.partitions(), recovered.journals.remove(0), 256 << 10, Counter::default()), vec![]);
    for index in 0..PARTITIONS as i32 {
        let id = PartitionId { topic: TopicId::default(), index };
        let log = match recovered.logs.iter().position(|stored| stored.partition() == id) {
            Some(found) => store.adopt(recovered.logs.remove(found)),
            None => store.create(id, "t").await,
        };
        log.set_segment_bytes(300 << 10);
        logs.push(log);
    }
    (directory, logs)
}

/// Recovers, and checks each log against its model. What was recovered then counts as durable.
async fn open_and_check(models: &Models) -> (DataDirectory, Vec<Rc<Log>>) {
    let (directory, logs) = open().await;
    for (index, log) in logs.iter().enumerate() {
        let mut found = vec![];
        while (found.len() as i64) < log.end().0 {
            found.extend(log.read(Offset(found.len() as i64)..log.end(), 1 << 20).await.unwrap());
        }
        let model = &mut models.borrow_mut()[index];
        assert!((model.durable..=model.appended.len()).contains(&found.len()), "{} of {}", found.len(), model.durable);
        for (found, written) in found.iter().zip(&model.appended) {
            assert!(found.epoch.0 == written.0 && found.batch.body() == entry(found.offset, *written).batch.body());
        }
        model.appended.truncate(found.len());
        (model.durable, model.epoch) = (found.len(), model.epoch + 1);
    }
    (directory, logs)
}

/// Appends small and large entries and truncates, enough to wrap the journal and roll segments.
async fn work(models: Models, seed: u64, steps: usize) {
    let ((_directory, logs), mut random) = (open_and_check(&models).await, fastrand::Rng::with_seed(seed));
    for _ in 0..steps {
        let index = random.usize(..PARTITIONS);
        let log = &logs[index];
        if random.u8(..12) == 0 {
            let kept = (log.end().0 as usize).saturating_sub(random.usize(..6));
            let durable = models.borrow()[index].durable;
            models.borrow_mut()[index].durable = durable.min(kept);
            log.truncate(Offset(kept as i64)).await;
            let model = &mut models.borrow_mut()[index];
            model.appended.truncate(kept);
            model.epoch += 1;
        }
        for _ in 0..random.usize(1..4) {
            let model = &mut models.borrow_mut()[index];
            let written =
                (model.epoch, if random.u8(..12) == 0 { random.usize(66_000..90_000) } else { random.usize(..5000) });
            model.appended.push(written);
            log.append(entry(log.end(), written));
        }
        if random.bool() {
            log.wait_durable(log.end()).await;
        }
        models.borrow_mut().iter_mut().zip(&logs).for_each(|(model, log)| model.durable = log.durable_end().0 as usize);
    }
}

async fn run_on(machine: Machine, process: impl Future<Output = ()> + 'static) {
    machine.start(process);
    while machine.is_running() {
        sleep(Duration::from_millis(5)).await;
    }
}

#[test]
fn rule_20_a_power_cut_at_any_step_loses_nothing_durable_and_undoes_no_truncation() {
    for step in 0.. {
        let story = async move {
            let (machine, models) = (Machine::new("broker"), Models::default());
            machine.cut_power_after_disk_steps(Some(step));
            run_on(machine, work(models.clone(), 1, 250)).await;
            let was_cut = machine.disk_steps() > step;
            // Recovery is cut too, and so is the work after it.
            for steps in [step % 23, step % 97] {
                machine.cut_power_after_disk_steps(Some(steps + 20));
                run_on(machine, work(models.clone(), step, 10)).await;
            }
            machine.cut_power_after_disk_steps(None);
            run_on(machine, work(models, 0, 0)).await;
            was_cut
        };
        if !sim::run(step, story).0 {
            assert!(step > 300, "the work took only {step} steps");
            break;
        }
    }
}

#[test]
fn rule_20_a_tail_recovered_after_a_kill_is_flushed_before_it_counts() {
    for seed in 0..300 {
        sim::run(seed, async move {
            let (machine, models) = (Machine::new("broker"), Models::default());
            machine.start(work(models.clone(), seed, 500));
            sleep(Duration::from_micros(30_000 + seed * 131)).await;
            machine.kill();
            for _ in 0..2 {
                run_on(machine, work(models.clone(), 0, 0)).await;
                machine.cut_power();
            }
        });
    }
}

/// Runs `first` on a fresh disk, then `between` with the power off, then `second`.
fn across_a_power_cut(
    first: impl AsyncFnOnce(&Rc<Log>) + 'static,
    between: fn(Machine),
    second: impl AsyncFnOnce(&Rc<Log>) + 'static,
) {
    sim::run(0, async move {
        let machine = Machine::new("broker");
        run_on(machine, async { first(&open().await.1[0]).await }).await;
        machine.cut_power();
        between(machine);
        run_on(machine, async { second(&open().await.1[0]).await }).await;
    });
}

async fn append_three(log: &Rc<Log>, size: usize) {
    for epoch in [1, 2, 3] {
        log.append(entry(log.end(), (epoch, size)));
        log.wait_durable(log.end()).await;
    }
    log.raise_high_watermark(Offset(2));
    sleep(Duration::from_millis(200)).await;
}

#[test]
fn rule_05_a_truncation_waits_for_a_write_in_flight() {
    for delay_us in (0..4000).step_by(100) {
        let replace = async move |log: &Rc<Log>| {
            log.append(entry(Offset(0), (1, 80_000)));
            sleep(Duration::from_micros(delay_us)).await;
            log.truncate(Offset(0)).await;
            log.append(entry(Offset(0), (2, 10)));
            sleep(Duration::from_millis(100)).await;
        };
        across_a_power_cut(
            replace,
            |_| {},
            async |log| assert_eq!((log.end(), log.log_end().epoch), (Offset(1), Epoch(2))),
        );
    }
}

#[test]
fn rule_10_the_high_watermark_rides_along_in_the_journal() {
    across_a_power_cut(
        async |log| append_three(log, 10).await,
        |_| {},
        async |log| assert_eq!(log.high_watermark(), Offset(2)),
    );
}

#[test]
fn rule_22_a_reused_journal_shows_nothing_of_its_last_use() {
    // The partition's files go back to how they were made, so only a stale round could bring the entries back.
    sim::run(0, async {
        let machine = Machine::new("broker");
        run_on(machine, async { append_three(&open().await.1[0], 10).await }).await;
        let checkpoint = Path::new("/data/partitions/t-0.00000000000000000000000000000000/checkpoint");
        let empty = machine.disk(|disk| disk.files().iter().find(|(path, _)| path == checkpoint).unwrap().1.to_vec());
        run_on(machine, async { assert_eq!(open().await.1[0].end(), Offset(3)) }).await;
        let segments: Vec<_> = machine.disk(|disk| disk.files().into_iter().map(|(path, _)| path).collect());
        segments
            .iter()
            .filter(|path| path.extension().is_some_and(|end| end == "log"))
            .for_each(|path| machine.disk(|disk| disk.remove(path)));
        let reopen = async move {
            let mut blocks = buffer::aligned(empty.len());
            blocks.extend_from_slice(&empty);
            ringwake_log::note::replace(checkpoint, blocks.freeze()).await.unwrap();
            assert_eq!(open().await.1[0].end(), Offset(0));
        };
        run_on(machine, reopen).await;
    });
}

#[test]
fn rule_23_damage_below_the_durable_point_is_no_torn_tail() {
    fn damage_the_second(machine: Machine) {
        machine.disk(|disk| {
            let find = |(path, bytes): (_, &[u8])| Some((path, bytes.windows(9).position(|window| window == [2; 9])?));
            let (path, byte) = disk.files().into_iter().find_map(find).unwrap();
            disk.flip_bit(&path, byte * 8);
        });
    }
    // In the journal, and in a segment's unchecked tail.
    for size in [10, 20_000] {
        across_a_power_cut(
            async move |log| append_three(log, size).await,
            damage_the_second,
            async move |log| {
                assert_eq!((log.end(), log.history().epochs.epoch_at(Offset(1))), (Offset(3), Epoch(2)));
                let error = log.read(Offset(1)..Offset(3), 1 << 20).await.unwrap_err();
                assert_eq!(
                    (&error, error.to_string().as_str()),
                    (&ReadError::Damaged(Offset(1)..Offset(2)), "offsets 1 to 1 are damaged on disk")
                );
                assert!(!log.repair(&[entry(Offset(1), (1, size))]).await, "another epoch's entry was taken");
                assert!(log.repair(&[entry(Offset(1), (2, size))]).await);
                assert_eq!(log.read(Offset(1)..Offset(3), 1).await.unwrap()[0].epoch, Epoch(2));
            },
        );
    }
}

#[test]
fn an_idle_log_holds_no_spare_space_and_recovers_without_reading_its_segments() {
    let steps_to_recover = |entries| {
        let story = async move {
            let machine = Machine::new("broker");
            let fill = async move {
                let (_directory, logs) = open().await;
                logs[0].set_segment_bytes(u64::MAX);
                (0..entries).for_each(|offset| logs[0].append(entry(Offset(offset), (1, 60_000))));
                sleep(Duration::from_secs(15)).await;
            };
            run_on(machine, fill).await;
            let stored = machine.disk(|disk| {
                disk.files()
                    .iter()
                    .filter(|(path, _)| path.extension().is_some_and(|end| end == "log"))
                    .map(|(_, bytes)| bytes.len())
                    .sum::<usize>()
            });
            assert!(stored < entries as usize * 61_000 + 4096, "{stored}");
            let before = machine.disk_steps();
            run_on(machine, async { drop(open().await) }).await;
            machine.disk_steps() - before
        };
        sim::run(0, story).0
    };
    assert_eq!(steps_to_recover(1), steps_to_recover(300));
}
