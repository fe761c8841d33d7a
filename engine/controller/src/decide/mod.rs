//! The controller's rules: plain functions from an image and a request to the records that answer it.

mod access;
mod brokers;
mod election;
mod isr;
mod placement;
mod reassignment;
mod settings;
mod topics;

pub use access::{AccessChange, change_access, delete_acls};
pub use brokers::{Registration, register, remove_broker, set_defaults, set_fenced};
pub use election::{Election, elect};
pub use isr::change_isrs;
pub use reassignment::{awaited_leader, reassign};
pub use settings::{Alteration, Edit, alter_settings, edited};
pub use topics::{
    Growth, Layout, METADATA_TOPIC, NewTopic, check_topic_name, create_topics, delete_topic, grow_topics,
};
