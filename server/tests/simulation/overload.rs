//! Clients that take memory and do not give it back. Each simulated shard has only 1 MiB.

use bytes::Bytes;
use futures_util::future::join_all;
use ringwake_runtime::net::Socket;
use ringwake_runtime::{sleep, timeout};
use ringwake_wire::codec::encode_request;

use crate::cluster::{TOPIC, address, ms, scenario};
use crate::requests::{ALL, fetch, fetch_request, produce};

/// Opens many connections that send `bytes` and do nothing more, and checks that others are still served.
async fn others_are_served_beside(bytes: Bytes) {
    let mut sockets = vec![];
    for _ in 0..12 {
        let socket = Socket::connect(&address(1)).await.unwrap();
        timeout(ms(20), socket.send(vec![bytes.clone()])).await;
        sockets.push(socket);
    }
    sleep(ms(100)).await;
    let served = async { (produce(1, ALL, &[&"x".repeat(300_000)]).await.is_ok(), fetch(1, 0).await.is_ok()) };
    assert_eq!(timeout(ms(15_000), served).await, Some((true, true)));
}

#[test]
fn half_sent_requests_do_not_starve_others() {
    scenario(&[], async |_| {
        others_are_served_beside([&50_000_000i32.to_be_bytes()[..], &[0; 200_000]].concat().into()).await
    });
}

#[test]
fn consumers_that_never_read_do_not_starve_others() {
    scenario(&[], async |_| {
        produce(1, ALL, &[&"x".repeat(900_000)]).await.unwrap();
        others_are_served_beside(encode_request(0, 12, &fetch_request(TOPIC, 0)).unwrap().concat().repeat(50).into())
            .await;
    });
}

#[test]
fn requests_larger_than_the_budget_take_turns() {
    scenario(&[], async |_| {
        let large = "x".repeat(1_000_000);
        let mut offsets = join_all((0..10).map(async |_| produce(1, ALL, &[&large]).await.unwrap())).await;
        offsets.sort();
        assert_eq!(offsets, Vec::from_iter(0..10));
    });
}
