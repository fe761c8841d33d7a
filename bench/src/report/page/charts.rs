//! The charts.

use maud::{Markup, html};

use super::plot::{Axis, Plot, percent};
use crate::producer::Acks;
use crate::report::Search;
use crate::report::comparison::{Comparison, Spread};
use crate::report::histogram::NANOS_PER_MS;
use crate::report::{Interval, MarkKind, Packed, Run, Until, figures};

/// How many the style sheet has.
const COLOURS: usize = 8;
const SHADES: usize = 8;
const MAX_NINES: f64 = 6.0;
const POINTS_PER_LINE: u32 = 240;
const HEATMAP_ROWS: usize = 56;
/// More intervals than this are drawn several to a column.
const MAX_COLUMNS: usize = 300;
const TIME_TITLE: &str = "Time since the warm-up";

pub fn colour(place: usize) -> String {
    format!("c{}", place % COLOURS)
}

fn legend(entries: impl IntoIterator<Item = (String, String)>) -> Markup {
    html! { ul.legend { @for (class, name) in entries { li { i class=(class) {} (name) } } } }
}

/// A line for each side and latency: the median of its repeats, within a band from the least to the most.
pub fn percentiles(comparison: &Comparison<'_>) -> Markup {
    let mut lines = vec![];
    for (place, side) in comparison.sides.iter().enumerate() {
        for (order, until) in [Until::Acknowledged, Until::Consumed].into_iter().enumerate() {
            let measured = side.runs.iter().filter(|run| run.latency(until).is_some());
            let sums: Vec<_> = measured
                .map(|run| Packed::sum(run.timeline.iter().map(|interval| interval.latencies(until))))
                .collect();
            let Some(fewest) = sums.iter().map(|sum| sum.len()).min() else { continue };
            // Past its count, a run has nothing to say.
            let most_nines = (fewest as f64).log10().clamp(1.0, MAX_NINES);
            let point = |step| {
                let nines = most_nines * f64::from(step) / f64::from(POINTS_PER_LINE);
                let quantile = (1.0 - 10f64.powf(-nines)).max(0.01);
                Some((nines, Spread::of(sums.iter().map(|sum| sum.value_at_quantile(quantile) as f64 / NANOS_PER_MS))?))
            };
            let (what, dashes) = (
                side.runs[0].name_of(until),
                if order > 0 && side.runs[0].acknowledgement.is_some() { " dashed" } else { "" },
            );
            let (class, name) = match comparison.sides.len() {
                1 => (colour(order) + dashes, what),
                _ => (colour(place) + dashes, format!("{}, {what}", side.label)),
            };
            lines.push((class, name, (0..=POINTS_PER_LINE).filter_map(point).collect::<Vec<_>>()));
        }
    }
    let all = || lines.iter().flat_map(|(_, _, points)| points);
    let nines = all().map(|(nines, _)| *nines).fold(2.0, f64::max);
    let names = ["0", "90", "99", "99.9", "99.99", "99.999", "99.9999"];
    let ticks =
        (0..).map(f64::from).zip(names).filter(|(tick, _)| *tick <= nines).map(|(tick, name)| (tick, name.into()));
    let y = Axis::latency(all().flat_map(|(_, spread)| [spread.least, spread.most]));
    let plot = Plot { x: Axis::with_ticks(0.0, nines, ticks.collect()), y };
    let drawing = html! {
        @for (class, _, points) in &lines {
            @let (least, most) = (points.iter().map(|(x, y)| (*x, y.least)), points.iter().rev().map(|(x, y)| (*x, y.most)));
            @if points.iter().any(|(_, y)| y.least < y.most) { polygon class=(class) points=(plot.points(least.chain(most))) {} }
            polyline class=(class) points=(plot.points(points.iter().map(|(x, y)| (*x, y.median)))) {}
        }
    };
    html! {
        (legend(lines.iter().map(|(class, name, _)| (class.clone(), name.clone()))))
        (plot.render("Latency by percentile", "Percentile", drawing, html! {}))
    }
}

fn columns(run: &Run) -> impl Iterator<Item = ((f64, f64), &[Interval])> + Clone {
    run.timeline.chunks(run.timeline.len().div_ceil(MAX_COLUMNS).max(1)).map(|intervals| {
        let last = &intervals[intervals.len() - 1];
        ((intervals[0].from_second, last.from_second + last.seconds), intervals)
    })
}

fn time_axis(run: &Run) -> Axis {
    Axis::linear(columns(run).map(|((_, end), _)| end).fold(run.seconds, f64::max), true, " s")
}

fn marks(run: &Run, plot: &Plot) -> Markup {
    html! {
        @for (place, mark) in run.marks.iter().enumerate() {
            @let style = format!("left:{};--row:{}", percent(plot.x.place(mark.second)), place % 3);
            div.mark.fault[mark.kind == MarkKind::Fault] style=(style) title=(mark.text) { b { (place + 1) } }
        }
    }
}

