//! `ringwake consume`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Stdout, Write};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{bail, ensure};
use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use ringwake_bench::consumer::{Arrival, Consumer, Reading};
use ringwake_runtime::mesh::Switch;
use ringwake_runtime::sync::race;
use ringwake_runtime::{now, sleep};
use ringwake_wire::client::{Group, LAST_STABLE, LATEST, Offsets};
use ringwake_wire::codec::topic_name;
use ringwake_wire::records::Record;
use ringwake_wire::{ErrorCode, Offset};

use super::group::check_idle;
use super::position::{self, Bounds, Position};
use super::session::{ANSWER_TIMEOUT, Session};
use crate::output::record_json;
use crate::signals::stop_on_signal;

const LOOK_INTERVAL: Duration = Duration::from_millis(10);
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, clap::Args)]
pub struct Options {
    topic: String,
    #[arg(long, value_name = "POSITION", help = position::HELP, default_value = "earliest", value_parser = position::parse)]
    from: Position,
    /// Wait for more records, instead of stopping at the topic's present end
    #[arg(short, long)]
    follow: bool,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::units::count)]
    count: Option<u64>,
    /// [default: all]
    #[arg(short, long = "partition", value_name = "N,...", value_delimiter = ',')]
    partitions: Vec<usize>,
    /// Print each key and this before its value
    #[arg(short, long, value_name = "TEXT")]
    key_separator: Option<String>,
    /// Go on from this group's offsets where it has any, and commit what is printed. It must have no members
    #[arg(short, long)]
    group: Option<String>,
    /// Also print the records of open and aborted transactions
    #[arg(long)]
    uncommitted: bool,
}

struct Printer {
    options: Options,
    is_json: bool,
    output: BufWriter<Stdout>,
    bounds: Bounds,
    left: u64,
    /// Each partition's offset after the last record printed.
    printed_to: BTreeMap<i32, Offset>,
    failure: Option<io::Error>,
}

impl Printer {
    fn take(&mut self, partition: usize, arrival: Arrival<'_>) {
        match arrival {
            Arrival::Record(offset, record, timestamp) => {
                if self.left > 0
                    && self.failure.is_none()
                    && (self.options.follow || offset < self.bounds[&partition].1)
                {
                    self.failure = self.print(partition, offset, &record, timestamp).err();
                    self.printed_to.insert(partition as i32, offset + 1);
                    self.left -= 1;
                }
            }
            Arrival::Expired(start) => {
                remark!("partition {partition}: the records below offset {start} were deleted before they were read")
            }
            Arrival::OutOfRange(_) => {}
        }
    }

    fn print(&mut self, partition: usize, offset: Offset, record: &Record<'_>, timestamp: i64) -> io::Result<()> {
        if self.is_json {
            serde_json::to_writer(&mut self.output, &record_json(partition, offset, record, timestamp))?;
        } else {
            if let Some(separator) = &self.options.key_separator {
                self.output.write_all(record.key.unwrap_or_default())?;
                self.output.write_all(separator.as_bytes())?;
            }
            self.output.write_all(record.value.unwrap_or_default())?;
        }
        self.output.write_all(b"\n")
    }

    /// Gives how far everything has now left this process.
    fn flush(&mut self) -> io::Result<BTreeMap<i32, Offset>> {
        self.failure.take().map_or_else(|| self.output.flush(), Err).map(|()| self.printed_to.clone())
    }
}

