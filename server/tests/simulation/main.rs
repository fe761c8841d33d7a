//! Whole clusters, controller and clients included, in a seeded simulation.
//!
//! `RINGWAKE_SEEDS=A..B` chooses the seeds of the random runs, and `RINGWAKE_LOG=1` prints the nodes' logs.
//! A test named `rule_NN_…` is the scenario for that rule of `docs/replication.md`.

mod cluster;
mod disk;
mod elections;
mod events;
mod isr;
mod overload;
mod producers;
mod protocol;
mod random_faults;
mod requests;
mod truncation;
