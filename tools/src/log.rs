//! `ringwake log dump` and `ringwake log verify`.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use ringwake_log::{Piece, ReadError, Survey};
use ringwake_wire::batch::{Entry, Outcome};
use ringwake_wire::codec::id_text;
use ringwake_wire::{Offset, Refusal};
use serde_json::{Value, json};

use crate::exit::Exit;
use crate::output::{Output, Rows, record_json};

const LOST: &str = "its checkpoint is missing or damaged, so none of it can be trusted";

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print the records, with those that are only in a journal. Exits with 3 if it passed over damage
    Dump(DumpOptions),
    /// Check every batch, and tell a torn tail from damage. Exits with 3 if there is damage
    Verify(Selection),
}

#[derive(clap::Args)]
struct Selection {
    /// The broker's log.dirs
    directory: PathBuf,
    /// [default: all]
    #[arg(short, long)]
    topic: Option<String>,
    /// [default: all]
    #[arg(short, long = "partition", value_name = "N,...", value_delimiter = ',', requires = "topic")]
    partitions: Vec<usize>,
}

#[derive(clap::Args)]
struct DumpOptions {
    #[command(flatten)]
    selection: Selection,
    /// Start each partition at this offset
    #[arg(long, value_name = "OFFSET", default_value_t = 0, value_parser = clap::value_parser!(i64).range(0..))]
    from: i64,
    /// Stop after this many rows
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::units::count)]
    count: Option<u64>,
    /// Print a row for each batch instead of each record
    #[arg(long)]
    batches: bool,
}

pub fn run(Options { command, output }: Options) -> anyhow::Result<()> {
    ringwake_runtime::run(async move {
        match command {
            Command::Dump(options) => match dump(&options, output).await {
                Err(error) if is_broken_pipe(&error) => Ok(()),
                outcome => outcome,
            },
            Command::Verify(selection) => verify(&selection, output).await,
        }
    })?
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe)
}

impl Selection {
    async fn open(&self) -> anyhow::Result<Survey> {
        Survey::open(&self.directory).await.map_err(|error| match error.cause.kind() {
            ErrorKind::InvalidData => Exit::Unwell(error.to_string()).into(),
            _ => error.into(),
        })
    }

    fn within<'a>(&self, survey: &'a Survey) -> anyhow::Result<Vec<(&'a str, usize, &'a Path)>> {
        let mut chosen = survey.partitions(self.topic.as_deref());
        if let Some(topic) = &self.topic {
            ensure!(!chosen.is_empty(), "this directory holds no partition of {topic:?}");
            for wanted in &self.partitions {
                ensure!(
                    chosen.iter().any(|(_, index, _)| index == wanted),
                    "this directory does not hold {topic}-{wanted}"
                );
            }
        }
        chosen.retain(|(_, index, _)| self.partitions.is_empty() || self.partitions.contains(index));
        Ok(chosen)
    }
}

fn conclude(damaged: usize) -> anyhow::Result<()> {
    let advice = "a broker repairs its replicas from the others once it runs; without others, restore a backup";
    ensure!(damaged == 0, Exit::Unwell(format!("there is damage in {damaged} of the partitions: {advice}")));
    Ok(())
}

/// One partition's part of a dump.
struct Place<'a> {
    topic: &'a str,
    index: usize,
    from: Offset,
    high_watermark: Offset,
}

impl Place<'_> {
    fn batch_row(&self, entry: &Entry, is_journalled: bool) -> Value {
        let (batch, sequence) = (&entry.batch, entry.batch.sequence());
        json!({
            "topic": self.topic, "partition": self.index, "offset": entry.offset, "last_offset": entry.end() + -1,
            "epoch": entry.epoch.0, "committed": entry.end() <= self.high_watermark, "records": batch.record_count(),
            "size_bytes": batch.size(), "codec": batch.codec(), "max_timestamp": batch.max_timestamp(),
            "producer": sequence.map(|it| it.producer.0), "producer_epoch": sequence.map(|it| it.producer_epoch),
            "sequence": sequence.map(|it| it.first), "transaction": part_in_transaction(entry),
            "only_in_journal": is_journalled,
        })
    }

    fn record_rows(&self, entry: &Entry, mut emit: impl FnMut(Value)) -> Result<(), Refusal> {
        entry.batch.for_each_record(|record, timestamp| {
            let offset = entry.offset + record.offset_delta;
            if offset >= self.from && !entry.batch.is_control() {
                let mut row = record_json(self.index, offset, &record, timestamp);
                let fields = row.as_object_mut().expect("a record is an object");
                fields.shift_insert(0, "topic".into(), self.topic.into());
                fields.shift_insert(3, "committed".into(), (offset < self.high_watermark).into());
                emit(row);
            }
        })
    }
}

