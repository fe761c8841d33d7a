//! Latencies, every one counted. They are kept in nanoseconds, which HdrHistogram's tools assume, and resolved to a
//! microsecond or three digits.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::{Deserializer, Serializer, V2Serializer};
use serde::{Deserialize, Serialize};

pub const NANOS_PER_MS: f64 = 1e6;
const NANOS_PER_US: u64 = 1000;
const SIGNIFICANT_DIGITS: u8 = 3;
/// A month. Longer ones count as this.
const LONGEST_US: u64 = 30 * 24 * 3600 * 1_000_000;

fn empty() -> Histogram<u64> {
    let mut histogram =
        Histogram::new_with_bounds(NANOS_PER_US, 2 * NANOS_PER_US, SIGNIFICANT_DIGITS).expect("valid bounds");
    histogram.auto(true);
    histogram
}

pub struct Recorder(Histogram<u64>);

impl Default for Recorder {
    fn default() -> Self {
        Self(empty())
    }
}

impl Recorder {
    pub fn record(&mut self, micros: u64, count: u64) {
        self.0.record_n(micros.min(LONGEST_US) * NANOS_PER_US, count).expect("it grows to fit");
    }

    pub fn p99_ms(&self) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_quantile(0.99) as f64 / NANOS_PER_MS)
    }

    /// Gives what was recorded since the last call.
    pub fn take(&mut self) -> Packed {
        let mut bytes = vec![];
        if !self.0.is_empty() {
            V2Serializer::new().serialize(&self.0, &mut bytes).expect("it is written to memory");
            self.0.reset();
        }
        Packed(bytes)
    }
}

/// A histogram in HdrHistogram's V2 encoding, or nothing if it is empty. In JSON it is base64.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Packed(Vec<u8>);

impl From<Packed> for String {
    fn from(packed: Packed) -> Self {
        BASE64_STANDARD.encode(packed.0)
    }
}

impl TryFrom<String> for Packed {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        if text.is_empty() { Ok(Self::default()) } else { Self::decode(&text, 1e-3).map(|(packed, _)| packed) }
    }
}

impl Packed {
    /// Reads any tool's histogram, whose values are in units of so many microseconds. Gives its count too.
    pub fn decode(base64: &str, unit_us: f64) -> anyhow::Result<(Self, u64)> {
        let foreign: Histogram<u64> = Deserializer::new().deserialize(&mut &BASE64_STANDARD.decode(base64)?[..])?;
        let mut ours = Recorder::default();
        for step in foreign.iter_recorded() {
            let nanos = foreign.median_equivalent(step.value_iterated_to()) as f64 * unit_us * NANOS_PER_US as f64;
            ours.0.record_n((nanos as u64).min(LONGEST_US * NANOS_PER_US), step.count_at_value())?;
        }
        Ok((ours.take(), foreign.len()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn unpack(&self) -> Histogram<u64> {
        if self.is_empty() {
            empty()
        } else {
            Deserializer::new().deserialize(&mut &self.0[..]).expect("it was packed here")
        }
    }

    pub fn sum<'a>(all: impl IntoIterator<Item = &'a Self>) -> Histogram<u64> {
        let mut sum = empty();
        all.into_iter().for_each(|packed| sum.add(packed.unpack()).expect("it grows to fit"));
        sum
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Latency {
    pub count: u64,
    pub mean_ms: f64,
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub p9999_ms: f64,
    pub max_ms: f64,
}

impl Latency {
    /// `None` if nothing was recorded.
    pub fn of<'a>(all: impl IntoIterator<Item = &'a Packed>) -> Option<Self> {
        let sum = Some(Packed::sum(all)).filter(|sum| !sum.is_empty())?;
        let [p50_ms, p90_ms, p99_ms, p999_ms, p9999_ms, max_ms] = [0.5, 0.9, 0.99, 0.999, 0.9999, 1.0]
            .map(|quantile| (sum.value_at_quantile(quantile) / NANOS_PER_US) as f64 / 1e3);
        Some(Self {
            count: sum.len(),
            mean_ms: sum.mean() / NANOS_PER_MS,
            p50_ms,
            p90_ms,
            p99_ms,
            p999_ms,
            p9999_ms,
            max_ms,
        })
    }

    pub fn columns(&self) -> [(&'static str, f64); 7] {
        let Self { mean_ms, p50_ms, p90_ms, p99_ms, p999_ms, p9999_ms, max_ms, .. } = *self;
        [
            ("mean", mean_ms),
            ("p50", p50_ms),
            ("p90", p90_ms),
            ("p99", p99_ms),
            ("p99.9", p999_ms),
            ("p99.99", p9999_ms),
            ("max", max_ms),
        ]
    }
}
