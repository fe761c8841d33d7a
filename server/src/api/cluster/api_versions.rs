//! ApiVersions.

use std::ops::RangeInclusive;

use futures_util::FutureExt;
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};
use ringwake_wire::ErrorCode;
use ringwake_wire::codec::{encode_response, id_text};

use crate::api::records::produce;
use crate::api::{Answer, Api, Context, PendingAnswer, SERVED};

const NAMES_FROM: i16 = 3;
/// Clients and tools choose what to use by these. The metadata version is that of Kafka 4.0.
const FEATURES: [(&str, i16); 3] =
    [("eligible.leader.replicas.version", 1), ("group.version", 1), ("metadata.version", 25)];

fn advertised() -> ApiVersionsResponse {
    // librdkafka before 2.11.1 turns compression off unless Produce is advertised from version 0.
    let produce = (ApiKey::Produce as i16, 0..=*produce::SERVED.end());
    let apis = [produce].into_iter().chain(SERVED.iter().map(|served| (served.key, served.versions.clone())));
    let describe = |(key, versions): (i16, RangeInclusive<i16>)| {
        ApiVersion::default().with_api_key(key).with_min_version(*versions.start()).with_max_version(*versions.end())
    };
    ApiVersionsResponse::default().with_api_keys(apis.map(describe).collect())
}

impl Api for ApiVersionsRequest {
    const SERVED: RangeInclusive<i16> = 0..=5;

    async fn answer(self, context: &Context, version: i16) -> ApiVersionsResponse {
        let (shard, refuse) =
            (&context.shard, |error: ErrorCode| ApiVersionsResponse::default().with_error_code(error.code()));
        let is_named =
            version < NAMES_FROM || (is_name(&self.client_software_name) && is_name(&self.client_software_version));
        if !is_named || self.cluster_id.is_some() != (self.node_id != -1) {
            return refuse(ErrorCode::InvalidRequest);
        } else if self
            .cluster_id
            .is_some_and(|cluster| cluster != id_text(shard.cluster) || self.node_id != shard.config.node.0)
        {
            // The address that the client has for a broker now leads to another.
            return refuse(ErrorCode::RebootstrapRequired);
        }
        let features = FEATURES.into_iter().chain([("transaction.version", shard.config.transactions.version)]);
        let supported = features.clone().map(|(name, level)| {
            SupportedFeatureKey::default().with_name(name.into()).with_min_version(level).with_max_version(level)
        });
        let finalized = features.map(|(name, level)| {
            FinalizedFeatureKey::default()
                .with_name(name.into())
                .with_min_version_level(level)
                .with_max_version_level(level)
        });
        advertised()
            .with_supported_features(supported.collect())
            .with_finalized_features(finalized.collect())
            .with_finalized_features_epoch(shard.image().version as i64)
    }
}

fn is_name(text: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|letter| is_plain(letter) || ".-".contains(letter))
}

/// A version that is too new gets a version-0 answer, from which the client picks another.
pub fn refuse_version(correlation_id: i32) -> PendingAnswer {
    let mut refusal = advertised().with_error_code(ErrorCode::UnsupportedVersion.code());
    refusal.api_keys.retain(|api| api.api_key == ApiKey::ApiVersions as i16);
    let parts = encode_response(correlation_id, 0, &refusal);
    std::future::ready(parts.map(|parts| Answer { parts, memory: None })).boxed_local()
}
