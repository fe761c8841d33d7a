//! A shard's background work: the leaders' clock, requests to the controller, producer expiry and the scrub.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ringwake_controller::decide::awaited_leader;
use ringwake_controller::protocol::ChangeIsrs;
use ringwake_controller::settings::PRODUCER_EXPIRY;
use ringwake_runtime::{Task, now, random, sleep, spawn, wall_clock_ms};
use ringwake_wire::{ErrorCode, Offset, Refusal};

use super::append::{Waiter, out_of_space};
use super::{Partition, Phase, Shard};

const TICK: Duration = Duration::from_millis(100);
/// A tick this late means that the shard itself stood still.
const OWN_PAUSE: Duration = Duration::from_secs(1);
const PROPOSAL_TIMEOUT: Duration = Duration::from_secs(1);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
const SCRUB_BYTES_PER_SECOND: f64 = (16 << 20) as f64;

impl Shard {
    pub(super) fn start_upkeep(self: &Rc<Self>) -> [Task; 8] {
        [
            spawn(self.clone().keep_time()),
            spawn(self.clone().send_proposals()),
            spawn(self.clone().expire_producers()),
            spawn(self.clone().scrub()),
            spawn(self.clone().enforce_retention()),
            spawn(self.clone().keep_compacting()),
            spawn(self.clone().enlist_appends()),
            spawn(self.clone().abort_orphans()),
        ]
    }

    async fn keep_time(self: Rc<Self>) {
        loop {
            self.upkeep_needed.wait_until(|| !self.restless.borrow().is_empty()).await;
            let began = now();
            sleep(TICK).await;
            let stood_still = now() > began + OWN_PAUSE || self.disk_is_stalled(OWN_PAUSE);
            for partition in self.restless.take().into_iter().filter_map(|id| self.partition(id)) {
                if self.tick(&partition, stood_still, now()) {
                    self.stir(&partition);
                }
                self.unpark(partition.id);
            }
        }
    }

    /// Returns whether the partition needs another tick.
    fn tick(&self, partition: &Partition, stood_still: bool, now: Instant) -> bool {
        let (image, end) = (self.image(), partition.log.end());
        let may_hand_over = now < self.lease.get() && self.phase.get() == Phase::Serving;
        let successor = image.partition(partition.id).and_then(|(topic, state)| {
            let preferred = Some(state.replicas[0]).filter(|node| *node != self.config.node);
            awaited_leader(&image, topic, state)
                .zip(Some(Duration::ZERO))
                .or(preferred.zip(self.config.rebalance_after))
        });
        let restless = self.lead(partition, |leading| {
            leading.is_restless = false;
            if stood_still {
                leading.rules.excuse_followers(now);
            }
            leading.rules.check_lag(end, self.config.lag_limits, now);
            for subscription in &leading.subscriptions {
                subscription.tick(&mut leading.rules, &image);
            }
            if self.store.is_short_of_space() {
                let unflushed = |waiter: &Waiter| waiter.end > partition.log.durable_end();
                leading.give_up_on_commit(unflushed, &out_of_space());
                leading.awaiting_flush.drain(..).for_each(|waiter| waiter.fail(out_of_space()));
            }
            let committed_at = leading.committed_at;
            if leading.awaiting_commit.iter().any(|waiter| waiter.is_overdue(committed_at, now)) {
                let refusal = Refusal::new(ErrorCode::RequestTimedOut, "the followers did not flush the batch in time");
                leading.give_up_on_commit(|waiter| waiter.is_overdue(committed_at, now), &refusal);
            }
            let drifting = leading.drift_to(successor, may_hand_over, now);
            let assignment = leading.rules.assignment();
            let incomplete = assignment.isr.len() < assignment.replicas.len();
            let is_awaited = !leading.awaiting_commit.is_empty() || !leading.awaiting_flush.is_empty();
            drifting || incomplete || is_awaited || !leading.rules.is_at_rest(end)
        });
        restless == Some(true)
    }

    /// A proposal is sent until the controller has answered; its outcome comes with the metadata.
    async fn send_proposals(self: Rc<Self>) {
        loop {
            self.upkeep_needed.wait_until(|| !self.proposing.borrow().is_empty()).await;
            let pending = |id| Some((id, self.partition(id)?.leading()?.rules.pending()?.clone()));
            let proposals = self.proposing.take().into_iter().filter_map(pending).collect();
            let request = ChangeIsrs { leader: (self.config.node, self.run), proposals };
            if !request.proposals.is_empty() && self.controller.try_ask(&request, PROPOSAL_TIMEOUT).await.is_none() {
                self.proposing.borrow_mut().extend(request.proposals.keys());
            }
        }
    }

    async fn expire_producers(self: Rc<Self>) {
        loop {
            sleep(Duration::from_millis(self.setting(PRODUCER_EXPIRY)).min(EXPIRY_INTERVAL)).await;
            let cutoff_ms = wall_clock_ms() - self.setting(PRODUCER_EXPIRY) as i64;
            self.all_partitions().iter().for_each(|partition| partition.log.expire_producers(cutoff_ms));
        }
    }

    /// Keeps the shard's producers within their share. The partitions with the most forget their longest idle ones,
    /// so that a flood on one costs the others nothing.
    pub(super) fn limit_producers(&self) {
        let (partitions, limit) = (self.all_partitions(), self.config.memory.max_producers_per_shard());
        let mut counts: Vec<_> = partitions.iter().map(|partition| partition.log.history().producers.count()).collect();
        if counts.iter().sum::<usize>() <= limit {
            return;
        }
        counts.sort_unstable();
        let (mut room, mut level) = (limit / 10 * 9, 0);
        for (place, count) in counts.iter().enumerate() {
            level = room / (counts.len() - place);
            room -= level.min(*count);
        }
        partitions.iter().for_each(|partition| partition.log.keep_latest_producers(level.max(1)));
    }

    /// Reads every segment now and then, slowly, so that damage is repaired while other copies are still good. The
    /// first pass starts at a random time and place, or frequent restarts would keep some data from ever being read.
    async fn scrub(self: Rc<Self>) {
        let interval = self.config.scrub_interval;
        sleep(interval.mul_f64(random() as f64 / u64::MAX as f64)).await;
        loop {
            let mut partitions = self.all_partitions();
            let first = random() as usize % partitions.len().max(1);
            partitions.rotate_left(first);
            for partition in partitions {
                let (mut offset, end) = (Offset(0), partition.log.end());
                while let Some((next, bytes)) = partition.log.scrub(offset).await.filter(|_| offset < end) {
                    sleep(Duration::from_secs_f64(bytes as f64 / SCRUB_BYTES_PER_SECOND)).await;
                    offset = next;
                }
            }
            sleep(interval).await;
        }
    }
}
