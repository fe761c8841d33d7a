//! From a request's partitions to their owner shards and back, and the hints that send a client to a new leader.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use kafka_protocol::messages::BrokerId;
use ringwake_controller::acl::Operation;
use ringwake_controller::{Broker, Image, Topic};
use ringwake_runtime::net::Address;
use ringwake_runtime::spawn;
use ringwake_wire::{Epoch, ErrorCode, NodeId, PartitionId, Refusal};
use uuid::Uuid;

use super::Context;
use crate::internal::Internal;
use crate::shard::{Reply, Shard};

#[derive(Clone, Copy)]
pub struct Route {
    pub id: PartitionId,
    pub shard: usize,
}

/// The owner shard decides whether this broker leads, since its image is the one that counts.
pub fn route(
    context: &Context,
    image: &Image,
    topic: Result<&Arc<Topic>, ErrorCode>,
    index: i32,
) -> Result<Route, Refusal> {
    let topic = topic?;
    let partition = topic.partition(index).ok_or(ErrorCode::UnknownTopicOrPartition)?;
    let shard = image.shard_of(partition, context.shard.config.node).ok_or(ErrorCode::NotLeaderOrFollower)?;
    Ok(Route { id: PartitionId { topic: topic.id, index }, shard })
}

pub type Outcomes<R> = Vec<Result<R, Refusal>>;

/// Sends each shard its items at once, and gives the outcomes in the items' order.
pub fn scatter<T, R, W>(
    context: &Context,
    items: Vec<Result<(Route, T), Refusal>>,
    work: W,
) -> impl Future<Output = Outcomes<R>> + use<T, R, W>
where
    T: Send + 'static,
    R: Send + 'static,
    W: FnOnce(&Rc<Shard>, Vec<(PartitionId, T)>, Reply<Outcomes<R>>) + Clone + Send + 'static,
{
    let (mut by_shard, mut outcomes) =
        (BTreeMap::<usize, (Vec<usize>, Vec<_>)>::new(), Vec::with_capacity(items.len()));
    for (place, item) in items.into_iter().enumerate() {
        let routed = item.map(|(route, item)| {
            let (places, items) = by_shard.entry(route.shard).or_default();
            places.push(place);
            items.push((route.id, item));
        });
        outcomes.push(Err(routed.err().unwrap_or(ErrorCode::NotLeaderOrFollower.into())));
    }
    let call = |(shard, (places, items))| {
        let work = work.clone();
        (places, context.shard.mesh.call(shard, move |shard, reply| work(shard, items, reply)))
    };
    let calls: Vec<_> = by_shard.into_iter().map(call).collect();
    async move {
        for (places, answer) in calls {
            places
                .into_iter()
                .zip(answer.await.into_iter().flatten())
                .for_each(|(place, outcome)| outcomes[place] = outcome);
        }
        outcomes
    }
}

/// Like [`scatter`], for work that is done one partition after another.
pub fn scatter_each<T, R, F, W>(
    context: &Context,
    items: Vec<Result<(Route, T), Refusal>>,
    work: W,
) -> impl Future<Output = Outcomes<R>>
where
    T: Send + 'static,
    R: Send + 'static,
    F: Future<Output = Result<R, Refusal>>,
    W: Fn(Rc<Shard>, PartitionId, T) -> F + Clone + Send + 'static,
{
    scatter(context, items, move |shard, items, reply| {
        let shard = shard.clone();
        let in_order = async move {
            let mut outcomes = Vec::with_capacity(items.len());
            for (id, item) in items {
                outcomes.push(work(shard.clone(), id, item).await);
            }
            reply.send(outcomes);
        };
        spawn(in_order).detach();
    })
}

/// Runs `work` on the shard that coordinates a group or a transactional id, with its partition of the internal topic.
pub async fn at_coordinator<R: Send + 'static>(
    context: &Context,
    internal: Internal,
    key: &str,
    work: impl AsyncFnOnce(Rc<Shard>, PartitionId) -> Result<R, Refusal> + Send + 'static,
) -> Result<R, Refusal> {
    let image = context.shard.image();
    let id = internal.partition_for(&image, key).ok_or(ErrorCode::NotCoordinator)?;
    let owner = image.partition(id).and_then(|(_, state)| image.shard_of(state, context.shard.config.node));
    let answer = context.shard.mesh.call(owner.ok_or(ErrorCode::NotCoordinator)?, move |shard, reply| {
        let shard = shard.clone();
        spawn(async move { reply.send(work(shard, id).await) }).detach();
    });
    answer.await.unwrap_or(Err(ErrorCode::NotCoordinator.into()))
}

/// What `work` gives on each shard.
pub async fn on_every_shard<R, F, W>(context: &Context, work: W) -> Vec<R>
where
    R: Send + 'static,
    F: Future<Output = R>,
    W: FnOnce(Rc<Shard>) -> F + Clone + Send + 'static,
{
    let call = |index| {
        let work = work.clone();
        context.shard.mesh.call(index, move |shard, reply| {
            let shard = shard.clone();
            spawn(async move { reply.send(work(shard).await) }).detach();
        })
    };
    join_all((0..context.shard.config.shards.len()).map(call)).await.into_iter().flatten().collect()
}

/// The brokers that the client can reach, fenced ones included.
pub fn reachable_brokers<'a>(
    context: &'a Context,
    image: &'a Image,
) -> impl Iterator<Item = (NodeId, &'a Broker, &'a Address)> {
    image.brokers.iter().filter_map(|(node, broker)| Some((*node, broker, broker.listeners.get(&*context.listener)?)))
}

/// Any broker takes administration requests to the controller, so this one names itself if it can.
pub fn named_controller(context: &Context, image: &Image) -> BrokerId {
    let live = reachable_brokers(context, image).filter(|(_, broker, _)| !broker.fenced).map(|(node, ..)| node);
    BrokerId(live.min_by_key(|node| *node != context.shard.config.node).map_or(-1, |node| node.0))
}

/// Collects the leaders that an answer points the client to.
pub struct Hints<'a> {
    context: &'a Context,
    image: &'a Image,
    pub endpoints: BTreeMap<NodeId, (&'a Address, &'a Broker)>,
}

impl<'a> Hints<'a> {
    pub fn new(context: &'a Context, image: &'a Image) -> Self {
        Self { context, image, endpoints: BTreeMap::new() }
    }

    pub fn leader(&mut self, refusal: &Refusal, name: &str, id: Option<Uuid>, index: i32) -> Option<(NodeId, Epoch)> {
        matches!(refusal.kind(), ErrorCode::NotLeaderOrFollower | ErrorCode::FencedLeaderEpoch).then_some(())?;
        let partition =
            self.context.rights().topic(Operation::Describe, self.image, name, id).ok()?.partition(index)?;
        let leader = partition.leader?;
        let broker = self.image.brokers.get(&leader)?;
        self.endpoints.insert(leader, (broker.listeners.get(&*self.context.listener)?, broker));
        Some((leader, partition.epoch))
    }
}
