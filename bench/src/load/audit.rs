//! Holds what consumers read against what was acknowledged. A lane is one producer's messages to one partition.

use std::ops::Range;

use rangemap::RangeSet;

use crate::report::Findings;

#[derive(Clone, Default)]
struct Reading {
    next: u64,
    missing: RangeSet<u64>,
    /// Retention has overtaken the consumer, so the next gap is no loss.
    is_excused: bool,
}

pub struct Audit {
    partitions: usize,
    acknowledged: Vec<RangeSet<u64>>,
    /// By group, then lane.
    readings: Vec<Vec<Reading>>,
    pub findings: Findings,
}

impl Audit {
    pub fn new(producers: usize, partitions: usize, groups: usize) -> Self {
        let (acknowledged, reading) =
            (vec![RangeSet::new(); producers * partitions], vec![Reading::default(); producers * partitions]);
        Self { partitions, acknowledged, readings: vec![reading; groups], findings: Findings::default() }
    }

    pub fn acknowledge(&mut self, lane: usize, numbers: Range<u64>) {
        self.acknowledged[lane].insert(numbers);
    }

    /// Returns whether this is the first time.
    pub fn read(&mut self, group: usize, lane: usize, number: u64) -> bool {
        let reading = &mut self.readings[group][lane];
        self.findings.read += 1;
        if number >= reading.next {
            if !std::mem::take(&mut reading.is_excused) && number > reading.next {
                reading.missing.insert(reading.next..number);
            }
            reading.next = number + 1;
        } else if reading.missing.contains(&number) {
            reading.missing.remove(number..number + 1);
            self.findings.reordered += 1;
        } else {
            self.findings.duplicated += 1;
            return false;
        }
        true
    }

    pub fn excuse(&mut self, group: usize, partition: usize) {
        self.readings[group]
            .iter_mut()
            .skip(partition)
            .step_by(self.partitions)
            .for_each(|reading| reading.is_excused = true);
    }

    /// How many acknowledged messages have not been read, for the group that lacks the most.
    pub fn unread(&self) -> u64 {
        let of_lane = |(reading, acknowledged): (&Reading, &RangeSet<u64>)| {
            let mut unread = reading.missing.clone();
            unread.extend((!reading.is_excused).then_some(reading.next..u64::MAX));
            acknowledged.intersection(&unread).map(|lost| lost.end - lost.start).sum::<u64>()
        };
        self.readings.iter().map(|lanes| lanes.iter().zip(&self.acknowledged).map(of_lane).sum()).max().unwrap_or(0)
    }
}

#[test]
fn tells_losses_from_duplicates_and_reordering() {
    let check = |read: &[u64]| {
        let mut audit = Audit::new(1, 1, 1);
        [0..3, 4..6].into_iter().for_each(|numbers| audit.acknowledge(0, numbers));
        read.iter().for_each(|number| _ = audit.read(0, 0, *number));
        [audit.unread(), audit.findings.duplicated, audit.findings.reordered]
    };
    assert_eq!((check(&[0, 1, 2, 4, 5]), check(&[0, 1, 2, 3, 4, 5, 6])), ([0; 3], [0; 3]));
    assert_eq!(check(&[0, 2, 4]), [2, 0, 0]);
    assert_eq!(check(&[0, 1, 2, 1, 2, 4, 5]), [0, 2, 0]);
    assert_eq!(check(&[0, 2, 1, 4, 5]), [0, 0, 1]);
}
