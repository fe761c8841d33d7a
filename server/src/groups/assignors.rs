//! Sharing partitions out, for groups that leave that to the broker.

use std::collections::{BTreeMap, BTreeSet};

use ringwake_wire::{PartitionId, TopicId};
use serde::{Deserialize, Serialize};

/// With unequal subscriptions one move can make another possible. Few rounds are ever needed.
const MAX_ROUNDS: usize = 16;

pub type Partitions = BTreeSet<PartitionId>;

pub fn by_topic<'a>(
    partitions: impl IntoIterator<Item = &'a PartitionId>,
) -> impl Iterator<Item = (TopicId, Vec<i32>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.into_iter().for_each(|id| topics.entry(id.topic).or_default().push(id.index));
    topics.into_iter()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Assignor {
    /// As evenly as subscriptions allow, moving as little as possible.
    #[default]
    Uniform,
    /// Each topic in consecutive runs, so that like topics' partitions of one number go to one member.
    Range,
}

pub struct Subscriber<'a> {
    pub topics: BTreeSet<TopicId>,
    pub current: &'a Partitions,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|known| known.name() == name)
    }

    /// `topics` has the number of partitions of each topic that anyone subscribes to.
    pub fn assign(self, topics: &BTreeMap<TopicId, i32>, members: &[Subscriber<'_>]) -> Vec<Partitions> {
        let mut subscribers = BTreeMap::<TopicId, Vec<usize>>::new();
        for (place, member) in members.iter().enumerate() {
            member.topics.iter().for_each(|topic| subscribers.entry(*topic).or_default().push(place));
        }
        let partitions = |topic: TopicId| (0..topics[&topic]).map(move |index| PartitionId { topic, index });
        let mut shares = vec![Partitions::new(); members.len()];
        if self == Self::Range {
            for (topic, places) in subscribers {
                let (mut left, count) = (partitions(topic), topics[&topic] as usize);
                for (rank, place) in places.iter().enumerate() {
                    shares[*place]
                        .extend(left.by_ref().take(count / places.len() + usize::from(rank < count % places.len())));
                }
            }
            return shares;
        }
        let held =
            members.iter().enumerate().flat_map(|(place, member)| member.current.iter().map(move |id| (*id, place)));
        let holders: BTreeMap<_, _> = held.filter(|(id, place)| members[*place].topics.contains(&id.topic)).collect();
        let mut pools = BTreeMap::<Vec<usize>, Pool>::new();
        let mut loads = vec![0; members.len()];
        for (topic, places) in subscribers {
            let pool = pools.entry(places).or_default();
            for id in partitions(topic) {
                match holders.get(&id) {
                    Some(place) => {
                        pool.held.entry(*place).or_default().push(id);
                        loads[*place] += 1;
                    }
                    None => pool.free.push(id),
                }
            }
        }
        // Partitions with the fewest takers go first.
        let mut pools: Vec<_> = pools.into_iter().collect();
        pools.sort_by_key(|(places, _)| places.len());
        pools.iter_mut().for_each(|(places, pool)| pool.deal(places, &mut loads));
        for _ in 0..MAX_ROUNDS {
            if pools.iter_mut().map(|(places, pool)| pool.level(places, &mut loads)).sum::<usize>() == 0 {
                break;
            }
        }
        pools.into_iter().flat_map(|(_, pool)| pool.held).for_each(|(place, held)| shares[place].extend(held));
        shares
    }
}

/// The partitions of the topics that have the same subscribers.
#[derive(Default)]
struct Pool {
    held: BTreeMap<usize, Vec<PartitionId>>,
    free: Vec<PartitionId>,
}

impl Pool {
    fn deal(&mut self, places: &[usize], loads: &mut [usize]) {
        let mut by_load: BTreeSet<_> = places.iter().map(|place| (loads[*place], *place)).collect();
        for id in self.free.drain(..) {
            let (_, place) = by_load.pop_first().expect("a pool has a subscriber");
            self.held.entry(place).or_default().push(id);
            loads[place] += 1;
            by_load.insert((loads[place], place));
        }
    }

