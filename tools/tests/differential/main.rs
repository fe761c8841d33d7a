//! Sends the same requests, valid and invalid, to Apache Kafka and to Ringwake, at every version that Ringwake
//! advertises, and compares the answers field by field.
//!
//! ```text
//! KAFKA_BOOTSTRAP=127.0.0.1:9092 RINGWAKE_BOOTSTRAP=127.0.0.1:9192 cargo test -p ringwake --test differential
//! ```
//!
//! Each cluster has nodes 1 to 3, `default.replication.factor=3`, `min.insync.replicas=2`,
//! `group.initial.rebalance.delay.ms=0` and otherwise the defaults. Broker settings are changed and put back, so
//! nothing else should be using them. To check the test itself, give both variables the same Kafka address.
//!
//! With `-- --nocapture`, `DIFFERENTIAL_TRANSCRIPT=newest` prints Kafka's answers at each API's newest version, and
//! `DIFFERENTIAL_TRANSCRIPT=all` at every version.

mod accepted;
mod batches;
mod compare;
mod fixtures;
mod message;
mod normalise;
mod probe;
mod runner;
mod scenarios;
mod tree;

use runner::{Scenario, Sharing};

macro_rules! areas {
    ($($area:ident: $sharing:ident),* $(,)?) => {
        fn all_scenarios() -> Vec<Scenario> {
            [$(scenarios::$area::all()),*].into_iter().flatten().collect()
        }

        $(#[test]
        fn $area() {
            runner::compare_area(scenarios::$area::all(), Sharing::$sharing);
        })*
    };
}

areas! {
    access: Alone,
    broker_settings: Alone,
    classic_groups: Together,
    cluster: Together,
    committed_offsets: Together,
    consumer_groups: Together,
    fetch: Together,
    log_offsets: Together,
    produce: Together,
    reassignments: Alone,
    settings: Together,
    topics: Together,
    // Kafka mixes up the versions of writes that it confirms at the same moment.
    transactions: Alone,
}

#[test]
fn every_advertised_version_has_a_scenario() {
    runner::check_coverage(all_scenarios());
}
