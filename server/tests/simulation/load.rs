//! The load generator, against clusters whose every delay is known.

use futures_util::future::join;
use kafka_protocol::messages::MetadataRequest;
use ringwake_bench::load::{Fault, Harm, Host, Keys, Load, Plan, Stage};
use ringwake_bench::report::{Interval, MarkKind, Run, Usage};
use ringwake_bench::{Acks, TopicShape, load};
use ringwake_runtime::mesh::Switch;
use ringwake_runtime::sim::Machine;
use ringwake_runtime::sleep;
use ringwake_runtime::sync::race;
use ringwake_wire::compression::Codec;

use crate::cluster::{BOTH, Sim, TOPIC, ms, scenario, scenario_on};
use crate::requests::{THE_TOPIC, call};

struct Simulated<'a>(&'a Sim);

impl Host for Simulated<'_> {
    fn usage(&self) -> (Usage, Option<Usage>) {
        Default::default()
    }

    fn strike(&self, fault: &Fault, begins: bool) -> anyhow::Result<()> {
        let id = fault.broker as i32;
        match (fault.harm, begins) {
            (Harm::Pause, true) => self.0.machine(id).pause(),
            (Harm::Pause, false) => self.0.machine(id).resume(),
            (Harm::Kill, true) => self.0.machine(id).kill(),
            (Harm::Kill, false) => self.0.start(id),
        }
        Ok(())
    }

    fn after_backlog(&self) -> anyhow::Result<()> {
        Ok(())
    }

    fn announce(&self, _: &Plan, _: &str) {}

    fn show(&self, _: &Plan, _: &Interval) {}
}

fn steady() -> Plan {
    Plan { load: Load::Constant { rate: 500.0 }, message_bytes: 100, warm_up_seconds: 1.0, ..Plan::default() }
}

async fn run(sim: &Sim, plan: Plan) -> Run {
    load::run(&Stage { cluster: sim.client.fork(), host: &Simulated(sim), stop: Switch::default() }, &plan)
        .await
        .unwrap()
}

fn fault(harm: Harm, from_second: f64, until_second: f64) -> Vec<Fault> {
    vec![Fault { harm, broker: 1, from_second, until_second: Some(until_second) }]
}

#[test]
fn a_stall_of_known_length_shows_in_the_percentiles() {
    scenario_on(&[BOTH], &[], async |sim| {
        // A tenth of the messages fall due in the stall, and wait from all of it down to none. So few may be
        // outstanding that timing from the send would show it in 0.4% of them.
        let run = run(sim, Plan { faults: fault(Harm::Pause, 4.0, 5.0), outstanding: Some(20), ..steady() }).await;
        assert_eq!((run.sends.acknowledged, &run.failures), (5000, &vec![]));
        for (_, latency) in run.latencies() {
            assert!(
                latency.p50_ms < 20.0
                    && (895.0..990.0).contains(&latency.p99_ms)
                    && (995.0..1090.0).contains(&latency.max_ms),
                "{latency:?}"
            );
        }
        assert!((995.0..1090.0).contains(&run.marks[0].gap_ms.unwrap()), "{:?}", run.marks);
    });
}

#[test]
fn every_kind_of_load_is_delivered_whole() {
    scenario(&[], async |sim| {
        let short = Plan { seconds: Some(2.0), ..steady() };
        let counted =
            Plan { load: Load::Unlimited, seconds: None, count: Some(1000), warm_up_seconds: 0.0, ..steady() };
        let plans = [
            Plan {
                load: Load::Bursts { rate: 500.0, period: 1.0, length: 0.1 },
                producers: 3,
                consumers: 2,
                groups: 2,
                ..short.clone()
            },
            Plan {
                load: Load::Ramp { from: 100.0, to: 900.0, seconds: 2.0 },
                acks: Acks::None,
                idempotent: false,
                ..short.clone()
            },
            Plan {
                keys: Some(Keys { count: 50, skew: 1.0 }),
                compression: Codec::Lz4,
                compressible: 0.5,
                consumers: 0,
                ..short
            },
            Plan { outstanding: Some(1), linger_us: 0, ..counted.clone() },
            counted,
        ];
        for plan in plans {
            let run = run(sim, plan.clone()).await;
            assert_eq!(
                (run.sends.acknowledged, run.findings.unwrap().lost, &run.failures),
                (1000, Some(0), &vec![]),
                "{plan:?}"
            );
            assert!(plan.count.is_some() || (480.0..520.0).contains(&run.messages_per_second), "{plan:?}: {run}");
        }
        let backlog =
            Plan { load: Load::None, backlog_bytes: Some(200_000), seconds: None, warm_up_seconds: 0.0, ..steady() };
        let run = run(sim, backlog).await;
        assert!(run.backlog.is_some() && run.findings.unwrap().read == 2000);
        let everything = call(1, &MetadataRequest::default().with_topics(None)).await.unwrap();
        assert_eq!(everything.topics.len(), 2, "only the scenario's topic and that of the groups may be left");
    });
}

