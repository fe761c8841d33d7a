//! Transactions in both protocols, from the coordinator's, the partition's and the group's side.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};

use super::prelude::*;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(starting, InitProducerId[3..]),
        scenario!(older_protocol, AddPartitionsToTxn[..], EndTxn[..5], Produce[3..12], Fetch[..], ListOffsets[2..]),
        scenario!(newer_protocol, EndTxn[5..], Produce[12..]),
        scenario!(offsets_in_transactions, AddOffsetsToTxn[..], TxnOffsetCommit[..]),
        scenario!(listing_transactions, ListTransactions[..], DescribeTransactions[..]),
    ]
}

#[derive(Clone)]
struct Writer {
    id: String,
    coordinator: i32,
    producer_id: i64,
    producer_epoch: i16,
}

impl Writer {
    async fn start(probe: &Probe, name: &str) -> Result<Self> {
        let (id, is_found) = (probe.name(name), |answer: &_| Group::coordinator_in(answer) > 0);
        let search = find_coordinator(probe, &id).with_key_type(1);
        let coordinator = Group::coordinator_in(&probe.wait_for("a coordinator", LEADER, &search, is_found).await?);
        Self { id, coordinator, producer_id: -1, producer_epoch: -1 }.restart(probe).await
    }

    async fn restart(&self, probe: &Probe) -> Result<Self> {
        let request = Self { producer_id: -1, producer_epoch: -1, ..self.clone() }.init();
        let answer = probe.wait_for("a producer", self.coordinator, &request, |answer| answer.error_code == 0).await?;
        Ok(Self { producer_id: *answer.producer_id, producer_epoch: answer.producer_epoch, ..self.clone() })
    }

    fn in_epoch(&self, producer_epoch: i16) -> Self {
        Self { producer_epoch, ..self.clone() }
    }

    fn impostor(&self) -> Self {
        Self { producer_id: self.producer_id + 1_000_000, ..self.clone() }
    }

    fn init(&self) -> InitProducerIdRequest {
        let Self { id, producer_id, producer_epoch, .. } = self.clone();
        message!(InitProducerIdRequest {
            transactional_id: &id,
            transaction_timeout_ms: 60_000,
            producer_id,
            producer_epoch
        })
    }

    fn add(&self, topic: &Topic, partitions: &[i32]) -> AddPartitionsToTxnRequest {
        message!(AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: &self.id,
            v3_and_below_producer_id: self.producer_id,
            v3_and_below_producer_epoch: self.producer_epoch,
            v3_and_below_topics: vec![message!(AddPartitionsToTxnTopic { name: &topic.name, partitions })],
        })
    }

    fn write(&self, probe: &Probe, topic: &Topic, sequence: i32) -> ProduceRequest {
        let batch = Batch::at(&[probe.time(0)]).by(self.producer_id, self.producer_epoch, sequence);
        let request = produce(topic, &[(0, batch.each(|record| record.transactional = true).bytes())]);
        message!(request, ProduceRequest { transactional_id: &self.id })
    }

    fn end(&self, committed: bool) -> EndTxnRequest {
        let Self { id, producer_id, producer_epoch, .. } = self.clone();
        message!(EndTxnRequest { transactional_id: &id, producer_id, producer_epoch, committed })
    }

    fn describe(&self) -> DescribeTransactionsRequest {
        message!(DescribeTransactionsRequest { transactional_ids: &[self.id.as_str()][..] })
    }

    /// Kafka refuses what comes before the markers are written, where Ringwake waits.
    async fn finish(&self, probe: &Probe, label: &str, committed: bool) -> Result<()> {
        probe.ask(label, self.coordinator, self.end(committed)).await;
        let is_complete = |answer: &DescribeTransactionsResponse| {
            answer.transaction_states[0].transaction_state.starts_with("Complete")
        };
        probe.wait_for("the markers", self.coordinator, &self.describe(), is_complete).await.map(drop)
    }
}

async fn read(probe: &Probe, label: &str, topic: &Topic) {
    probe.ask(&format!("{label}: committed"), LEADER, fetch(topic, &[(0, 0)]).with_isolation_level(1)).await;
    probe.ask(&format!("{label}: uncommitted"), LEADER, fetch(topic, &[(0, 0)])).await;
    probe.ask(&format!("{label}: stable"), LEADER, list_offsets(topic, &[(0, LATEST)]).with_isolation_level(1)).await;
    probe.ask(&format!("{label}: by time"), LEADER, list_offsets(topic, &[(0, 0)]).with_isolation_level(1)).await;
}

