//! ApiVersions.

use std::ops::RangeInclusive;

use futures_util::FutureExt;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};
use ringwake_wire::ErrorCode;
use ringwake_wire::codec::encode_response;

use super::{Answer, Api, Context, PendingAnswer, SERVED, produce};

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
    const SERVED: RangeInclusive<i16> = 0..=4;

    async fn answer(self, _: &Context, _: i16) -> ApiVersionsResponse {
        advertised()
    }
}

/// A version that is too new gets a version-0 answer, from which the client picks another.
pub fn refuse_version(correlation_id: i32) -> PendingAnswer {
    let parts = encode_response(correlation_id, 0, &advertised().with_error_code(ErrorCode::UnsupportedVersion.code()));
    std::future::ready(parts.map(|parts| Answer { parts, memory: None })).boxed_local()
}