#[test]
fn it_follows_leaders_and_marks_the_change() {
    scenario(&[], async |sim| {
        let run = run(sim, Plan { faults: fault(Harm::Kill, 3.0, 6.0), max_p99_ms: Some(0.001), ..steady() }).await;
        assert_eq!((run.sends.acknowledged, run.failures.len(), run.missed.len()), (5000, 0, 1));
        assert!(run.marks.iter().any(|mark| mark.kind == MarkKind::Leader && (3.0..4.0).contains(&mark.second)));
    });
}

#[test]
fn sends_that_never_finish_are_counted_and_fail_the_run() {
    scenario_on(&[BOTH], &[], async |sim| {
        let plan =
            Plan { faults: fault(Harm::Pause, 8.0, 100.0), outstanding: Some(20), patience_seconds: 3.0, ..steady() };
        let run = run(sim, plan).await;
        assert!(
            (1000..1010).contains(&run.sends.unfinished) && run.sends.acknowledged + run.sends.unfinished == 5000,
            "{:?}",
            run.sends
        );
        assert!(run.marks[0].gap_ms >= Some(4990.0));
        assert!(
            run.acknowledgement.unwrap().max_ms >= 5000.0 && run.failures[0].contains("were not acknowledged in time")
        );
    });
}

#[test]
fn a_cluster_that_loses_records_fails_the_run() {
    scenario(&[("unclean.leader.election.enable", "true")], async |sim| {
        sim.alter(THE_TOPIC, "min.insync.replicas", Some("1")).await;
        let lose = async {
            sleep(ms(3000)).await;
            [2, 3].map(|id| sim.machine(id)).into_iter().for_each(Machine::kill);
            sleep(ms(2000)).await;
            sim.machine(1).kill();
            sim.start(2);
        };
        let (run, ()) =
            join(run(sim, Plan { topic: Some(TOPIC.into()), idempotent: false, consumers: 0, ..steady() }), lose).await;
        assert!(
            (900..1100).contains(&run.findings.unwrap().lost.unwrap()) && run.failures[0].contains("were lost"),
            "{:?}",
            run.findings
        );
    });
}

#[test]
fn a_search_closes_in_on_the_rate_that_the_bound_allows() {
    scenario_on(&[BOTH], &[], async |sim| {
        // One message at a time, so the broker's round trip sets the limit.
        let shape = TopicShape { partitions: 1, ..TopicShape::default() };
        let plan =
            Plan { shape, outstanding: Some(1), linger_us: 0, seconds: Some(1.0), warm_up_seconds: 0.1, ..steady() };
        let limit = run(sim, Plan { load: Load::Unlimited, ..plan.clone() }).await.messages_per_second;
        let stage = Stage { cluster: sim.client.fork(), host: &Simulated(sim), stop: Switch::default() };
        let (runs, search) = load::search(&stage, &Plan { max_p99_ms: Some(50.0), ..plan }).await.unwrap();
        let found = runs[search.best().unwrap()].messages_per_second;
        assert!((0.7 * limit..1.1 * limit).contains(&found), "{found} of {limit}");
    });
}

#[test]
fn a_flood_that_needs_no_commit_is_slowed_to_the_followers_pace() {
    // Above the 40 that the producers keep in flight, which no slowing can take back.
    scenario(&[("replica.lag.max.messages", "60")], async |sim| {
        let slow_disks = async {
            loop {
                [2, 3].into_iter().for_each(|id| sim.machine(id).stall_disk(ms(149)));
                sleep(ms(150)).await;
            }
        };
        let flood = Plan {
            topic: Some(TOPIC.into()),
            load: Load::Unlimited,
            acks: Acks::Leader,
            idempotent: false,
            seconds: Some(5.0),
            ..steady()
        };
        let run = race(run(sim, Plan { message_bytes: 20_000, producers: 8, consumers: 0, ..flood }), slow_disks).await;
        assert!(run.marks.is_empty() && run.failures.is_empty(), "{run}");
    });
}
