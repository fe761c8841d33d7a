//! Printing that goes on if nobody reads, as after `| head`, so that a command still saves and cleans up.

macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _nobody_reads = writeln!(std::io::stdout(), $($text)*);
    }};
}

/// To standard error.
macro_rules! remark {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _nobody_reads = writeln!(std::io::stderr(), $($text)*);
    }};
}