    /// Moves partitions from the busiest to the idlest, and says how many.
    fn level(&mut self, places: &[usize], loads: &mut [usize]) -> usize {
        let (mut by_load, mut moves): (BTreeSet<_>, _) =
            (places.iter().map(|place| (loads[*place], *place)).collect(), 0);
        while let Some((most, giver)) = by_load.pop_last()
            && let Some((_, taker)) = by_load.first().copied().filter(|(least, _)| least + 1 < most)
        {
            let Some(id) = self.held.get_mut(&giver).and_then(Vec::pop) else { continue };
            self.held.entry(taker).or_default().push(id);
            by_load.pop_first();
            (loads[giver], loads[taker], moves) = (loads[giver] - 1, loads[taker] + 1, moves + 1);
            by_load.extend([(loads[giver], giver), (loads[taker], taker)]);
        }
        moves
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    fn topic(number: usize) -> TopicId {
        TopicId(Uuid::from_u128(number as u128))
    }

    fn assign(
        assignor: Assignor,
        counts: &[i32],
        subscriptions: &[Vec<usize>],
        current: &[Partitions],
    ) -> Vec<Partitions> {
        let (topics, none) = ((0..).map(topic).zip(counts.iter().copied()).collect(), Partitions::new());
        let member = |(place, topics): (usize, &Vec<usize>)| Subscriber {
            topics: topics.iter().copied().map(topic).collect(),
            current: current.get(place).unwrap_or(&none),
        };
        assignor.assign(&topics, &subscriptions.iter().enumerate().map(member).collect::<Vec<_>>())
    }

    #[test]
    fn range_gives_like_topics_alike() {
        let shares = assign(Assignor::Range, &[5, 5], &[vec![0, 1], vec![0, 1]], &[]);
        let indexes: Vec<Vec<_>> = shares.iter().map(|share| share.iter().map(|id| id.index).collect()).collect();
        assert_eq!(indexes, [vec![0, 1, 2, 0, 1, 2], vec![3, 4, 3, 4]]);
    }

    #[test]
    fn uniform_moves_only_what_a_newcomer_needs() {
        let mut shares = vec![];
        for count in 1..40 {
            let next = assign(Assignor::Uniform, &[64, 7, 29], &vec![vec![0, 1, 2]; count], &shares);
            assert!(shares.iter().zip(&next).all(|(before, after)| after.is_subset(before)));
            assert_eq!(next[count - 1].len(), 100 / count);
            shares = next;
        }
    }

    #[test]
    fn uniform_gives_each_partition_once_and_leaves_no_move_that_would_help() {
        let (mut random, mut shares) = (fastrand::Rng::with_seed(1), vec![]);
        let counts: Vec<_> = (0..6).map(|_| random.i32(1..20)).collect();
        for _ in 0..500 {
            let subscriptions: Vec<Vec<_>> =
                (0..random.usize(1..9)).map(|_| (0..6).filter(|_| random.bool()).collect()).collect();
            shares = assign(Assignor::Uniform, &counts, &subscriptions, &shares);
            for (number, count) in counts.iter().enumerate() {
                let takers: Vec<_> =
                    (0..shares.len()).filter(|place| subscriptions[*place].contains(&number)).collect();
                for id in (0..*count).map(|index| PartitionId { topic: topic(number), index }) {
                    let holders: Vec<_> = (0..shares.len()).filter(|place| shares[*place].contains(&id)).collect();
                    assert_eq!(holders.len(), takers.len().min(1));
                    assert!(
                        takers.iter().all(|taker| takers.contains(&holders[0])
                            && shares[*taker].len() + 1 >= shares[holders[0]].len())
                    );
                }
            }
        }
    }
}
