//! What a run is to do.

use ringwake_wire::compression::Codec;
use serde::{Deserialize, Serialize};

use super::schedule::Load;
use crate::producer::Acks;
use crate::topic::TopicShape;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub label: String,
    /// A topic that is there already, and stays. Otherwise one of `shape` is made, and deleted afterwards.
    pub topic: Option<String>,
    pub shape: TopicShape,

    pub message_bytes: usize,
    /// The share of a message that is zeros. The rest is random.
    pub compressible: f64,
    pub keys: Option<Keys>,

    pub producers: usize,
    pub acks: Acks,
    pub idempotent: bool,
    /// With transactions, each is committed once it has this many, or no more are waiting.
    pub transaction_messages: Option<usize>,
    /// Before compression.
    pub batch_bytes: usize,
    pub linger_us: u64,
    pub compression: Codec,
    /// The most messages that may wait for their outcome.
    pub outstanding: Option<u64>,

    /// They share the partitions. With none, the messages are read back after the run.
    pub consumers: usize,
    /// Each has `consumers` members, reads everything and commits its offsets. With none, nothing is committed.
    pub groups: usize,

    pub load: Load,
    /// Written before the consumers start. The run ends when they have read it.
    pub backlog_bytes: Option<u64>,
    pub warm_up_seconds: f64,
    /// The run ends with the first of these.
    pub seconds: Option<f64>,
    pub count: Option<u64>,
    /// Over all replicas.
    pub disk_limit_bytes: Option<u64>,
    /// How long messages may then take to be acknowledged, and consumers may stand still.
    pub patience_seconds: f64,
    pub faults: Vec<Fault>,
    /// Whether a change of leader or a shrunken ISR ends the run with an error.
    pub needs_calm: bool,

    pub max_p99_ms: Option<f64>,
    pub min_messages_per_second: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Keys {
    pub count: u64,
    /// The exponent of a power law over the keys' ranks. Zero is even.
    pub skew: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Harm {
    Kill,
    Pause,
}

/// Times count from the end of the warm-up.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub harm: Harm,
    pub broker: usize,
    pub from_second: f64,
    pub until_second: Option<f64>,
}

impl Default for Plan {
    /// The reference workload, as fast as it goes.
    fn default() -> Self {
        Self {
            label: "run".into(),
            topic: None,
            shape: TopicShape { partitions: 6, ..TopicShape::default() },
            message_bytes: 1024,
            compressible: 0.0,
            keys: None,
            producers: 1,
            acks: Acks::All,
            idempotent: true,
            transaction_messages: None,
            batch_bytes: 16 << 10,
            linger_us: 1000,
            compression: Codec::None,
            outstanding: None,
            consumers: 1,
            groups: 0,
            load: Load::Unlimited,
            backlog_bytes: None,
            warm_up_seconds: 2.0,
            seconds: Some(10.0),
            count: None,
            disk_limit_bytes: None,
            patience_seconds: 30.0,
            faults: vec![],
            needs_calm: false,
            max_p99_ms: None,
            min_messages_per_second: None,
        }
    }
}

impl Keys {
    /// The rank that a number from 0 to 1 stands for.
    pub fn rank(&self, chance: f64) -> u64 {
        let (end, power) = (self.count as f64 + 1.0, 1.0 - self.skew);
        let place = if power.abs() < 1e-9 {
            end.powf(chance)
        } else {
            (1.0 + chance * (end.powf(power) - 1.0)).powf(1.0 / power)
        };
        (place as u64).clamp(1, self.count) - 1
    }
}

#[test]
fn skew_favours_the_first_keys() {
    let share_of_first_ten =
        |skew| (0..10_000).filter(|step| Keys { count: 1000, skew }.rank(f64::from(*step) / 1e4) < 10).count() / 100;
    assert_eq!([0.0, 1.0, 2.0].map(share_of_first_ten), [1, 34, 91]);
}
