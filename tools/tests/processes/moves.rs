//! Growing, balancing and shrinking a cluster under the loss checker.

use std::path::Path;

use ringwake::local_cluster::{LocalCluster, Ports};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::running::{Operator, wait_until};
use crate::{BINARY, scratch};

fn by_broker(operator: &Operator<'_>, field: &str) -> Value {
    operator.json("cluster status --wait-healthy")["brokers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row[field].clone())
        .collect()
}

#[test]
fn a_broker_is_added_given_its_share_and_replaces_another() {
    let directory = scratch();
    let settings = |_| {
        vec![("journal.bytes".into(), "4194304".into()), ("leader.imbalance.check.interval.seconds".into(), "1".into())]
    };
    let mut cluster =
        LocalCluster::configure(Path::new(BINARY), directory.path(), 4, Ports::free().unwrap(), settings).unwrap();
    cluster.start(&[1, 2, 3]).unwrap();
    let operator = Operator::new(directory.path(), &cluster);
    operator.run("topic create t -p 4");
    let lines: String = (0..4000).map(|number| format!("{number}:{number:0500}\n")).collect();
    operator.produce("t -k :", &lines);
    operator.refused("broker drain 3", 1, "needs as many brokers");
    cluster.start(&[4]).unwrap();

    let before = operator.column("t", "replicas");
    let slow = operator.start("cluster balance --throttle 1kB").until("Ctrl-C cancels");
    operator.refused("cluster balance", 1, "moving already");
    assert!(
        operator.json("cluster moves").as_array().unwrap().iter().any(|row| row["to_copy_bytes"].as_u64() > Some(0))
    );
    let (succeeded, printed) = slow.interrupt();
    assert!(!succeeded && printed.contains("Cancelled"), "{printed}");
    let holds = |replicas: &Value, id: i32| {
        replicas.as_array().unwrap().iter().filter(|one| one.as_array().unwrap().contains(&json!(id))).count()
    };
    assert_eq!(
        (holds(&operator.column("t", "replicas"), 4), holds(&before, 4), operator.json("config get")),
        (0, 0, json!([]))
    );

    operator.run("topic create live -p 4");
    let load =
        operator.start("bench run --topic live --rate 500 --warm-up 0 --duration 10m --out results").until("measuring");
    operator.run("cluster balance");
    assert_eq!(
        (by_broker(&operator, "replicas"), by_broker(&operator, "leads")),
        (json!([6, 6, 6, 6]), json!([2, 2, 2, 2]))
    );
    assert_eq!(operator.json("cluster balance"), json!({"moved": 0}));
    operator.run("cluster balance --topic t --placement range");
    assert_eq!(operator.column("t", "leader"), json!([1, 2, 3, 4]));
    operator.refused("topic alter t -r 2", 1, "pass --yes");
    operator.run("topic alter t -r 2 --yes");
    operator.run("topic alter t -r 3 --throttle 50MB/s");

    operator.run("broker drain 3");
    operator.run("topic create later -p 4");
    assert_eq!(by_broker(&operator, "replicas"), json!([12, 12, 0, 12]));
    wait_until("the drained broker's files are gone", || {
        cluster.data_directory(3).join("partitions").read_dir().unwrap().count() == 0
    });
    operator.refused("broker remove 3", 1, "stop it first");
    cluster.end(&[3], Signal::TERM);
    operator.run("broker remove 3");
    assert_eq!(operator.json("voter remove 3"), json!({"voters": [1, 2]}));
    assert_eq!(by_broker(&operator, "broker"), json!([1, 2, 4]));

    let (_, report) = load.interrupt();
    assert!(report.contains("; 0 lost, 0 twice, 0 out of order, 0 damaged"), "{report}");
    let sorted = |text: &str| {
        let mut lines = Vec::from_iter(text.lines().map(String::from));
        lines.sort();
        lines
    };
    assert!(sorted(&operator.run("consume t -k :")) == sorted(&lines));
}
