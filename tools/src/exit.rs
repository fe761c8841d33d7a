//! Exit codes that scripts can tell apart. Any other failure is 1, and a wrong command line 2.

/// Ends the command with its own code, as an error or as an error's context.
#[derive(Debug, thiserror::Error)]
pub enum Exit {
    /// The command worked, and what it looked at is unhealthy or damaged.
    #[error("{0}")]
    Unwell(String),
    #[error("{0}")]
    Unreachable(String),
}

pub fn code_for(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        None => 1,
        Some(Exit::Unwell(_)) => 3,
        Some(Exit::Unreachable(_)) => 4,
    }
}
