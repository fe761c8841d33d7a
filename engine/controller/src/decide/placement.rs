//! Where new replicas go: evenly over brokers, and each partition's over as many racks as there are.

use std::collections::BTreeMap;

use ringwake_wire::NodeId;

use crate::{Image, Topic};

#[derive(Clone, Default)]
struct Load {
    leads: u32,
    follows: u32,
    /// How many partitions of each leader it is next in line for.
    succeeds: BTreeMap<NodeId, u32>,
}

#[derive(Clone)]
pub struct Placer<'a> {
    image: &'a Image,
    cluster: BTreeMap<NodeId, Load>,
    /// The topic being placed is spread evenly by itself; the cluster's load breaks ties.
    topic: BTreeMap<NodeId, Load>,
}

impl Load {
    fn count(loads: &mut BTreeMap<NodeId, Load>, replicas: &[NodeId]) {
        for (place, node) in replicas.iter().enumerate() {
            let load = loads.entry(*node).or_default();
            *if place == 0 { &mut load.leads } else { &mut load.follows } += 1;
            if place == 1 {
                *load.succeeds.entry(replicas[0]).or_default() += 1;
            }
        }
    }
}

impl<'a> Placer<'a> {
    pub fn new(image: &'a Image) -> Self {
        let mut cluster = image.brokers.keys().map(|node| (*node, Load::default())).collect();
        image.partitions().for_each(|(_, _, partition)| Load::count(&mut cluster, partition.target()));
        Self { image, cluster, topic: BTreeMap::new() }
    }

    pub fn replicas_on(&self, node: NodeId) -> usize {
        (self.cluster[&node].leads + self.cluster[&node].follows) as usize
    }

    pub fn start_topic(&mut self, topic: &Topic) {
        self.topic = self.image.brokers.keys().map(|node| (*node, Load::default())).collect();
        topic.partitions.iter().for_each(|partition| Load::count(&mut self.topic, partition.target()));
    }

    /// Chooses a partition's replicas. A fenced or cordoned broker is used only when there are too few others.
    pub fn choose(&self, count: usize) -> Vec<NodeId> {
        let (brokers, mut chosen) = (&self.image.brokers, Vec::<NodeId>::new());
        while chosen.len() < count {
            let candidates = brokers.iter().filter(|(node, _)| !chosen.contains(node));
            let best = candidates.min_by_key(|(node, broker)| {
                let same_rack =
                    chosen.iter().filter(|other| broker.rack.is_some() && brokers[other].rack == broker.rack);
                let weight = |load: &Load| if chosen.is_empty() { load.leads } else { load.leads + load.follows };
                let (topic, cluster) = (&self.topic[node], &self.cluster[node]);
                (
                    self.image.is_cordoned(**node),
                    broker.fenced,
                    same_rack.count(),
                    weight(topic),
                    weight(cluster),
                    topic.follows,
                )
            });
            chosen.push(*best.expect("there are enough brokers").0);
        }
        // Whoever is second takes over, so a failed broker's partitions are shared out too.
        let leader = chosen[0];
        chosen[1..].sort_by_key(|node| self.cluster[node].succeeds.get(&leader).copied());
        chosen
    }

    /// Counts a partition's replicas and gives their slots. Leaders and followers are numbered apart, so that both
    /// kinds of work are spread over a broker's shards.
    pub fn assign(&mut self, replicas: &[NodeId]) -> BTreeMap<NodeId, u32> {
        let slot = |place, load: &Load| if place == 0 { load.leads } else { load.follows };
        let slots =
            replicas.iter().enumerate().map(|(place, node)| (*node, slot(place, &self.cluster[node]))).collect();
        Load::count(&mut self.cluster, replicas);
        Load::count(&mut self.topic, replicas);
        slots
    }
}
