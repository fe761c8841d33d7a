//! `ringwake bench run`.

use std::time::Duration;

use anyhow::{bail, ensure};
use ringwake_bench::load::{Fault, Harm, Keys, Load, Plan};
use ringwake_bench::report::{Comparison, Report, figures};
use ringwake_bench::{Acks, STAMP_BYTES, TopicShape, load};
use ringwake_wire::compression::Codec;

use super::files::Output;
use super::target::Target;
use super::{parse_acks, parse_batch_size, parse_rate, parse_run_time};
use crate::signals::stop_on_signal;
use crate::units;

const USUAL_SECONDS: f64 = 10.0;
const USUAL_WARM_UP_SECONDS: f64 = 2.0;
const FIRST_SEARCH_RATE: u64 = 10_000;
/// Each producer keeps some state for each partition.
const MAX_LANES: u64 = 2_000_000;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Shape {
    Constant,
    Poisson,
    Bursts,
    Ramp,
    Unlimited,
}

#[derive(clap::Args)]
pub struct Options {
    /// Messages per second, over all producers [default: as many as the brokers take]
    #[arg(long, value_name = "N", value_parser = parse_rate, help_heading = "Load")]
    rate: Option<u64>,
    /// How the messages are spread over time [default: constant, if there is a rate]
    #[arg(long, ignore_case = true, help_heading = "Load")]
    load: Option<Shape>,
    /// A ramp's last rate; --rate is its first
    #[arg(long, value_name = "N", value_parser = parse_rate, help_heading = "Load")]
    ramp_to: Option<u64>,
    /// How long a burst lasts, and how often one comes; --rate is the average [default: 100ms/1s]
    #[arg(long, value_name = "TIME/TIME", value_parser = parse_burst, help_heading = "Load")]
    burst: Option<(Duration, Duration)>,
    /// How long to measure [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_run_time, help_heading = "Load")]
    duration: Option<Duration>,
    /// Measure this many messages instead
    #[arg(long, value_name = "N", value_parser = units::within(units::count, 1..=1 << 50), help_heading = "Load")]
    count: Option<u64>,
    /// How long to run before measuring [default: 2s, or none with --count or --backlog]
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = "Load")]
    warm_up: Option<Duration>,
    /// Write this much first, and measure how fast it is read. With --rate, writing goes on meanwhile
    #[arg(long, value_name = "SIZE", value_parser = units::within(units::bytes, 1..=1 << 50), help_heading = "Load")]
    #[arg(conflicts_with_all = ["count", "search"])]
    backlog: Option<u64>,
    /// A shell command to run once the backlog is written, such as one that empties the page cache
    #[arg(long, value_name = "COMMAND", requires = "backlog", help_heading = "Load")]
    after_backlog: Option<String>,
    /// Find the highest rate that meets --max-p99, starting from --rate
    #[arg(long, requires = "max_p99", conflicts_with_all = ["count", "ramp_to", "kill", "pause", "min_rate"], help_heading = "Load")]
    search: bool,

    /// Write to this existing topic, and leave it there [default: make one, and delete it afterwards]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["partitions", "replication_factor", "topic_config"], help_heading = "Topic")]
    topic: Option<String>,
    /// How many partitions
    #[arg(long, value_name = "N", default_value = "6", value_parser = units::within(units::count, 1..=100_000), help_heading = "Topic")]
    partitions: u64,
    /// How many replicas [default: 3, or every broker of a smaller cluster]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..), help_heading = "Topic")]
    replication_factor: Option<u8>,
    /// A topic setting [default: min.insync.replicas is a majority]
    #[arg(long, value_name = "KEY=VALUE", value_parser = units::setting, help_heading = "Topic")]
    topic_config: Vec<(String, String)>,

    /// The size of each value
    #[arg(long, value_name = "SIZE", default_value = "1KiB", help_heading = "Messages")]
    #[arg(value_parser = units::within(units::bytes, STAMP_BYTES as u64..=32 << 20))]
    message_size: u64,
    /// How much of a value compression can take away, as 0.5 or 50%
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = units::within(units::number, 0.0..=1.0), help_heading = "Messages")]
    compressible: f64,
    /// Give each message one of this many keys, which decides its partition
    #[arg(long, value_name = "N", value_parser = units::within(units::count, 1..=1 << 50), help_heading = "Messages")]
    keys: Option<u64>,
    /// How much the first keys are favoured: 0 is not at all, and 1 is Zipf's law
    #[arg(long, value_name = "EXPONENT", default_value = "0", requires = "keys", help_heading = "Messages")]
    #[arg(value_parser = units::within(units::number, 0.0..=10.0))]
    key_skew: f64,

    /// How many producers, each with connections of its own
    #[arg(long, value_name = "N", default_value = "1", value_parser = units::within(units::count, 1..=20_000), help_heading = "Clients")]
    producers: u64,
    /// 0, 1 or all
    #[arg(long, default_value = "all", value_parser = parse_acks, allow_hyphen_values = true, help_heading = "Clients")]
    acks: Acks,
    /// [default: true with acks=all]
    #[arg(long, value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true", help_heading = "Clients")]
    idempotence: Option<bool>,
    /// Write in transactions of this many messages, or as many as are waiting. A message is acknowledged when its
    /// transaction commits
    #[arg(long, value_name = "N", value_parser = units::within(units::count, 1..=1_000_000), help_heading = "Clients")]
    #[arg(conflicts_with_all = ["idempotence", "backlog"])]
    transaction_size: Option<u64>,
    /// The most that a batch holds before compression; 0 is one message
    #[arg(long, value_name = "SIZE", default_value = "16KiB", value_parser = parse_batch_size, help_heading = "Clients")]
    batch_size: u64,
    /// How long a message may wait for others to share its batch
    #[arg(long, value_name = "TIME", default_value = "1ms", value_parser = units::short_duration, help_heading = "Clients")]
    linger: Duration,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none", value_parser = units::codec, help_heading = "Clients")]
    compression: Codec,
    /// The most messages that may be unacknowledged [default: 32 MiB of them]
    #[arg(long, value_name = "N", value_parser = units::within(units::count, 1..=10_000_000), help_heading = "Clients")]
    outstanding: Option<u64>,
    /// How many consumers share the partitions. With 0, everything is read back after the run
    #[arg(long, value_name = "N", default_value = "1", value_parser = units::within(units::count, 0..=10_000), help_heading = "Clients")]
    consumers: u64,
    /// Have this many groups of such consumers each read everything and commit its offsets
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..), help_heading = "Clients")]
    groups: Option<u8>,
    /// How long the last messages may take, and consumers may stand still
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_run_time, help_heading = "Clients")]
    timeout: Duration,

    /// Kill one of its own brokers, as in 2@5s, and with 2@5s..8s start it again
    #[arg(long, value_name = "BROKER@TIME[..TIME]", value_parser = |text: &str| parse_fault(Harm::Kill, text))]
    #[arg(conflicts_with = "bootstrap_server", help_heading = "Faults")]
    kill: Vec<Fault>,
    /// Pause one of its own brokers, as in 2@5s..8s
    #[arg(long, value_name = "BROKER@TIME[..TIME]", value_parser = |text: &str| parse_fault(Harm::Pause, text))]
    #[arg(conflicts_with = "bootstrap_server", help_heading = "Faults")]
    pause: Vec<Fault>,

    /// Give up, with an error, if a leader changes or an ISR shrinks
    #[arg(long, conflicts_with_all = ["kill", "pause"], help_heading = "Faults")]
    calm: bool,

    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    output: Output,
    /// Names the run and its files. `bench report` takes runs with one label for repeats
    #[arg(long, default_value = "run")]
    label: String,
    /// Fail if p99, until acknowledged or consumed, is above this
    #[arg(long, value_name = "TIME", value_parser = units::short_duration)]
    max_p99: Option<Duration>,
    /// Fail if fewer messages than this are acknowledged each second
    #[arg(long, value_name = "N", value_parser = parse_rate)]
    min_rate: Option<u64>,
}