pub fn heatmap(run: &Run, until: Until) -> Markup {
    let sum = |intervals: &[Interval]| Packed::sum(intervals.iter().map(|interval| interval.latencies(until)));
    let all = sum(&run.timeline);
    let y = Axis::latency([all.min(), all.max()].into_iter().map(|nanos| nanos as f64 / NANOS_PER_MS));
    let (plot, mut cells) = (Plot { x: time_axis(run), y }, vec![]);
    for (span, intervals) in columns(run) {
        let mut counts = [0; HEATMAP_ROWS];
        for step in sum(intervals).iter_recorded() {
            let row = plot.y.place(step.value_iterated_to() as f64 / NANOS_PER_MS) * HEATMAP_ROWS as f64;
            counts[(row as usize).min(HEATMAP_ROWS - 1)] += step.count_at_value();
        }
        cells.extend(
            counts
                .into_iter()
                .enumerate()
                .filter(|(_, count)| *count > 0)
                .map(|(row, count)| (span, row as f64, count)),
        );
    }
    let (most, mut paths) =
        (cells.iter().map(|(_, _, count)| *count).max().unwrap_or(1) as f64, vec![String::new(); SHADES]);
    for (span, row, count) in cells {
        let shade = ((count as f64).ln() / (most + 1.0).ln() * SHADES as f64) as usize;
        paths[shade] += &plot.cell(span, (row / HEATMAP_ROWS as f64, (row + 1.0) / HEATMAP_ROWS as f64));
    }
    let drawing = html! { @for (shade, path) in paths.iter().enumerate() { path class={ "h" (shade) } d=(path) {} } };
    html! {
        p.shades { "1" @for shade in 0..SHADES { i class={ "h" (shade) } {} } (figures::whole(most)) " messages in a cell" }
        (plot.render("Latency over time", TIME_TITLE, drawing, marks(run, &plot)))
    }
}

pub fn rates(run: &Run) -> Markup {
    type Count = fn(&Interval) -> Option<f64>;
    let acknowledged = match run.plan.as_ref().map(|plan| plan.acks) {
        None => "logged",
        Some(Acks::None) => "sent",
        Some(_) => "acknowledged",
    };
    let kinds: [(&str, &str, Count); 3] = [
        ("c1", "consumed", |interval| Some(interval.consumed as f64)),
        ("c0", acknowledged, |interval| Some(interval.acknowledged as f64)),
        ("ink dashed", "offered", |interval| interval.offered),
    ];
    let usual_seconds =
        Spread::of(columns(run).map(|((from, until), _)| until - from)).map_or(0.0, |spread| spread.median);
    let lines = kinds.map(|(class, name, count)| {
        // A sliver at the end says little about a rate.
        let whole = columns(run).filter(|((from, until), _)| until - from > usual_seconds / 2.0);
        let points = whole.filter_map(|((from, until), intervals)| {
            let rate = intervals.iter().map(count).sum::<Option<f64>>()? / (until - from);
            Some([(from, rate), (until, rate)])
        });
        (class, name, points.flatten().collect::<Vec<_>>())
    });
    let lines: Vec<_> = lines.into_iter().filter(|(_, _, points)| points.iter().any(|(_, rate)| *rate > 0.0)).collect();
    let most = lines.iter().flat_map(|(_, _, points)| points).map(|(_, rate)| *rate).fold(1.0, f64::max);
    let plot = Plot { x: time_axis(run), y: Axis::linear(most * 1.05, false, "") };
    let drawing = html! { @for (class, _, points) in &lines { polyline.thin.(class) points=(plot.points(points.iter().copied())) {} } };
    html! {
        (legend(lines.iter().rev().map(|(class, name, _)| ((*class).into(), (*name).into()))))
        (plot.render("Messages a second over time", TIME_TITLE, drawing, marks(run, &plot)))
    }
}

/// Each search's p99 against the rate that its steps reached.
pub fn searches(searches: &[(&[Run], &Search)]) -> Markup {
    let points = |runs: &[Run], search: &Search| {
        let mut steps: Vec<_> = runs.iter().zip(&search.held).collect();
        steps.sort_by(|(one, _), (other, _)| {
            one.offered_per_second.unwrap_or(0.0).total_cmp(&other.offered_per_second.unwrap_or(0.0))
        });
        Vec::from_iter(
            steps.into_iter().filter_map(|(run, held)| Some(((run.messages_per_second, run.worst_p99_ms()?), *held))),
        )
    };
    let lines: Vec<_> = searches.iter().map(|(runs, search)| (&runs[0].label, points(runs, search))).collect();
    let bound = searches[0].0[0].plan.as_ref().and_then(|plan| plan.max_p99_ms);
    let all = lines.iter().flat_map(|(_, points)| points).map(|(point, _)| point);
    let x = Axis::linear(all.clone().map(|(rate, _)| *rate).fold(1.0, f64::max), false, "");
    let plot = Plot { x, y: Axis::latency(all.map(|(_, p99)| *p99).chain(bound)) };
    let drawing = html! {
        @if let Some(bound) = bound { polyline.thin.ink.dashed points=(plot.points([(0.0, bound), (f64::MAX, bound)])) {} }
        @for (place, (_, points)) in lines.iter().enumerate() { polyline class=(colour(place)) points=(plot.points(points.iter().map(|(point, _)| *point))) {} }
    };
    let dots = html! {
        @for (place, (_, points)) in lines.iter().enumerate() {
            @for ((rate, p99), held) in points {
                i.dot.(colour(place)).hollow[!held]
                    style={ "left:" (percent(plot.x.place(*rate))) ";bottom:" (percent(plot.y.place(*p99))) }
                    title={ (figures::whole(*rate)) " messages/s, p99 " (figures::millis(*p99)) } {}
            }
        }
    };
    let entries = lines.iter().enumerate().map(|(place, (label, _))| (colour(place), format!("{label}, p99")));
    html! {
        (legend(entries.chain(bound.map(|bound| ("ink dashed".into(), format!("the bound, {}", figures::millis(bound)))))))
        (plot.render("Latency against throughput", "Messages a second", drawing, dots))
    }
}
