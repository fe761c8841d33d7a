//! One run on one topic: a backlog if there is one, the warm-up, the measurement, and reading everything back.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::join;
use ringwake_runtime::sync::{Event, race};
use ringwake_runtime::{now, random, sleep, timeout, timeout_at, wall_clock_ms};
use ringwake_wire::Offset;
use ringwake_wire::client::{Cluster, Group, LATEST, Owner, Settings};

use super::generator::Generator;
use super::plan::Plan;
use super::readers::Readers;
use super::schedule::{Load, Schedule};
use super::tally::Tally;
use super::watch::Watch;
use super::{Stage, verdict};
use crate::producer::Acks;
use crate::report::{Backlog, Generation, Latency, Run, Usage};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After an interruption, in place of the plan's patience.
const HASTE: Duration = Duration::from_secs(3);
/// Headers, padding and preallocation take less than this share of the messages' size.
const DISK_OVERHEAD: f64 = 0.15;

/// Totals at one moment.
#[derive(Clone, Copy)]
struct Totals {
    second: f64,
    acknowledged: u64,
    transactions: u64,
    generator: Usage,
    brokers: Option<Usage>,
}

struct Trial<'a> {
    stage: &'a Stage<'a>,
    plan: &'a Plan,
    topic: &'a str,
    tally: Rc<RefCell<Tally>>,
    patience: Duration,
    replicas: usize,
    /// Whether retention keeps the topic's size down.
    is_bounded: bool,
    ended_early: Cell<Option<&'static str>>,
}

pub async fn measure(stage: &Stage<'_>, plan: &Plan, topic: &str) -> anyhow::Result<Run> {
    let (cluster, patience) = (&stage.cluster, Duration::from_secs_f64(plan.patience_seconds));
    let partitions = cluster.known_partitions(topic);
    // Not every broker or user can describe settings.
    let settings = cluster.settings(Owner::Topic(topic)).await.unwrap_or_default();
    let limit = |name: &str| settings.get(name).and_then(|setting| setting.value.parse::<u64>().ok());
    let (is_bounded, mut tally) = (limit("retention.bytes").is_some(), Tally::new(plan, partitions.len()));
    tally.may_expire = is_bounded || plan.topic.is_some() || plan.shape.settings.contains_key("retention.ms");
    let (tally, replicas) = (Rc::new(RefCell::new(tally)), partitions[0].replicas.len());
    let trial = Trial { stage, plan, topic, tally, patience, replicas, is_bounded, ended_early: Cell::new(None) };

    let name = format!("ringwake-bench-{:016x}", random());
    let groups: Vec<_> =
        (0..plan.groups).map(|number| Rc::new(Group::new(cluster, &format!("{name}-{number}")))).collect();
    let outcome = trial.run(&groups, &settings).await;
    for group in &groups {
        let _it_may_never_have_committed = group.delete().await;
    }
    outcome
}