pub async fn run(session: &Session, options: Options) -> anyhow::Result<()> {
    let (topic, stop) = (&options.topic, stop_on_signal()?);
    let (bounds, group) = (
        session.bounds(topic, &options.partitions, if options.uncommitted { LATEST } else { LAST_STABLE }).await?,
        options.group.as_ref().map(|id| Group::new(&session.cluster, id)),
    );
    let mut starts = session.resolve(topic, options.from, &bounds).await?;
    if let Some(group) = &group {
        check_idle(session, group).await?;
        let latest = session.bounds(topic, &options.partitions, LATEST).await?;
        let committed = session.retry(async || group.stable_offsets().await).await?.remove(topic).unwrap_or_default();
        for (index, start) in &mut starts {
            *start = committed
                .get(&(*index as i32))
                .filter(|offset| offset.0 >= 0)
                .map_or(*start, |offset| latest[index].1.min(*offset));
        }
    }
    let printer = Rc::new(RefCell::new(Printer {
        options: options.clone(),
        is_json: session.output.json,
        output: BufWriter::with_capacity(BUFFER_BYTES, io::stdout()),
        bounds,
        left: options.count.unwrap_or(u64::MAX),
        printed_to: BTreeMap::new(),
        failure: None,
    }));
    let read = |from| {
        let printer = printer.clone();
        let on_arrival = move |partition, arrival: Arrival<'_>| printer.borrow_mut().take(partition, arrival);
        Consumer::start(
            &session.cluster,
            topic,
            Reading { from, rack: None, is_uncommitted: options.uncommitted },
            on_arrival,
        )
    };
    let consumers = RefCell::new(vec![read(starts.into_iter().collect())]);
    let watching = watch(session, topic, |count| {
        let mut consumers = consumers.borrow_mut();
        let known = consumers.iter().map(|consumer| consumer.positions().len()).sum();
        if options.follow && options.partitions.is_empty() && count > known {
            consumers.push(read((known..count).map(|index| (index, Offset(0))).collect()));
        }
    });
    race(watching, see_through(session, &options, group, &printer, &consumers, &stop)).await
}

/// Tells the topic's partition count as it goes. Fails once the topic is deleted, as offsets then mean nothing.
async fn watch(session: &Session, topic: &str, on_count: impl Fn(usize)) -> anyhow::Result<()> {
    let wanted = MetadataRequestTopic::default().with_name(Some(topic_name(topic)));
    let request = MetadataRequest::default().with_topics(Some(vec![wanted])).with_allow_auto_topic_creation(false);
    let mut first_id = None;
    loop {
        let answer = session.cluster.ask_any(ANSWER_TIMEOUT, |_| request.clone()).await;
        for found in answer.iter().flat_map(|answer| &answer.topics) {
            let is_gone = match found.error_code {
                0 => *first_id.get_or_insert(found.topic_id) != found.topic_id,
                code => code == ErrorCode::UnknownTopicOrPartition.code() && first_id.is_some(),
            };
            ensure!(!is_gone, "{topic} was deleted while it was being read");
            on_count(found.partitions.len());
        }
        sleep(WATCH_INTERVAL).await;
    }
}

/// Flushes and commits what is printed, until there is no more to print.
async fn see_through(
    session: &Session,
    options: &Options,
    group: Option<Group>,
    printer: &RefCell<Printer>,
    consumers: &RefCell<Vec<Consumer>>,
    stop: &Switch,
) -> anyhow::Result<()> {
    let positions = || Vec::from_iter(consumers.borrow().iter().flat_map(Consumer::positions));
    let (mut committed, mut commit_at, mut moved) = (BTreeMap::new(), now() + COMMIT_INTERVAL, (positions(), now()));
    loop {
        sleep(LOOK_INTERVAL).await;
        let (positions, flushed) = (positions(), printer.borrow_mut().flush());
        let printed_to = match flushed {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            flushed => flushed?,
        };
        let is_at_end =
            !options.follow && positions.iter().all(|(index, next)| *next >= printer.borrow().bounds[index].1);
        let is_whole = is_at_end || printer.borrow().left == 0;
        let is_done = is_whole || stop.is_set();
        if is_done {
            printer.borrow_mut().left = 0;
        }
        if let Some(group) = group.as_ref().filter(|_| printed_to != committed && (is_done || now() > commit_at)) {
            let offsets = Offsets::from([(options.topic.clone(), printed_to.clone())]);
            session.retry(async || group.commit(&offsets).await).await?;
            (committed, commit_at) = (printed_to, now() + COMMIT_INTERVAL);
        }
        if is_done {
            ensure!(is_whole || options.follow, "interrupted before the end");
            return Ok(());
        } else if let Some(fault) = consumers.borrow().iter().find_map(Consumer::fault) {
            bail!(fault);
        } else if positions != moved.0 {
            moved = (positions, now());
        }
        ensure!(
            options.follow || now() < moved.1 + session.patience,
            "no record came for {:?}; `ringwake cluster status` may say why",
            session.patience
        );
    }
}
