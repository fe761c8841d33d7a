//! Topics and their partitions.

mod create_partitions;
pub mod create_topics;
mod delete_topics;
mod describe_topic_partitions;
mod elect_leaders;
mod metadata;
mod reassignments;
