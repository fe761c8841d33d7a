//! Runs side by side. Those with one label are repeats, and every label is held against the first.

use std::fmt;

use super::figures::rounded;
use super::{Run, Until, figures};

pub struct Side<'a> {
    pub label: &'a str,
    pub runs: Vec<&'a Run>,
}

#[derive(Clone, Copy)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

pub struct Figure {
    pub figure: String,
    /// From the least to the most of the repeats.
    pub range: Option<String>,
    /// To the first side's.
    pub ratio: Option<String>,
}

pub struct Comparison<'a> {
    pub sides: Vec<Side<'a>>,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (least, most) = (*values.first()?, *values.last()?);
        Some(Self { least, median: (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0, most })
    }
}

impl Side<'_> {
    pub fn title(&self) -> String {
        if self.runs.len() > 1 { format!("{} ({} runs)", self.label, self.runs.len()) } else { self.label.into() }
    }
}

impl<'a> Comparison<'a> {
    pub fn new(runs: impl IntoIterator<Item = &'a Run>) -> Self {
        let mut sides = Vec::<Side<'a>>::new();
        for run in runs {
            match sides.iter_mut().find(|side| side.label == run.label) {
                Some(side) => side.runs.push(run),
                None => sides.push(Side { label: &run.label, runs: vec![run] }),
            }
        }
        Self { sides }
    }

    /// What sets the sides apart most, in a line.
    pub fn headline(&self) -> String {
        type Measure = fn(&Run) -> Option<f64>;
        let measures: [(&str, Measure); 3] = [
            ("backlog speed", |run| Some(run.backlog?.megabytes_per_second)),
            ("throughput", |run| Some(run.messages_per_second)),
            ("p99", Run::worst_p99_ms),
        ];
        let median = |side: &Side<'_>, measure: Measure| {
            Some(Spread::of(side.runs.iter().filter_map(|run| measure(run)))?.median)
        };
        if let [first, second] = &self.sides[..] {
            let ratios = measures
                .iter()
                .filter_map(|(name, measure)| Some((*name, median(second, *measure)? / median(first, *measure)?)));
            let telling =
                ratios.filter(|(name, ratio)| ratio.is_finite() && (*name == "p99" || (ratio - 1.0).abs() > 0.02));
            let parts: Vec<_> = telling.map(|(name, ratio)| format!("{}× the {name}", rounded(ratio))).collect();
            if !parts.is_empty() {
                return format!("{} has {} of {}", second.label, parts.join(" and "), first.label);
            }
        }
        let mut by_p99: Vec<_> =
            self.sides.iter().filter_map(|side| Some((median(side, Run::worst_p99_ms)?, side.label))).collect();
        by_p99.sort_by(|one, other| one.0.total_cmp(&other.0));
        match &by_p99[..] {
            [(least, best), .., (most, worst)] => {
                format!("p99 from {} for {best} to {} for {worst}", figures::millis(*least), figures::millis(*most))
            }
            [(p99, label)] => format!("{label} has a p99 of {}", figures::millis(*p99)),
            [] => self.sides.iter().map(|side| side.label).collect::<Vec<_>>().join(", "),
        }
    }

    /// Each part of the workload with its values, which are several where the runs differ in it.
    pub fn workload(&self) -> Vec<(&'static str, Vec<String>)> {
        let mut parts = Vec::<(_, Vec<_>)>::new();
        for plan in self.sides.iter().flat_map(|side| &side.runs).filter_map(|run| run.plan.as_ref()) {
            for (place, (name, value)) in plan.describe().into_iter().enumerate() {
                match parts.get_mut(place) {
                    Some((_, values)) if values.contains(&value) => {}
                    Some((_, values)) => values.push(value),
                    None => parts.push((name, vec![value])),
                }
            }
        }
        parts
    }

    /// Each measure that any side has, with a cell for every side.
    pub fn rows(&self) -> Vec<(String, Vec<Option<Figure>>)> {
        let mut rows = vec![
            self.row("Messages/s", |run| (!run.only_reads()).then_some(run.messages_per_second)),
            self.row("MB/s", |run| (run.plan.is_some() && !run.only_reads()).then_some(run.megabytes_per_second)),
            self.row("Backlog read, MB/s", |run| Some(run.backlog?.megabytes_per_second)),
        ];
        let are_ours = self.sides.iter().flat_map(|side| &side.runs).any(|run| run.plan.is_some());
        for until in [Until::Acknowledged, Until::Consumed] {
            for column in ["p50", "p99", "p99.9", "max"] {
                let name = if are_ours || until == Until::Consumed {
                    format!("{column} until {until}, ms")
                } else {
                    format!("{column}, ms")
                };
                rows.push(self.row(&name, |run| {
                    Some(run.latency(until)?.columns().into_iter().find(|(own, _)| *own == column)?.1)
                }));
            }
        }
        rows.extend([
            self.row("Longest gap after a fault, ms", |run| {
                run.marks.iter().filter_map(|mark| mark.gap_ms).reduce(f64::max)
            }),
            self.row("Brokers' CPU, cores", |run| Some(run.brokers?.cpu_seconds / run.seconds)),
            self.row("Brokers' memory, MB", |run| Some(run.brokers?.resident_bytes as f64 / 1e6)),
        ]);
        rows.retain(|(_, cells)| cells.iter().any(Option::is_some));
        rows
    }

    fn row(&self, name: &str, measure: impl Fn(&Run) -> Option<f64>) -> (String, Vec<Option<Figure>>) {
        let spreads: Vec<_> =
            self.sides.iter().map(|side| Spread::of(side.runs.iter().filter_map(|run| measure(run)))).collect();
        let cell = |(place, spread): (usize, &Option<Spread>)| {
            let (Spread { least, median, most }, first) =
                ((*spread)?, spreads[0].filter(|first| place > 0 && first.median > 0.0));
            Some(Figure {
                figure: rounded(median),
                range: (self.sides[place].runs.len() > 1).then(|| format!("{}–{}", rounded(least), rounded(most))),
                ratio: first.map(|first| format!("{}×", figures::rounded(median / first.median))),
            })
        };
        (name.into(), spreads.iter().enumerate().map(cell).collect())
    }
}

impl fmt::Display for Comparison<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |cell: Option<Figure>| {
            let parts = cell
                .into_iter()
                .flat_map(|cell| [Some(cell.figure), cell.range.map(|range| format!("({range})")), cell.ratio]);
            parts.flatten().collect::<Vec<_>>().join(" ")
        };
        let titles = self.sides.iter().map(|side| side.title().escape_debug().to_string());
        let mut lines = vec![[String::new()].into_iter().chain(titles).collect::<Vec<_>>()];
        lines.extend(
            self.rows()
                .into_iter()
                .map(|(name, cells)| [name].into_iter().chain(cells.into_iter().map(text)).collect()),
        );
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
        for line in &lines {
            let cells = line.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}", width(column)));
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("   ").trim_end())?;
        }
        let differing: Vec<_> = self
            .workload()
            .into_iter()
            .filter(|(_, values)| values.len() > 1)
            .map(|(name, _)| name.to_lowercase())
            .collect();
        if !differing.is_empty() {
            writeln!(f, "\nThe runs differ in: {}.", differing.join(", "))?;
        }
        Ok(())
    }
}
