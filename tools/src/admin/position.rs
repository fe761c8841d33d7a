//! A place in a partition, as people name it.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use anyhow::ensure;
use ringwake_runtime::wall_clock_ms;
use ringwake_wire::Offset;
use ringwake_wire::client::EARLIEST;

use super::session::Session;
use crate::units;

pub const HELP: &str = "earliest, latest, an offset, a time in UTC such as 2027-01-04T12:00:00Z, or an age such as 15m";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Earliest,
    Latest,
    Offset(Offset),
    /// In milliseconds since 1970.
    Time(i64),
    Age(std::time::Duration),
}

pub fn parse(text: &str) -> Result<Position, String> {
    let time = || humantime::parse_rfc3339_weak(&text.trim().to_uppercase()).ok()?.duration_since(UNIX_EPOCH).ok();
    match (text.trim().to_lowercase().as_str(), text.trim().parse()) {
        ("earliest", _) => Some(Position::Earliest),
        ("latest", _) => Some(Position::Latest),
        (_, Ok(offset)) => (offset >= 0).then_some(Position::Offset(Offset(offset))),
        _ => {
            time().map(|time| Position::Time(time.as_millis() as i64)).or(units::duration(text).ok().map(Position::Age))
        }
    }
    .ok_or(format!("expected {HELP}"))
}

/// Where each partition starts and ends.
pub type Bounds = BTreeMap<usize, (Offset, Offset)>;

impl Session {
    /// Of all partitions if none is chosen. The others may be offline. `end` is the latest offset or the last stable.
    pub async fn bounds(&self, topic: &str, chosen: &[usize], end: i64) -> anyhow::Result<Bounds> {
        let count = self.partitions(topic).await?.len();
        ensure!(chosen.iter().all(|index| *index < count), "the partitions of {topic} are 0 to {}", count - 1);
        let indexes = (0..count).filter(|index| chosen.is_empty() || chosen.contains(index));
        let at = async |time| self.retry(async || self.cluster.offsets_in(topic, indexes.clone(), time).await).await;
        Ok(indexes.clone().zip(at(EARLIEST).await?.into_iter().zip(at(end).await?)).collect())
    }

    /// The position in each partition, kept within its `bounds`.
    pub async fn resolve(
        &self,
        topic: &str,
        position: Position,
        bounds: &Bounds,
    ) -> anyhow::Result<BTreeMap<usize, Offset>> {
        let at = async |time_ms: i64| {
            self.retry(async || self.cluster.offsets_in(topic, bounds.keys().copied(), time_ms.max(0)).await).await
        };
        let wanted = match position {
            Position::Earliest => vec![Offset(0); bounds.len()],
            Position::Latest => vec![Offset(i64::MAX); bounds.len()],
            Position::Offset(offset) => vec![offset; bounds.len()],
            Position::Time(time_ms) => at(time_ms).await?,
            Position::Age(age) => at(wall_clock_ms() - age.as_millis() as i64).await?,
        };
        // No record is that late where the answer is -1.
        let within = |(offset, (index, (start, end))): (Offset, (&usize, &(Offset, Offset)))| {
            (*index, if offset < Offset(0) { *end } else { offset.min(*end).max(*start) })
        };
        Ok(wanted.into_iter().zip(bounds).map(within).collect())
    }
}

#[test]
fn positions_read_as_people_type_them() {
    let read =
        [" Earliest", "15", "15m", "1970-01-01 00:00:02", "1970-01-01t00:00:02z"].map(|text| parse(text).unwrap());
    let age = Position::Age(std::time::Duration::from_secs(900));
    assert_eq!(
        read,
        [Position::Earliest, Position::Offset(Offset(15)), age, Position::Time(2000), Position::Time(2000)]
    );
    assert!(parse("-1").is_err() && parse("soon").is_err());
}
