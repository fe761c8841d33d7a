//! Fetch: positions, limits, waiting, epochs and sessions.

use std::time::Duration;

use kafka_protocol::messages::fetch_request::{FetchPartition, ForgottenTopic};
use kafka_protocol::records::Compression;
use ringwake_runtime::now;

use super::prelude::*;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(reading, Fetch[..]), scenario!(waiting, Fetch[..]), scenario!(sessions, Fetch[7..])]
}

fn each(mut request: FetchRequest, change: impl FnMut(&mut FetchPartition)) -> FetchRequest {
    request.topics.iter_mut().flat_map(|topic| &mut topic.partitions).for_each(change);
    request
}

fn pair(probe: &Probe) -> Batch {
    Batch::at(&[probe.time(0), probe.time(1)]).sized(100)
}

async fn reading(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 3, &[]).await?;
    probe.ask("empty log", LEADER, fetch(&topic, &[(0, 0)])).await;
    for partition in [0, 0, 0, 1] {
        topic.append(probe, partition, &pair(probe)).await?;
    }
    topic.append(probe, 2, &pair(probe).compressed(Compression::Zstd)).await?;
    positions(probe, &topic).await;
    limits(probe, &topic).await;
    epochs(probe, &topic).await;
    Ok(())
}

async fn positions(probe: &Probe, topic: &Topic) {
    for (label, offset) in [("start", 0), ("mid-batch", 3), ("end", 6), ("past the end", 7), ("negative", -1)] {
        probe.ask(label, LEADER, fetch(topic, &[(0, offset)])).await;
    }
    probe.ask("zstd", LEADER, fetch(topic, &[(2, 0)])).await;
    probe.ask("read committed", LEADER, fetch(topic, &[(1, 0)]).with_isolation_level(1)).await;
    probe.ask("with a rack", LEADER, fetch(topic, &[(1, 0)]).with_rack_id("near".into())).await;
    probe.ask("no topics", LEADER, FetchRequest::default()).await;
    probe.ask("unknown topic", LEADER, fetch(&Topic::unknown(probe), &[(0, 0)])).await;
    probe.ask("unknown partitions beside a good one", LEADER, fetch(topic, &[(1, 0), (9, 0), (-1, 0)])).await;
    probe.ask("partition twice", LEADER, fetch(topic, &[(0, 0), (0, 4)])).await;
    probe.ask("bystander", BYSTANDER, fetch(topic, &[(1, 0)])).await;
    // A follower that serves the read learns the high watermark a little after the leader.
    let is_settled = |answer: &FetchResponse| {
        let mut partitions = answer.responses.iter().flat_map(|topic| &topic.partitions);
        partitions.all(|partition| partition.error_code != 0 || partition.high_watermark == 2)
    };
    probe.ask_until("follower", FOLLOWER, fetch(topic, &[(1, 0)]), is_settled).await;
}

async fn limits(probe: &Probe, topic: &Topic) {
    let batch = pair(probe).bytes().len() as i32;
    let both = fetch(topic, &[(0, 0), (1, 0)]);
    for (label, bytes) in [("nothing", 0), ("one byte", 1), ("two batches", 2 * batch), ("mid-batch", batch + 100)] {
        let request = each(both.clone(), |partition| partition.partition_max_bytes = bytes);
        probe.ask(&format!("partition limit of {label}"), LEADER, request).await;
        probe.ask(&format!("total limit of {label}"), LEADER, both.clone().with_max_bytes(bytes)).await;
    }
    probe.ask("limit in the order asked", LEADER, fetch(topic, &[(1, 0), (0, 0)]).with_max_bytes(1)).await;
    probe.ask("limit after an empty partition", LEADER, fetch(topic, &[(0, 6), (1, 0)]).with_max_bytes(1)).await;
}

async fn epochs(probe: &Probe, topic: &Topic) {
    let version = probe.version(ApiKey::Fetch);
    if version >= 9 {
        for (label, epoch) in [("current epoch", 0), ("newer epoch", 5), ("negative epoch", -2)] {
            probe.ask(label, LEADER, each(fetch(topic, &[(1, 0)]), |it| it.current_leader_epoch = epoch)).await;
        }
    }
    if version >= 12 {
        for (label, offset, epoch) in [("same history", 2, 0), ("diverged", 9, 0), ("unknown last epoch", 2, 5)] {
            probe.ask(label, LEADER, each(fetch(topic, &[(1, offset)]), |it| it.last_fetched_epoch = epoch)).await;
        }
    }
}

