//! Writing, reading and deleting records.

mod delete_records;
mod describe_producers;
pub mod fetch;
pub mod fetch_session;
mod list_offsets;
mod offset_for_leader_epoch;
pub mod produce;
mod restore;
