//! `ringwake produce`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::rc::Rc;
use std::sync::mpsc::{self, SyncSender, TryRecvError};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ringwake_bench::Acks;
use ringwake_bench::producer::{Delivery, Outcome, Producer};
use ringwake_runtime::sync::Event;
use ringwake_runtime::{random, sleep, timeout, wall_clock_ms, yield_now};
use ringwake_wire::Refusal;
use ringwake_wire::batch::BatchBuilder;
use ringwake_wire::client::Owner;
use ringwake_wire::compression::Codec;
use serde_json::json;

use super::session::Session;

const BATCH_BYTES: usize = 256 << 10;
const READ_BYTES: usize = 1 << 20;
const UNANSWERED_BYTES: usize = 16 << 20;
/// A record's own fields take at most this much beside its key and value, and a batch's this much.
const RECORD_OVERHEAD_BYTES: usize = 24;
const BATCH_OVERHEAD_BYTES: usize = 61;
const IDLE_PAUSE: Duration = Duration::from_millis(2);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(clap::Args)]
pub struct Options {
    topic: String,
    /// Take what precedes this in each line as its key
    #[arg(short, long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// Send a key with nothing after its separator as a tombstone
    #[arg(long, requires = "key_separator")]
    tombstones: bool,
    /// [default: by key, as the Java client does, or else one partition after another]
    #[arg(short, long, value_name = "N")]
    partition: Option<usize>,
    #[arg(long, default_value = "none", value_parser = crate::units::codec)]
    compression: Codec,
}

/// The lines that had arrived together, each with its line feed.
type Lines = anyhow::Result<Vec<u8>>;

#[derive(Default)]
struct Account {
    unanswered_bytes: Cell<usize>,
    acknowledged: Cell<u64>,
    failure: RefCell<Option<Refusal>>,
    progress: Rc<Event>,
}

struct Sender<'a> {
    options: &'a Options,
    /// Each batch goes with its size and its number of records.
    producer: Producer<(usize, u64)>,
    account: Rc<Account>,
    partitions: usize,
    max_batch_bytes: usize,
    open: BTreeMap<usize, BatchBuilder>,
    current: usize,
    lines: u64,
}

pub async fn run(session: &Session, options: Options) -> anyhow::Result<()> {
    let (topic, account) = (&options.topic, Rc::<Account>::default());
    let partitions = session.partitions(topic).await?.len();
    ensure!(
        options.partition.is_none_or(|index| index < partitions),
        "the partitions of {topic} are 0 to {}",
        partitions - 1
    );
    // Whoever may only write cannot read the settings.
    let settings =
        session.retry(async || session.cluster.settings(Owner::Topic(topic)).await).await.unwrap_or_default();
    let max_batch_bytes =
        settings.get("max.message.bytes").and_then(|setting| setting.value.parse().ok()).unwrap_or(1 << 20);
    let (delivery, noted) = (Delivery { progress: account.progress.clone(), ..Acks::All.into() }, account.clone());
    let on_outcome = move |_, (bytes, records), outcome: Outcome| {
        noted.unanswered_bytes.update(|unanswered| unanswered - bytes);
        match outcome {
            Ok(_) => noted.acknowledged.update(|count| count + records),
            Err(refusal) => _ = noted.failure.borrow_mut().get_or_insert(refusal),
        }
    };
    let producer = Producer::start(&session.cluster, topic, delivery, on_outcome).await?;
    let current = random() as usize % partitions;
    let mut sender = Sender {
        options: &options,
        producer,
        account: account.clone(),
        partitions,
        max_batch_bytes,
        open: BTreeMap::new(),
        current,
        lines: 0,
    };
    let outcome = sender.send_input(session).await;
    let acknowledged = account.acknowledged.get();
    if session.output.json {
        session.output.show(&json!({"topic": topic, "acknowledged": acknowledged}));
    }
    outcome.with_context(|| format!("stopped with {acknowledged} records acknowledged"))
}