fn parse_burst(text: &str) -> Result<(Duration, Duration), String> {
    let (length, period) = text.split_once('/').ok_or("expected a length and a period, as in 100ms/1s")?;
    let (length, period) = (units::short_duration(length)?, units::short_duration(period)?);
    (!length.is_zero() && length <= period)
        .then_some((length, period))
        .ok_or("a burst must last some of its period".into())
}

fn parse_fault(harm: Harm, text: &str) -> Result<Fault, String> {
    const FORM: &str = "expected a broker and a time, as in 2@5s or 2@5s..8s";
    let (broker, times) = text.split_once('@').ok_or(FORM)?;
    let (from, until) = times.split_once("..").map_or((times, None), |(from, until)| (from, Some(until)));
    let second = |text| units::duration(text).map(|time| time.as_secs_f64());
    let fault = Fault {
        harm,
        broker: broker.trim().parse().or(Err(FORM))?,
        from_second: second(from)?,
        until_second: until.map(second).transpose()?,
    };
    fault
        .until_second
        .is_none_or(|until| until > fault.from_second)
        .then_some(fault)
        .ok_or("it must end after it begins".into())
}

impl Options {
    fn load(&self, seconds: Option<f64>) -> anyhow::Result<Load> {
        let rate = self.rate.or(self.search.then_some(FIRST_SEARCH_RATE)).map(|rate| rate as f64);
        let implied = self.ramp_to.map(|_| Shape::Ramp).or(self.burst.map(|_| Shape::Bursts));
        let shape = self.load.or(implied).or(rate.map(|_| Shape::Constant));
        ensure!(self.ramp_to.is_some() == (shape == Some(Shape::Ramp)), "--ramp-to and --load ramp go together");
        ensure!(self.burst.is_none() || shape == Some(Shape::Bursts), "--burst goes with --load bursts");
        let (length, period) =
            self.burst.map_or((0.1, 1.0), |(length, period)| (length.as_secs_f64(), period.as_secs_f64()));
        Ok(match (shape, rate, self.ramp_to.zip(seconds)) {
            (None, ..) if self.backlog.is_some() => Load::None,
            (None | Some(Shape::Unlimited), None, _) => Load::Unlimited,
            (None | Some(Shape::Unlimited), ..) => bail!("--load unlimited takes neither --rate nor --search"),
            (_, None, _) => bail!("this load needs --rate"),
            (Some(Shape::Constant), Some(rate), _) => Load::Constant { rate },
            (Some(Shape::Poisson), Some(rate), _) => Load::Poisson { rate },
            (Some(Shape::Bursts), Some(rate), _) => Load::Bursts { rate, period, length },
            (Some(Shape::Ramp), Some(from), Some((to, seconds))) => Load::Ramp { from, to: to as f64, seconds },
            (Some(Shape::Ramp), ..) => bail!("a ramp needs --duration"),
        })
    }

