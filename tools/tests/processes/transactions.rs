//! Transactions as the commands see them: `transaction`, `consume`, `backup`, `restore` and `bench`.

use std::time::Duration;

use ringwake::local_cluster::LocalCluster;
use ringwake_bench::transactional::TransactionalProducer;
use ringwake_runtime::wall_clock_ms;
use ringwake_wire::Offset;
use ringwake_wire::batch::{BatchBuilder, Outcome};
use ringwake_wire::client::{Cluster, Group, Offsets, Protocol};
use rustix::process::Signal;
use serde_json::json;

use crate::running::Operator;
use crate::{scratch, three_brokers};

/// Writes each value in a transaction of its own, with its offset as that of a group named like the id. With no
/// outcome it is left open.
pub fn transact(
    cluster: &LocalCluster,
    topic: &'static str,
    id: &'static str,
    values: Vec<(&'static str, Option<Outcome>)>,
) {
    let client = Cluster::new(cluster.addresses());
    let writing = async move {
        Cluster::retry(Duration::from_secs(30), async || client.describe(topic).await).await.unwrap();
        let (protocol, group) = (Protocol::of(&client).await.unwrap(), Group::new(&client, id));
        assert_eq!(protocol, Protocol::Newer);
        let producer =
            TransactionalProducer::start(&client, topic, id, protocol, Duration::from_secs(120)).await.unwrap();
        for (value, outcome) in values {
            let mut batch = BatchBuilder::new(0);
            batch.push(wall_clock_ms(), &[value.as_bytes()]);
            let offset: Offset = producer.write(vec![(0, batch)]).await.unwrap()[0];
            producer.send_offsets(&group, &Offsets::from([(topic.into(), [(0, offset)].into())])).await.unwrap();
            if let Some(outcome) = outcome {
                producer.end(outcome).await.unwrap();
            }
        }
    };
    ringwake_runtime::run(writing).unwrap();
}

#[test]
fn only_what_is_committed_is_printed_and_restored() {
    let (directory, other) = (scratch(), scratch());
    let (cluster, empty) = (three_brokers(&directory), three_brokers(&other));
    let (old, new) = (Operator::new(directory.path(), &cluster), Operator::new(directory.path(), &empty));
    old.run("topic create t");
    transact(
        &cluster,
        "t",
        "a",
        vec![("kept", Some(Outcome::Commit)), ("undone", Some(Outcome::Abort)), ("open", None)],
    );
    old.produce("t", "plain\n");
    assert_eq!(
        (old.run("consume t"), old.run("consume t --uncommitted")),
        ("kept\n".into(), "kept\nundone\nopen\nplain\n".into())
    );

    let described = old.json("transaction describe a");
    assert_eq!((&described["state"], &described["epoch"]), (&json!("Ongoing"), &json!(2)));
    assert!(described["partitions"].as_array().unwrap().contains(&json!({"topic": "t", "partition": 0})));
    assert_eq!(
        old.json("transaction list --open"),
        json!([{"id": "a", "producer": described["producer"], "state": "Ongoing"}])
    );
    assert_eq!(old.json("transaction list --open 1h"), json!([]));
    old.refused("transaction describe b", 1, "there is no transactional id");
    old.refused("backup copy --timeout 1s", 1, "a transaction is open at offset 4");
    old.refused("transaction abort a", 1, "--yes");
    old.run("transaction abort a --yes");
    old.refused("transaction abort a --yes", 1, "no transaction to abort");

    old.run("backup copy");
    new.run("restore copy");
    assert_eq!(new.run("consume t --uncommitted --json"), old.run("consume t --json"));
    assert_eq!((new.run("consume t"), new.column("t", "end")), ("kept\nplain\n".into(), json!([7])));
    assert_eq!(new.json("group describe a")["offsets"][0]["committed"], 0);
}

#[test]
fn the_generator_and_the_checker_use_transactions() {
    let directory = scratch();
    let mut cluster = three_brokers(&directory);
    let operator = Operator::new(directory.path(), &cluster);
    let (succeeded, printed) =
        operator.start("bench run --transaction-size 3 --producers 2 --warm-up 0 --count 300 --out .").finish();
    assert!(succeeded && printed.contains("transactions/s"), "{printed}");
    let listed = operator.json("transaction list");
    let epoch = |row: &serde_json::Value| {
        operator.json(&format!("transaction describe {}", row["id"].as_str().unwrap()))["epoch"].as_u64().unwrap()
    };
    assert_eq!(listed.as_array().unwrap().iter().map(epoch).sum::<u64>(), 100);

    let checking = operator.start("bench check --transactions --rate 200 --duration 3s").until("Checking with topic");
    cluster.end(&[2], Signal::KILL);
    cluster.start(&[2]).unwrap();
    let (succeeded, printed) = checking.finish();
    assert!(succeeded && printed.contains("committed transactions were whole"), "{printed}");
}