/// Runs on a thread of its own, since standard input blocks.
fn read_lines(longest: usize, output: &SyncSender<Lines>) -> anyhow::Result<()> {
    let (mut input, mut lines) = (BufReader::with_capacity(READ_BYTES, std::io::stdin()), vec![]);
    loop {
        // A longer line is cut here, and then refused for its length.
        let read =
            input.by_ref().take(longest as u64).read_until(b'\n', &mut lines).context("cannot read standard input")?;
        if lines.last().is_some_and(|last| *last != b'\n') {
            lines.push(b'\n');
        }
        if !input.buffer().contains(&b'\n') && (output.send(Ok(std::mem::take(&mut lines))).is_err() || read == 0) {
            return Ok(());
        }
    }
}

impl Sender<'_> {
    async fn send_input(&mut self, session: &Session) -> anyhow::Result<()> {
        let ((output, input), longest) = (mpsc::sync_channel(4), self.max_batch_bytes.max(1));
        std::thread::spawn(move || read_lines(longest, &output).or_else(|error| output.send(Err(error))));
        let ended = loop {
            match input.try_recv() {
                Ok(lines) => {
                    let added = lines.and_then(|lines| {
                        lines.split_inclusive(|byte| *byte == b'\n').try_for_each(|line| self.add(line))
                    });
                    Vec::from_iter(self.open.keys().copied()).into_iter().for_each(|partition| self.send(partition));
                    if added.is_err() {
                        break added;
                    }
                    self.await_answers(session, UNANSWERED_BYTES).await?;
                    yield_now().await;
                }
                Err(TryRecvError::Empty) => {
                    sleep(IDLE_PAUSE).await;
                    self.await_answers(session, 0).await?;
                }
                Err(TryRecvError::Disconnected) => break Ok(()),
            }
        };
        self.await_answers(session, 0).await.and(ended)
    }

    fn add(&mut self, line: &[u8]) -> anyhow::Result<()> {
        let line = &line[..line.len() - 1];
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let line = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| self.lines == 0).unwrap_or(line);
        self.lines += 1;
        let (number, size, limit) = (self.lines, line.len() + RECORD_OVERHEAD_BYTES, self.max_batch_bytes);
        ensure!(
            size + BATCH_OVERHEAD_BYTES <= limit,
            "line {number} is too long for the topic's max.message.bytes, {limit}"
        );
        let (key, value) = match &self.options.key_separator {
            None => (None, line),
            Some(separator) => {
                let at = line.windows(separator.len()).position(|part| part == separator.as_bytes());
                let at = at.with_context(|| format!("line {number} has no {separator:?} after a key"))?;
                (Some(&line[..at]), &line[at + separator.len()..])
            }
        };
        let by_key =
            key.map(|key| (murmur2::murmur2(key, murmur2::KAFKA_SEED) & i32::MAX as u32) as usize % self.partitions);
        let partition = self.options.partition.or(by_key).unwrap_or(self.current);
        if self.open.get(&partition).is_some_and(|batch| batch.size() + size > BATCH_BYTES.min(limit)) {
            self.send(partition);
        }
        let (batch, pieces) = (self.open.entry(partition).or_insert_with(|| BatchBuilder::new(0)), [value]);
        batch.push_keyed(wall_clock_ms(), key, (!self.options.tombstones || !value.is_empty()).then_some(&pieces));
        Ok(())
    }

    fn send(&mut self, partition: usize) {
        let mut batch = self.open.remove(&partition).expect("it is open");
        batch.compress(self.options.compression);
        let tag = (batch.size(), batch.count() as u64);
        self.account.unanswered_bytes.update(|unanswered| unanswered + tag.0);
        self.producer.send(partition, batch, tag);
        self.current = (partition + 1) % self.partitions;
    }

    /// Waits until no more than `allowed` bytes are unanswered.
    async fn await_answers(&self, session: &Session, allowed: usize) -> anyhow::Result<()> {
        let Account { unanswered_bytes, failure, progress, .. } = &*self.account;
        while let before = unanswered_bytes.get()
            && before > allowed
            && failure.borrow().is_none()
        {
            if timeout(session.patience, progress.wait_until(|| unanswered_bytes.get() < before)).await.is_none() {
                bail!("no write was acknowledged for {:?}; `ringwake cluster status` may say why", session.patience);
            }
        }
        failure.borrow().clone().map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}
