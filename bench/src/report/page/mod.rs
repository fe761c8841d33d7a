//! One page that needs nothing else: no script, font or image. The template escapes everything put into it.

mod charts;
mod plot;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::load::Load;
use crate::report::Search;
use crate::report::comparison::Comparison;
use crate::report::figures::{millis, rounded, whole};
use crate::report::{Report, Run, Setting};

const STYLE: &str = include_str!("style.css");

/// `comparisons` are shown one after another, each under its heading. With one run in all, the page is about that.
pub fn page(reports: &[Report], comparisons: &[(&str, Comparison<'_>)]) -> String {
    let runs: Vec<_> = comparisons
        .iter()
        .flat_map(|(_, comparison)| &comparison.sides)
        .flat_map(|side| side.runs.iter().copied())
        .collect();
    let searches: Vec<_> = reports
        .iter()
        .filter(|report| !report.runs.is_empty())
        .filter_map(|report| Some((&report.runs[..], report.search.as_ref()?)))
        .collect();
    let labels = comparisons.iter().take(1).flat_map(|(_, comparison)| &comparison.sides).map(|side| side.label);
    let (title, only) = (labels.collect::<Vec<_>>().join(" · "), runs.first().filter(|_| runs.len() == 1));
    let mut settings = Vec::<(&str, &Setting)>::new();
    for report in reports.iter().filter(|report| !report.setting.command.is_empty() && !report.runs.is_empty()) {
        if settings.iter().all(|(_, setting)| **setting != report.setting) {
            settings.push((&report.runs[0].label, &report.setting));
        }
    }
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) " – Ringwake bench" }
                style { (PreEscaped(STYLE)) }
            }
            body { main {
                header {
                    p.kicker { "Ringwake bench" @if let Some(run) = only { " · " (run.label) } (date(runs.first().copied())) }
                    h1 { (unbroken(&only.map_or_else(|| comparisons[0].1.headline(), |run| headline(run, searches.first().map(|(_, search)| *search))))) }
                    @if let Some(run) = only { (lead(run)) }
                    (remarks(reports, &runs))
                }
                @for (heading, comparison) in comparisons {
                    @if only.is_none() { section { h2 { (heading) } (table(comparison)) } }
                    @if comparison.sides.iter().flat_map(|side| &side.runs).any(|run| run.latencies().next().is_some()) {
                        section {
                            h2 { "Latency by percentile" }
                            p.about { (basis(comparison)) }
                            (charts::percentiles(comparison))
                            @if let Some(run) = only { (latency_table(run)) }
                        }
                    }
                }
                @if !searches.is_empty() {
                    section {
                        h2 { "Latency against throughput" }
                        p.about { "Each dot is a run on a new topic. A hollow one missed the bound, or fell behind its rate." }
                        (charts::searches(&searches))
                        @if let [(runs, search)] = searches[..] { (steps(runs, search)) }
                    }
                }
                @if let Some(run) = only { (details(run)) } @else {
                    section {
                        h2 { "Each run" }
                        @for (place, run) in runs.iter().enumerate() {
                            details.run open[place == 0] { summary { b { (run.label) } " " span { (headline(run, None)) } } (details(run)) }
                        }
                    }
                }
                @for (label, setting) in &settings { (surroundings(setting, (settings.len() > 1).then_some(label))) }
            } }
        }
    };
    markup.into_string()
}

fn date(run: Option<&Run>) -> String {
    let started = run.and_then(|run| u64::try_from(run.started_ms).ok()).filter(|ms| (1..1 << 46).contains(ms));
    let text = started
        .map(|ms| humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + Duration::from_millis(ms)).to_string());
    text.map_or(String::new(), |text| format!(" · {} {} UTC", &text[..10], &text[11..16]))
}

fn headline(run: &Run, search: Option<&Search>) -> String {
    let (rate, bound) =
        (whole(run.messages_per_second), run.plan.as_ref().and_then(|plan| plan.max_p99_ms).map(millis));
    match (search.zip(bound), run.backlog, run.latencies().next()) {
        (Some((search, bound)), ..) if search.best().is_none() => format!("No rate kept p99 under {bound}"),
        (Some((_, bound)), ..) => {
            format!("Up to {} messages/s with p99 under {bound}", whole(run.offered_per_second.unwrap_or(0.0)))
        }
        (_, Some(backlog), _) => format!("A backlog read at {} MB/s", rounded(backlog.megabytes_per_second)),
        _ if run.plan.as_ref().is_some_and(|plan| plan.load == Load::Unlimited && plan.outstanding.is_none()) => {
            format!("A peak of {} MB/s, or {rate} messages/s", rounded(run.megabytes_per_second))
        }
        (.., Some((_, latency))) => format!("{rate} messages/s with a p99 of {}", millis(latency.p99_ms)),
        _ => format!("{rate} messages/s"),
    }
}

