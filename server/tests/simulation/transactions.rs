//! Transactions. Each story is told in both protocols.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::{DescribeTransactionsRequest, ListTransactionsRequest};
use ringwake_runtime::{sleep, wall_clock_ms};
use ringwake_wire::batch::Outcome::{Abort, Commit};
use ringwake_wire::batch::{BatchBuilder, Entry, Outcome, Sequence, Sieve};
use ringwake_wire::client::{ClientError, Cluster, Coordinator, Group, Offsets, Protocol, Transactor};
use ringwake_wire::codec::text;
use ringwake_wire::{ErrorCode, Offset};

use crate::cluster::{PATIENCE, Settings, Sim, TOPIC, eventually, ms, scenario};
use crate::compaction::COMPACTING;
use crate::disk::damage;
use crate::events;
use crate::reads::{RACK_AWARE, RACKS};
use crate::requests::{
    ALL, Answer, THE_TOPIC, call, connect, delete_records, fetch_request, latest, list_offsets_request, outcome,
    produce_request, put,
};

const STATE_TOPIC: &str = "__transaction_state";
const TIMEOUT: Duration = Duration::from_secs(60);

/// The coordinator of every transaction is broker 3, and after it 2.
fn story(settings: Settings<'static>, tell: impl AsyncFn(&Sim, Protocol) + Copy + 'static) {
    for protocol in [Protocol::Older, Protocol::Newer] {
        scenario(settings, async move |sim| {
            sim.create(STATE_TOPIC, &[3, 2, 1], &[]).await;
            sim.create("__consumer_offsets", &[1, 2, 3], &[]).await;
            tell(sim, protocol).await;
        });
    }
}

async fn settled<T>(attempt: impl AsyncFn() -> Result<T, ClientError>) -> Answer<T> {
    Cluster::retry(PATIENCE, attempt).await.map_err(|error| match error {
        ClientError::Refused(refusal) => refusal.kind(),
        ClientError::Io(_) => ErrorCode::NetworkException,
    })
}

struct Writer {
    transactor: Transactor,
    next: Cell<Sequence>,
}

impl Writer {
    async fn start(sim: &Sim, id: &str, protocol: Protocol, timeout: Duration) -> Self {
        let transactor = settled(async || Transactor::start(&sim.client, id, protocol, timeout).await).await.unwrap();
        Self { next: Sequence::first_of(transactor.producer()).into(), transactor }
    }

    /// Its next batch, of one `key=value` item.
    fn batch(&self, item: &str) -> Bytes {
        let (mut batch, producer) = (BatchBuilder::new(0), self.transactor.producer());
        batch.push_keyed(wall_clock_ms(), item.split('=').next().map(str::as_bytes), Some(&[item.as_bytes()]));
        batch.set_transactional();
        let sequence =
            Some(self.next.get()).filter(|next| next.writer() == producer).unwrap_or(Sequence::first_of(producer));
        self.next.set(sequence.after(1));
        batch.finish(Some(sequence))
    }

    async fn send(&self, broker: i32, batch: Bytes) -> Answer<i64> {
        let request = produce_request(TOPIC, ALL, batch).with_transactional_id(Some(self.transactor.id.clone()));
        let answer = connect(broker)
            .await
            .call_at(self.transactor.protocol.max_produce_version().min(12), &request)
            .await
            .unwrap();
        let partition = &answer.responses[0].partition_responses[0];
        outcome(partition.error_code, partition.base_offset)
    }

    async fn write(&self, broker: i32, item: &str) -> Answer<i64> {
        settled(async || self.transactor.add_partitions(TOPIC, &[0]).await).await?;
        self.send(broker, self.batch(item)).await
    }

    async fn end(&self, outcome: Outcome) -> Answer<()> {
        let before = self.transactor.producer();
        settled(async || self.transactor.end(outcome).await).await?;
        assert_eq!(self.transactor.producer() != before, self.transactor.protocol == Protocol::Newer);
        Ok(())
    }

    async fn transact(&self, broker: i32, item: &str, outcome: Outcome) {
        self.write(broker, item).await.unwrap();
        self.end(outcome).await.unwrap();
    }
}