async fn starting(probe: &Probe) -> Result<()> {
    let writer = Writer::start(probe, "id").await?;
    let ask = async |label, request| probe.ask(label, writer.coordinator, request).await;
    probe.ask("wrong broker", writer.coordinator % 3 + 1, writer.init()).await;
    ask("no timeout", writer.init().with_transaction_timeout_ms(0)).await;
    ask("long timeout", writer.init().with_transaction_timeout_ms(900_001)).await;
    ask("another producer", writer.impostor().init()).await;
    ask("next epoch", writer.init()).await;
    ask("next epoch again", writer.init()).await;
    ask("epoch to come", writer.in_epoch(5).init()).await;
    writer.restart(probe).await?;
    ask("fenced", writer.in_epoch(1).init()).await;
    ask("afterwards", writer.in_epoch(2).init()).await;
    Ok(())
}

async fn older_protocol(probe: &Probe) -> Result<()> {
    let (topic, writer) = (Topic::create(probe, "t", 2, &[]).await?, Writer::start(probe, "id").await?);
    let add = async |label, request| probe.ask::<AddPartitionsToTxnRequest>(label, writer.coordinator, request).await;
    let end = async |label, request| probe.ask::<EndTxnRequest>(label, writer.coordinator, request).await;
    end("nothing to abort", writer.end(false)).await;
    probe.ask("not added", LEADER, writer.write(probe, &topic, 0)).await;
    add("unknown partition", writer.add(&topic, &[0, 7])).await;
    add("wrong epoch", writer.in_epoch(3).add(&topic, &[0])).await;
    add("wrong producer", writer.impostor().add(&topic, &[0])).await;
    add("added", writer.add(&topic, &[0, 1])).await;
    add("added again", writer.add(&topic, &[0])).await;
    probe.ask("no id", LEADER, writer.write(probe, &topic, 0).with_transactional_id(None)).await;
    probe.ask("first", LEADER, writer.write(probe, &topic, 0)).await;
    let plain = Batch::at(&[probe.time(0)]).by(writer.producer_id, 0, 1);
    probe.ask("outside the transaction", LEADER, produce(&topic, &[(0, plain.bytes())])).await;
    read(probe, "open", &topic).await;
    let producers = vec![message!(TopicRequest { name: &topic.name, partition_indexes: &[0][..] })];
    probe.ask("producers", LEADER, message!(DescribeProducersRequest { topics: producers })).await;
    end("end in a wrong epoch", writer.in_epoch(3).end(true)).await;
    end("end by a wrong producer", writer.impostor().end(true)).await;
    writer.finish(probe, "abort", false).await?;
    end("abort again", writer.end(false)).await;
    end("commit what was aborted", writer.end(true)).await;
    probe.ask("late", LEADER, writer.write(probe, &topic, 1)).await;
    add("second", writer.add(&topic, &[0])).await;
    probe.ask("second write", LEADER, writer.write(probe, &topic, 1)).await;
    writer.finish(probe, "commit", true).await?;
    add("third", writer.add(&topic, &[0])).await;
    probe.ask("third write", LEADER, writer.write(probe, &topic, 2)).await;
    writer.restart(probe).await?;
    probe.ask("fenced write", LEADER, writer.write(probe, &topic, 3)).await;
    end("fenced commit", writer.end(true)).await;
    read(probe, "ended", &topic).await;
    Ok(())
}

async fn newer_protocol(probe: &Probe) -> Result<()> {
    let (topic, writer) = (Topic::create(probe, "t", 1, &[]).await?, Writer::start(probe, "id").await?);
    let end = async |label, epoch, committed| {
        probe.ask(label, writer.coordinator, writer.in_epoch(epoch).end(committed)).await
    };
    end("nothing to commit", 0, true).await;
    writer.finish(probe, "nothing to abort", false).await?;
    probe.ask("old epoch", LEADER, writer.write(probe, &topic, 0)).await;
    probe.ask("wrong producer", LEADER, writer.in_epoch(1).impostor().write(probe, &topic, 0)).await;
    probe.ask("first", LEADER, writer.in_epoch(1).write(probe, &topic, 0)).await;
    end("the last abort again", 0, false).await;
    writer.in_epoch(1).finish(probe, "commit", true).await?;
    end("commit again", 1, true).await;
    end("abort what was committed", 1, false).await;
    end("commit nothing", 2, true).await;
    probe.ask("late", LEADER, writer.in_epoch(1).write(probe, &topic, 1)).await;
    probe.ask("second", LEADER, writer.in_epoch(2).write(probe, &topic, 0)).await;
    writer.in_epoch(2).finish(probe, "abort", false).await?;
    end("commit what was aborted", 2, true).await;
    end("long ago", 0, false).await;
    read(probe, "ended", &topic).await;
    Ok(())
}

