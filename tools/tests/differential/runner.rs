//! Plays scenarios on both clusters, at every version, and checks that no version was left out.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::{Bound, RangeBounds};
use std::rc::Rc;

use anyhow::{Context, Result};
use futures_util::future::{LocalBoxFuture, join, join_all};
use kafka_protocol::messages::ApiKey;

use crate::compare::{Report, spans};
use crate::probe::{Cluster, Entry, Probe, Transcript};
use crate::{fixtures, tree};

pub struct Scenario {
    pub name: &'static str,
    /// The APIs whose versions vary, each within bounds. All others are used at their newest.
    pub subjects: Vec<Subject>,
    pub play: fn(&Probe) -> LocalBoxFuture<'_, Result<()>>,
}

pub struct Subject {
    pub api: ApiKey,
    bounds: (Bound<i16>, Bound<i16>),
}

impl Subject {
    pub fn new(api: ApiKey, versions: impl RangeBounds<i16>) -> Self {
        Self { api, bounds: (versions.start_bound().cloned(), versions.end_bound().cloned()) }
    }
}

/// `scenario!(play, JoinGroup[5..], Heartbeat[..])` plays until each API has been at all of those versions.
macro_rules! scenario {
    ($play:ident, $($api:ident[$versions:expr]),+ $(,)?) => {
        $crate::runner::Scenario {
            name: stringify!($play),
            subjects: vec![$($crate::runner::Subject::new(kafka_protocol::messages::ApiKey::$api, $versions)),+],
            play: |probe| Box::pin($play(probe)),
        }
    };
}
pub(crate) use scenario;

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Together,
    /// For scenarios that change what others would see.
    Alone,
}

pub fn compare_area(scenarios: Vec<Scenario>, sharing: Sharing) {
    let lock = File::create(concat!(env!("CARGO_TARGET_TMPDIR"), "/differential.lock")).expect("a lock file");
    if sharing == Sharing::Alone { lock.lock() } else { lock.lock_shared() }.expect("the lock");
    with_clusters(async move |run, report| {
        for scenario in &scenarios {
            run.compare(scenario, sharing, report).await;
        }
        for cluster in [&run.kafka, &run.ringwake] {
            let probe = Probe::new(cluster.clone(), run.newest_versions(), run.prefix.clone());
            if let Err(error) = fixtures::delete_own_topics(&probe).await {
                report.fault(format!("cannot tidy up {}: {error:#}", cluster.name));
            }
        }
    });
}

pub fn check_coverage(scenarios: Vec<Scenario>) {
    with_clusters(async move |run, report| {
        for (key, advertised) in &run.ringwake.advertised {
            let subjects = scenarios.iter().flat_map(|scenario| &scenario.subjects);
            let subjects: Vec<_> = subjects.filter(|subject| subject.api as i16 == *key).collect();
            let is_covered = |version: &i16| subjects.iter().any(|subject| subject.bounds.contains(version));
            let missing: BTreeSet<_> = advertised.clone().filter(|version| !is_covered(version)).collect();
            let is_excused = run.is_kafka_twice && subjects.is_empty();
            if !missing.is_empty() && !is_excused {
                let api = ApiKey::try_from(*key).map_or(format!("API {key}"), |api| format!("{api:?}"));
                report.fault(format!("{api} v{} is advertised and has no scenario", spans(&missing)));
            }
        }
    });
}

fn with_clusters(test: impl AsyncFnOnce(&Run, &mut Report) + 'static) {
    let [kafka, ringwake] = ["KAFKA_BOOTSTRAP", "RINGWAKE_BOOTSTRAP"].map(|variable| {
        std::env::var(variable).unwrap_or_else(|_| panic!("set {variable} to HOST:PORT of a three-broker cluster"))
    });
    let outcome = ringwake_runtime::run(async move {
        let mut report = Report::default();
        test(&Run::new(&kafka, &ringwake).await?, &mut report).await;
        anyhow::Ok(report)
    });
    outcome.expect("an io_uring").unwrap_or_else(|error| panic!("{error:#}")).conclude();
}

struct Run {
    kafka: Rc<Cluster>,
    ringwake: Rc<Cluster>,
    /// Kafka serves APIs and versions for which there can be no scenario.
    is_kafka_twice: bool,
    prefix: String,
    plays: Cell<usize>,
}