/// What a reader of committed records is given, a few batches at a time.
async fn read_committed(broker: i32, mut offset: i64) -> Answer<Vec<String>> {
    let mut values = vec![];
    loop {
        let mut request = fetch_request(TOPIC, offset).with_isolation_level(1);
        request.topics[0].partitions[0].partition_max_bytes = 400;
        let found = call(broker, &request).await?.responses.remove(0).partitions.remove(0);
        let entries = outcome(found.error_code, Entry::parse_fetched(found.records.unwrap()).unwrap())?;
        let Some(last) = entries.last() else { return Ok(values) };
        let mut sieve = Sieve::new(found.aborted_transactions.as_deref());
        for entry in entries.iter().filter(|entry| sieve.passes(entry)) {
            entry
                .batch
                .for_each_record(|record, _| values.push(String::from_utf8_lossy(record.value.unwrap()).into()))
                .unwrap();
        }
        offset = last.end().0;
    }
}

async fn last_stable(broker: i32) -> Answer<i64> {
    let partition = &call(broker, &list_offsets_request(-1).with_isolation_level(1)).await?.topics[0].partitions[0];
    outcome(partition.error_code, partition.offset)
}

/// Waits until no transaction is open, and checks what can then be read.
async fn expect(broker: i32, from: i64, values: &[impl AsRef<str>]) {
    let is_stable = async || last_stable(broker).await.is_ok() && last_stable(broker).await == latest(broker).await;
    eventually("every transaction has ended", is_stable).await;
    assert_eq!(read_committed(broker, from).await.unwrap(), Vec::from_iter(values.iter().map(AsRef::as_ref)));
}

#[test]
fn readers_on_leaders_and_followers_stop_at_an_open_transaction_and_skip_aborted_ones() {
    story(&[RACKS, RACK_AWARE], async |sim, protocol| {
        let (one, other) =
            (Writer::start(sim, "one", protocol, TIMEOUT).await, Writer::start(sim, "other", protocol, TIMEOUT).await);
        put(1, &["a=plain"]).await.unwrap();
        assert_eq!(one.write(1, "b=slow").await, Ok(1));
        other.transact(1, "c=aborted", Abort).await;
        other.transact(1, "d=committed", Commit).await;
        sleep(ms(300)).await;
        assert_eq!((last_stable(1).await, latest(1).await), (Ok(1), Ok(6)));
        for broker in [1, 2] {
            assert_eq!(read_committed(broker, 0).await.unwrap(), ["a=plain"]);
        }
        one.end(Commit).await.unwrap();
        sleep(ms(300)).await;
        for broker in [1, 2] {
            assert_eq!(read_committed(broker, 0).await.unwrap(), ["a=plain", "b=slow", "d=committed"]);
        }
    });
}

#[test]
fn a_late_write_opens_no_transaction_and_joins_no_later_one() {
    story(&[], async |sim, protocol| {
        let writer = Writer::start(sim, "id", protocol, TIMEOUT).await;
        writer.write(1, "a=aborted").await.unwrap();
        let late = writer.batch("b=late");
        writer.end(Abort).await.unwrap();
        expect(1, 0, &[""; 0]).await;
        let refusal =
            if protocol == Protocol::Older { ErrorCode::TransactionAbortable } else { ErrorCode::InvalidProducerEpoch };
        assert_eq!(writer.send(1, late.clone()).await, Err(refusal));
        // In the older protocol a client that has lost a batch starts again, which is all that can tell the two apart.
        let writer =
            if protocol == Protocol::Older { Writer::start(sim, "id", protocol, TIMEOUT).await } else { writer };
        writer.write(1, "c=next").await.unwrap();
        assert_eq!(writer.send(1, late).await, Err(ErrorCode::InvalidProducerEpoch));
        writer.end(Commit).await.unwrap();
        expect(1, 0, &["c=next"]).await;
    });
}

#[test]
fn a_marker_that_comes_again_does_not_end_the_next_transaction() {
    story(&[], async |sim, protocol| {
        let writer = Writer::start(sim, "id", protocol, TIMEOUT).await;
        writer.write(1, "a=aborted").await.unwrap();
        // The marker is written, and its coordinator never hears so. The next one sends it again, and the first one's
        // own second try stays on its way until the next transaction has begun.
        sim.machine(1).stall_disk(ms(500));
        writer.end(Abort).await.unwrap();
        sleep(ms(100)).await;
        sim.machine(3).pause();
        sim.await_state(1, &[1, 2]).await;
        writer.write(1, "b=committed").await.unwrap();
        sim.machine(3).resume();
        sleep(ms(3000)).await;
        assert_eq!((last_stable(1).await, latest(1).await), (Ok(2), Ok(3)));
        writer.end(Commit).await.unwrap();
        expect(1, 0, &["b=committed"]).await;
    });
}

