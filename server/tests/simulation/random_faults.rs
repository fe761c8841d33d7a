//! Clusters of random shapes under random faults, with the loss checker as their client.

use std::cell::Cell;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join4;
use ringwake_bench::Acks;
use ringwake_bench::checker::{Checker, Cleanup, Workload};
use ringwake_runtime::sim::{Machine, WriteFault};
use ringwake_runtime::{now, random, sim, sleep, timeout};
use ringwake_wire::client::{self, TopicSpec};

use crate::cluster::{BOTH, PATIENCE, Sim, TOPIC, eventually, ms, owned};
use crate::events;
use crate::events::Counts;
use crate::members::{Protocol, SHORT_SESSIONS, Team, await_even_shares};
use crate::moves::{is_at_rest, reassign};
use crate::reads::{RACK_AWARE, RACKS};

const CI_SEEDS: Range<u64> = 0..150;
const FAULTY_TIME: Duration = Duration::from_secs(12);
const SCRUB_INTERVAL_MS: u64 = 4000;
const RETENTION_MS: u64 = 6000;
const GROUPS_TOPIC: &str = "__consumer_offsets";
const TRANSACTIONS_TOPIC: &str = "__transaction_state";
const SHAPES: &[&[&str]] = &[
    &[BOTH, BOTH, BOTH],
    &[BOTH, BOTH, BOTH],
    &[BOTH, BOTH, BOTH, "broker", "broker"],
    &[BOTH, BOTH, BOTH, "broker"],
    &["broker", "broker", "broker", "controller"],
    &[BOTH, "broker", "broker", "controller", "controller"],
];

type Fault<'a> = (&'a str, &'a mut dyn FnMut(&mut Rng));

struct Nemesis<'a> {
    sim: &'a Sim,
    /// The one broker whose disk may lose or damage data: the promises allow for `min.insync.replicas - 1`.
    bad_disk: i32,
    /// The nodes that may end by themselves.
    write_faults: Vec<Cell<bool>>,
    has_damage: Cell<bool>,
}

