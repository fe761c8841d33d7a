//! `ringwake backup` and `ringwake restore`. `docs/backup.md` describes the directory.

mod directory;
mod manifest;
mod put;
mod take;

use std::path::PathBuf;

use indicatif::{BinaryBytes, ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use crate::admin::session::Access;
use directory::Directory;
use manifest::Manifest;

/// How many partitions are copied at once.
const CONCURRENT_PARTITIONS: usize = 8;

#[derive(clap::Args)]
pub struct BackupOptions {
    /// A new or empty directory, or an earlier backup of this cluster to bring up to date
    directory: PathBuf,
    /// Check every byte of the backup, without a cluster. Exits with 3 if it is damaged or unfinished
    #[arg(long, conflicts_with_all = ["full", "topics"])]
    verify: bool,
    /// Copy everything again, and not only what is new
    #[arg(long)]
    full: bool,
    /// [default: all]
    #[arg(long = "topic", value_name = "TOPIC,...", value_delimiter = ',')]
    topics: Vec<String>,
}

#[derive(clap::Args)]
pub struct RestoreOptions {
    /// A directory that `ringwake backup` wrote
    directory: PathBuf,
    /// [default: all]
    #[arg(long = "topic", value_name = "TOPIC,...", value_delimiter = ',')]
    topics: Vec<String>,
    /// For a smaller cluster [default: what each topic had]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
}

fn progress_bar() -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{binary_bytes} copied, {binary_bytes_per_sec}")?;
    Ok(ProgressBar::no_length().with_style(style).with_finish(indicatif::ProgressFinish::AndClear))
}

/// For scripts, and in words.
fn summary(manifest: &Manifest) -> (Value, String) {
    let (records, bytes) =
        manifest.files().fold((0, 0), |(records, bytes), file| (records + file.records, bytes + file.bytes));
    let (topics, groups) = (manifest.topics.len(), manifest.groups.len());
    let time = humantime::format_rfc3339_seconds(
        std::time::UNIX_EPOCH + std::time::Duration::from_millis(manifest.began_ms as u64),
    )
    .to_string();
    let words =
        format!("{topics} topics, {records} records ({}) and {groups} groups, as of {time}", BinaryBytes(bytes));
    (
        json!({"cluster": manifest.cluster_id, "time": time, "topics": topics, "groups": groups, "records": records, "bytes": bytes}),
        words,
    )
}

pub async fn back_up(access: Access, options: BackupOptions) -> anyhow::Result<()> {
    if options.verify {
        let directory = Directory::read(&options.directory)?;
        let manifest = directory.whole_manifest()?;
        directory.verify(&manifest)?;
        let (answer, words) = summary(&manifest);
        access.output.tell(&answer, format_args!("The backup is whole: {words}."));
        return Ok(());
    }
    let (session, bar) = (access.connect().await?, progress_bar()?);
    let (mut answer, words) =
        summary(&take::take(&session, &Directory::write(&options.directory)?, &options, &bar).await?);
    bar.finish_and_clear();
    answer["copied_bytes"] = bar.position().into();
    session.output.tell(&answer, format_args!("Copied {}. The backup holds {words}.", BinaryBytes(bar.position())));
    Ok(())
}

pub async fn restore(access: Access, options: RestoreOptions) -> anyhow::Result<()> {
    let directory = Directory::read(&options.directory)?;
    let mut manifest = directory.whole_manifest()?;
    manifest.keep_topics(&options.topics)?;
    let (session, bar) = (access.connect().await?, progress_bar()?);
    put::put(&session, &directory, &manifest, options.replication_factor, &bar).await?;
    bar.finish_and_clear();
    let (answer, words) = summary(&manifest);
    session.output.tell(&answer, format_args!("Restored {words}."));
    Ok(())
}
