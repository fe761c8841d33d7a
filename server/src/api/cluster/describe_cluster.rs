//! DescribeCluster.

use std::ops::RangeInclusive;

use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};
use ringwake_controller::acl::{CLUSTER, Kind};
use ringwake_wire::ErrorCode;
use ringwake_wire::codec::{id_text, text};

use crate::api::routing::{named_controller, reachable_brokers};
use crate::api::{Api, Context};

const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;

impl Api for DescribeClusterRequest {
    const SERVED: RangeInclusive<i16> = 0..=2;

    async fn answer(self, context: &Context, _: i16) -> DescribeClusterResponse {
        let (image, response) = (context.shard.image(), DescribeClusterResponse::default());
        if self.endpoint_type != BROKERS {
            let error = if self.endpoint_type == CONTROLLERS {
                ErrorCode::MismatchedEndpointType
            } else {
                ErrorCode::UnsupportedEndpointType
            };
            return response
                .with_error_code(error.code())
                .with_error_message(Some("only brokers serve clients".into()));
        }
        let shown =
            reachable_brokers(context, &image).filter(|(_, broker, _)| !broker.fenced || self.include_fenced_brokers);
        let brokers = shown.map(|(node, broker, address)| {
            DescribeClusterBroker::default()
                .with_broker_id(node.0.into())
                .with_host(text(&address.host))
                .with_port(address.port.into())
                .with_rack(broker.rack.as_ref().map(text))
                .with_is_fenced(broker.fenced)
        });
        response
            .with_cluster_id(id_text(context.shard.cluster))
            .with_controller_id(named_controller(context, &image))
            .with_brokers(brokers.collect())
            .with_cluster_authorized_operations(context.rights().operations(
                self.include_cluster_authorized_operations,
                Kind::Cluster,
                CLUSTER,
            ))
    }
}