impl Nemesis<'_> {
    async fn strike_repeatedly(&self) {
        let (mut random, end) = (Rng::with_seed(random()), now() + FAULTY_TIME);
        while now() < end {
            sleep(ms(random.u64(..1500))).await;
            let id = random.choice(self.sim.ids()).unwrap();
            let longest = random.choice([30, 500, 5000]).unwrap();
            let hold = ms(random.u64(..longest));
            if random.u8(..5) == 0 {
                self.harm_disk(&mut random, hold).await
            } else {
                self.strike(&mut random, id, hold).await
            }
        }
    }

    fn announce(fault: &str, id: i32, hold: Duration) {
        tracing::info!(event = format!("fault: {fault}").as_str(), "FAULT {fault} on {id} for {hold:?}");
    }

    async fn strike(&self, random: &mut Rng, id: i32, hold: Duration) {
        let (sim, machine) = (self.sim, self.sim.machine(id));
        let other = random.choice(sim.ids().into_iter().filter(|other| *other != id).collect::<Vec<_>>()).unwrap();
        let faults: [Fault<'_>; 14] = [
            ("kill", &mut |_| machine.kill()),
            ("power cut", &mut |_| machine.cut_power()),
            ("power cut during I/O", &mut |random| machine.cut_power_after_disk_steps(Some(random.u64(..60)))),
            ("power cut everywhere", &mut |_| sim.nodes.iter().for_each(|node| node.machine.cut_power())),
            ("clean stop", &mut |_| {}),
            ("pause", &mut |_| machine.pause()),
            ("isolation", &mut |_| sim.isolate(id)),
            ("isolation, then power cut", &mut |random| {
                sim.isolate(id);
                machine.cut_power_after_disk_steps(Some(random.u64(..20)));
            }),
            ("cut link", &mut |_| sim.cut(id, &[other])),
            ("one-way cut", &mut |_| machine.cut_link_to(sim.machine(other))),
            ("cut from clients", &mut |_| machine.cut_link_to(Machine::current())),
            ("connection resets", &mut |_| machine.reset_connections()),
            ("disk stall", &mut |_| machine.stall_disk(hold)),
            ("disk error", &mut |random| {
                self.write_faults[id as usize - 1].set(true);
                machine.fail_next_write(random.choice([WriteFault::Error, WriteFault::Short]));
            }),
        ];
        let (name, fault) = random.choice(faults).unwrap();
        Self::announce(name, id, hold);
        fault(random);
        if name == "clean stop" {
            timeout(hold + ms(500), sim.stop(id)).await;
        }
        sleep(hold).await;
        machine.resume();
        machine.mend_links();
        self.restart_ended();
    }

    async fn harm_disk(&self, random: &mut Rng, hold: Duration) {
        let (sim, id) = (self.sim, self.bad_disk);
        let machine = sim.machine(id);
        match random.u8(..5) {
            0 => {
                Self::announce("wiped disk", id, hold);
                sim.wipe(id);
            }
            1 => {
                Self::announce("deleted partition", id, hold);
                machine.cut_power();
                if let Some(checkpoint) = random.choice(sim.files(id, "/checkpoint")) {
                    machine.disk(|disk| disk.remove(checkpoint.parent().unwrap()));
                }
            }
            // Raft itself cannot survive a voter that forgets its votes and keeps its name.
            2 if !sim.node(id).config.network.is_voter => {
                Self::announce("old copy of the disk", id, hold);
                let copy = machine.disk(|disk| disk.clone());
                sleep(hold).await;
                machine.cut_power();
                machine.disk(|disk| *disk = copy);
            }
            _ => {
                Self::announce("bit flips", id, hold);
                self.has_damage.set(true);
                if random.bool() {
                    machine.kill();
                }
                self.flip_bits(random);
            }
        }
        sleep(hold).await;
        self.restart_ended();
    }

    /// Only in bytes that hold something, and in one of a small file's two copies.
    fn flip_bits(&self, random: &mut Rng) {
        self.sim.machine(self.bad_disk).disk(|disk| {
            let is_data =
                |path: &Path| path.extension().is_some_and(|extension| extension == "log" || extension == "journal");
            let mut flips = vec![];
            for (path, bytes) in
                disk.files().into_iter().filter(|(path, bytes)| !bytes.is_empty() && !path.ends_with("log"))
            {
                let reach = if is_data(&path) { bytes.len() } else { bytes.len() / 2 };
                let byte = (0..50).map(|_| random.usize(..reach)).find(|byte| bytes[*byte] != 0);
                flips.extend(byte.filter(|_| random.u8(..3) == 0).map(|byte| (path, byte * 8 + random.usize(..8))));
            }
            flips.iter().for_each(|(path, bit)| disk.flip_bit(path, *bit));
        });
    }

    fn restart_ended(&self) {
        for (node, may_fail) in self.sim.nodes.iter().zip(&self.write_faults) {
            if let Some(failure) = node.failure.take() {
                let was_injected =
                    may_fail.get() && ["short write", "os error 5"].iter().any(|cause| failure.contains(cause));
                assert!(was_injected, "node {} ended: {failure}", node.config.node);
            }
            self.sim.start(node.config.node.0);
        }
    }
}

/// Starts, redirects and cancels moves of the topic's partitions and of the internal ones, whatever becomes of each request.
async fn move_replicas(sim: &Sim, partitions: i32) {
    let (mut random, mut brokers) = (Rng::with_seed(random()), sim.brokers());
    let keep_moving = async {
        loop {
            sleep(ms(random.u64(..1500))).await;
            random.shuffle(&mut brokers);
            let (topic, index) = match random.u8(..5) {
                0 => (GROUPS_TOPIC, 0),
                1 => (TRANSACTIONS_TOPIC, random.i32(0..2)),
                _ => (TOPIC, random.i32(0..partitions)),
            };
            let target = (random.u8(..4) > 0).then_some(&brokers[..3]);
            let _any_outcome =
                timeout(ms(1000), reassign(*random.choice(&brokers).unwrap(), topic, index, target)).await;
        }
    };
    timeout(FAULTY_TIME, keep_moving).await;
}

