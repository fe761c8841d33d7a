//! Whole clusters, controller and clients included, in a seeded simulation.
//!
//! `RINGWAKE_SEEDS=A..B` chooses the seeds of the random runs, and `RINGWAKE_LOG=1` prints the nodes' logs.
//! A test named `rule_NN_…` is the scenario for that rule of `docs/replication.md`.

mod access;
mod cluster;
mod compaction;
mod disk;
mod elections;
mod events;
mod fuzz;
mod groups;
mod isr;
mod load;
mod members;
mod metrics;
mod moves;
mod overload;
mod producers;
mod protocol;
mod quotas;
mod random_faults;
mod reads;
mod replicas;
mod requests;
mod restore;
mod retention;
mod rights;
mod settings;
mod transactions;
mod truncation;
mod voters;