impl Trial<'_> {
    async fn run(&self, groups: &[Rc<Group>], settings: &Settings) -> anyhow::Result<Run> {
        let Self { stage, plan, topic, tally, .. } = self;
        let starts = self.ends().await?;
        for group in groups {
            Cluster::retry(self.patience, async || group.offsets().await).await.context("no group coordinator")?;
        }
        let mut generator =
            Generator::start(&stage.cluster, topic, plan, tally).await.context("cannot start a producer")?;
        let backlog_ends = self.write_backlog(&mut generator, &starts).await?;
        let start_readers = || Readers::start(&stage.cluster, topic, &starts, plan, groups, tally);
        let readers = OnceCell::new();
        if plan.consumers > 0 && backlog_ends.is_none() {
            readers.get_or_init(start_readers);
        }

        stage.host.announce(plan, "measuring");
        let (warm_up, started_ms) = (plan.warm_up_seconds, wall_clock_ms() + (plan.warm_up_seconds * 1e3) as i64);
        let zero_us = tally.borrow().now_us() + (warm_up * 1e6) as u64;
        tally.borrow_mut().zero_us = zero_us;
        tally.borrow_mut().end_interval();
        let (end, count) = (plan.seconds.unwrap_or(f64::MAX), plan.count.unwrap_or(u64::MAX));
        let schedule = RefCell::new(Schedule::new(plan.load, -warm_up, end, count));
        let (marks, in_force, usage) = (RefCell::default(), RefCell::default(), stage.host.usage().1.into());
        let watch = Watch { stage, plan, tally, marks, usage, in_force };

        let (span, backlog, is_done, done) = (Cell::new(None), Cell::new(None), Cell::new(false), Event::default());
        let produce = async {
            generator.follow(&schedule, zero_us).await;
            is_done.set(true);
            done.notify();
            std::future::pending().await
        };
        let drain = async {
            let Some(ends) = &backlog_ends else { return std::future::pending().await };
            let read = readers.get_or_init(start_readers).read_to(ends, self.patience).await;
            let bytes = ends.iter().zip(&starts).map(|(end, start)| (*end - *start) as f64).sum::<f64>()
                * plan.message_bytes as f64;
            let seconds = tally.borrow().second();
            backlog.set(read.is_ok().then_some(Backlog { seconds, megabytes_per_second: bytes / seconds / 1e6 }));
        };
        let conduct = async {
            let counted_out = done.wait_until(|| is_done.get() && schedule.borrow().is_counted_out());
            span.set(self.measure_span(race(counted_out, drain)).await);
            schedule.borrow_mut().end_by(tally.borrow().second());
            self.patiently(self.poll_until(|| {
                is_done.get()
                    || self.is_broken()
                    || tally.borrow().outstanding == 0 && schedule.borrow().peek().is_none()
            }))
            .await;
            Ok(())
        };
        race(race(conduct, produce), async { Err(watch.keep(topic).await) }).await?;
        generator.abandon(&mut schedule.borrow_mut());
        watch.undo_faults()?;
        if readers.get().is_none() {
            watch.end_interval();
            stage.host.announce(plan, "reading everything back");
        }
        let is_live = readers.get().is_some();
        let reading = readers.get_or_init(start_readers).read_all(&stage.cluster, topic, tally, self.patience);
        let read = race(async { Some(reading.await) }, self.out_of_haste()).await;
        if is_live {
            watch.end_interval();
        }
        drop(readers);

        let ended =
            || format!("nothing was measured: {} during the warm-up", self.ended_early.get().unwrap_or("it ended"));
        let failure = tally.borrow().first_failure.clone();
        let is_in_vain = failure.is_some() && tally.borrow().sends.acknowledged == 0;
        let (first, last, committed) = span
            .take()
            .filter(|_| !is_in_vain)
            .with_context(|| failure.map_or_else(ended, |refusal| format!("a send failed: {refusal}")))?;
        let mut run = self.summarise(first, last, committed, is_live);
        (run.started_ms, run.marks, run.backlog) = (started_ms, watch.marks.take(), backlog.get());
        run.topic_settings = settings
            .iter()
            .filter(|(_, setting)| !setting.is_default)
            .map(|(name, setting)| (name.clone(), setting.value.clone()))
            .collect();
        let is_compacted = settings.get("cleanup.policy").is_some_and(|policy| policy.value.contains("compact"));
        verdict::judge(&mut run, &tally.borrow(), read, is_compacted);
        Ok(run)
    }

    async fn ends(&self) -> anyhow::Result<Vec<Offset>> {
        let cluster = &self.stage.cluster;
        Ok(Cluster::retry(self.patience, async || cluster.offsets_at(self.topic, LATEST).await).await?)
    }

    /// Gives where it ends.
    async fn write_backlog(&self, generator: &mut Generator, starts: &[Offset]) -> anyhow::Result<Option<Vec<Offset>>> {
        let Some(bytes) = self.plan.backlog_bytes else { return Ok(None) };
        let count = bytes.div_ceil(self.plan.message_bytes as u64);
        ensure!(!self.is_over_disk_limit(count), "the backlog's replicas would pass the disk limit");
        self.stage.host.announce(self.plan, "writing the backlog");
        let schedule = RefCell::new(Schedule::new(Load::Unlimited, 0.0, f64::MAX, count));
        race(generator.follow(&schedule, 0), self.poll_until(|| self.stage.stop.is_set() || self.is_broken())).await;
        ensure!(!self.stage.stop.is_set(), "interrupted while writing the backlog");
        self.tally.borrow().first_failure.clone().map_or(Ok(()), Err).context("cannot write the backlog")?;
        // With `acks=0` or `1`, the last of it has yet to be committed.
        let deadline = now() + self.patience;
        loop {
            let ends = self.ends().await?;
            if ends.iter().zip(starts).map(|(end, start)| *end - *start).sum::<i64>() >= count as i64 {
                self.stage.host.after_backlog()?;
                return Ok(Some(ends));
            }
            ensure!(now() < deadline, "not all of the backlog was committed");
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits out the warm-up and the measurement. Gives the totals at each end, and for `acks=0` and `1`, which can
    /// run ahead of the replicas, how many messages were committed between them.
    async fn measure_span(&self, finished: impl Future<Output = ()>) -> Option<(Totals, Totals, Option<u64>)> {
        let (plan, tally) = (self.plan, &self.tally);
        let at = |second: f64| tally.borrow().instant(tally.borrow().zero_us + (second * 1e6) as u64);
        if timeout_at(at(0.0), self.poll_until(|| self.must_end())).await.is_some() {
            return None;
        }
        let committed = async || match plan.acks == Acks::All || plan.topic.is_some() {
            true => None,
            false => self
                .stage
                .cluster
                .offsets_at(self.topic, LATEST)
                .await
                .ok()
                .map(|ends| ends.iter().map(|end| end.0 as u64).sum::<u64>()),
        };
        let first = self.totals();
        let measuring = async {
            let ending = race(self.poll_until(|| self.must_end()), finished);
            match plan.seconds {
                Some(seconds) => drop(timeout_at(at(seconds), ending).await),
                None => ending.await,
            }
            self.totals()
        };
        let (before, last) = join(committed(), measuring).await;
        Some((first, last, before.zip(committed().await).map(|(before, after)| after.saturating_sub(before))))
    }

    fn totals(&self) -> Totals {
        let (tally, (generator, brokers)) = (self.tally.borrow(), self.stage.host.usage());
        Totals {
            second: tally.second(),
            acknowledged: tally.acknowledged_in_all,
            transactions: tally.transactions,
            generator,
            brokers,
        }
    }

    /// After a refusal, an idempotent producer's later batches are all out of order.
    fn is_broken(&self) -> bool {
        self.plan.idempotent && self.tally.borrow().first_failure.is_some()
    }

    fn is_over_disk_limit(&self, messages: u64) -> bool {
        let bytes = messages as f64 * (self.plan.message_bytes * self.replicas) as f64 * (1.0 + DISK_OVERHEAD);
        !self.is_bounded && self.plan.disk_limit_bytes.is_some_and(|limit| bytes >= limit as f64)
    }

    fn must_end(&self) -> bool {
        let causes = [
            (self.stage.stop.is_set(), "it was interrupted"),
            (self.is_over_disk_limit(self.tally.borrow().generated), "it reached the disk limit"),
            (self.is_broken(), "a send failed"),
        ];
        self.ended_early.set(causes.into_iter().find(|(is_so, _)| *is_so).map(|(_, cause)| cause));
        self.ended_early.get().is_some()
    }

    async fn poll_until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn out_of_haste<T>(&self) -> Option<T> {
        self.poll_until(|| self.stage.stop.is_set()).await;
        sleep(HASTE).await;
        None
    }

    async fn patiently(&self, work: impl Future<Output = ()>) {
        race(timeout(self.patience, work), self.out_of_haste()).await;
    }

    fn summarise(&self, first: Totals, last: Totals, committed: Option<u64>, is_live: bool) -> Run {
        let (plan, tally) = (self.plan, &mut *self.tally.borrow_mut());
        let (seconds, timeline) = ((last.second - first.second).max(1e-6), std::mem::take(&mut tally.timeline));
        let delivered = (last.acknowledged - first.acknowledged).min(committed.unwrap_or(u64::MAX));
        let messages_per_second = delivered as f64 / seconds;
        let acknowledgement = Latency::of(timeline.iter().map(|interval| &interval.acknowledgement));
        let most_memory =
            timeline.iter().filter_map(|interval| interval.brokers).map(|usage| usage.resident_bytes).max();
        let brokers = first.brokers.zip(last.brokers).map(|(first, last)| last.since(&first));
        let mut plan = plan.clone();
        (plan.shape.partitions, plan.shape.replication_factor) = (tally.partitions, Some(self.replicas));
        Run {
            label: plan.label.clone(),
            seconds,
            ended_early: self.ended_early.get().map(String::from),
            offered_per_second: plan
                .load
                .has_rate()
                .then(|| (plan.load.count_by(last.second) - plan.load.count_by(first.second)) / seconds),
            messages_per_second,
            megabytes_per_second: messages_per_second * plan.message_bytes as f64 / 1e6,
            transactions_per_second: plan
                .transaction_messages
                .map(|_| (last.transactions - first.transactions) as f64 / seconds),
            sends: tally.sends,
            acknowledgement: acknowledgement.filter(|_| plan.acks != Acks::None),
            end_to_end: Latency::of(timeline.iter().map(|interval| &interval.end_to_end))
                .filter(|_| is_live && plan.backlog_bytes.is_none()),
            generator: Some(Generation {
                cores: last.generator.since(&first.generator).cpu_seconds / seconds,
                late_p99_ms: tally.lateness.p99_ms().unwrap_or(0.0),
                was_the_limit: false,
            }),
            brokers: brokers
                .map(|usage| Usage { resident_bytes: most_memory.unwrap_or(usage.resident_bytes), ..usage }),
            plan: Some(plan),
            timeline,
            ..Run::default()
        }
    }
}