async fn run_cluster() {
    let mut random = Rng::with_seed(random());
    let (lag_time, scrub_interval) = (random.choice(["1500", "10000"]).unwrap(), SCRUB_INTERVAL_MS.to_string());
    let settings = [
        ("replica.lag.time.max.ms", lag_time),
        ("replica.lag.max.messages", "20"),
        ("log.scrub.interval.ms", &scrub_interval),
        ("leader.imbalance.check.interval.seconds", "1"),
        ("transaction.state.log.num.partitions", "2"),
        ("transaction.max.timeout.ms", "3000"),
        ("leader.replication.throttled.rate", random.choice(["200000", "100000000"]).unwrap()),
    ];
    let cleaning = [
        ("log.retention.check.interval.ms", "700"),
        ("log.roll.ms", "900"),
        ("log.cleaner.backoff.ms", "600"),
        ("log.cleaner.min.cleanable.ratio", "0.1"),
        ("log.cleaner.delete.retention.ms", "2000"),
        ("log.cleaner.dedupe.buffer.size", random.choice(["30000", "1000000"]).unwrap()),
    ];
    let settings = [&settings[..], &cleaning, SHORT_SESSIONS, &[RACKS, RACK_AWARE]].concat();
    let sim = Rc::new(Sim::new(random.choice(SHAPES).unwrap(), &settings));
    sim.nodes.iter().for_each(|node| node.machine.set_clock_rate(0.95 + random.f64() / 10.0));
    sim.start_all().await;
    let (is_compacted, expires) = (random.u8(..3) == 0, random.u8(..3) == 0);
    let retention_ms = if expires { RETENTION_MS.to_string() } else { "-1".into() };
    let settings = owned(&[
        ("cleanup.policy", if is_compacted { "compact,delete" } else { "delete" }),
        ("retention.ms", &retention_ms),
    ]);
    let spec = TopicSpec {
        name: TOPIC.into(),
        partitions: random.i32(1..=3),
        replication_factor: 3,
        settings,
        ..TopicSpec::default()
    };
    sim.client.create_topic(&spec).await.unwrap();
    let workload = Workload {
        topic: TOPIC.into(),
        producers: vec![Acks::All, Acks::All, Acks::Leader],
        transactors: vec![client::Protocol::Older, client::Protocol::Newer],
        interval: ms(random.u64(30..120)),
        records_per_batch: random.usize(1..=4),
        message_bytes: random.usize(20..600),
        large_batch_every: Some(60),
        // The brokers' clocks drift from the checker's.
        cleanup: Cleanup { is_compacted, retention: expires.then_some(ms(RETENTION_MS / 2)) },
        rack: random.choice([None, Some("a"), Some("b")]).unwrap().map(String::from),
        commits: true,
    };
    let (team, protocol) =
        (Team::new(&sim.client, "members"), random.choice([Protocol::Classic, Protocol::Consumer]).unwrap());
    let mut members: Vec<_> = [None, None, Some("static")].into_iter().map(|id| team.add(protocol, id)).collect();
    let checker = Checker::start(sim.client.clone(), workload, PATIENCE).await.unwrap();

    let (bad_disk, write_faults) = (random.choice(sim.brokers()).unwrap(), vec![Cell::new(false); sim.nodes.len()]);
    let nemesis = Nemesis { sim: &sim, bad_disk, write_faults, has_damage: Cell::new(false) };
    let replace_a_member = async {
        sleep(FAULTY_TIME.mul_f64(random.f64())).await;
        members[0] = team.add(protocol, None);
    };
    join4(
        nemesis.strike_repeatedly(),
        nemesis.strike_repeatedly(),
        replace_a_member,
        move_replicas(&sim, spec.partitions),
    )
    .await;
    for node in &sim.nodes {
        node.machine.fail_next_write(None);
        node.machine.cut_power_after_disk_steps(None);
    }
    let keep_running = async {
        loop {
            nemesis.restart_ended();
            sleep(ms(200)).await;
        }
    };
    let converge = async {
        let findings = checker.finish(PATIENCE).await.unwrap();
        if nemesis.has_damage.get() {
            sleep(ms(SCRUB_INTERVAL_MS * 2)).await;
        }
        await_even_shares(&Vec::from_iter(&members), spec.partitions as usize).await;
        for id in sim.brokers() {
            eventually("every move has ended", async || is_at_rest(id).await).await;
        }
        sim.await_whole_isrs(TOPIC).await;
        // The old replicas' logs are being removed.
        sleep(ms(500)).await;
        findings
    };
    let findings = ringwake_runtime::sync::race(converge, keep_running).await;
    members.clear();
    let all_replicas = sim.stop_and_compare_replicas().await;
    for (index, end) in findings.ends.iter().enumerate() {
        let of_partition = all_replicas.iter().filter(|(name, _)| name.starts_with(&format!("{TOPIC}-{index}.")));
        let ends: Vec<_> = of_partition.flat_map(|(_, replicas)| replicas).map(|replica| replica.offsets.end).collect();
        assert!(
            ends.iter().all(|own| own >= end) && (ends.len() == 3 || expires),
            "{index} ends at {ends:?}, not {end}"
        );
    }
    if findings.records_from_followers > 0 {
        events::note("follower_reads");
    }
    (0..findings.committed_transactions).for_each(|_| events::note("transaction_commit"));
    (0..findings.aborted_transactions).for_each(|_| events::note("transaction_abort"));
    assert_eq!(events::count("unclean_election") + events::count("refused_truncation"), 0);
    // Only a leader that has been replaced may take a transaction for an orphan, and its marker is then dropped.
    assert!(events::count("orphaned_transaction") <= events::count("truncation"));
}