async fn waiting(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 1, &[]).await?;
    let patient =
        |offset| message!(fetch(&topic, &[(0, offset)]), FetchRequest { min_bytes: 1, max_wait_ms: TIMEOUT_MS });
    let woken = probe.park("woken by a write", LEADER, patient(0)).await?;
    topic.append(probe, 0, &pair(probe)).await?;
    woken.await;
    let cases = [
        ("nothing comes", patient(2).with_max_wait_ms(300)),
        ("too little comes", patient(0).with_max_wait_ms(300).with_min_bytes(100_000)),
        ("enough is there", patient(0)),
        ("no minimum", patient(2).with_min_bytes(0)),
        ("an error", patient(9)),
    ];
    for (label, request) in cases {
        // Short of the whole wait, since timers count in whole milliseconds.
        let (began, wait) = (now(), Duration::from_millis(request.max_wait_ms as u64 - 10));
        probe.ask(label, LEADER, request).await;
        probe.note(&format!("{label}, waited"), ApiKey::Fetch, (now() - began >= wait).into());
    }
    Ok(())
}

async fn sessions(probe: &Probe) -> Result<()> {
    let topic = Topic::create(probe, "t", 3, &[]).await?;
    topic.append(probe, 0, &pair(probe)).await?;
    let id = probe.ask("open", LEADER, fetch(&topic, &[(0, 0), (1, 0)]).with_session_epoch(0)).await.session_id;
    let step = |epoch, positions: &[(i32, i64)]| {
        let mut request = message!(fetch(&topic, positions), FetchRequest { session_id: id, session_epoch: epoch });
        request.topics.retain(|topic| !topic.partitions.is_empty());
        request
    };
    probe.ask("position unchanged", LEADER, step(1, &[])).await;
    probe.ask("nothing new", LEADER, step(2, &[(0, 2)])).await;
    topic.append(probe, 1, &pair(probe)).await?;
    probe.ask("news in one partition", LEADER, step(3, &[])).await;
    probe.ask("add a partition", LEADER, step(4, &[(1, 2), (2, 0)])).await;
    let forget =
        |partitions: &[i32]| vec![message!(ForgottenTopic { topic: &topic.name, topic_id: topic.id, partitions })];
    topic.append(probe, 0, &pair(probe)).await?;
    probe.ask("forget a partition", LEADER, step(5, &[]).with_forgotten_topics_data(forget(&[0]))).await;
    probe.ask("epoch repeated", LEADER, step(5, &[])).await;
    probe.ask("epoch skipped", LEADER, step(9, &[])).await;
    probe.ask("add an unknown partition", LEADER, step(6, &[(9, 0)])).await;
    probe.ask("errors are repeated", LEADER, step(7, &[])).await;
    probe.ask("forget the error", LEADER, step(8, &[]).with_forgotten_topics_data(forget(&[9]))).await;

    // With room for one batch at a time, a partition that was served goes to the back.
    for partition in [1, 1, 2] {
        topic.append(probe, partition, &pair(probe)).await?;
    }
    probe.ask("first turn", LEADER, step(9, &[]).with_max_bytes(1)).await;
    probe.ask("second turn", LEADER, step(10, &[(1, 4)]).with_max_bytes(1)).await;
    probe.ask("close", LEADER, step(-1, &[(2, 2)])).await;
    probe.ask("after closing", LEADER, step(11, &[])).await;
    probe.ask("epoch without a session", LEADER, step(1, &[(2, 2)]).with_session_id(0)).await;

    let old = probe.ask("open in place of a closed one", LEADER, step(0, &[(2, 2)])).await.session_id;
    let new =
        probe.ask("open in place of an open one", LEADER, step(0, &[(2, 2)]).with_session_id(old)).await.session_id;
    probe.ask("the replaced one", LEADER, step(1, &[]).with_session_id(old)).await;
    let emptied = step(1, &[]).with_session_id(new).with_forgotten_topics_data(forget(&[2]));
    probe.ask("forget everything", LEADER, emptied).await;
    probe.ask("after forgetting everything", LEADER, step(2, &[]).with_session_id(new)).await;
    probe.ask("open with no partitions", LEADER, FetchRequest::default().with_session_epoch(0)).await;
    Ok(())
}
