//! `ringwake doctor`. Apart from trying io_uring, it uses plain system calls, so that it works where that does not.

mod addresses;
mod disk;
mod machine;

use std::num::NonZeroUsize;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::ensure;
use serde::Serialize;
use serde_json::json;

use crate::exit::Exit;
use crate::output::{Output, printable};
use crate::serve;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    settings: serve::Settings,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// A broker runs, but badly or at a risk.
    Warning,
    Failed,
}

struct Check {
    name: String,
    verdict: Verdict,
    found: String,
    fix: Option<String>,
}

impl Check {
    fn ok(name: &str, found: impl ToString) -> Self {
        Self { name: name.into(), verdict: Verdict::Ok, found: found.to_string(), fix: None }
    }

    fn failed(name: &str, found: impl ToString, fix: impl ToString) -> Self {
        Self { verdict: Verdict::Failed, fix: Some(fix.to_string()), ..Self::ok(name, found) }
    }

    fn warn_if(self, is_poor: bool, fix: impl ToString) -> Self {
        if is_poor { Self { verdict: Verdict::Warning, fix: Some(fix.to_string()), ..self } } else { self }
    }
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let host = serve::host(NonZeroUsize::MIN)?;
    let mut checks = vec![machine::io_uring(), machine::open_files(host.max_open_files)];
    match options.settings.read(&host) {
        Ok(config) => {
            let ignored = format!("these have no effect here, and can go: {}", config.ignored.join(", "));
            let settings = Check::ok("settings", format!("node {}, {} shards", config.node, config.shards.len()));
            checks.extend([
                settings.warn_if(!config.ignored.is_empty(), ignored),
                machine::memory(&config.memory, host.memory_bytes),
            ]);
            checks
                .extend(config.security.all_tls().filter_map(|(name, tls)| Some(certificate(name, tls.expires_ms()?))));
            let is_running = disk::is_in_use(&config.data_directory);
            checks.extend(disk::check(&config, is_running));
            checks.extend(addresses::check(&config.network, is_running));
        }
        Err(error) => {
            let fix = "correct this, and run doctor again to check the memory, the disk and the addresses";
            checks.push(Check::failed("settings", format!("{error:#}"), fix));
        }
    }
    let failed = checks.iter().filter(|check| check.verdict == Verdict::Failed).count();
    show(&checks, options.output);
    ensure!(failed == 0, Exit::Unwell(format!("{failed} of {} checks failed", checks.len())));
    Ok(())
}

#[allow(clippy::disallowed_methods, reason = "the runtime's clock needs io_uring")]
fn certificate(listener: &str, expires_ms: i64) -> Check {
    const NOTICE: Duration = Duration::from_secs(14 * 24 * 3600);
    let expires = UNIX_EPOCH + Duration::from_millis(expires_ms as u64);
    let (name, found) =
        (format!("certificate {listener}"), format!("is valid until {}", humantime::format_rfc3339_seconds(expires)));
    let fix = "put a new certificate in the keystore; a running node takes it up";
    match expires.duration_since(SystemTime::now()) {
        Ok(left) => Check::ok(&name, found).warn_if(left < NOTICE, fix),
        Err(_) => Check::failed(&name, found, fix),
    }
}

/// Fixes are too long for a column.
fn show(checks: &[Check], output: Output) {
    let row = |check: &Check| {
        let mut row = json!({"check": check.name, "result": check.verdict, "found": check.found});
        if output.json {
            row["fix"] = json!(check.fix);
        }
        row
    };
    output.show(&checks.iter().map(row).collect());
    for check in checks.iter().filter(|_| !output.json) {
        check.fix.iter().for_each(|fix| say!("\nTo fix {}: {}.", printable(&check.name), printable(fix)));
    }
}
