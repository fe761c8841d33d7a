//! HdrHistogram's two files: the interval log (`.hlog`) and the percentile distribution (`.hgrm`).

use std::collections::BTreeMap;
use std::io;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, IntervalLogWriterBuilder, LogEntry};

use super::histogram::NANOS_PER_MS;
use super::{Interval, Latency, Packed, Run, Until};

const TICKS_PER_HALF: u32 = 5;

fn heading(until: Until) -> String {
    format!("[Nanoseconds from when a message was due until it was {until}]")
}

pub fn write_log(run: &Run, until: Until, mut out: impl Write) -> anyhow::Result<()> {
    let (started, mut serializer) =
        (std::time::UNIX_EPOCH + Duration::from_millis(run.started_ms as u64), V2DeflateSerializer::new());
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("[Histogram log format version 1.3]")
        .add_comment(&heading(until))
        .with_start_time(started)
        .with_base_time(started)
        .with_max_value_divisor(NANOS_PER_MS)
        .begin_log_with(&mut out, &mut serializer)?;
    for interval in &run.timeline {
        let [from, length] = [interval.from_second.max(0.0), interval.seconds].map(Duration::from_secs_f64);
        log.write_histogram(&interval.latencies(until).unpack(), from, length, None)?;
    }
    Ok(())
}

/// In milliseconds.
pub fn write_distribution(run: &Run, until: Until, mut out: impl Write) -> io::Result<()> {
    let (all, mut seen) = (Packed::sum(run.timeline.iter().map(|interval| interval.latencies(until))), 0);
    writeln!(out, "{:>12} {:>14} {:>10} {:>14}\n", "Value", "Percentile", "TotalCount", "1/(1-Percentile)")?;
    for step in all.iter_quantiles(TICKS_PER_HALF) {
        let (value, quantile) = (step.value_iterated_to() as f64 / NANOS_PER_MS, step.quantile_iterated_to());
        seen += step.count_since_last_iteration();
        let inverse = if quantile < 1.0 { format!(" {:14.2}", 1.0 / (1.0 - quantile)) } else { String::new() };
        writeln!(out, "{value:12.3} {quantile:2.12} {seen:10}{inverse}")?;
    }
    writeln!(
        out,
        "#[Mean    = {:12.3}, StdDeviation   = {:12.3}]",
        all.mean() / NANOS_PER_MS,
        all.stdev() / NANOS_PER_MS
    )?;
    writeln!(out, "#[Max     = {:12.3}, Total count    = {:12}]", all.max() as f64 / NANOS_PER_MS, all.len())?;
    let buckets = usize::from(all.buckets());
    writeln!(out, "#[Buckets = {buckets:12}, SubBuckets     = {:12}]", all.distinct_values() * 2 / (buckets + 1))
}

/// Reads any tool's log, whose values are in units of `unit`. Each tag in it becomes a run.
pub fn read_log(label: &str, text: &str, unit: Duration) -> anyhow::Result<Vec<Run>> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.is_empty());
    let (text, mut timelines) = (lines.flat_map(|line| [line, "\n"]).collect::<String>(), BTreeMap::<_, Vec<_>>::new());
    let is_end_to_end = text.contains(&heading(Until::Consumed));
    for (number, entry) in (1..).zip(IntervalLogIterator::new(text.as_bytes())) {
        let Ok(entry) = entry else { bail!("it is no HdrHistogram interval log: entry {number} cannot be understood") };
        let LogEntry::Interval(entry) = entry else { continue };
        let (latencies, acknowledged) = Packed::decode(entry.encoded_histogram(), unit.as_secs_f64() * 1e6)
            .with_context(|| format!("the histogram in entry {number} cannot be read"))?;
        let (from_second, seconds) = (entry.start_timestamp().as_secs_f64(), entry.duration().as_secs_f64());
        let mut interval = Interval { from_second, seconds, acknowledged, ..Interval::default() };
        *if is_end_to_end { &mut interval.end_to_end } else { &mut interval.acknowledgement } = latencies;
        timelines.entry(entry.tag().map(|tag| tag.as_str())).or_default().push(interval);
    }
    ensure!(!timelines.is_empty(), "it holds no histogram");
    let runs = timelines.into_iter().map(|(tag, mut timeline)| {
        let start = timeline.iter().map(|interval| interval.from_second).fold(f64::MAX, f64::min);
        timeline.iter_mut().for_each(|interval| interval.from_second -= start);
        let seconds = timeline.iter().map(|interval| interval.from_second + interval.seconds).fold(1e-3, f64::max);
        let [acknowledgement, end_to_end] = [Until::Acknowledged, Until::Consumed]
            .map(|until| Latency::of(timeline.iter().map(|interval| interval.latencies(until))));
        Run {
            label: tag.map_or(label.into(), |tag| format!("{label} {tag}")),
            seconds,
            messages_per_second: acknowledgement.or(end_to_end).map_or(0, |latency| latency.count) as f64 / seconds,
            acknowledgement,
            end_to_end,
            timeline,
            ..Run::default()
        }
    });
    Ok(runs.collect())
}
