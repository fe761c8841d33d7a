//! What a benchmark needs of this machine: its processes, its hardware and its terminal.

use std::cell::Cell;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::IsTerminal;

use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use procfs::process::Process;
use procfs::{CpuInfo, Current as _, Meminfo};
use ringwake_bench::Acks;
use ringwake_bench::load::{Fault, Harm, Host, Plan};
use ringwake_bench::report::figures::{millis, rounded, whole};
use ringwake_bench::report::{Interval, Latency, Usage};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::local_cluster::LocalCluster;

/// How much time a line of progress covers.
const SECONDS_PER_LINE: f64 = 0.99;

pub struct Machine {
    own: RefCell<Option<LocalCluster>>,
    others: Vec<i32>,
    /// The last that was seen of each broker process, so that one which has been killed still counts.
    usage: RefCell<BTreeMap<i32, Usage>>,
    after_backlog: Option<String>,
    /// On a terminal.
    bar: Option<ProgressBar>,
    unshown: RefCell<Vec<Interval>>,
    acknowledged: Cell<f64>,
}

fn usage_of(process: i32) -> procfs::ProcResult<Usage> {
    let process = Process::new(process)?;
    let stat = process.stat()?;
    Ok(Usage {
        cpu_seconds: (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64,
        resident_bytes: stat.rss * procfs::page_size(),
        // Only its owner may read this.
        disk_written_bytes: process.io().map_or(0, |io| io.write_bytes),
    })
}

pub fn hardware() -> BTreeMap<String, String> {
    let (cpu, system) = (CpuInfo::current().ok(), rustix::system::uname());
    let model = cpu.as_ref().and_then(|cpu| cpu.model_name(0)).map_or(system.machine().to_string_lossy(), Into::into);
    let facts = [
        ("Processor", std::thread::available_parallelism().ok().map(|cores| format!("{model}, {cores} cores"))),
        (
            "Memory",
            Meminfo::current().ok().map(|memory| format!("{:.1} GiB", memory.mem_total as f64 / f64::from(1 << 30))),
        ),
        ("System", Some(format!("Linux {}", system.release().to_string_lossy()))),
    ];
    facts.into_iter().filter_map(|(name, fact)| Some((name.into(), fact?))).collect()
}

impl Machine {
    pub fn new(own: Option<LocalCluster>, others: &[i32], after_backlog: Option<String>) -> anyhow::Result<Self> {
        others
            .iter()
            .try_for_each(|id| usage_of(*id).map(drop).with_context(|| format!("cannot watch process {id}")))?;
        let style = ProgressStyle::with_template("{bar:8} {wide_msg}")?;
        let bar = std::io::stderr().is_terminal().then(|| ProgressBar::new(1000).with_style(style));
        Ok(Self {
            own: own.into(),
            others: others.into(),
            usage: RefCell::default(),
            after_backlog,
            bar,
            unshown: RefCell::default(),
            acknowledged: Cell::new(0.0),
        })
    }

    /// Ends its own brokers. Fails if one had ended by itself.
    pub fn finish(&self) -> anyhow::Result<()> {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
        self.own.take().map_or(Ok(()), |mut brokers| brokers.check_alive())
    }
}

impl Host for Machine {
    fn usage(&self) -> (Usage, Option<Usage>) {
        let (mut seen, time) = (self.usage.borrow_mut(), clock_gettime(ClockId::ThreadCPUTime));
        seen.values_mut().for_each(|usage| usage.resident_bytes = 0);
        let running = self.own.borrow().as_ref().map_or(self.others.clone(), LocalCluster::process_ids);
        seen.extend(running.into_iter().filter_map(|id| Some((id, usage_of(id).ok()?))));
        let brokers = seen.values().copied().reduce(|sum, usage| Usage {
            cpu_seconds: sum.cpu_seconds + usage.cpu_seconds,
            resident_bytes: sum.resident_bytes + usage.resident_bytes,
            disk_written_bytes: sum.disk_written_bytes + usage.disk_written_bytes,
        });
        (Usage { cpu_seconds: time.tv_sec as f64 + time.tv_nsec as f64 / 1e9, ..Usage::default() }, brokers)
    }

    fn strike(&self, fault: &Fault, begins: bool) -> anyhow::Result<()> {
        let mut own = self.own.borrow_mut();
        let brokers = own.as_mut().context("faults need brokers of its own")?;
        match (fault.harm, begins) {
            (Harm::Kill, true) => brokers.kill_without_waiting(fault.broker),
            (Harm::Kill, false) => brokers.launch(fault.broker)?,
            (Harm::Pause, _) => brokers.signal(fault.broker, if begins { Signal::STOP } else { Signal::CONT }),
        }
        Ok(())
    }

    fn after_backlog(&self) -> anyhow::Result<()> {
        let Some(command) = &self.after_backlog else { return Ok(()) };
        let status = std::process::Command::new("sh").args(["-c", command]).status()?;
        ensure!(status.success(), "--after-backlog ended with {status}");
        Ok(())
    }

    fn announce(&self, plan: &Plan, step: &str) {
        self.unshown.take();
        let print = || remark!("{}: {step}", plan.label.escape_debug());
        self.bar.as_ref().map_or_else(print, |bar| bar.suspend(print));
    }

    fn show(&self, plan: &Plan, interval: &Interval) {
        self.unshown.borrow_mut().push(interval.clone());
        let (seconds, second) = (
            self.unshown.borrow().iter().map(|interval| interval.seconds).sum::<f64>(),
            interval.from_second + interval.seconds,
        );
        if seconds < SECONDS_PER_LINE {
            return;
        }
        let intervals = self.unshown.take();
        let [written, read] = [|interval: &Interval| interval.acknowledged, |interval: &Interval| interval.consumed]
            .map(|count| intervals.iter().map(count).sum::<u64>() as f64 / seconds);
        let megabytes = rounded(written * plan.message_bytes as f64 / 1e6);
        let latency = match Latency::of(intervals.iter().map(|interval| &interval.acknowledgement))
            .filter(|_| plan.acks != Acks::None)
        {
            Some(latency) => format!(", p50 {}, p99 {}", millis(latency.p50_ms), millis(latency.p99_ms)),

            None => String::new(),
        };
        let time = if second < SECONDS_PER_LINE / 2.0 { "warm-up".into() } else { format!("{second:.0} s") };
        let line = format!("{time:>7}  {}/s in, {}/s out, {megabytes} MB/s{latency}", whole(written), whole(read));
        self.acknowledged.update(|count| count + written * seconds);
        let share =
            plan.count.map(|count| self.acknowledged.get() / count as f64).or(plan.seconds.map(|end| second / end));
        match &self.bar {
            Some(bar) => {
                bar.set_position((share.unwrap_or(0.0) * 1000.0) as u64);
                bar.set_message(line);
            }
            None => remark!("{line}"),
        }
    }
}
