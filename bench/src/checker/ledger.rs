//! What was acknowledged and seen in one partition, and the rules that it must obey.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ringwake_wire::Offset;

use super::keys;
use crate::message::Stamp;
use crate::producer::Acks;

/// What a topic may remove.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cleanup {
    pub is_compacted: bool,
    /// Records at least this old may expire.
    pub retention: Option<Duration>,
}

/// What holds for a producer's messages, beside that the acknowledged ones stay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Promise {
    None,
    OnceInOrder,
    /// The same, and none is seen unless its transaction committed.
    OnlyCommitted,
}

impl Promise {
    pub fn of(acks: Acks) -> Self {
        if acks.is_idempotent() { Self::OnceInOrder } else { Self::None }
    }
}

/// A batch as its producer knows it.
pub struct Sent {
    pub first: Stamp,
    pub count: usize,
    pub at: Instant,
}

/// What one consumer was given.
#[derive(Default)]
pub struct Seen {
    /// `None` is something that nobody sent.
    pub records: BTreeMap<Offset, Option<Stamp>>,
    /// Each time that the offsets below one were said to be gone.
    pub expiries: Vec<(Offset, Instant)>,
}

#[derive(Default)]
pub struct Ledger {
    /// With `acks=all`.
    pub acknowledged: Vec<(Offset, Sent)>,
    pub acknowledged_at: Option<Instant>,
}

impl Ledger {
    fn records(&self) -> impl Iterator<Item = (Offset, Stamp, Instant)> {
        self.acknowledged.iter().flat_map(|(offset, Sent { first, count, at })| {
            (0..*count as u64)
                .map(move |place| (*offset + place as i64, Stamp { number: first.number + place, ..*first }, *at))
        })
    }

    /// `live` read while the faults went on, and `last` read the log from its start afterwards.
    pub fn judge(&self, live: &Seen, last: &Seen, producers: &[Promise], cleanup: Cleanup) -> anyhow::Result<()> {
        for (seen, whose) in [(last, "the last reading"), (live, "the live consumer")] {
            check_order(seen, producers).and_then(|()| self.check_complete(seen, cleanup)).context(whose)?;
            self.check_committed(seen, producers).context(whose)?;
        }
        let start = last.expiries.iter().map(|(start, _)| *start).max().unwrap_or_default();
        for (offset, seen) in live.records.range(start..) {
            let found = last.records.get(offset);
            let is_compacted_away = found.is_none() && cleanup.is_compacted;
            ensure!(
                found == Some(seen) || is_compacted_away,
                "offset {offset} was seen as {seen:?} and later as {found:?}"
            );
        }
        Ok(())
    }

    fn check_committed(&self, seen: &Seen, producers: &[Promise]) -> anyhow::Result<()> {
        let committed: BTreeMap<_, _> = self.records().map(|(offset, sent, _)| (offset, sent)).collect();
        for (offset, stamp) in seen.records.iter().filter_map(|(offset, stamp)| Some((offset, (*stamp)?))) {
            ensure!(
                producers[stamp.producer as usize] != Promise::OnlyCommitted || committed.get(offset) == Some(&stamp),
                "offset {offset} shows {stamp:?}, whose transaction did not commit"
            );
        }
        Ok(())
    }

    fn check_complete(&self, seen: &Seen, cleanup: Cleanup) -> anyhow::Result<()> {
        let last_offsets: BTreeMap<_, _> =
            self.records().map(|(offset, sent, _)| (keys::key_of(sent), offset)).collect();
        for (offset, sent, sent_at) in self.records() {
            let found = seen.records.get(&offset);
            let expiry = seen.expiries.iter().find(|(start, _)| offset < *start);
            if let Some((start, said_at)) = expiry {
                let is_old = cleanup.retention.is_some_and(|retention| sent_at + retention <= *said_at);
                ensure!(is_old, "the offsets below {start} were out of range, though {offset} had not expired");
            }
            let is_superseded = last_offsets[&keys::key_of(sent)] > offset;
            let may_be_compacted = cleanup.is_compacted && (is_superseded || keys::is_tombstone(sent.number));
            ensure!(
                found == Some(&Some(sent)) || (found.is_none() && (expiry.is_some() || may_be_compacted)),
                "{sent:?} was acknowledged at offset {offset}, which holds {found:?}"
            );
        }
        Ok(())
    }

    /// For a reading of the final log: a deleted key must not be left without its tombstone.
    pub fn check_deletions(&self, last: &Seen) -> anyhow::Result<()> {
        let latest: BTreeMap<_, _> =
            last.records.iter().filter_map(|(offset, stamp)| Some((keys::key_of((*stamp)?), *offset))).collect();
        for (offset, sent, _) in self.records().filter(|(_, sent, _)| keys::is_tombstone(sent.number)) {
            let left = latest.get(&keys::key_of(sent)).filter(|left| **left < offset);
            ensure!(left.is_none(), "the tombstone at offset {offset} is gone, and its key is still at {left:?}");
        }
        Ok(())
    }
}

