//! Quotas, against clients that ignore being told to pause.

use futures_util::future::join_all;
use kafka_protocol::messages::AlterClientQuotasRequest;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use ringwake_runtime::{now, sleep};
use ringwake_wire::codec::text;

use crate::cluster::{TOPIC, ms, scenario};
use crate::requests::{ALL, batch, call, connect, fetch_request, produce, produce_request};

/// No name is the default.
async fn set_quota(entity: &[(&str, Option<&str>)], key: &str, rate: f64) -> i16 {
    let parts = entity
        .iter()
        .map(|(kind, name)| EntityData::default().with_entity_type(text(*kind)).with_entity_name(name.map(text)));
    let entry = EntryData::default()
        .with_entity(parts.collect())
        .with_ops(vec![OpData::default().with_key(text(key)).with_value(rate)]);
    let code =
        call(1, &AlterClientQuotasRequest::default().with_entries(vec![entry])).await.unwrap().entries[0].error_code;
    sleep(ms(1000)).await;
    code
}

/// The seconds that four connections take to write 400 kB between them, and whether they were told to pause.
async fn write_400_kb() -> (u64, bool) {
    let write = async |_| {
        let (connection, request, mut was_told) =
            (connect(1).await, produce_request(TOPIC, ALL, batch(&[&"x".repeat(4000)], None)), false);
        for _ in 0..25 {
            was_told |= connection.call(&request).await.unwrap().throttle_time_ms > 0;
        }
        was_told
    };
    let (began, told) = (now(), join_all((0..4).map(write)).await);
    ((now() - began).as_secs_f64().round() as u64, told.contains(&true))
}

#[test]
fn the_most_specific_quota_holds_across_connections_and_shards() {
    scenario(&[], async |_| {
        // The first second's worth is free.
        let steps: [(&[_], _, _); 4] = [
            (&[("user", Some("another"))], 1000.0, 0..=2),
            (&[("client-id", None)], 50_000.0, 6..=8),
            (&[("user", None)], 80_000.0, 4..=5),
            (&[("user", Some("ANONYMOUS")), ("client-id", Some("ringwake"))], 1e9, 0..=2),
        ];
        for (entity, rate, expected) in steps {
            assert_eq!(set_quota(entity, "producer_byte_rate", rate).await, 0);
            let (seconds, was_told) = write_400_kb().await;
            assert!(expected.contains(&seconds) && was_told == (seconds > 2), "{entity:?}: {seconds} s");
        }
        for (key, rate) in [("request_percentage", 1.0), ("producer_byte_rate", 0.0), ("producer_byte_rate", f64::NAN)]
        {
            assert_ne!(set_quota(&[("user", None)], key, rate).await, 0);
        }
    });
}

#[test]
fn fetches_are_held_to_their_quota() {
    scenario(&[], async |_| {
        produce(1, ALL, &[&"x".repeat(20_000)]).await.unwrap();
        set_quota(&[("client-id", Some("ringwake"))], "consumer_byte_rate", 40_000.0).await;
        let (connection, began) = (connect(1).await, now());
        let answers = join_all((0..13).map(|_| connection.call(&fetch_request(TOPIC, 0)))).await;
        assert!(
            answers[12].as_ref().unwrap().throttle_time_ms > 400 && (ms(4500)..ms(6000)).contains(&(now() - began)),
            "{:?}",
            now() - began
        );
    });
}
