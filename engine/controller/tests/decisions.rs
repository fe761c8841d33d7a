//! The controller's rules, as functions.

use std::collections::{BTreeMap, BTreeSet};

use ringwake_controller::decide::{self, Layout, NewTopic, Registration};
use ringwake_controller::{Broker, Defaults, Image, Partition, Standing};
use ringwake_replica::{IsrProposal, Reason};
use ringwake_wire::{BrokerEpoch, NodeId, PartitionId, TopicId};
use uuid::Uuid;

const FIRST: PartitionId = PartitionId { topic: TopicId(Uuid::from_u128(0)), index: 0 };

fn nodes(ids: &[i32]) -> Vec<NodeId> {
    ids.iter().copied().map(NodeId).collect()
}

#[derive(Default)]
struct Cluster(Image);

impl Cluster {
    fn with_racks(racks: &[Option<&str>]) -> Self {
        let mut cluster = Self::default();
        (1..).zip(racks).for_each(|(id, rack)| _ = cluster.register(id, *rack));
        cluster
    }

    /// Three brokers and one partition on them.
    fn usual() -> Self {
        let mut cluster = Self::with_racks(&[None; 3]);
        cluster.create(Layout::Assigned(vec![nodes(&[1, 2, 3])]));
        cluster
    }

    fn register(&mut self, id: i32, rack: Option<&str>) -> BrokerEpoch {
        let broker = Broker { rack: rack.map(String::from), shards: 2, ..Broker::default() };
        self.0.apply(&decide::register(&self.0, &Registration { node: NodeId(id), broker, ..Registration::default() }));
        self.0.brokers[&NodeId(id)].epoch
    }

    fn fence(&mut self, id: i32, fenced: bool) {
        self.0.apply(&decide::set_fenced(&self.0, &[NodeId(id)], fenced));
    }

    fn create(&mut self, layout: Layout) {
        let number = self.0.topics.len();
        let topic = NewTopic {
            id: TopicId(Uuid::from_u128(number as u128)),
            name: format!("t{number}"),
            layout,
            settings: Default::default(),
        };
        self.0.apply(&decide::create_topics(&self.0, &BTreeSet::new(), &[topic], usize::MAX).0);
    }

    fn partition(&self) -> &Partition {
        self.0.partition(FIRST).unwrap().1
    }

    fn proposal(&self, staying: &[i32], joining: Option<(i32, BrokerEpoch)>) -> IsrProposal {
        let joining = joining.map(|(id, run)| (NodeId(id), run));
        IsrProposal { version: self.partition().version, staying: nodes(staying), joining, reason: Reason::CaughtUp }
    }

    fn propose(&mut self, proposal: &IsrProposal) -> Vec<NodeId> {
        let leader = (NodeId(1), self.0.brokers[&NodeId(1)].epoch);
        self.0.apply(&decide::change_isrs(&self.0, leader, &[(FIRST, proposal.clone())].into()));
        self.partition().isr.clone()
    }

    /// The difference between the broker with the most of something and the one with the least.
    fn spread(&self, count: impl Fn(&Partition, NodeId) -> bool) -> usize {
        let counts = || {
            self.0
                .brokers
                .keys()
                .map(|node| self.0.partitions().filter(|(_, _, partition)| count(partition, *node)).count())
        };
        counts().max().unwrap() - counts().min().unwrap()
    }
}

#[test]
fn rule_08_a_proposal_takes_effect_only_on_the_version_that_it_was_made_against() {
    let mut cluster = Cluster::usual();
    let (shrink, run) = (cluster.proposal(&[1, 2], None), cluster.0.brokers[&NodeId(3)].epoch);
    assert_eq!(cluster.propose(&shrink), nodes(&[1, 2]));
    assert_eq!(cluster.propose(&cluster.proposal(&[1, 2], Some((3, run)))), nodes(&[1, 2, 3]));
    assert_eq!(cluster.propose(&shrink), nodes(&[1, 2, 3]));
}

#[test]
fn rule_11_a_fenced_or_restarted_broker_cannot_join_on_an_old_request() {
    for restart in [false, true] {
        let mut cluster = Cluster::usual();
        cluster.propose(&cluster.proposal(&[1, 2], None));
        let held = cluster.proposal(&[1, 2], Some((3, cluster.0.brokers[&NodeId(3)].epoch)));
        cluster.fence(3, true);
        if restart {
            cluster.register(3, None);
        }
        assert_eq!(cluster.propose(&held), nodes(&[1, 2]));
        assert!(cluster.partition().version > held.version, "the leader must learn that it was turned down");
    }
}

#[test]
fn rule_12_eligibility_ends_with_the_record_that_restores_or_lowers_min_isr() {
    for lower in [false, true] {
        let mut cluster = Cluster::usual();
        [3, 2].into_iter().for_each(|id| cluster.fence(id, true));
        assert_eq!(cluster.partition().eligible, [(NodeId(2), Standing::Trusted)].into());
        if lower {
            cluster.0.apply(&decide::set_defaults(&cluster.0, Defaults { min_isr: Some(1), ..Defaults::default() }));
        } else {
            let run = cluster.register(3, None);
            cluster.propose(&cluster.proposal(&[1], Some((3, run))));
        }
        assert_eq!(cluster.partition().eligible, BTreeMap::new());
    }
}

#[test]
fn replicas_and_leaders_are_spread_evenly_in_one_topic_or_many() {
    for (brokers, factor) in [(3, 3), (4, 3), (5, 2), (5, 3), (7, 3), (6, 1)] {
        for (topics, partitions) in [(1, brokers * 6), (brokers * 6, 1), (brokers, 4)] {
            let mut cluster = Cluster::with_racks(&vec![None; brokers]);
            (0..topics).for_each(|_| cluster.create(Layout::Counted { partitions, replication_factor: Some(factor) }));
            let leaders = cluster.spread(|partition, node| partition.leader == Some(node));
            let replicas = cluster.spread(|partition, node| partition.replicas.contains(&node));
            assert!(
                leaders == 0 && replicas <= 2,
                "{brokers} brokers, {topics} x {partitions} x {factor}: {leaders}, {replicas}"
            );
        }
    }
}

#[test]
fn a_failed_brokers_leaderships_and_a_brokers_shards_are_shared_out() {
    let mut cluster = Cluster::with_racks(&[None; 3]);
    cluster.create(Layout::Counted { partitions: 6, replication_factor: None });
    let led_on = |shard| {
        cluster.spread(|partition, node| {
            partition.leader == Some(node) && cluster.0.shard_of(partition, node) == Some(shard)
        })
    };
    assert_eq!((led_on(0), led_on(1)), (0, 0));
    cluster.fence(1, true);
    assert_eq!(cluster.0.partitions().filter(|(_, _, partition)| partition.leader == Some(NodeId(2))).count(), 3);
}

#[test]
fn each_partition_spans_every_rack() {
    let mut cluster = Cluster::with_racks(&["a", "a", "a", "b", "b", "c"].map(Some));
    cluster.create(Layout::Counted { partitions: 12, replication_factor: Some(3) });
    for (_, _, partition) in cluster.0.partitions() {
        assert_eq!(
            partition.replicas.iter().map(|node| &cluster.0.brokers[node].rack).collect::<BTreeSet<_>>().len(),
            3
        );
    }
    assert_eq!(cluster.spread(|partition, node| partition.leader == Some(node)), 0);
}
