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

    /// Each measure that any side has, with a cell for every side.
    pub fn rows(&self) -> Vec<(String, Vec<Option<Figure>>)> {
        let mut rows = vec![
            self.row("Messages/s", |run| Some(run.messages_per_second)),
            self.row("MB/s", |run| run.plan.as_ref().map(|_| run.megabytes_per_second)),
            self.row("Backlog read, MB/s", |run| Some(run.backlog?.megabytes_per_second)),
        ];
        let are_ours = self.sides.iter().flat_map(|side| &side.runs).any(|run| run.plan.is_some());
        for until in [Until::Acknowledged, Until::Consumed] {
            for column in ["p50", "p99", "p99.9", "max"] {
                let name = if are_ours { format!("{column} until {until}, ms") } else { format!("{column}, ms") };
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
        Ok(())
    }
}
