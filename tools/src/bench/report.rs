//! `ringwake bench report`.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use ringwake_bench::report::{Comparison, Report, page, read_log};

#[derive(clap::Args)]
pub struct Options {
    /// A run's JSON file, a directory of them, or any tool's HdrHistogram log. Runs with one label are repeats, and
    /// ratios are to the first label. LABEL=PATH gives them another
    #[arg(value_name = "[LABEL=]PATH", required = true)]
    inputs: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    out: PathBuf,
    /// What the values in histogram logs count
    #[arg(long, value_name = "UNIT", default_value = "ns", value_parser = ["ns", "us", "ms"], ignore_case = true)]
    hlog_unit: String,
}

fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

fn read_file(path: &Path, unit: Duration) -> anyhow::Result<Report> {
    let text = std::fs::read_to_string(path)?;
    if is_json(path) {
        return serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .context("it is not a run that ringwake bench saved");
    }
    Ok(Report {
        runs: read_log(&path.file_stem().unwrap_or_default().to_string_lossy(), &text, unit)?,
        ..Report::default()
    })
}

fn read_input(path: &Path, unit: Duration) -> anyhow::Result<Vec<Report>> {
    let mut files = vec![path.to_owned()];
    if path.is_dir() {
        files = std::fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        files.retain(|file| is_json(file));
        ensure!(!files.is_empty(), "{} holds no saved run", path.display());
    }
    let mut reports = files
        .iter()
        .map(|file| read_file(file, unit).with_context(|| format!("cannot read {}", file.display())))
        .collect::<anyhow::Result<Vec<_>>>()?;
    reports.sort_by_key(|report| report.runs.first().map(|run| run.started_ms));
    Ok(reports)
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let is_data = is_json(&options.out) || options.inputs.contains(&options.out);
    ensure!(!is_data, "--out names the page to write, and {} looks like an input", options.out.display());
    let (unit, mut inputs) = (humantime::parse_duration(&format!("1{}", options.hlog_unit.to_lowercase()))?, vec![]);
    for input in &options.inputs {
        let labelled = input.to_str().filter(|_| !input.exists()).and_then(|text| {
            // A label may hold "=" too, as in acks=all.
            let mut splits = text.match_indices('=').map(|(at, _)| (&text[..at], Path::new(&text[at + 1..])));
            splits.find(|(_, path)| path.exists())
        });
        let mut reports = read_input(labelled.map_or(input, |(_, path)| path), unit)?;
        if let Some((label, _)) = labelled {
            let has_several = Comparison::new(reports.iter().flat_map(Report::results)).sides.len() > 1;
            for run in reports.iter_mut().flat_map(|report| &mut report.runs) {
                run.label = if has_several { format!("{label}: {}", run.label) } else { label.into() };
            }
        }
        inputs.push((input, labelled.is_some(), reports));
    }
    // Directories whose runs were never labelled are different things, and not repeats of one.
    let is_several = inputs.len() > 1;
    for (input, _, reports) in
        inputs.iter_mut().filter(|(input, is_labelled, _)| is_several && input.is_dir() && !is_labelled)
    {
        let unlabelled = reports.iter_mut().flat_map(|report| &mut report.runs).filter(|run| run.label == "run");
        unlabelled.for_each(|run| run.label = input.components().as_path().display().to_string());
    }
    let reports: Vec<_> = inputs.into_iter().flat_map(|(_, _, reports)| reports).collect();
    let comparison = Comparison::new(reports.iter().flat_map(Report::results));
    ensure!(!comparison.sides.is_empty(), "there is no run in these files");
    say!("{comparison}");
    let out = if options.out.is_dir() { options.out.join("report.html") } else { options.out.clone() };
    std::fs::write(&out, page(&reports, &[("Side by side", comparison)]))
        .with_context(|| format!("cannot write {}", out.display()))?;
    say!("Saved {}.", out.display());
    Ok(())
}
