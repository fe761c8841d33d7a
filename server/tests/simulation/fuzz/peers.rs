//! The messages between nodes, sent to running ones. Private types are spelt as tuples that serialise the same.

use bytes::Bytes;
use fastrand::Rng;
use kafka_protocol::messages::MetadataRequest;
use ringwake_controller::Trust;
use ringwake_controller::decide::{Election, Growth, Layout, NewTopic};
use ringwake_controller::peer::{self, Destination};
use ringwake_controller::protocol::*;
use ringwake_replica::{Bounds, History};
use ringwake_runtime::net::{Address, Listener, Socket};
use ringwake_runtime::{sim, sleep, timeout};
use ringwake_wire::frame::FrameReader;
use ringwake_wire::{BrokerEpoch, Epoch, LogEnd, NodeId, Offset, PartitionId, TopicId};
use serde::Serialize;
use uuid::Uuid;

use super::{Raw, each_seed, mutate};
use crate::cluster::{SECRET, Sim, TOPIC, ms};
use crate::requests::{ALL, batch, call, produce};

const PEER_PORT: u16 = 19092;

fn trust() -> Trust {
    Trust { secret: Some(SECRET.to_owned().into()), tls: None, principals: [].into() }
}

fn plain(message: impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(&message).unwrap()
}

/// One of `messages`, most often changed, in a frame that is most often sound.
fn frame(random: &mut Rng, messages: &[Vec<u8>], payload: &Bytes) -> Vec<Bytes> {
    let mut message = random.choice(messages).unwrap().clone();
    if random.u8(..8) > 0 {
        // Changing the end alone keeps the ids at the start, without which a message is dropped.
        let mut end = message.split_off(random.usize(..=message.len()));
        mutate(random, &mut end);
        message.extend(end);
    }
    let mut frame = peer::encode(&Raw(message));
    frame.payload(payload);
    let mut bytes = frame.finish().concat();
    if random.u8(..20) == 0 {
        mutate(random, &mut bytes);
    }
    vec![bytes.into()]
}

async fn is_answered(socket: &Socket, frame: Vec<Bytes>) -> bool {
    let exchange = async { socket.send(frame).await.and(FrameReader::unbudgeted(1 << 20).next(socket).await) };
    timeout(ms(30), exchange).await.is_some_and(|answer| answer.is_ok())
}

async fn connect(node: i32, destination: Destination) -> Socket {
    peer::connect(&Address::new(format!("node{node}"), PEER_PORT), destination, &trust()).await.unwrap()
}

/// Brokers 1 and 2 hold the topic, and 3 is the controller.
async fn start() -> (Sim, Uuid, PartitionId) {
    let sim = Sim::new(&["broker", "broker", "controller"], &[("num.shards", "1"), ("max.broker.partitions", "100")]);
    sim.start_all().await;
    sim.create(TOPIC, &[1, 2], &[]).await;
    produce(1, ALL, &["a", "b"]).await.unwrap();
    let topic = call(1, &MetadataRequest::default().with_topics(None)).await.unwrap().topics[0].topic_id;
    let socket = connect(3, Destination::Control).await;
    socket.send(peer::encode(&0u8).finish()).await.unwrap();
    type Status = (u64, Option<((NodeId, Uuid), bool, bool, Option<Uuid>)>);
    let status: Status =
        peer::decode(&mut FrameReader::unbudgeted(1 << 20).next(&socket).await.unwrap().bytes).unwrap();
    (sim, status.1.unwrap().3.unwrap(), PartitionId { topic: TopicId(topic), index: 0 })
}

fn assert_running(sim: &Sim, nodes: &[i32]) {
    nodes.iter().for_each(|id| assert!(sim.machine(*id).is_running(), "{:?}", sim.node(*id).failure));
}

