//! What was measured, as data, as text, as HdrHistogram's files and as a page.

mod comparison;
pub mod figures;
mod hdr;
mod histogram;
mod page;
mod text;

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::load::{Load, Plan};

pub use comparison::Comparison;
pub use hdr::{read_log, write_distribution, write_log};
pub use histogram::{Latency, Packed, Recorder};
pub use page::page;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub setting: Setting,
    pub runs: Vec<Run>,
    /// If the runs are the steps of a search.
    pub search: Option<Search>,
}

/// Where and how it was measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub command: String,
    /// The generator's machine.
    pub hardware: BTreeMap<String, String>,
    pub cluster: String,
    /// Those of one broker that are not its defaults.
    pub broker_settings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Search {
    /// For each run, whether it kept up and met the bound.
    pub held: Vec<bool>,
    /// Why it did not get to close in.
    pub cut_short: Option<String>,
}

impl Search {
    /// The run with the highest rate that held.
    pub fn best(&self) -> Option<usize> {
        self.held.iter().rposition(|held| *held)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub label: String,
    /// A run that was read from a histogram log has little more than its timeline.
    pub plan: Option<Plan>,
    pub topic_settings: BTreeMap<String, String>,
    /// When the warm-up ended, since 1970.
    pub started_ms: i64,
    pub seconds: f64,
    pub ended_early: Option<String>,
    pub offered_per_second: Option<f64>,
    /// Acknowledged, and committed too.
    pub messages_per_second: f64,
    /// Of 10⁶ bytes of messages, before compression.
    pub megabytes_per_second: f64,
    pub backlog: Option<Backlog>,
    pub transactions_per_second: Option<f64>,
    pub sends: Sends,
    pub findings: Option<Findings>,
    pub acknowledgement: Option<Latency>,
    pub end_to_end: Option<Latency>,
    pub generator: Option<Generation>,
    /// All brokers together, with the most memory that they had.
    pub brokers: Option<Usage>,
    pub marks: Vec<Mark>,
    /// Broken promises and failed sends, then missed thresholds, then what else a reader should know.
    pub failures: Vec<String>,
    pub missed: Vec<String>,
    pub notes: Vec<String>,
    pub timeline: Vec<Interval>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Backlog {
    pub seconds: f64,
    pub megabytes_per_second: f64,
}

/// Messages, apart from `retries`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sends {
    pub acknowledged: u64,
    pub failed: u64,
    pub unfinished: u64,
    pub retries: u64,
}

/// Messages, those of the warm-up included.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub read: u64,
    /// `None` if it could not be checked.
    pub lost: Option<u64>,
    pub duplicated: u64,
    pub reordered: u64,
    pub damaged: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Generation {
    pub cores: f64,
    /// How long after it could have built a message it did.
    pub late_p99_ms: f64,
    pub was_the_limit: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
    pub disk_written_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mark {
    pub second: f64,
    pub kind: MarkKind,
    pub text: String,
    /// For a fault, the longest that a partition then kept its producers waiting between two acknowledgements.
    pub gap_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MarkKind {
    Fault,
    Recovery,
    Leader,
    IsrShrink,
}

/// What ended within a stretch of time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interval {
    pub from_second: f64,
    pub seconds: f64,
    pub offered: Option<f64>,
    pub acknowledged: u64,
    pub consumed: u64,
    pub longest_gap_ms: f64,
    /// Until acknowledged.
    pub p99_ms: Option<f64>,
    pub brokers: Option<Usage>,
    pub acknowledgement: Packed,
    pub end_to_end: Packed,
}

/// Where a latency ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Acknowledged,
    Consumed,
}

impl Display for Until {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == Self::Acknowledged { "acknowledged" } else { "consumed" })
    }
}

impl Interval {
    pub fn latencies(&self, until: Until) -> &Packed {
        if until == Until::Acknowledged { &self.acknowledgement } else { &self.end_to_end }
    }
}

impl Usage {
    /// What was used between the two, and the memory at the end.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            cpu_seconds: (self.cpu_seconds - earlier.cpu_seconds).max(0.0),
            resident_bytes: self.resident_bytes,
            disk_written_bytes: self.disk_written_bytes.saturating_sub(earlier.disk_written_bytes),
        }
    }
}

impl Run {
    pub fn latency(&self, until: Until) -> Option<&Latency> {
        if until == Until::Acknowledged { self.acknowledgement.as_ref() } else { self.end_to_end.as_ref() }
    }

    pub fn latencies(&self) -> impl Iterator<Item = (Until, &Latency)> {
        [Until::Acknowledged, Until::Consumed].into_iter().filter_map(|until| Some((until, self.latency(until)?)))
    }

    /// Whether it only read a backlog.
    pub fn only_reads(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| plan.load == Load::None)
    }

    pub fn worst_p99_ms(&self) -> Option<f64> {
        self.latencies().map(|(_, latency)| latency.p99_ms).reduce(f64::max)
    }

    /// What to call a latency. Another tool's log does not say what it measured.
    pub fn name_of(&self, until: Until) -> String {
        if self.plan.is_some() || until == Until::Consumed { format!("until {until}") } else { "as logged".into() }
    }
}

impl Report {
    /// The runs that stand for it: of a search, the best, or else the last.
    pub fn results(&self) -> &[Run] {
        match self.search.as_ref().map(Search::best) {
            Some(Some(best)) => self.runs.get(best..=best).unwrap_or_default(),
            Some(_) => &self.runs[self.runs.len().saturating_sub(1)..],
            None => &self.runs,
        }
    }

    /// Why the command should fail. A search expects some of its steps to be too much.
    pub fn failures(&self) -> Vec<&str> {
        let violations = self.runs.last().filter(|last| self.search.is_some() && last.sends.unfinished == 0);
        let own = self.results().iter().flat_map(|run| run.failures.iter().chain(&run.missed));
        let mut all: Vec<_> =
            own.chain(violations.into_iter().flat_map(|last| &last.failures)).map(String::as_str).collect();
        all.extend(self.search.as_ref().is_some_and(|search| search.best().is_none()).then_some("No rate held."));
        all.sort();
        all.dedup();
        all
    }
}