impl Run {
    async fn new(kafka: &str, ringwake: &str) -> Result<Self> {
        Ok(Self {
            kafka: Cluster::discover("kafka", kafka).await.context("KAFKA_BOOTSTRAP")?.into(),
            ringwake: Cluster::discover("ringwake", ringwake).await.context("RINGWAKE_BOOTSTRAP")?.into(),
            is_kafka_twice: kafka == ringwake,
            prefix: format!("d{:08x}", ringwake_runtime::random() as u32),
            plays: Cell::new(0),
        })
    }

    async fn compare(&self, scenario: &Scenario, sharing: Sharing, report: &mut Report) {
        let wanted: Vec<_> = scenario.subjects.iter().map(|subject| (subject.api, self.versions(subject))).collect();
        if let Some((api, _)) = wanted.iter().find(|(_, versions)| versions.is_empty()) {
            return report.fault(format!("{}: ringwake advertises no version of {api:?} that fits", scenario.name));
        }
        // The APIs step back together, so that old versions meet old ones as they do in clients.
        let round_count = wanted.iter().map(|(_, versions)| versions.len()).max().unwrap_or(0);
        let rounds = (0..round_count).map(|round| {
            let pick = |newest_first: &[i16]| newest_first[round.min(newest_first.len() - 1)];
            let mut versions = self.newest_versions();
            versions.extend(wanted.iter().map(|(api, versions)| (*api as i16, pick(versions))));
            (self.play(scenario, &self.kafka, versions.clone()), self.play(scenario, &self.ringwake, versions))
        });
        let mut transcripts = vec![];
        if sharing == Sharing::Together {
            transcripts = join_all(rounds.map(|(kafka, ringwake)| join(kafka, ringwake))).await;
        } else {
            for (kafka, ringwake) in rounds {
                transcripts.push((kafka.await, ringwake.await));
            }
        }
        for (round, (kafka, ringwake)) in transcripts.iter().enumerate() {
            print_if_asked(scenario, round, kafka);
            report.compare(scenario.name, &kafka.entries, &ringwake.entries);
            for (cluster, transcript) in [(&self.kafka, kafka), (&self.ringwake, ringwake)] {
                for fault in &transcript.faults {
                    report.fault(format!("{} on {}: {fault}", scenario.name, cluster.name));
                }
            }
        }
        for (api, versions) in wanted {
            let mut unsent = BTreeSet::from_iter(versions);
            let entries = transcripts.iter().flat_map(|(_, ringwake)| &ringwake.entries);
            unsent.retain(|version| !entries.clone().any(|entry| entry.api == api && entry.version == *version));
            if !unsent.is_empty() {
                report.fault(format!("{}: {api:?} v{} was never sent", scenario.name, spans(&unsent)));
            }
        }
    }

    async fn play(&self, scenario: &Scenario, cluster: &Rc<Cluster>, versions: BTreeMap<i16, i16>) -> Transcript {
        // Of one length, because names are also inside byte strings that are compared.
        let prefix = format!("{}{:04}-", self.prefix, self.plays.replace(self.plays.get() + 1));
        let probe = Probe::new(cluster.clone(), versions, prefix);
        let outcome = (scenario.play)(&probe).await;
        let mut transcript = probe.transcript.take();
        transcript.faults.extend(outcome.err().map(|error| format!("ended early: {error:#}")));
        transcript
    }

    /// Newest first.
    fn versions(&self, subject: &Subject) -> Vec<i16> {
        let advertised = self.ringwake.advertised.get(&(subject.api as i16)).cloned().into_iter().flatten().rev();
        let is_excused = |version| self.is_kafka_twice && version > subject.api.valid_versions().max;
        advertised.filter(|version| subject.bounds.contains(version) && !is_excused(*version)).collect()
    }

    /// Of each API, the newest that both clusters and the protocol library know.
    fn newest_versions(&self) -> BTreeMap<i16, i16> {
        let newest = |api: ApiKey| {
            let served = [&self.kafka, &self.ringwake].map(|cluster| cluster.advertised.get(&(api as i16)));
            served.into_iter().flatten().fold(api.valid_versions().max, |newest, served| newest.min(*served.end()))
        };
        ApiKey::iter().map(|api| (api as i16, newest(api))).collect()
    }
}

fn print_if_asked(scenario: &Scenario, round: usize, transcript: &Transcript) {
    if std::env::var("DIFFERENTIAL_TRANSCRIPT").is_ok_and(|which| which == "all" || round == 0) {
        for Entry { label, api, version, answer } in &transcript.entries {
            println!("= {}/{label} {api:?} v{version} {}", scenario.name, tree::show(answer));
        }
    }
}