#[test]
fn no_question_brings_the_controller_down() {
    each_seed(0..3, |seed, mut random| {
        sim::run(seed, async move {
            let (sim, cluster, partition) = start().await;
            let (node, nodes) = (NodeId(2), vec![NodeId(2), NodeId(1)]);
            let topic = |layout| {
                let topic = NewTopic {
                    id: TopicId(Uuid::max()),
                    name: "n".into(),
                    layout,
                    settings: [("segment.ms".into(), "1000".into())].into(),
                };
                Request::from(CreateTopics { topics: vec![topic], validate_only: false })
            };
            let growth = Growth { token: 1, name: TOPIC.into(), count: 2, assigned: Some(vec![nodes.clone()]) };
            let requests = [
                topic(Layout::Counted { partitions: 2, replication_factor: Some(1) }),
                topic(Layout::Assigned(vec![nodes.clone()])),
                GrowTopics { topics: vec![growth], validate_only: false }.into(),
                DeleteTopics(vec![(None, TopicId(Uuid::max()))]).into(),
                ElectLeaders(Election::Preferred, vec![partition]).into(),
                Reassign { targets: vec![(partition, Some(nodes))], may_change_factor: true }.into(),
                Heartbeat {
                    cluster,
                    node: NodeId(7),
                    epoch: BrokerEpoch(1),
                    fitness: Fitness::Fit,
                    version: 1,
                    wait: ms(1),
                }
                .into(),
                ChangeIsrs { leader: (node, BrokerEpoch(1)), proposals: [].into() }.into(),
                ChangeVoters { node, directory: Uuid::nil(), address: None }.into(),
                RemoveBroker(node).into(),
                DescribeQuorum.into(),
                AllocateProducerIds.into(),
            ];
            let (questions, mut answered) = (requests.map(|request| plain((2u8, request))), 0);
            for _ in 0..600 {
                let socket = connect(3, Destination::Control).await;
                answered += usize::from(is_answered(&socket, frame(&mut random, &questions, &Bytes::new())).await);
            }
            sleep(ms(1000)).await;
            assert!(answered > 50, "only {answered} were answered");
            assert_running(&sim, &[1, 2, 3]);
        });
    });
}

#[test]
fn no_follower_brings_a_leader_down() {
    each_seed(0..3, |seed, mut random| {
        sim::run(seed, async move {
            let (sim, cluster, partition) = start().await;
            let (epoch, bounds, mut answered) = (Epoch(0), Bounds::default(), 0);
            let hellos = [plain((cluster, 1u8, partition, Offset(0)..Offset(2))), plain((cluster, 2u8))];
            let reports = [
                plain([(0u8, partition, epoch, LogEnd::EMPTY, Offset(0), bounds)].as_slice()),
                plain([(0u8, partition, epoch, LogEnd { epoch, offset: Offset(2) }, Offset(2), bounds)].as_slice()),
                plain([(1u8, partition, epoch, Offset(2), bounds)].as_slice()),
                plain([(2u8, partition)].as_slice()),
            ];
            for serial in 0..200u64 {
                let socket = connect(1, Destination::Shard(0)).await;
                answered += usize::from(is_answered(&socket, frame(&mut random, &hellos, &Bytes::new())).await);
                let socket = connect(1, Destination::Shard(0)).await;
                socket
                    .send(peer::encode(&(cluster, 0u8, NodeId(2), BrokerEpoch(1 << 40), serial)).finish())
                    .await
                    .unwrap();
                let frames = (0..3).flat_map(|_| frame(&mut random, &reports, &Bytes::new())).collect();
                answered += usize::from(is_answered(&socket, frames).await);
            }
            assert!(answered > 20, "only {answered} were answered");
            assert_running(&sim, &[1, 2, 3]);
        });
    });
}

#[test]
fn no_leader_brings_a_follower_down() {
    each_seed(0..10, |seed, mut random| {
        sim::run(seed, async move {
            let (sim, _, partition) = start().await;
            let (epoch, bounds, body) = (Epoch(0), Bounds::default(), batch(&["c"], None).slice(16..));
            let records = |at| (0u8, Offset(2), vec![(Offset(at), epoch, 1i64, body.len() as u32)]);
            let news = [
                plain(records(2)),
                plain(records(3)),
                plain((1u8, LogEnd { epoch, offset: Offset(2) })),
                plain((2u8, Offset(3), vec![(epoch, Offset(2))])),
                plain((3u8, bounds)),
                plain((5u8, Offset(4), History::default(), bounds)),
            ];
            let messages = news.map(|news| plain([(partition, epoch, Raw(news))].as_slice()));
            // With the controller paused, broker 2 goes on following whatever listens in broker 1's place.
            sim.machine(3).pause();
            sim.machine(1).kill();
            sim.machine(1).start(async move {
                let listener = Listener::bind(&Address::new("node1", PEER_PORT)).await.unwrap();
                listener.listen().unwrap();
                for _ in 0..60 {
                    let Ok((socket, _)) = peer::accept(listener.accept().await.unwrap(), &trust()).await else {
                        continue;
                    };
                    for _ in 0..3 {
                        let _may_be_closed = socket.send(frame(&mut random, &messages, &body)).await;
                        sleep(ms(10)).await;
                    }
                }
            });
            sleep(ms(120_000)).await;
            assert!(!sim.machine(1).is_running(), "the follower stopped connecting");
            assert_running(&sim, &[2]);
        });
    });
}