fn part_in_transaction(entry: &Entry) -> Option<&'static str> {
    let marker = entry.batch.marker().map(|marker| if marker.outcome == Outcome::Commit { "commit" } else { "abort" });
    marker.or(entry.batch.transactional_writer().map(|_| "records"))
}

async fn dump(options: &DumpOptions, output: Output) -> anyhow::Result<()> {
    let survey = options.selection.open().await?;
    let (mut rows, mut left, mut damaged) = (Rows::new(output), options.count.unwrap_or(u64::MAX), 0);
    for (topic, index, directory) in options.selection.within(&survey)? {
        if left == 0 {
            break;
        }
        let Some(log) = survey.log(directory).await? else {
            remark!("{topic}-{index}: {LOST}");
            damaged += 1;
            continue;
        };
        let from = log.offsets().start.max(Offset(options.from));
        let place = Place { topic, index, from, high_watermark: log.high_watermark };
        let (mut printed, mut faults) = (Ok(()), vec![]);
        let visit = |piece: Piece<'_>| {
            let mut emit = |row| {
                if left > 0 && printed.is_ok() {
                    (printed, left) = (rows.push(row), left - 1);
                }
            };
            match piece {
                Piece::Damaged(range) => faults.push(ReadError::Damaged(range).to_string()),
                Piece::Stored(entry) | Piece::Journalled(entry) if options.batches => {
                    emit(place.batch_row(entry, matches!(piece, Piece::Journalled(_))));
                }
                Piece::Stored(entry) | Piece::Journalled(entry) => {
                    if let Err(refusal) = place.record_rows(entry, emit) {
                        faults.push(format!("the batch at offset {} cannot be read: {refusal}", entry.offset));
                    }
                }
            }
            left > 0 && printed.is_ok()
        };
        log.walk(from, visit).await?;
        printed.and_then(|()| rows.flush())?;
        faults.iter().for_each(|fault| remark!("{topic}-{index}: {fault}"));
        if !log.torn.is_empty() {
            remark!("{topic}-{index}: a torn tail is left out; the log ends at offset {}", log.offsets().end);
        }
        damaged += usize::from(!faults.is_empty());
    }
    conclude(damaged)
}

async fn verify(selection: &Selection, output: Output) -> anyhow::Result<()> {
    let survey = selection.open().await?;
    let (mut rows, mut findings, mut damaged) = (vec![], vec![], 0);
    for (topic, index, directory) in selection.within(&survey)? {
        let log = survey.log(directory).await?;
        let (mut records, mut journalled, mut bytes, mut gaps) = (0i64, 0i64, 0, Vec::<Range<Offset>>::new());
        let mut find = |kind: &str, offsets: Option<&Range<Offset>>, path: &Path| {
            let (first, last) = offsets.map(|offsets| (offsets.start, offsets.end + -1)).unzip();
            let path = path.strip_prefix(&selection.directory).unwrap_or(path).display().to_string();
            findings.push(json!({"topic": topic, "partition": index, "found": kind, "first_offset": first, "last_offset": last, "path": path}));
        };
        if let Some(log) = &log {
            let tally = |piece: Piece<'_>| {
                match piece {
                    Piece::Damaged(range) => match gaps.last_mut().filter(|last| last.end == range.start) {
                        Some(last) => last.end = range.end,
                        None => gaps.push(range),
                    },
                    Piece::Stored(entry) | Piece::Journalled(entry) => {
                        let count = i64::from(entry.batch.record_count());
                        (records, bytes) = (records + count, bytes + entry.batch.size());
                        journalled += if matches!(piece, Piece::Journalled(_)) { count } else { 0 };
                    }
                }
                true
            };
            log.walk(log.offsets().start, tally).await?;
            gaps.iter().for_each(|gap| find("damage", Some(gap), directory));
            log.torn.iter().for_each(|path| find("torn tail", None, path));
        } else {
            find("lost checkpoint", None, directory);
        }
        let state = match &log {
            Some(log) if gaps.is_empty() && log.torn.is_empty() => "intact",
            Some(_) if gaps.is_empty() => "torn tail",
            _ => "damaged",
        };
        damaged += usize::from(state == "damaged");
        let (start, end) = log.as_ref().map(|log| (log.offsets().start, log.offsets().end)).unzip();
        rows.push(json!({
            "topic": topic, "partition": index, "start": start, "end": end,
            "high_watermark": log.map(|log| log.high_watermark), "records": records, "only_in_journal": journalled,
            "size_bytes": bytes, "state": state,
        }));
    }
    let (node, cluster) = (survey.identity.node.0, survey.identity.cluster.map(|id| id_text(id).to_string()));
    output
        .show(&json!({"node": node, "cluster": cluster, "damaged": damaged, "partitions": rows, "findings": findings}));
    conclude(damaged)
}