#[test]
fn a_new_producer_fences_the_old_one_and_aborts_its_transaction() {
    story(&[], async |sim, protocol| {
        let old = Writer::start(sim, "id", protocol, TIMEOUT).await;
        old.write(1, "a=old").await.unwrap();
        let new = Writer::start(sim, "id", protocol, TIMEOUT).await;
        assert_eq!(old.send(1, old.batch("b=old")).await, Err(ErrorCode::InvalidProducerEpoch));
        for outcome in [Commit, Abort] {
            assert_eq!(old.end(outcome).await, Err(ErrorCode::ProducerFenced));
        }
        new.transact(1, "c=new", Commit).await;
        expect(1, 0, &["c=new"]).await;
    });
}

#[test]
fn a_transaction_times_out_under_its_next_coordinator() {
    story(&[], async |sim, protocol| {
        let writer = Writer::start(sim, "id", protocol, ms(4000)).await;
        writer.write(1, "a=forgotten").await.unwrap();
        put(1, &["b=plain"]).await.unwrap();
        sim.machine(3).cut_power();
        sleep(ms(3500)).await;
        assert_eq!(last_stable(1).await, Ok(0));
        expect(1, 0, &["b=plain"]).await;
        assert!(writer.end(Commit).await.is_err());
        assert_eq!(events::count("transaction_timeout"), 1);
    });
}

#[test]
fn a_commit_survives_power_cuts_at_any_moment_with_its_offsets() {
    story(&[], async |sim, protocol| {
        let (writer, group, mut written) =
            (Writer::start(sim, "id", protocol, TIMEOUT).await, Group::new(&sim.client, "g"), vec![]);
        for step in 0..24 {
            sim.await_whole_isrs(TOPIC).await;
            let (leader, offsets) =
                (sim.state(1).await.unwrap().0.unwrap(), Offsets::from([(TOPIC.into(), [(0, Offset(step))].into())]));
            written.push(format!("k={step}"));
            writer.write(leader, &written[step as usize]).await.unwrap();
            settled(async || writer.transactor.send_offsets(&group, &offsets).await).await.unwrap();
            let strike = async {
                sleep(Duration::from_micros(step as u64 * 300)).await;
                for id in if step % 4 == 0 { 1..=3 } else { step as i32 % 4..=step as i32 % 4 } {
                    sim.machine(id).cut_power();
                }
                sleep(ms(500)).await;
                sim.start_all().await;
            };
            futures_util::future::join(writer.end(Commit), strike).await.0.unwrap();
            assert_eq!(settled(async || group.stable_offsets().await).await, Ok(offsets));
        }
        sim.await_whole_isrs(TOPIC).await;
        expect(sim.state(1).await.unwrap().0.unwrap(), 0, &written).await;
    });
}

#[test]
fn a_marker_that_is_truncated_away_is_written_again() {
    story(&[], async |sim, protocol| {
        let writer = Writer::start(sim, "id", protocol, TIMEOUT).await;
        writer.write(1, "a=aborted").await.unwrap();
        sim.cut(1, &[2]);
        sim.machine(1).cut_link_to(sim.machine(3));
        writer.end(Abort).await.unwrap();
        sleep(ms(100)).await;
        assert_eq!(last_stable(1).await, Ok(0));
        sim.machine(1).kill();
        sim.await_state(2, &[2, 3]).await;
        put(2, &["b=plain"]).await.unwrap();
        sim.mend();
        sim.start(1);
        sim.await_state(2, &[1, 2, 3]).await;
        sim.stop(2).await;
        sim.await_state(1, &[1, 3]).await;
        writer.transact(1, "c=committed", Commit).await;
        expect(1, 0, &["b=plain", "c=committed"]).await;
    });
}

