use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use ringwake::{admin, bench, dev, doctor, exit, log, say, serve};
use ringwake_runtime::memory;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[global_allocator]
static ALLOCATOR: memory::Allocator = memory::Allocator;

/// A Kafka-compatible replicated log that flushes every acknowledged write.
#[derive(Parser)]
#[command(name = "ringwake", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a cluster on this machine, with no configuration
    Dev(dev::Options),
    /// Run one broker
    Serve(serve::Options),
    /// Measure Ringwake or any Kafka-compatible cluster
    #[command(subcommand)]
    Bench(bench::Command),
    #[command(flatten)]
    Admin(admin::Command),
    /// Read or check the data directory of a stopped broker, without changing it
    Log(log::Options),
    /// Check that this machine can run a broker, and name each fix. Exits with 3 if it cannot
    Doctor(doctor::Options),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let log =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(log).with(Targets::new().with_target("ringwake", Level::INFO)).init();
    let outcome = match Cli::parse().command {
        Command::Dev(options) => dev::run(&options),
        Command::Serve(options) => serve::run(&options),
        Command::Bench(command) => bench::run(command),
        Command::Admin(command) => admin::run(command),
        Command::Log(options) => log::run(options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Completions { shell } => {
            let mut script = vec![];
            clap_complete::generate(shell, &mut Cli::command(), "ringwake", &mut script);
            say::line(format_args!("{}", String::from_utf8_lossy(&script).trim_end()));
            Ok(())
        }
    };
    match outcome.and_then(|()| say::check()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _nobody_reads = writeln!(std::io::stderr(), "error: {error:#}");
            exit::code_for(&error).into()
        }
    }
}
