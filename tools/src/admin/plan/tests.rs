use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Broker n is in rack n modulo `racks`, and the first `open` may be given replicas.
fn planner(brokers: i32, open: i32, racks: i32, topics: &[Layout]) -> Planner {
    let racks = (0..brokers).map(|id| (NodeId(id), (racks > 0).then(|| (id % racks).to_string()))).collect();
    Planner::new(racks, (0..open).map(NodeId).collect(), topics.iter().flatten().map(Vec::as_slice))
}

fn planned(brokers: i32, open: i32, racks: i32, mut topics: Vec<Layout>, goal: Goal) -> Vec<Layout> {
    planner(brokers, open, racks, &topics).plan(&mut Vec::from_iter(&mut topics), goal).unwrap();
    topics
}

/// The most that any broker has, less the least.
fn spread<'a>(brokers: i32, nodes: impl Iterator<Item = &'a NodeId> + Clone) -> usize {
    let counts = (0..brokers).map(|id| nodes.clone().filter(|node| node.0 == id).count());
    counts.clone().max().unwrap() - counts.min().unwrap()
}

fn copies(before: &Layout, after: &Layout) -> usize {
    before.iter().zip(after).map(|(before, after)| after.iter().filter(|node| !before.contains(node)).count()).sum()
}

#[test]
fn placements_choose_the_leaders() {
    let leaders = |racks, placement| {
        Vec::from_iter(
            planner(4, 4, racks, &[]).new_topic(8, 2, placement).unwrap().iter().map(|replicas| replicas[0].0),
        )
    };
    assert_eq!(leaders(0, Placement::Range), [0, 0, 1, 1, 2, 2, 3, 3]);
    assert_eq!(leaders(0, Placement::RoundRobin), [0, 1, 2, 3, 0, 1, 2, 3]);
    assert_eq!(leaders(3, Placement::RoundRobin), [0, 1, 2, 3, 0, 1, 2, 3]);
    assert!(planner(2, 2, 0, &[]).new_topic(8, 3, Placement::Range).is_err());
}

#[test]
fn a_new_broker_gets_its_share_and_nothing_else_moves() {
    let before = planner(3, 3, 0, &[]).new_topic(12, 3, Placement::RoundRobin).unwrap();
    let after = planned(4, 4, 0, vec![before.clone()], Goal::Balance(None)).remove(0);
    assert_eq!((copies(&before, &after), spread(4, after.iter().map(|replicas| &replicas[0]))), (9, 0));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn plans_are_even_and_keep_to_racks(old in 3..6, added in 0..4, racks in 0..4, shapes in prop::collection::vec((1..20usize, 1..4usize), 1..5)) {
        let brokers = old + added;
        let before: Vec<_> = shapes.iter().map(|(count, factor)| planner(old, old, 0, &[]).new_topic(*count, *factor, Placement::Range).unwrap()).collect();
        let after = planned(brokers, brokers, racks, before, Goal::Balance(None));
        for (layout, (_, factor)) in after.iter().zip(&shapes) {
            for replicas in layout {
                prop_assert_eq!(BTreeSet::from_iter(replicas).len(), *factor);
                prop_assert!(racks == 0 || BTreeSet::from_iter(replicas.iter().map(|node| node.0 % racks)).len() == (*factor).min(racks as usize));
            }
            prop_assert!(racks > 1 || spread(brokers, layout.iter().flatten()) <= 1);
        }
        prop_assert!(racks > 1 || spread(brokers, after.iter().flatten().flatten()) <= 1);
        prop_assert_eq!(&planned(brokers, brokers, racks, after.clone(), Goal::Balance(None)), &after);
        if brokers > 3 {
            let last = NodeId(brokers - 1);
            for (before, drained) in after.iter().zip(planned(brokers, brokers - 1, racks, after.clone(), Goal::Drain(last))) {
                prop_assert!(!drained.iter().flatten().any(|node| *node == last));
                prop_assert_eq!(copies(before, &drained), before.iter().flatten().filter(|node| **node == last).count());
            }
        }
    }
}
