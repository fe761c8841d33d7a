//! Where a log starts and ends: ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::records::Compression;

use super::prelude::*;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(listing_offsets, ListOffsets[..]),
        scenario!(epoch_ends, OffsetForLeaderEpoch[..]),
        scenario!(deleting_records, DeleteRecords[..]),
    ]
}

/// Eight records in partition 0, with timestamps out of order, and none in partition 1.
async fn filled_topic(probe: &Probe) -> Result<Topic> {
    let topic = Topic::create(probe, "t", 2, &[]).await?;
    let batch = |times: &[i64]| Batch::at(&times.iter().map(|time| probe.time(*time)).collect::<Vec<_>>());
    topic.append(probe, 0, &batch(&[10, 30, 20])).await?;
    topic.append(probe, 0, &batch(&[40, 90, 50]).compressed(Compression::Gzip)).await?;
    topic.append(probe, 0, &batch(&[90, 60])).await?;
    Ok(topic)
}

async fn listing_offsets(probe: &Probe) -> Result<()> {
    let (topic, version) = (filled_topic(probe).await?, probe.version(ApiKey::ListOffsets));
    let times = [
        ("latest", LATEST),
        ("earliest", EARLIEST),
        ("maximum timestamp", -3),
        ("earliest local", -4),
        ("latest tiered", -5),
        ("earliest pending upload", -6),
        ("unknown negative time", -99),
        ("time zero", 0),
        ("exact time", probe.time(10)),
        ("out of order", probe.time(20)),
        ("inside a compressed batch", probe.time(45)),
        ("after everything", probe.time(91)),
    ];
    for (label, time) in times {
        probe.ask(label, LEADER, list_offsets(&topic, &[(0, time), (1, time)])).await;
    }
    let latest = list_offsets(&topic, &[(0, LATEST)]);
    probe.ask("follower", FOLLOWER, latest.clone()).await;
    probe.ask("bystander", BYSTANDER, latest.clone()).await;
    probe.ask("unknown topic", LEADER, list_offsets(&Topic::unknown(probe), &[(0, LATEST)])).await;
    probe.ask("unknown partitions", LEADER, list_offsets(&topic, &[(9, LATEST), (-1, LATEST)])).await;
    probe.ask("partition twice", LEADER, list_offsets(&topic, &[(0, LATEST), (0, EARLIEST), (1, LATEST)])).await;
    probe.ask("no partitions", LEADER, list_offsets(&topic, &[])).await;
    // Some clients leave the replica id at zero.
    probe.ask("replica id zero", LEADER, latest.clone().with_replica_id(0.into())).await;
    // This one asks any replica about its own log.
    for (name, node) in [("leader", LEADER), ("follower", FOLLOWER), ("bystander", BYSTANDER)] {
        for (label, time) in [("latest", LATEST), ("earliest", EARLIEST)] {
            let request = list_offsets(&topic, &[(0, time), (1, time)]).with_replica_id((-2).into());
            probe.ask(&format!("debugging, {label} at the {name}"), node, request).await;
        }
    }
    if version >= 2 {
        probe.ask("read committed", LEADER, latest.clone().with_isolation_level(1)).await;
    }
    if version >= 4 {
        for (label, epoch) in [("current epoch", 0), ("newer epoch", 5), ("older epoch", -2)] {
            let mut request = latest.clone();
            request.topics[0].partitions[0].current_leader_epoch = epoch;
            probe.ask(label, LEADER, request).await;
        }
    }
    Ok(())
}

fn epoch_end(
    topic: &Topic,
    partition: i32,
    leader_epoch: i32,
    current_leader_epoch: i32,
) -> OffsetForLeaderEpochRequest {
    let partitions = vec![message!(OffsetForLeaderPartition { partition, leader_epoch, current_leader_epoch })];
    let topics = vec![message!(OffsetForLeaderTopic { topic: &topic.name, partitions })];
    message!(OffsetForLeaderEpochRequest { replica_id: -1, topics })
}

async fn epoch_ends(probe: &Probe) -> Result<()> {
    let topic = filled_topic(probe).await?;
    let cases = [
        ("this epoch", 0, 0, -1),
        ("empty log", 1, 0, -1),
        ("future epoch", 0, 5, -1),
        ("no epoch", 0, -1, -1),
        ("current leader", 0, 0, 0),
        ("newer leader", 0, 0, 5),
        ("older leader", 0, 0, -2),
        ("unknown partition", 9, 0, -1),
    ];
    for (label, partition, epoch, current) in cases {
        probe.ask(label, LEADER, epoch_end(&topic, partition, epoch, current)).await;
    }
    probe.ask("follower", FOLLOWER, epoch_end(&topic, 0, 0, -1)).await;
    probe.ask("bystander", BYSTANDER, epoch_end(&topic, 0, 0, -1)).await;
    probe.ask("unknown topic", LEADER, epoch_end(&Topic::unknown(probe), 0, 0, -1)).await;
    Ok(())
}

fn delete_records(topic: &Topic, ends: &[(i32, i64)]) -> DeleteRecordsRequest {
    let end = |&(partition_index, offset): &(i32, i64)| message!(DeleteRecordsPartition { partition_index, offset });
    let partitions: Vec<_> = ends.iter().map(end).collect();
    let topics = vec![message!(DeleteRecordsTopic { name: &topic.name, partitions })];
    message!(DeleteRecordsRequest { topics, timeout_ms: TIMEOUT_MS })
}

async fn deleting_records(probe: &Probe) -> Result<()> {
    let topic = filled_topic(probe).await?;
    for (label, offset) in
        [("nothing", 0), ("to mid-batch", 4), ("backwards", 2), ("past the end", 9), ("negative", -2)]
    {
        probe.ask(label, LEADER, delete_records(&topic, &[(0, offset)])).await;
    }
    probe.ask("earliest", LEADER, list_offsets(&topic, &[(0, EARLIEST)])).await;
    probe.ask("time of a deleted record", LEADER, list_offsets(&topic, &[(0, probe.time(10))])).await;
    probe.ask("read before the start", LEADER, fetch(&topic, &[(0, 3)])).await;
    probe.ask("read from the start", LEADER, fetch(&topic, &[(0, 4)])).await;
    probe.ask("follower", FOLLOWER, delete_records(&topic, &[(0, 5)])).await;
    probe.ask("bystander", BYSTANDER, delete_records(&topic, &[(0, 5)])).await;
    probe.ask("unknown topic", LEADER, delete_records(&Topic::unknown(probe), &[(0, 0)])).await;
    probe.ask("unknown partition beside an empty one", LEADER, delete_records(&topic, &[(9, 0), (1, LATEST)])).await;
    probe.ask("partition twice", LEADER, delete_records(&topic, &[(0, 6), (0, 5)])).await;
    probe.ask("everything", LEADER, delete_records(&topic, &[(0, LATEST)])).await;
    probe.ask("read the emptied log", LEADER, fetch(&topic, &[(0, 8)])).await;
    probe.ask("epoch of the emptied log", LEADER, epoch_end(&topic, 0, 0, -1)).await;
    probe.ask("write afterwards", LEADER, produce(&topic, &[(0, Batch::at(&[probe.time(0)]).bytes())])).await;
    for (name, policy) in [("compacted", "compact"), ("both", "compact,delete")] {
        let topic = Topic::create(probe, name, 1, &[("cleanup.policy", policy)]).await?;
        topic.append(probe, 0, &Batch::at(&[probe.time(0)])).await?;
        probe.ask(policy, LEADER, delete_records(&topic, &[(0, 1)])).await;
    }
    Ok(())
}
