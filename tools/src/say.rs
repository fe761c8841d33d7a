//! Printing that goes on if nobody reads, as after `| head`, so that a command still saves and cleans up.

use std::io::{self, Write};
use std::sync::OnceLock;

static FAILURE: OnceLock<io::Error> = OnceLock::new();

pub fn line(text: std::fmt::Arguments<'_>) {
    if let Err(error) = writeln!(io::stdout(), "{text}")
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        FAILURE.get_or_init(|| error);
    }
}

/// Fails if a line could not be written for any other reason, such as a full disk.
pub fn check() -> anyhow::Result<()> {
    FAILURE.get().map_or(Ok(()), |error| anyhow::bail!("cannot write the output: {error}"))
}

macro_rules! say {
    ($($text:tt)*) => {
        $crate::say::line(format_args!($($text)*))
    };
}

/// To standard error.
macro_rules! remark {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _nobody_reads = writeln!(std::io::stderr(), $($text)*);
    }};
}