fn lead(run: &Run) -> Markup {
    let mut tiles = vec![(whole(run.messages_per_second), "messages/s".to_owned())];
    tiles.extend(run.plan.as_ref().map(|_| (rounded(run.megabytes_per_second), "MB/s".into())));
    if run.only_reads() {
        tiles.clear();
    }
    if let Some(backlog) = run.backlog {
        tiles.splice(
            ..0,
            [
                (rounded(backlog.megabytes_per_second), "MB/s read".into()),
                (millis(backlog.seconds * 1e3), "to read it".into()),
            ],
        );
    }
    tiles.extend(
        run.latencies()
            .take(1)
            .map(|(until, latency)| (millis(latency.p50_ms), format!("median {}", run.name_of(until)))),
    );
    tiles.extend(
        run.latencies().map(|(until, latency)| (millis(latency.p99_ms), format!("p99 {}", run.name_of(until)))),
    );
    let gap = run.marks.iter().filter_map(|mark| mark.gap_ms).reduce(f64::max);
    tiles.extend(gap.map(|gap| (millis(gap), "longest gap after a fault".into())));
    tiles.extend(
        run.brokers
            .filter(|_| gap.is_none())
            .map(|usage| (rounded(usage.cpu_seconds / run.seconds), "cores for all brokers".into())),
    );
    html! {
        @if let Some(plan) = &run.plan {
            p.lead {
                "Offered " (plan.describe_load()) @if !run.only_reads() { " for " (format!("{:.1}", run.seconds)) " s" } ": " (super::figures::bytes(plan.message_bytes as u64))
                " messages, acks=" (plan.acks) ", " (plan.shape.partitions) " partitions, replication factor "
                (plan.shape.replication_factor.unwrap_or_default()) "."
            }
        }
        dl.tiles { @for (figure, name) in tiles { div { dd { (figure) } dt { (name) } } } }
    }
}

fn remarks(reports: &[Report], runs: &[&Run]) -> Markup {
    let whose = |label: &str| if runs.len() > 1 { format!("{label}: ") } else { String::new() };
    let is_clean = |run: &&Run| {
        run.findings
            .is_some_and(|found| found.lost == Some(0) && found.duplicated + found.reordered + found.damaged == 0)
    };
    let notes = runs.iter().flat_map(|run| run.notes.iter().map(|note| whose(&run.label) + note));
    let notes: BTreeSet<_> =
        notes.chain(reports.iter().filter_map(|report| report.search.as_ref()?.cut_short.clone())).collect();
    html! {
        @for report in reports {
            @for failure in report.failures() { p.remark.bad { (whose(report.runs.first().map_or("", |run| &run.label))) (failure) } }
        }
        @if runs.iter().all(is_clean) && reports.iter().all(|report| report.failures().is_empty()) { p.remark.good { "Every acknowledged message was read back whole, once and in order." } }
        @for note in notes { p.remark { (note) } }
    }
}

fn basis(comparison: &Comparison<'_>) -> String {
    let runs = || comparison.sides.iter().flat_map(|side| &side.runs);
    let has_load = |is_so: fn(&Load) -> bool| runs().any(|run| run.plan.as_ref().is_some_and(|plan| is_so(&plan.load)));
    let sentences = [
        (
            has_load(Load::has_rate),
            "Every message counts, from when it was due to be sent, so a stall is charged to all that it held up.",
        ),
        (
            has_load(|load| *load == Load::Unlimited),
            "With no set rate, a message is due when there is room for it, so its latency includes the queue that keeps the brokers busy.",
        ),
        (runs().any(|run| run.plan.is_none()), "A histogram log is shown as its tool measured it."),
        (runs().count() > comparison.sides.len(), "A line is the median of its repeats, and its band spans them."),
    ];
    sentences.into_iter().filter(|(is_so, _)| *is_so).map(|(_, sentence)| sentence).collect::<Vec<_>>().join(" ")
}