async fn offsets_in_transactions(probe: &Probe) -> Result<()> {
    let (topic, group) = (Topic::create(probe, "t", 2, &[]).await?, Group::find(probe, "g").await?);
    let (mut writer, newest) = (Writer::start(probe, "id").await?, probe.version(ApiKey::TxnOffsetCommit));
    let commit = |writer: &Writer, partition_index: i32, committed_offset: i64| {
        let Writer { id, producer_id, producer_epoch, .. } = writer.clone();
        let partitions = vec![message!(TxnOffsetCommitRequestPartition { partition_index, committed_offset })];
        let topics = vec![message!(TxnOffsetCommitRequestTopic { name: &topic.name, topic_id: topic.id, partitions })];
        message!(TxnOffsetCommitRequest {
            transactional_id: &id,
            group_id: &group.id,
            producer_id,
            producer_epoch,
            topics
        })
    };
    let look = async |label: String, require_stable: bool| {
        let topics = vec![message!(OffsetFetchRequestTopics {
            name: &topic.name,
            topic_id: topic.id,
            partition_indexes: &[0, 1][..]
        })];
        let groups = vec![message!(OffsetFetchRequestGroup { group_id: &group.id, topics: Some(topics) })];
        probe.ask(&label, group.coordinator, message!(OffsetFetchRequest { groups, require_stable })).await;
    };
    for (name, committed) in [("committed", true), ("aborted", false)] {
        let ask = async |label: &str, request| {
            probe.ask::<TxnOffsetCommitRequest>(&format!("{name}: {label}"), group.coordinator, request).await
        };
        ask("before adding", commit(&writer, 0, 1)).await;
        let Writer { id, producer_id, producer_epoch, .. } = writer.clone();
        let add = message!(AddOffsetsToTxnRequest {
            transactional_id: &id,
            group_id: &group.id,
            producer_id,
            producer_epoch
        });
        probe
            .ask(&format!("{name}: add in a wrong epoch"), writer.coordinator, add.clone().with_producer_epoch(9))
            .await;
        probe.ask(&format!("{name}: add"), writer.coordinator, add).await;
        ask("wrong producer", commit(&writer.impostor(), 0, 2)).await;
        ask("wrong epoch", commit(&writer.in_epoch(9), 0, 2)).await;
        ask("unknown partition", commit(&writer, 7, 2)).await;
        ask("offset", commit(&writer, 0, 3 + i64::from(committed))).await;
        if newest >= 3 {
            ask(
                "stranger",
                message!(
                    commit(&writer, 0, 9),
                    TxnOffsetCommitRequest { member_id: "who", generation_id_or_member_epoch: 4 }
                ),
            )
            .await;
        }
        look(format!("{name}: open"), false).await;
        look(format!("{name}: unstable"), true).await;
        writer.finish(probe, name, committed).await?;
        look(format!("{name}: ended"), true).await;
        writer.producer_epoch += 1;
    }
    Ok(())
}

async fn listing_transactions(probe: &Probe) -> Result<()> {
    let (topic, writer) = (Topic::create(probe, "t", 2, &[]).await?, Writer::start(probe, "id").await?);
    let list = async |label: &str, request: ListTransactionsRequest| {
        let is_loaded =
            |answer: &ListTransactionsResponse| answer.error_code != ResponseError::CoordinatorLoadInProgress.code();
        probe.wait_for("the ids", writer.coordinator, &request, is_loaded).await?;
        let only_own = |answer: &mut ListTransactionsResponse| {
            answer.transaction_states.retain(|found| probe.owns(&found.transactional_id))
        };
        anyhow::Ok(probe.ask_edited(label, writer.coordinator, request, only_own).await)
    };
    probe.ask("new", writer.coordinator, writer.describe()).await;
    probe.ask("wrong broker", writer.coordinator % 3 + 1, writer.describe()).await;
    probe
        .ask("empty id", writer.coordinator, message!(DescribeTransactionsRequest { transactional_ids: &[""][..] }))
        .await;
    probe.call(writer.coordinator, &writer.add(&topic, &[0, 1])).await?;
    probe.ask("open", writer.coordinator, writer.describe()).await;
    list("all", Default::default()).await?;
    list("by state", message!(ListTransactionsRequest { state_filters: &["Ongoing", "ongoing", "Dead"][..] })).await?;
    list("by another state", message!(ListTransactionsRequest { state_filters: &["Empty"][..] })).await?;
    list("by no state", message!(ListTransactionsRequest { state_filters: &["Lost"][..] })).await?;
    list(
        "by producer",
        message!(ListTransactionsRequest { producer_id_filters: vec![ProducerId(writer.producer_id)] }),
    )
    .await?;
    list("by another producer", message!(ListTransactionsRequest { producer_id_filters: vec![ProducerId(-5)] }))
        .await?;
    if probe.version(ApiKey::ListTransactions) >= 1 {
        list("by age", message!(ListTransactionsRequest { duration_filter: 600_000 })).await?;
    }
    for pattern in [".*id", "id", "("].into_iter().filter(|_| probe.version(ApiKey::ListTransactions) >= 2) {
        list(&format!("by {pattern}"), message!(ListTransactionsRequest { transactional_id_pattern: pattern })).await?;
    }
    writer.finish(probe, "commit", true).await?;
    probe.ask("ended", writer.coordinator, writer.describe()).await;
    Ok(())
}
