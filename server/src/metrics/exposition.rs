//! The figures under their names, in Prometheus's text format. `docs/monitoring.md` lists them.

use std::collections::BTreeMap;

use kafka_protocol::messages::ApiKey;
use prometheus::TextEncoder;
use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};
use ringwake_controller::{Partition, Topic};
use ringwake_runtime::Timings;
use ringwake_runtime::fs::Space;
use ringwake_wire::NodeId;

use super::census::Census;

/// Clients choose the names, and must not be able to make a page of any size. The largest figures are kept.
const MAX_SERIES: usize = 10_000;
const MAX_LABEL_BYTES: usize = 512;

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Page(Vec<MetricFamily>);

fn labelled(labels: Labels) -> Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    let mut metric = Metric::default();
    metric.set_label(labels.into_iter().map(pair).collect());
    metric
}

impl Page {
    fn family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if !metrics.is_empty() {
            let mut family = MetricFamily::default();
            family.set_name(format!("ringwake_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family.set_metric(metrics);
            self.0.push(family);
        }
    }

    fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u64)>) {
        let is_short = |(labels, _): &(Labels, u64)| labels.iter().all(|(_, value)| value.len() <= MAX_LABEL_BYTES);
        let mut series: Vec<_> = series.into_iter().filter(is_short).collect();
        series.sort_by_key(|(_, value)| std::cmp::Reverse(*value));
        let metric = |(labels, value)| {
            let (mut metric, mut gauge) = (labelled(labels), Gauge::default());
            gauge.set_value(value as f64);
            metric.set_gauge(gauge);
            metric
        };
        self.family(name, help, MetricType::GAUGE, series.into_iter().take(MAX_SERIES).map(metric).collect());
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<u64>) {
        self.gauges(name, help, [(vec![], value.into())]);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        let (mut metric, mut counter) = (Metric::default(), Counter::default());
        counter.set_value(value as f64);
        metric.set_counter(counter);
        self.family(name, help, MetricType::COUNTER, vec![metric]);
    }

    fn histograms(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, Timings)>) {
        let metric = |(labels, timings): (Labels, Timings)| {
            let buckets = timings.cumulative().map(|(bound, count)| {
                let mut bucket = Bucket::default();
                bucket.set_upper_bound(bound.as_secs_f64());
                bucket.set_cumulative_count(count);
                bucket
            });
            let (mut metric, mut histogram) = (labelled(labels), Histogram::default());
            histogram.set_bucket(buckets.collect());
            histogram.set_sample_count(timings.count());
            histogram.set_sample_sum(timings.total.as_secs_f64());
            metric.set_histogram(histogram);
            metric
        };
        self.family(name, help, MetricType::HISTOGRAM, series.into_iter().map(metric).collect());
    }

    pub fn add_space(&mut self, space: Space) {
        self.gauge("disk_size_bytes", "The size of the data directory's file system.", space.total_bytes);
        self.gauge("disk_free_bytes", "The space left on it.", space.usable_bytes);
    }

    pub fn add_broker(&mut self, node: NodeId, shards: &[Census]) {
        let Some(Census { image, .. }) = shards.first() else { return };
        let count = |chosen: &dyn Fn(&Topic, &Partition) -> bool| {
            image.partitions().filter(|(_, topic, state)| chosen(topic, state)).count() as u64
        };
        let led = |chosen: &dyn Fn(&Topic, &Partition) -> bool| {
            count(&|topic, state| state.leader == Some(node) && chosen(topic, state))
        };
        let sum = |figure: fn(&Census) -> u64| shards.iter().map(figure).sum::<u64>();
        let fenced = image.brokers.values().filter(|broker| broker.fenced).count() as u64;
        for (name, help, value) in [
            (
                "under_replicated_partitions",
                "Partitions led here with fewer in-sync replicas than their replication factor.",
                led(&|_, state| state.isr.len() < state.replication_factor()),
            ),
            (
                "under_min_isr_partitions",
                "Partitions led here that refuse acks=all.",
                led(&|topic, state| state.isr.len() < image.min_isr(topic, state)),
            ),
            (
                "reassigning_partitions",
                "Partitions led here whose replicas are moving.",
                led(&|_, state| state.reassignment.is_some()),
            ),
            (
                "offline_partitions",
                "Partitions of the whole cluster that have no leader.",
                count(&|_, state| state.leader.is_none()),
            ),
            ("fenced_brokers", "Brokers of the whole cluster that are out of service.", fenced),
            ("replicas", "Replicas on this broker.", sum(|shard| shard.replicas)),
            ("leaders", "Partitions led here.", sum(|shard| shard.leaders)),
            ("damaged_replicas", "Replicas here with records that cannot be read.", sum(|shard| shard.damaged)),
            (
                "last_stable_offset_lag_records",
                "The most that an open transaction keeps from read_committed consumers, of any partition led here.",
                shards.iter().map(|shard| shard.unstable_records).max().unwrap_or(0),
            ),
            ("connections", "Open client connections.", sum(|shard| shard.tallies.connections)),
            (
                "writes_refused",
                "1 while disk space or file descriptors have run out.",
                sum(|shard| shard.is_short_of_space.into()).min(1),
            ),
        ] {
            self.gauge(name, help, value);
        }
        for (name, help, value) in [
            (
                "isr_shrinks_total",
                "Times that a replica left the ISR of a partition led here.",
                sum(|shard| shard.tallies.isr_shrinks),
            ),
            ("isr_expands_total", "Times that a replica joined one.", sum(|shard| shard.tallies.isr_expands)),
            (
                "leader_elections_total",
                "Times that this broker became a partition's leader.",
                sum(|shard| shard.tallies.elections),
            ),
            (
                "unclean_leader_elections_total",
                "Those that may have lost committed records.",
                sum(|shard| shard.tallies.unclean_elections),
            ),
            ("client_received_bytes_total", "Requests from clients.", sum(|shard| shard.tallies.received_bytes)),
            ("client_sent_bytes_total", "Answers to clients.", sum(|shard| shard.tallies.sent_bytes)),
            (
                "appended_bytes_total",
                "Record batches appended, as leader or follower.",
                sum(|shard| shard.appended_bytes),
            ),
            (
                "copied_bytes_total",
                "Received or stored bytes that were copied in user space.",
                sum(|shard| shard.copied_bytes),
            ),
        ] {
            self.counter(name, help, value);
        }
        self.add_series(shards);
    }

    fn add_series(&mut self, shards: &[Census]) {
        let (mut sizes, mut lags) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        let (mut requests, mut flushes) = (BTreeMap::<_, Timings>::new(), Timings::default());
        for shard in shards {
            shard
                .bytes_by_topic
                .iter()
                .for_each(|(topic, bytes)| *sizes.entry(vec![("topic", topic.clone())]).or_default() += bytes);
            for (follower, lag) in &shard.follower_lags {
                let most = lags.entry(vec![("follower", follower.to_string())]).or_default();
                *most = (*lag as u64).max(*most);
            }
            for (api, timings) in shard
                .tallies
                .request_times
                .iter()
                .filter_map(|(key, timings)| Some((ApiKey::try_from(*key).ok()?, timings)))
            {
                requests.entry(vec![("api", format!("{api:?}"))]).or_default().add(timings);
            }
            flushes.add(&shard.flush_times);
        }
        let groups = shards.iter().flat_map(|shard| &shard.group_lags);
        let groups =
            groups.map(|(group, topic, lag)| (vec![("group", group.clone()), ("topic", topic.clone())], *lag as u64));
        self.gauges("log_size_bytes", "What a topic's replicas take on this broker.", sizes);
        self.gauges(
            "replica_fetcher_lag_records",
            "The most that a follower has yet to flush of any partition led here.",
            lags,
        );
        self.gauges("consumer_lag_records", "How far a group coordinated here is behind a topic's end.", groups);
        self.histograms("request_duration_seconds", "From reading a request until its answer is ready.", requests);
        self.histograms("flush_duration_seconds", "Flushed writes to journals and segments.", [(vec![], flushes)]);
    }

    pub fn text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.0).expect("every family has a name and a metric")
    }
}
