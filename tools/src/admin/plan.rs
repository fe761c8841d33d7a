//! Where replicas should lie. Loads are counts of replicas and of leaders. Each topic is spread evenly by itself, and
//! the whole cluster's load breaks ties. No step puts a partition in fewer racks.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use ringwake_wire::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Placement {
    /// The brokers take turns to lead, going from rack to rack
    RoundRobin,
    /// Each broker leads a consecutive run of partitions
    Range,
}

#[derive(Clone, Copy, Debug)]
pub enum Goal {
    Balance(Option<Placement>),
    /// Nothing is left on this broker.
    Drain(NodeId),
    Factor(usize),
}

/// Each partition's replicas, the preferred leader first.
pub type Layout = Vec<Vec<NodeId>>;

#[derive(Clone, Copy, Default)]
struct Load {
    replicas: i64,
    leads: i64,
}

#[derive(Default)]
struct Loads(BTreeMap<NodeId, Load>);

impl Loads {
    fn count(&mut self, replicas: &[NodeId], sign: i64) {
        for (place, node) in replicas.iter().enumerate() {
            let load = self.0.entry(*node).or_default();
            load.replicas += sign;
            load.leads += if place == 0 { sign } else { 0 };
        }
    }

    fn of(&self, node: NodeId) -> Load {
        self.0.get(&node).copied().unwrap_or_default()
    }
}

pub struct Planner {
    racks: BTreeMap<NodeId, Option<String>>,
    /// The brokers that may be given replicas.
    open: BTreeSet<NodeId>,
    cluster: Loads,
    topic: Loads,
}