fn table(comparison: &Comparison<'_>) -> Markup {
    let has_repeats = comparison.sides.iter().any(|side| side.runs.len() > 1);
    html! {
        p.about {
            @if has_repeats { "Medians, with the range of the repeats. " }
            @if let [first, _, ..] = &comparison.sides[..] { "Ratios are to " (first.label) "." }
        }
        div.scroll { table {
            tr { td {} @for (place, side) in comparison.sides.iter().enumerate() { th scope="col" { i class=(charts::colour(place)) {} (side.title()) } } }
            @for (name, cells) in comparison.rows() {
                tr {
                    th scope="row" { (name) }
                    @for cell in cells {
                        td { @if let Some(cell) = cell {
                            (cell.figure)
                            @if let Some(range) = cell.range { small { (range) } }
                            @if let Some(ratio) = cell.ratio { small.ratio { (ratio) } }
                        } @else { "–" } }
                    }
                }
            }
        } }
        (facts(comparison.workload().into_iter().map(|(name, values)| (name, values.join(";\nor ")))))
    }
}

fn steps(runs: &[Run], search: &Search) -> Markup {
    html! {
        div.scroll { table {
            tr { @for name in ["Offered", "Reached", "p99", "Held"] { th scope="col" { (name) } } }
            @for (run, held) in runs.iter().zip(&search.held) {
                tr {
                    td { (whole(run.offered_per_second.unwrap_or(0.0))) }
                    td { (whole(run.messages_per_second)) }
                    td { (run.worst_p99_ms().map_or("–".into(), millis)) }
                    td { @if *held { "yes" } @else { "no" } }
                }
            }
        } }
    }
}

/// Keeps each figure on one line with its unit.
fn unbroken(text: &str) -> String {
    ["ms", "s", "MB/s"]
        .into_iter()
        .fold(format!("{text} "), |text, unit| text.replace(&format!(" {unit} "), &format!("\u{a0}{unit} ")))
}

fn latency_table(run: &Run) -> Markup {
    html! {
        div.scroll { table {
            tr { td {} @for (until, _) in run.latencies() { th scope="col" { (run.name_of(until)) } } }
            @for (row, (name, _)) in run.latencies().take(1).flat_map(|(_, latency)| latency.columns()).enumerate() {
                tr { th scope="row" { (name) } @for (_, latency) in run.latencies() { td { (millis(latency.columns()[row].1)) } } }
            }
        } }
    }
}

fn facts<N: Display>(facts: impl IntoIterator<Item = (N, String)>) -> Markup {
    html! { dl.facts { @for (name, value) in facts { dt { (name) } dd { (value) } } } }
}

fn settings_text(settings: &BTreeMap<String, String>) -> String {
    settings.iter().map(|(name, value)| format!("{name}={value}\n")).collect()
}

fn details(run: &Run) -> Markup {
    let topic_settings =
        (!run.topic_settings.is_empty()).then(|| ("Topic settings", settings_text(&run.topic_settings)));
    html! {
        section {
            h2 { "Messages a second" }
            (charts::rates(run))
            @if !run.marks.is_empty() { ol.marks { @for mark in run.describe_marks() { li { (mark) } } } }
        }
        @for (until, _) in run.latencies() {
            section { h2 { "Latency over time, " (run.name_of(until)) } (charts::heatmap(run, until)) }
        }
        @if let Some(plan) = &run.plan {
            section { h2 { "Outcome" } (facts(run.describe())) }
            section { h2 { "Workload" } (facts(plan.describe().into_iter().chain(topic_settings))) }
        }
    }
}

fn surroundings(setting: &Setting, label: Option<&str>) -> Markup {
    let hardware = setting.hardware.iter().map(|(name, value)| (name.as_str(), value.clone()));
    html! {
        section {
            h2 { "Command and hardware" @if let Some(label) = label { ": " (label) } }
            pre { (setting.command) }
            (facts([("Cluster", setting.cluster.clone())].into_iter().chain(hardware)))
            @if !setting.broker_settings.is_empty() {
                details { summary { "Broker settings that are not its defaults" } pre { (settings_text(&setting.broker_settings)) } }
            }
        }
    }
}
