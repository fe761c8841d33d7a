//! Saving a report.

use std::path::PathBuf;

use anyhow::Context;
use ringwake_bench::report::{Comparison, Report, Until, page, write_distribution, write_log};

const MAX_STEM_CHARS: usize = 60;

#[derive(clap::Args)]
#[command(next_help_heading = "Results")]
pub struct Output {
    /// Where to save the page, the JSON and the histograms. Earlier results there are kept
    #[arg(long, value_name = "DIR", default_value = "ringwake-results")]
    out: PathBuf,
}

/// What is safe of a label in a file's name.
fn stem(label: &str) -> String {
    let words: Vec<_> = label.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    if words.is_empty() { "run".into() } else { words.join("-").chars().take(MAX_STEM_CHARS).collect() }
}

impl Output {
    /// So that a bad path does not cost a whole run.
    pub fn check(&self) -> anyhow::Result<()> {
        let trying = std::fs::create_dir_all(&self.out).and_then(|()| tempfile::tempfile_in(&self.out));
        trying.map(drop).with_context(|| format!("cannot write to {}", self.out.display()))
    }

    /// Gives the page's path.
    pub fn save(
        &self,
        label: &str,
        report: &Report,
        comparisons: &[(&str, Comparison<'_>)],
    ) -> anyhow::Result<PathBuf> {
        let path = |name: &str, extension: &str| self.out.join(format!("{name}.{extension}"));
        let mut names = (1..).map(|number| if number == 1 { stem(label) } else { format!("{}-{number}", stem(label)) });
        let name =
            names.find(|name| !path(name, "json").exists() && !path(name, "html").exists()).expect("they never end");
        let write = |path: PathBuf, content: &[u8]| {
            std::fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
        };
        write(path(&name, "json"), (serde_json::to_string_pretty(report)? + "\n").as_bytes())?;
        for run in report.results() {
            let name = if report.results().len() == 1 { name.clone() } else { format!("{name}.{}", stem(&run.label)) };
            for (until, _) in run.latencies() {
                let (mut log, mut distribution) = (vec![], vec![]);
                write_log(run, until, &mut log)?;
                write_distribution(run, until, &mut distribution)?;
                let what = if until == Until::Acknowledged { "ack" } else { "e2e" };
                write(path(&name, &format!("{what}.hlog")), &log)?;
                write(path(&name, &format!("{what}.hgrm")), &distribution)?;
            }
        }
        write(path(&name, "html"), page(std::slice::from_ref(report), comparisons).as_bytes())?;
        Ok(path(&name, "html"))
    }
}