fn check_order(seen: &Seen, producers: &[Promise]) -> anyhow::Result<()> {
    let mut last_numbers = vec![None; producers.len()];
    for (offset, stamp) in &seen.records {
        let stamp = stamp.filter(|stamp| (stamp.producer as usize) < producers.len());
        let Stamp { producer, number, .. } =
            stamp.with_context(|| format!("offset {offset} holds what nobody sent"))?;
        let last = last_numbers[producer as usize].replace(number);
        ensure!(
            last < Some(number) || producers[producer as usize] == Promise::None,
            "offset {offset} holds message {number} of producer {producer}, after its message {last:?}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Cleanup = Cleanup { is_compacted: false, retention: None };
    const COMPACTED: Cleanup = Cleanup { is_compacted: true, retention: None };

    fn began() -> Instant {
        thread_local!(static BEGAN: Instant = ringwake_runtime::sim::run(0, async { ringwake_runtime::now() }).0);
        BEGAN.with(|began| *began)
    }

    fn stamp(number: u64) -> Stamp {
        Stamp { producer: 0, number, due_us: 0 }
    }

    /// Messages 0 up to `count` were acknowledged at the offsets of their numbers.
    fn ledger(count: usize) -> Ledger {
        Ledger { acknowledged: vec![(Offset(0), Sent { first: stamp(0), count, at: began() })], acknowledged_at: None }
    }

    fn in_a_row(numbers: &[u64]) -> Seen {
        Seen {
            records: (0..).map(Offset).zip(numbers.iter().map(|number| Some(stamp(*number)))).collect(),
            expiries: vec![],
        }
    }

    fn all_of_30_but(missing: &[i64]) -> Seen {
        let mut seen = in_a_row(&Vec::from_iter(0..30));
        seen.records.retain(|offset, _| !missing.contains(&offset.0));
        seen
    }

    fn verdict(outcome: anyhow::Result<()>) -> String {
        outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()
    }

    #[test]
    fn finds_losses_duplicates_and_changes() {
        let check =
            |live, last| verdict(ledger(2).judge(&in_a_row(live), &in_a_row(last), &[Promise::OnceInOrder], PLAIN));
        assert_eq!(check(&[0, 1], &[0, 1, 2]), "");
        assert!(check(&[0, 1], &[0]).contains("acknowledged at offset 1, which holds None"));
        assert!(check(&[0], &[0, 1]).starts_with("the live consumer"));
        assert!(check(&[0, 1], &[0, 1, 1]).contains("message 1 of producer 0, after its message Some(1)"));
        assert!(check(&[0, 1], &[1, 0]).contains("message 0 of producer 0, after its message Some(1)"));
        assert!(check(&[0, 1, 7], &[0, 1, 2]).contains("offset 2 was seen as"));
    }

    #[test]
    fn finds_a_record_of_a_transaction_that_did_not_commit() {
        let check = |seen| verdict(ledger(2).judge(&in_a_row(seen), &in_a_row(seen), &[Promise::OnlyCommitted], PLAIN));
        assert_eq!(check(&[0, 1]), "");
        assert!(check(&[0, 1, 2]).contains("whose transaction did not commit"));
    }

    #[test]
    fn compaction_may_take_only_what_is_superseded() {
        let check = |missing, cleanup| {
            verdict(ledger(30).judge(&all_of_30_but(&[]), &all_of_30_but(missing), &[Promise::OnceInOrder], cleanup))
        };
        assert_eq!(check(&[1, 3, 9, 27], COMPACTED), "");
        for (missing, cleanup) in [(&[3], PLAIN), (&[0], COMPACTED), (&[6], COMPACTED), (&[13], COMPACTED)] {
            assert!(check(missing, cleanup).contains("was acknowledged at"), "{missing:?}");
        }
        assert_eq!(verdict(ledger(30).check_deletions(&all_of_30_but(&[1, 27]))), "");
        assert!(
            verdict(ledger(30).check_deletions(&all_of_30_but(&[27]))).contains("the tombstone at offset 27 is gone")
        );
    }

    #[test]
    fn retention_may_take_only_what_is_old() {
        let check = |seconds: Option<u64>| {
            let last = Seen { expiries: vec![(Offset(2), began() + Duration::from_secs(5))], ..all_of_30_but(&[0, 1]) };
            let cleanup = Cleanup { retention: seconds.map(Duration::from_secs), ..PLAIN };
            verdict(ledger(30).judge(&all_of_30_but(&[]), &last, &[Promise::OnceInOrder], cleanup))
        };
        assert_eq!(check(Some(5)), "");
        assert!(check(Some(6)).contains("0 had not expired") && check(None).contains("0 had not expired"));
    }
}
