//! A topic's own settings. One that would not be in force is refused.

use ringwake_wire::{ErrorCode, Refusal};
use serde::{Deserialize, Serialize};

/// Settings that have one value here, which may be asked for.
const FIXED: &[(&str, &str)] = &[
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("message.timestamp.type", "CreateTime"),
    ("retention.bytes", "-1"),
    ("retention.ms", "-1"),
];
const MIN_SEGMENT_BYTES: u64 = 1 << 20;

/// `None` leaves the broker's setting in force.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicSettings {
    pub min_isr: Option<usize>,
    pub unclean_election: Option<bool>,
    pub max_message_bytes: Option<usize>,
    pub segment_bytes: Option<u64>,
}

impl TopicSettings {
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Result<(), Refusal> {
        let refuse = |cause: String| Refusal::new(ErrorCode::InvalidConfig, format!("topic setting {name:?} {cause}"));
        let value = value.ok_or_else(|| refuse("needs a value".into()))?.trim();
        let number = |least: u64| {
            let number = value.parse::<i32>().ok().and_then(|number| u64::try_from(number).ok());
            number
                .filter(|number| *number >= least)
                .ok_or_else(|| refuse(format!("must be a whole number from {least} to {}, not {value:?}", i32::MAX)))
        };
        match name {
            "min.insync.replicas" => self.min_isr = Some(number(1)? as usize),
            "max.message.bytes" => self.max_message_bytes = Some(number(0)? as usize),
            "segment.bytes" => self.segment_bytes = Some(number(MIN_SEGMENT_BYTES)?),
            "unclean.leader.election.enable" => {
                let flag = value.to_lowercase().parse();
                self.unclean_election =
                    Some(flag.map_err(|_| refuse(format!("must be true or false, not {value:?}")))?);
            }
            // Every write is flushed, which meets any bound.
            "flush.messages" | "flush.ms" if value.parse::<u64>().is_ok() => {}
            _ => match FIXED.iter().find(|(fixed, _)| *fixed == name) {
                Some((_, only)) if *only == value => {}
                Some((_, only)) => return Err(refuse(format!("supports only {only}, not {value:?}"))),
                None => return Err(refuse("is unknown or not supported".into())),
            },
        }
        Ok(())
    }
}