fn run_seed(seed: u64) -> (u64, Counts) {
    events::take();
    (sim::run(seed, run_cluster()).1, events::take())
}

#[test]
fn the_same_seed_gives_the_same_trace() {
    let (first, again, other) = (run_seed(7), run_seed(7), run_seed(8));
    assert_eq!(first, again);
    assert_ne!(first.0, other.0);
}

#[test]
fn random_faults_lose_nothing() {
    let chosen = std::env::var("RINGWAKE_SEEDS").ok().map(|text| match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().unwrap()..text.parse::<u64>().unwrap() + 1,
    });
    let seeds = chosen.clone().unwrap_or(CI_SEEDS);
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let unclaimed =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < seeds.end);
        // Each on a thread of its own, so that a failure leaves nothing behind for the next.
        let run = |seed| {
            std::thread::Builder::new().name(format!("seed {seed}")).spawn(move || run_seed(seed).1).unwrap().join()
        };
        unclaimed.map(|seed| run(seed).map_err(|_| seed)).collect::<Vec<_>>()
    };
    let outcomes = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect::<Vec<_>>()
    });
    let mut totals = Counts::new();
    outcomes.iter().flatten().flatten().for_each(|(event, count)| *totals.entry(event.clone()).or_default() += count);
    println!("seeds {seeds:?}: {totals:#?}");
    let failed: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed. Replay one with: RINGWAKE_SEEDS={} RINGWAKE_LOG=1 cargo test -p ringwake-server --test \
         simulation random_faults_lose_nothing -- --nocapture",
        failed[0]
    );
    let replication =
        ["election", "controller_election", "truncation", "repair", "isr_shrink", "isr_expand", "reassignment"];
    for event in replication.into_iter().chain([
        "retention",
        "compaction",
        "fresh_start",
        "member_expiry",
        "follower_reads",
        "transaction_abort",
        "transaction_timeout",
    ]) {
        assert!(chosen.is_some() || totals.contains_key(event), "no {event} happened, so that path went untested");
    }
}
