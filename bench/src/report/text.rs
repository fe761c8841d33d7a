//! A run in words.

use std::fmt;

use super::figures::{bytes, millis, rounded, whole};
use super::{Findings, Run};
use crate::load::{Load, Plan};
use crate::producer::Acks;

impl Plan {
    pub fn describe_load(&self) -> String {
        let load = match self.load {
            Load::None => "no writes".into(),
            Load::Constant { rate } => format!("{} messages/s", whole(rate)),
            Load::Poisson { rate } => format!("{} messages/s at random times", whole(rate)),
            Load::Bursts { rate, period, length } => {
                format!(
                    "{} messages/s in bursts of {} every {}",
                    whole(rate),
                    millis(length * 1e3),
                    millis(period * 1e3)
                )
            }
            Load::Ramp { from, to, .. } => format!("a ramp from {} to {} messages/s", whole(from), whole(to)),
            Load::Unlimited => "as much as the brokers take".into(),
        };
        self.backlog_bytes.map_or(load.clone(), |size| format!("a backlog of {}, then {load}", bytes(size)))
    }

    /// Each part of the workload, by name.
    pub fn describe(&self) -> Vec<(&'static str, String)> {
        let keys = self
            .keys
            .map_or(String::new(), |keys| format!(", {} keys with skew {}", whole(keys.count as f64), keys.skew));
        let content = if self.compressible > 0.0 {
            format!("{:.0}% compressible", self.compressible * 100.0)
        } else {
            "random".into()
        };
        let producers = format!(
            "{}, acks={}{}, batches of {}, linger {}, compression {}{}",
            self.producers,
            self.acks,
            match self.transaction_messages {
                Some(size) => format!(", transactions of {size}"),
                None => if self.idempotent { ", idempotent" } else { "" }.into(),
            },
            bytes(self.batch_bytes as u64),
            millis(self.linger_us as f64 / 1e3),
            format!("{:?}", self.compression).to_lowercase(),
            self.outstanding.map_or(String::new(), |most| format!(", at most {most} messages outstanding")),
        );
        let consumers = match (self.consumers, self.groups) {
            (0, _) => "none; read back afterwards".into(),
            (members, 0) => members.to_string(),
            (members, groups) => format!("{members} in each of {groups} groups"),
        };
        vec![
            ("Load", format!("{}, after {} s of warm-up", self.describe_load(), self.warm_up_seconds)),
            (
                "Topic",
                format!(
                    "{} partitions, replication factor {}",
                    self.shape.partitions,
                    self.shape.replication_factor.unwrap_or_default()
                ),
            ),
            ("Messages", format!("{}, {content}{keys}", bytes(self.message_bytes as u64))),
            ("Producers", producers),
            ("Consumers", consumers),
        ]
    }
}

impl Run {
    /// Each part of the outcome apart from throughput and latency, by name.
    pub fn describe(&self) -> Vec<(&'static str, String)> {
        let (count, sends) = (|count: u64| whole(count as f64), self.sends);
        let mut parts = vec![];
        if let Some(Findings { read, lost, duplicated, reordered, damaged }) = self.findings {
            let [done, failed, unfinished, retries] =
                [sends.acknowledged, sends.failed, sends.unfinished, sends.retries].map(count);
            let verb =
                if self.plan.as_ref().is_some_and(|plan| plan.acks == Acks::None) { "sent" } else { "acknowledged" };
            parts.extend((!self.only_reads()).then(|| {
                ("Sends", format!("{done} {verb}, {failed} failed, {unfinished} unfinished, {retries} retries"))
            }));
            let [read, duplicated, reordered, damaged] = [read, duplicated, reordered, damaged].map(count);
            let lost = lost.map_or("loss unchecked".into(), |lost| format!("{} lost", count(lost)));
            parts.push((
                "Read back",
                format!("{read} in all; {lost}, {duplicated} twice, {reordered} out of order, {damaged} damaged"),
            ));
        }
        if let Some(usage) = self.brokers {
            let (cores, memory) = (rounded(usage.cpu_seconds / self.seconds), whole(usage.resident_bytes as f64 / 1e6));
            let written = rounded(usage.disk_written_bytes as f64 / 1e6 / self.seconds);
            parts.push((
                "Brokers",
                format!("{cores} cores, at most {memory} MB resident, {written} MB/s written to disk, all together"),
            ));
        }
        if let Some(generator) = self.generator {
            parts.push((
                "Generator",
                format!("{} cores, {} late at p99", rounded(generator.cores), millis(generator.late_p99_ms)),
            ));
        }
        parts
    }

    pub fn describe_marks(&self) -> impl Iterator<Item = String> {
        self.marks.iter().map(|mark| {
            let gap = mark
                .gap_ms
                .map_or(String::new(), |gap| format!("; the longest gap between acknowledgements was {}", millis(gap)));
            format!("At {:.1} s {}{gap}.", mark.second, mark.text)
        })
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(backlog) = self.backlog {
            writeln!(
                f,
                "The backlog was read at {} MB/s, in {:.1} s",
                rounded(backlog.megabytes_per_second),
                backlog.seconds
            )?;
        }
        let offered =
            self.offered_per_second.map_or(String::new(), |offered| format!(" of {} offered", whole(offered)));
        if !self.only_reads() {
            writeln!(
                f,
                "{} messages/s{offered}, {} MB/s, for {:.1} s",
                whole(self.messages_per_second),
                rounded(self.megabytes_per_second),
                self.seconds
            )?;
        }
        if let Some(rate) = self.transactions_per_second {
            writeln!(f, "{} transactions/s", whole(rate))?;
        }
        for (place, (until, latency)) in self.latencies().enumerate() {
            if place == 0 {
                writeln!(
                    f,
                    "\n{:<22}{}",
                    "ms from due until",
                    latency.columns().map(|(name, _)| format!("{name:>9}")).concat()
                )?;
            }
            writeln!(
                f,
                "{until:<22}{}",
                latency.columns().map(|(_, figure)| format!("{:>9}", rounded(figure))).concat()
            )?;
        }
        writeln!(f)?;
        self.describe().into_iter().try_for_each(|(name, text)| writeln!(f, "{name:<11}{text}"))?;
        self.describe_marks().chain(self.notes.iter().cloned()).try_for_each(|line| writeln!(f, "{line}"))
    }
}
