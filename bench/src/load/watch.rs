//! What goes on beside the load: the timeline, the cluster's leaders, and the faults.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::anyhow;
use ringwake_runtime::sync::race;
use ringwake_runtime::{sleep, sleep_until};
use ringwake_wire::client::PartitionInfo;

use super::Stage;
use super::plan::{Harm, Plan};
use super::tally::Tally;
use crate::report::{Mark, MarkKind, Usage};

const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// Each look asks about this many partitions on average, so that a large topic does not load the brokers.
const PARTITIONS_PER_LOOK: usize = 200;

pub struct Watch<'a> {
    pub stage: &'a Stage<'a>,
    pub plan: &'a Plan,
    pub tally: &'a RefCell<Tally>,
    pub marks: RefCell<Vec<Mark>>,
    /// The brokers', when the interval under way began.
    pub usage: Cell<Option<Usage>>,
    /// The faults that have begun and not been undone.
    pub in_force: RefCell<BTreeSet<usize>>,
}

impl Watch<'_> {
    /// Returns only if the run cannot go on.
    pub async fn keep(&self, topic: &str) -> anyhow::Error {
        race(self.keep_timeline(), race(self.watch_leaders(topic), self.strike())).await
    }

    fn mark(&self, kind: MarkKind, text: String) {
        self.stage.host.announce(self.plan, &text);
        self.marks.borrow_mut().push(Mark { second: self.tally.borrow().second(), kind, text, gap_ms: None });
    }

    async fn sleep_until(&self, second: f64) {
        let deadline = self.tally.borrow().instant((self.tally.borrow().zero_us as f64 + second * 1e6).ceil() as u64);
        sleep_until(deadline).await;
    }

    async fn keep_timeline<T>(&self) -> T {
        let length = match self.plan.seconds.unwrap_or(30.0) {
            ..=15.0 => 0.1,
            ..=60.0 => 0.25,
            seconds => (seconds / 3600.0).ceil(),
        };
        loop {
            let second = self.tally.borrow().second();
            self.sleep_until(((second / length).floor() + 1.0) * length).await;
            self.end_interval();
        }
    }

    pub fn end_interval(&self) {
        let (mut interval, usage) = (self.tally.borrow_mut().end_interval(), self.stage.host.usage().1);
        let (from, load) = (interval.from_second, self.plan.load);
        let until = (from + interval.seconds).min(self.plan.seconds.unwrap_or(f64::MAX)).max(from);
        interval.offered = load.has_rate().then(|| load.count_by(until) - load.count_by(from));
        interval.brokers = self.usage.replace(usage).zip(usage).map(|(before, after)| after.since(&before));
        self.stage.host.show(self.plan, &interval);
        if from > -1e-6 || !interval.acknowledgement.is_empty() || !interval.end_to_end.is_empty() {
            self.tally.borrow_mut().timeline.push(interval);
        }
    }

    async fn watch_leaders(&self, topic: &str) -> anyhow::Error {
        let (cluster, mut before) = (self.stage.cluster.fork(), self.stage.cluster.known_partitions(topic));
        loop {
            sleep(LOOK_INTERVAL * before.len().div_ceil(PARTITIONS_PER_LOOK) as u32).await;
            let Ok(after) = cluster.describe(topic).await else { continue };
            let count = |differs: fn(&PartitionInfo, &PartitionInfo) -> bool| {
                before.iter().zip(&after).filter(|(before, after)| differs(before, after)).count()
            };
            let changes = [
                (MarkKind::Leader, count(|before, after| before.epoch != after.epoch), "the leader changed"),
                (MarkKind::IsrShrink, count(|before, after| before.isr.len() > after.isr.len()), "the ISR shrank"),
            ];
            for (kind, count, what) in changes.into_iter().filter(|(_, count, _)| *count > 0) {
                let text = format!("{what} on {count} of {} partitions", after.len());
                if self.plan.needs_calm {
                    return anyhow!("the run is void: {text}");
                }
                self.mark(kind, text);
            }
            before = after;
        }
    }

    async fn strike(&self) -> anyhow::Error {
        let faults = self.plan.faults.iter().enumerate();
        let steps = faults
            .flat_map(|(index, fault)| [(Some(fault.from_second), index, true), (fault.until_second, index, false)]);
        let mut steps: Vec<_> = steps.filter_map(|(second, index, begins)| Some((second?, index, begins))).collect();
        steps.sort_by(|one, other| one.0.total_cmp(&other.0));
        for (second, index, begins) in steps {
            self.sleep_until(second).await;
            let fault = &self.plan.faults[index];
            if let Err(error) = self.stage.host.strike(fault, begins) {
                return error;
            }
            let (kind, done) = match (fault.harm, begins) {
                (Harm::Kill, true) => (MarkKind::Fault, "killed"),
                (Harm::Kill, false) => (MarkKind::Recovery, "restarted"),
                (Harm::Pause, true) => (MarkKind::Fault, "paused"),
                (Harm::Pause, false) => (MarkKind::Recovery, "resumed"),
            };
            _ = if begins {
                self.in_force.borrow_mut().insert(index)
            } else {
                self.in_force.borrow_mut().remove(&index)
            };
            self.mark(kind, format!("broker {} was {done}", fault.broker));
        }
        std::future::pending().await
    }

    /// Brings the brokers back, so that everything can be read.
    pub fn undo_faults(&self) -> anyhow::Result<()> {
        self.in_force.take().into_iter().try_for_each(|index| self.stage.host.strike(&self.plan.faults[index], false))
    }
}
