//! The client's side of the protocol: pipelined connections, and finding each partition's leader.

mod cluster;
mod connection;
mod coordinator;
mod group;
mod offsets;
mod settings;
mod transactor;

pub use cluster::{Cluster, PartitionInfo, TopicSpec};
pub use connection::{Connection, Security};
pub use coordinator::Coordinator;
pub use group::{AnnotatedOffsets, Group, Offsets};
pub use offsets::{EARLIEST, LAST_STABLE, LATEST};
pub use settings::{Owner, Setting, Settings};
pub use transactor::{Protocol, Transactor};

use crate::{ErrorCode, Refusal};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl ClientError {
    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Io(error) => error.kind() != std::io::ErrorKind::PermissionDenied,
            Self::Refused(refusal) => {
                refusal.kind().is_retriable() || refusal.kind() == ErrorCode::ConcurrentTransactions
            }
        }
    }
}
