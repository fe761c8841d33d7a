//! Batches that keep their offsets.

use std::ops::Range;

use bytes::{BufMut, Bytes, BytesMut};
use ringwake_wire::batch::Sequence;
use ringwake_wire::{ErrorCode, Offset, ProducerId, restore};

use crate::cluster::{TOPIC, scenario};
use crate::requests::{ALL, Answer, batch, call, fetch, latest, outcome, produce, produce_request, produce_to};

const SEQUENCE: Sequence = Sequence { producer: ProducerId(0), producer_epoch: 0, first: 0 };
const FAR: i64 = 5_000_000_000;

/// Each value is a batch at its offset.
async fn put(broker: i32, offsets: Range<i64>, values: &[(i64, &str)]) -> Answer<()> {
    let mut records = BytesMut::new();
    for (offset, value) in values {
        records.put_i64(*offset);
        records.put_slice(&batch(&[value], Some(SEQUENCE))[8..]);
    }
    let request =
        restore::mark(produce_request(TOPIC, ALL, Bytes::from(records)), &(Offset(offsets.start)..Offset(offsets.end)));
    outcome(call(broker, &request).await?.responses[0].partition_responses[0].error_code, ())
}

#[test]
fn gaps_are_kept_and_a_repeat_at_the_next_leader_adds_nothing() {
    scenario(&[], async |sim| {
        assert_eq!(put(1, 0..FAR + 1, &[(7, "a"), (FAR, "b")]).await, Ok(()));
        sim.machine(1).cut_power();
        sim.await_state(2, &[2, 3]).await;
        assert_eq!(put(2, 0..FAR + 9, &[(7, "a"), (FAR, "b"), (FAR + 1, "c")]).await, Ok(()));
        assert_eq!((latest(2).await, fetch(2, 8).await.unwrap()), (Ok(FAR + 9), vec!["b".into(), "c".into()]));
        // The id that those batches had is now another producer's.
        assert_eq!(produce_to(2, TOPIC, ALL, batch(&["d"], Some(SEQUENCE))).await, Ok(FAR + 9));
        sim.heal_and_expect(&["a", "b", "c", "d"]).await;
    });
}

#[test]
fn what_does_not_fit_the_log_is_refused() {
    scenario(&[], async |sim| {
        produce(1, ALL, &["other"]).await.unwrap();
        let wrong: [(_, &[_]); 7] = [
            (0..1, &[(0, "a")]),
            (0..3, &[(2, "a")]),
            (2..3, &[(2, "a")]),
            (1..2, &[(2, "a")]),
            (1..9, &[(3, "a"), (2, "b")]),
            (1..1, &[]),
            (1..i64::MAX, &[]),
        ];
        for (offsets, values) in wrong {
            assert_eq!(put(1, offsets.clone(), values).await, Err(ErrorCode::InvalidRecord), "{offsets:?}");
        }
        sim.heal_and_expect(&["other"]).await;
    });
}