#[test]
fn aborted_transactions_stay_hidden_through_restarts_lost_files_and_retention() {
    story(&[], async |sim, protocol| {
        let (writer, mut committed) = (Writer::start(sim, "id", protocol, TIMEOUT).await, vec![]);
        for number in 0..40 {
            let item = format!("k={number}");
            writer.transact(1, &item, if number % 4 == 0 { Commit } else { Abort }).await;
            committed.extend((number % 4 == 0).then_some(item));
        }
        sleep(ms(12_000)).await;
        for lost in 0..2 {
            sim.ids().into_iter().for_each(|id| sim.machine(id).cut_power());
            for id in sim.brokers() {
                let archives = sim.files(id, "/aborted-");
                assert_eq!(archives.len(), 3);
                archives[..lost].iter().for_each(|path| sim.machine(id).disk(|disk| disk.remove(path)));
            }
            sim.start_all().await;
            sim.await_whole_isrs(TOPIC).await;
            let leader = sim.state(1).await.unwrap().0.unwrap();
            eventually("the log can be read", async || {
                read_committed(leader, 0).await.is_ok_and(|read| read.len() >= 10)
            })
            .await;
            expect(leader, 0, &committed).await;
        }
        let leader = sim.state(1).await.unwrap().0.unwrap();
        assert_eq!(delete_records(leader, 61).await, Ok(61));
        expect(leader, 61, &committed[8..]).await;
        sleep(ms(500)).await;
        assert!(sim.brokers().into_iter().all(|id| sim.files(id, "/aborted-").len() <= 1));
    });
}

#[test]
fn a_transaction_hidden_by_damage_counts_once_it_is_repaired() {
    story(&[], async |sim, protocol| {
        let writer = Writer::start(sim, "id", protocol, TIMEOUT).await;
        // Large enough to pass the journal by.
        writer.transact(1, &format!("a=aborted{}", "-".repeat(20_000)), Abort).await;
        writer.transact(1, "b=committed", Commit).await;
        expect(1, 0, &["b=committed"]).await;
        sim.machine(1).kill();
        damage(sim, 1, "a=aborted");
        sim.start(1);
        sim.await_state(2, &[1, 2, 3]).await;
        sim.stop(2).await;
        sim.await_state(1, &[1, 3]).await;
        expect(1, 0, &["b=committed"]).await;
        assert!(events::count("repair") > 0);
    });
}

#[test]
fn compaction_keeps_committed_values_and_in_time_nothing_else() {
    story(COMPACTING, async |sim, protocol| {
        let (writer, slow) =
            (Writer::start(sim, "id", protocol, TIMEOUT).await, Writer::start(sim, "slow", protocol, TIMEOUT).await);
        writer.transact(1, "a=1", Commit).await;
        writer.transact(1, "b=1", Commit).await;
        writer.transact(1, "a=aborted", Abort).await;
        slow.write(1, "b=open").await.unwrap();
        writer.transact(1, "c=1", Commit).await;
        sleep(ms(3000)).await;
        assert_eq!(read_committed(1, 0).await.unwrap(), ["a=1", "b=1"]);
        slow.end(Abort).await.unwrap();
        writer.transact(1, "c=2", Commit).await;
        sleep(ms(9000)).await;
        // A replica that copies the compacted log must find nothing open in it.
        sim.wipe(2);
        sim.start(2);
        sleep(ms(1000)).await;
        sim.await_state(1, &[1, 2, 3]).await;
        sim.stop(1).await;
        sim.await_state(2, &[2, 3]).await;
        expect(2, 0, &["a=1", "b=1", "c=2"]).await;
        sim.heal_and_expect(&["a=1", "b=1", "c=2"]).await;
    });
}

#[test]
fn a_repair_from_a_replica_that_has_not_compacted_brings_no_aborted_value_back() {
    const SETTINGS: Settings<'_> = &[
        ("log.cleaner.enable", "true|true|false"),
        ("log.cleaner.backoff.ms", "300"),
        ("log.cleaner.min.cleanable.ratio", "0"),
        ("log.roll.ms", "300"),
    ];
    story(SETTINGS, async |sim, protocol| {
        sim.alter(THE_TOPIC, "cleanup.policy", Some("compact")).await;
        sim.stop(2).await;
        let writer = Writer::start(sim, "id", protocol, TIMEOUT).await;
        for (item, outcome) in [("k=committed", Commit), ("k=aborted", Abort), ("o=other", Commit)] {
            writer.transact(1, item, outcome).await;
        }
        sleep(ms(3000)).await;
        sim.start(2);
        sim.await_state(1, &[1, 2, 3]).await;
        sleep(ms(3000)).await;
        sim.stop(2).await;
        // The journals would mend it otherwise.
        for path in [sim.files(2, "/t-0."), sim.files(2, ".journal")].concat() {
            if !path.ends_with("checkpoint") {
                sim.machine(2).disk(|disk| disk.remove(&path));
            }
        }
        sim.stop(1).await;
        sim.start(2);
        sim.await_state(3, &[2, 3]).await;
        sim.start(1);
        sim.await_state(3, &[1, 2, 3]).await;
        sim.stop(3).await;
        sim.stop(1).await;
        sim.start(1);
        sim.await_state(2, &[1, 2]).await;
        for _before_and_after_compaction in 0..2 {
            expect(2, 0, &["k=committed", "o=other"]).await;
            sleep(ms(3000)).await;
        }
        assert!(events::count("repair") > 0);
    });
}