    fn faults(&self, seconds: Option<f64>) -> anyhow::Result<Vec<Fault>> {
        let faults = [&self.kill[..], &self.pause].concat();
        for (place, fault) in faults.iter().enumerate() {
            let (broker, count, end) =
                (fault.broker, self.target.brokers.into(), |fault: &Fault| fault.until_second.unwrap_or(f64::MAX));
            let overlaps = |other: &Fault| {
                other.broker == broker && other.from_second <= end(fault) && fault.from_second <= end(other)
            };
            ensure!((1..=count).contains(&broker), "there is no broker {broker}; they are 1 to {count}");
            ensure!(
                seconds.is_none_or(|seconds| fault.from_second < seconds),
                "the fault on broker {broker} would come after the run"
            );
            ensure!(!faults[..place].iter().any(overlaps), "two faults on broker {broker} overlap");
        }
        Ok(faults)
    }

    fn plan(&self) -> anyhow::Result<Plan> {
        let is_timed = self.count.is_none() && self.backlog.is_none();
        let seconds = self.duration.map(|time| time.as_secs_f64()).or(is_timed.then_some(USUAL_SECONDS));
        ensure!(self.idempotence != Some(true) || self.acks == Acks::All, "idempotence needs --acks all");
        ensure!(self.transaction_size.is_none() || self.acks == Acks::All, "transactions need --acks all");
        ensure!(
            self.consumers > 0 || (self.backlog.is_none() && self.groups.is_none()),
            "--backlog and --groups need a consumer"
        );
        ensure!(
            self.consumers > 0 || self.acks != Acks::None || self.max_p99.is_none(),
            "with --acks 0, only a consumer can measure p99"
        );
        ensure!(self.producers * self.partitions <= MAX_LANES, "producers times partitions may be at most {MAX_LANES}");
        Ok(Plan {
            label: self.label.clone(),
            topic: self.topic.clone(),
            shape: TopicShape {
                partitions: self.partitions as usize,
                replication_factor: self.replication_factor.map(usize::from),
                settings: self
                    .topic_config
                    .iter()
                    .map(|(name, value)| (name.trim().into(), value.trim().into()))
                    .collect(),
            },
            message_bytes: self.message_size as usize,
            compressible: self.compressible,
            keys: self.keys.map(|count| Keys { count, skew: self.key_skew }),
            producers: self.producers as usize,
            acks: self.acks,
            idempotent: self.idempotence.unwrap_or(self.acks.is_idempotent()),
            transaction_messages: self.transaction_size.map(|size| size as usize),
            batch_bytes: self.batch_size as usize,
            linger_us: self.linger.as_micros() as u64,
            compression: self.compression,
            outstanding: self.outstanding,
            consumers: self.consumers as usize,
            groups: self.groups.unwrap_or(0).into(),
            load: self.load(seconds)?,
            backlog_bytes: self.backlog,
            warm_up_seconds: self
                .warm_up
                .map_or(if is_timed { USUAL_WARM_UP_SECONDS } else { 0.0 }, |time| time.as_secs_f64()),
            seconds,
            count: self.count,
            disk_limit_bytes: self.target.disk_limit()?,
            patience_seconds: self.timeout.as_secs_f64(),
            faults: self.faults(seconds)?,
            needs_calm: self.calm,
            max_p99_ms: self.max_p99.map(|time| time.as_secs_f64() * 1e3),
            min_messages_per_second: self.min_rate.map(|rate| rate as f64),
        })
    }
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let (plan, is_search, stop) = (options.plan()?, options.search, stop_on_signal()?);
    options.output.check()?;
    let ((runs, search), setting) =
        options.target.stage(&stop, options.after_backlog.clone(), async move |stage| match is_search {
            true => load::search(stage, &plan).await.map(|(runs, search)| (runs, Some(search))),
            false => Ok((vec![load::run(stage, &plan).await?], None)),
        })?;
    let report = Report { setting, runs, search };
    let Some(result) = report.results().first() else { bail!("interrupted before anything was measured") };
    let page = options.output.save(&options.label, &report, &[("", Comparison::new([result]))])?;
    if let Some((search, rate)) = report.search.as_ref().zip(result.offered_per_second) {
        search.best().inspect(|_| say!("\nThe highest rate that held was {} messages/s.", figures::whole(rate)));
        search.cut_short.iter().for_each(|why| say!("{why}"));
    }
    say!("\n{result}\nSaved {} and the files beside it.", page.display());
    ensure!(report.failures().is_empty(), "{}", report.failures().join("\n"));
    ensure!(!stop.is_set(), "interrupted");
    Ok(())
}
