//! Changing the set of voters.

use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::{AddRaftVoterRequest, RemoveRaftVoterRequest};
use ringwake_runtime::net::Address;
use ringwake_runtime::{sim, sleep};
use ringwake_wire::client::{Cluster, TopicSpec};
use ringwake_wire::codec::text;
use ringwake_wire::{ErrorCode, NodeId};

use crate::cluster::{BOTH, Sim, address, ms, scenario_on};
use crate::events;
use crate::requests::{Answer, call, outcome};

async fn add(asked: i32, id: i32, host: i32) -> Answer<()> {
    let listeners = vec![Listener::default().with_host(text(format!("node{host}"))).with_port(19092)];
    let request = AddRaftVoterRequest::default()
        .with_cluster_id(None)
        .with_timeout_ms(10_000)
        .with_voter_id(id)
        .with_listeners(listeners);
    outcome(call(asked, &request).await?.error_code, ())
}

async fn remove(asked: i32, id: i32) -> Answer<()> {
    outcome(
        call(asked, &RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id)).await?.error_code,
        (),
    )
}

async fn create(asked: i32, name: &str) {
    let spec = TopicSpec { name: name.into(), partitions: 1, replication_factor: 1, ..TopicSpec::default() };
    Cluster::new(vec![address(asked)]).create_topic(&spec).await.unwrap();
}

#[test]
fn a_dead_voter_is_replaced_by_a_new_node() {
    for seed in 0..4 {
        events::take();
        sim::run(seed, async {
            let mut sim = Sim::new(&[BOTH, BOTH, BOTH, BOTH], &[]);
            // Nodes 1 to 3 found the cluster, and node 4 is set up to take the place of 3.
            for (node, left_out) in sim.nodes.iter_mut().zip([4, 4, 4, 3]) {
                let network = &mut node.config.network;
                network.voters.retain(|voter| *voter != Address::new(format!("node{left_out}"), 19092));
                network.voter_addresses.remove(&NodeId(left_out));
            }
            [1, 2, 3].into_iter().for_each(|id| sim.start(id));
            sleep(ms(3000)).await;
            create(1, "before").await;
            sim.wipe(3);
            assert_eq!(add(1, 4, 4).await, Err(ErrorCode::InvalidRequest), "nothing runs there yet");
            assert_eq!(remove(1, 2).await, Err(ErrorCode::InvalidRequest), "that would leave no majority");
            sim.start(4);
            sleep(ms(3000)).await;
            assert_eq!([remove(1, 3).await, remove(1, 3).await], [Ok(()), Err(ErrorCode::VoterNotFound)]);
            assert_eq!(
                [add(1, 5, 4).await, add(1, 2, 4).await],
                [Err(ErrorCode::InvalidRequest), Err(ErrorCode::DuplicateVoter)]
            );
            assert_eq!([add(1, 4, 4).await, add(1, 4, 4).await], [Ok(()); 2]);
            for (down, asked) in [(1, 2), (2, 1)] {
                sim.machine(down).cut_power();
                create(asked, &format!("without-{down}")).await;
                sim.start(down);
                sleep(ms(3000)).await;
            }
            assert!(sim.describe(4, "before").await.is_some() && sim.node(4).failure.take().is_none());
        });
    }
}

#[test]
fn running_voters_can_be_removed_down_to_one_and_added_again() {
    scenario_on(&[BOTH, BOTH, BOTH], &[], async |sim| {
        // One of the two is the leader by its turn, in one round or another.
        for (first, second, last) in [(1, 2, 3), (3, 1, 2)] {
            let outcomes = [remove(last, first).await, remove(last, second).await, remove(last, last).await];
            assert_eq!(outcomes, [Ok(()), Ok(()), Err(ErrorCode::InvalidRequest)]);
            sim.machine(first).kill();
            sim.start(first);
            sleep(ms(5000)).await;
            create(first, &format!("by-{last}-alone")).await;
            assert_eq!([add(last, first, first).await, add(last, second, second).await], [Ok(()); 2]);
        }
        sim.machine(2).cut_power();
        create(1, "by-the-others").await;
    });
}
