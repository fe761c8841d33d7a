//! Latency under open-loop load. Messages fall due on a fixed schedule whatever the brokers do, and every latency
//! counts from that moment, so a stall is charged to all the messages that it held up.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use hdrhistogram::Histogram;
use ringwake_runtime::{now, sleep_until};
use ringwake_wire::batch::BatchBuilder;

use super::report::{AtRate, Latency};
use super::trial::Trial;
use crate::Acks;
use crate::message::has_room;
use crate::producer::Producer;

const SIGNIFICANT_DIGITS: u8 = 3;

/// Takes in the messages that fell due after the warm-up.
struct Recorder {
    trial: Rc<Trial>,
    histogram: RefCell<Histogram<u64>>,
    last_us: Cell<u64>,
}

impl Recorder {
    fn new(trial: &Rc<Trial>) -> Rc<Self> {
        let histogram = Histogram::new(SIGNIFICANT_DIGITS).expect("a valid precision").into();
        Rc::new(Self { trial: trial.clone(), histogram, last_us: Cell::new(0) })
    }

    fn record(&self, due_us: impl IntoIterator<Item = u64>) {
        let (warm_up_us, now_us) =
            (self.trial.plan.warm_up().as_micros() as u64, (now() - self.trial.began).as_micros() as u64);
        for due_us in due_us.into_iter().filter(|due_us| *due_us >= warm_up_us) {
            self.histogram.borrow_mut().record(now_us.saturating_sub(due_us)).expect("the histogram grows");
            self.last_us.set(now_us);
        }
    }
}

pub async fn measure(trial: &Rc<Trial>, acks: Acks) -> anyhow::Result<AtRate> {
    let (plan, acknowledged, consumed) = (&trial.plan, Recorder::new(trial), Recorder::new(trial));
    let (on_ack, on_message) = (acknowledged.clone(), consumed.clone());
    let on_outcome = move |_, due_us: Vec<u64>, outcome| {
        on_ack.trial.note_outcome(outcome);
        on_ack.record(due_us);
    };
    let producer = Producer::start(&trial.cluster, &trial.topic, acks, on_outcome).await?;
    let consumer = trial.consume(move |stamp| on_message.record([stamp.due_us]));

    let empty = || (BatchBuilder::new(plan.batch_bytes), vec![]);
    let mut open: Vec<_> = (0..plan.partitions).map(|_| empty()).collect();
    let send = |partition, open: &mut (BatchBuilder, Vec<u64>)| {
        let (batch, due_us) = std::mem::replace(open, empty());
        producer.send(partition, batch, due_us);
    };
    let total = ((plan.warm_up_seconds + plan.rate_seconds) * plan.messages_per_second as f64) as u64;
    let due_us = |message: u64| message * 1_000_000 / plan.messages_per_second;
    let (mut next, mut is_last) = (0, false);
    while !is_last {
        sleep_until(trial.began + Duration::from_micros(due_us(next) + plan.linger_us)).await;
        let now_us = (now() - trial.began).as_micros() as u64;
        while next < total && due_us(next) <= now_us {
            let partition = next as usize % plan.partitions;
            if !has_room(&open[partition].0, plan.message_bytes, plan.batch_bytes) {
                send(partition, &mut open[partition]);
            }
            trial.push(&mut open[partition].0, 0, partition, due_us(next));
            open[partition].1.push(due_us(next));
            next += 1;
        }
        is_last = next == total || trial.is_at_disk_limit();
        // As in any client, a batch goes on filling while the one before it has not left.
        for (partition, open) in open.iter_mut().enumerate().filter(|(_, (batch, _))| batch.count() > 0) {
            if is_last || producer.unsent(partition) == 0 {
                send(partition, open);
            }
        }
    }
    trial.flush(&producer).await?;
    trial.read_back(&consumer).await?;

    let end_to_end = consumed.histogram.borrow();
    anyhow::ensure!(!end_to_end.is_empty(), "nothing was measured: the disk limit was reached during the warm-up");
    let seconds = consumed.last_us.get().max(due_us(next)) as f64 / 1e6 - plan.warm_up_seconds;
    let messages_per_second = end_to_end.len() as f64 / seconds;
    Ok(AtRate {
        seconds,
        ended_early: next < total,
        messages_per_second,
        megabytes_per_second: messages_per_second * plan.message_bytes as f64 / 1e6,
        acknowledgement: (acks != Acks::None).then(|| Latency::of(&acknowledged.histogram.borrow())),
        end_to_end: Latency::of(&end_to_end),
    })
}