impl Planner {
    pub fn new<'a>(
        racks: BTreeMap<NodeId, Option<String>>,
        open: BTreeSet<NodeId>,
        partitions: impl Iterator<Item = &'a [NodeId]>,
    ) -> Self {
        let mut cluster = Loads::default();
        partitions.for_each(|replicas| cluster.count(replicas, 1));
        Self { racks, open, cluster, topic: Loads::default() }
    }

    pub fn new_topic(mut self, partitions: usize, factor: usize, placement: Placement) -> anyhow::Result<Layout> {
        let mut layout = vec![vec![]; partitions];
        self.plan(&mut [&mut layout], Goal::Factor(factor))?;
        self.plan(&mut [&mut layout], Goal::Balance(Some(placement))).map(|()| layout)
    }

    /// The layouts must have been counted in [`Planner::new`].
    pub fn plan(&mut self, topics: &mut [&mut Layout], goal: Goal) -> anyhow::Result<()> {
        for layout in topics.iter_mut() {
            self.start_topic(layout);
            let leaders =
                if let Goal::Balance(Some(placement)) = goal { self.leaders(placement, layout.len()) } else { vec![] };
            for (index, replicas) in layout.iter_mut().enumerate() {
                self.edit(replicas, |planner, replicas| planner.fit(replicas, goal, leaders.get(index).copied()))?;
            }
        }
        let Goal::Balance(placement) = goal else { return Ok(()) };
        // Each step lowers the sum of the squares of the loads, the topic's first, so this ends.
        self.until_even(topics, |planner, replicas| planner.move_one(replicas, usize::from(placement.is_some())));
        if placement.is_none() {
            self.until_even(topics, Self::choose_leader);
        }
        Ok(())
    }

    fn start_topic(&mut self, layout: &Layout) {
        self.topic = Loads::default();
        layout.iter().for_each(|replicas| self.topic.count(replicas, 1));
    }

    /// While `change` runs, the loads leave this partition out.
    fn edit<T>(&mut self, replicas: &mut Vec<NodeId>, change: impl FnOnce(&Self, &mut Vec<NodeId>) -> T) -> T {
        [&mut self.cluster, &mut self.topic].into_iter().for_each(|loads| loads.count(replicas, -1));
        let output = change(self, replicas);
        [&mut self.cluster, &mut self.topic].into_iter().for_each(|loads| loads.count(replicas, 1));
        output
    }

    fn until_even(&mut self, topics: &mut [&mut Layout], step: impl Fn(&Self, &mut [NodeId]) -> bool) {
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for layout in topics.iter_mut() {
                self.start_topic(layout);
                layout.iter_mut().for_each(|replicas| {
                    has_changed |= self.edit(replicas, |planner, replicas| step(planner, replicas))
                });
            }
        }
    }

    /// How bad a place `node` is for one more replica beside `others`.
    fn cost(&self, node: NodeId, others: &[NodeId]) -> (usize, i64, i64) {
        let rack = self.racks.get(&node).and_then(Option::as_ref);
        let neighbours = others.iter().filter(|other| {
            **other != node && rack.is_some() && self.racks.get(other).and_then(Option::as_ref) == rack
        });
        (neighbours.count(), self.topic.of(node).replicas, self.cluster.of(node).replicas)
    }

    fn cheapest(&self, others: &[NodeId]) -> Option<NodeId> {
        self.open.iter().copied().filter(|node| !others.contains(node)).min_by_key(|node| self.cost(*node, others))
    }

    /// Gives a partition the number of replicas that it needs, on brokers where they may stay.
    fn fit(&self, replicas: &mut Vec<NodeId>, goal: Goal, leader: Option<NodeId>) -> anyhow::Result<()> {
        let factor = if let Goal::Factor(factor) = goal { factor } else { replicas.len() };
        let must_go = |node: &NodeId| match goal {
            Goal::Drain(drained) => *node == drained,
            Goal::Balance(_) => !self.open.contains(node),
            Goal::Factor(_) => false,
        };
        let has_lost_leader = replicas.first().is_some_and(must_go);
        replicas.retain(|node| !must_go(node) && Some(*node) != leader);
        replicas.splice(..0, leader);
        while replicas.len() > factor {
            let is_closed = |place: &usize| !self.open.contains(&replicas[*place]);
            let worst = (0..replicas.len())
                .max_by_key(|place| (is_closed(place), *place > 0, self.cost(replicas[*place], replicas)));
            replicas.remove(worst.expect("there are replicas"));
        }
        while replicas.len() < factor {
            let chosen = self.cheapest(replicas);
            ensure!(
                chosen.is_some(),
                "a replication factor of {factor} needs as many brokers, and those that can take replicas are {:?}",
                self.open
            );
            replicas.extend(chosen);
        }
        if has_lost_leader && leader.is_none() {
            self.choose_leader(replicas);
        }
        Ok(())
    }

    /// Makes the move that gains most, if any gains. The first `pinned` replicas stay.
    fn move_one(&self, replicas: &mut [NodeId], pinned: usize) -> bool {
        let moves = (pinned..replicas.len()).filter_map(|place| {
            let others = [&replicas[..place], &replicas[place + 1..]].concat();
            let (old, new) = (self.cost(replicas[place], &others), self.cheapest(&others)?);
            (self.cost(new, &others) < old).then_some((old, place, new))
        });
        moves.max().map(|(_, place, new)| replicas[place] = new).is_some()
    }

    fn choose_leader(&self, replicas: &mut [NodeId]) -> bool {
        let cost = |node: NodeId| (!self.open.contains(&node), self.topic.of(node).leads, self.cluster.of(node).leads);
        let best = (0..replicas.len()).min_by_key(|place| cost(replicas[*place])).unwrap_or(0);
        replicas[..=best].rotate_right(1);
        best > 0
    }

    fn leaders(&self, placement: Placement, partitions: usize) -> Vec<NodeId> {
        let mut brokers = Vec::from_iter(self.open.iter().copied());
        if placement == Placement::RoundRobin {
            let place_in_rack =
                |node: &NodeId| self.open.range(..node).filter(|other| self.racks[other] == self.racks[node]).count();
            brokers.sort_by_key(|node| (place_in_rack(node), &self.racks[node]));
        }
        let place = |index: usize| match placement {
            Placement::RoundRobin => index % brokers.len().max(1),
            Placement::Range => index * brokers.len() / partitions,
        };
        (0..partitions).filter_map(|index| brokers.get(place(index)).copied()).collect()
    }
}

#[cfg(test)]
mod tests;
