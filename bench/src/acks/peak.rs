//! Peak throughput: producers send full batches as fast as the brokers take them. What counts is how far the
//! committed offsets move, and all of it is read back afterwards.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use ringwake_runtime::sync::race;
use ringwake_runtime::{now, sleep};
use ringwake_wire::batch::BatchBuilder;

use super::report::Peak;
use super::trial::Trial;
use crate::Acks;
use crate::message::has_room;
use crate::producer::Producer;

pub async fn measure(trial: &Rc<Trial>, acks: Acks) -> anyhow::Result<Peak> {
    let plan = &trial.plan;
    let start = |_| {
        let noted = trial.clone();
        Producer::start(&trial.cluster, &trial.topic, acks, move |_, (), outcome| noted.note_outcome(outcome))
    };
    let producers = try_join_all((0..plan.peak_producers).map(start)).await?;
    // The time runs from before the first question to after the last answer, so slow answers only lower the figure.
    let mut first = None;
    let measure = async {
        sleep(plan.warm_up()).await;
        let asked_at = now();
        first = Some((trial.committed().await?, asked_at));
        sleep(Duration::from_secs_f64(plan.peak_seconds)).await;
        anyhow::Ok(false)
    };
    let mut flooding =
        Box::pin(join_all(producers.iter().enumerate().map(|(id, producer)| flood(trial, id, producer))));
    let at_disk_limit = async {
        (&mut flooding).await;
        Ok(true)
    };
    let ended_early = race(measure, at_disk_limit).await?;
    drop(flooding);
    let last = (trial.committed().await?, now());
    let first = first.ok_or(anyhow::anyhow!("nothing was measured: the disk limit was reached during the warm-up"))?;
    try_join_all(producers.iter().map(|producer| trial.flush(producer))).await?;
    trial.read_back(&trial.consume(|_| {})).await?;

    let seconds = (last.1 - first.1).as_secs_f64();
    let messages_per_second = (last.0 - first.0) as f64 / seconds;
    Ok(Peak {
        seconds,
        ended_early,
        messages_per_second,
        megabytes_per_second: messages_per_second * plan.message_bytes as f64 / 1e6,
    })
}

/// Keeps two batches waiting for every partition, until the disk limit.
async fn flood(trial: &Trial, id: usize, producer: &Producer<()>) {
    let plan = &trial.plan;
    let wants_more = |partition: &usize| producer.unsent(*partition) < 2;
    while !trial.is_at_disk_limit() {
        for partition in (0..plan.partitions).filter(wants_more) {
            let mut batch = BatchBuilder::new(plan.batch_bytes);
            while has_room(&batch, plan.message_bytes, plan.batch_bytes) {
                trial.push(&mut batch, id, partition, 0);
            }
            producer.send(partition, batch, ());
        }
        producer.wait_until(|| (0..plan.partitions).any(|partition| wants_more(&partition))).await;
    }
}