#[test]
fn a_new_epoch_aborts_what_an_unclean_election_left_open_and_gets_its_own_offset() {
    story(&[], async |sim, protocol| {
        sim.alter(THE_TOPIC, "unclean.leader.election.enable", Some("true")).await;
        let writer = Writer::start(sim, "id", protocol, TIMEOUT).await;
        writer.write(1, "a=aborted").await.unwrap();
        sim.stop(2).await;
        writer.end(Abort).await.unwrap();
        expect(1, 0, &[""; 0]).await;
        sleep(ms(100)).await;
        [1, 3].into_iter().for_each(|id| sim.machine(id).cut_power());
        sim.start(2);
        sim.await_state(2, &[2]).await;
        sim.start_all().await;
        for topic in [TOPIC, STATE_TOPIC] {
            sim.await_whole_isrs(topic).await;
        }
        let writer = Writer::start(sim, "id", protocol, TIMEOUT).await;
        assert_eq!(writer.write(2, "b=committed").await, Ok(2));
        writer.end(Commit).await.unwrap();
        expect(2, 0, &["b=committed"]).await;
        assert_eq!(events::count("orphaned_transaction"), 1);
    });
}

#[test]
fn a_transaction_that_no_coordinator_knows_is_aborted() {
    story(&[("transaction.max.timeout.ms", "5000")], async |sim, protocol| {
        let writer = Writer::start(sim, "id", protocol, ms(5000)).await;
        writer.write(1, "a=orphan").await.unwrap();
        put(1, &["b=plain"]).await.unwrap();
        sim.client.delete_topic(STATE_TOPIC).await.unwrap();
        expect(1, 0, &["b=plain"]).await;
        assert_eq!(events::count("orphaned_transaction"), 1);
    });
}

#[test]
fn a_long_transaction_is_no_orphan_and_a_deleted_topic_does_not_hold_it_up() {
    story(&[], async |sim, protocol| {
        let writer = Writer::start(sim, "id", protocol, TIMEOUT * 5).await;
        writer.write(1, "a=patient").await.unwrap();
        sim.create("gone", &[1, 2, 3], &[]).await;
        settled(async || writer.transactor.add_partitions("gone", &[0]).await).await.unwrap();
        sim.client.delete_topic("gone").await.unwrap();
        sleep(TIMEOUT * 3).await;
        writer.end(Commit).await.unwrap();
        writer.transact(1, "b=next", Commit).await;
        expect(1, 0, &["a=patient", "b=next"]).await;
    });
}

#[test]
fn idle_ids_expire_by_time_and_early_when_memory_is_spent() {
    const SETTINGS: Settings<'_> = &[
        ("transactional.id.expiration.ms", "20000"),
        ("transaction.remove.expired.transaction.cleanup.interval.ms", "1000"),
        ("memory.bytes", "134217728"),
    ];
    story(SETTINGS, async |sim, protocol| {
        let count = async || call(3, &ListTransactionsRequest::default()).await.unwrap().transaction_states.len();
        let busy = Writer::start(sim, "busy", protocol, TIMEOUT).await;
        busy.write(1, "a=kept").await.unwrap();
        for number in 0..100 {
            Writer::start(sim, &format!("{number:030000}"), protocol, TIMEOUT).await;
        }
        assert!((60..75).contains(&count().await));
        sleep(ms(22_000)).await;
        assert_eq!(count().await, 1);
        let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![text("busy").into()]);
        let described = Coordinator::of_transaction(&sim.client, "busy").ask(&request).await.unwrap();
        assert_eq!(described.transaction_states[0].topics[0].partitions, [0]);
        busy.end(Commit).await.unwrap();
        expect(1, 0, &["a=kept"]).await;
    });
}
