//! DescribeAcls. The answer is Kafka's when it has no authoriser, which tools such as MirrorMaker expect.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{DescribeAclsRequest, DescribeAclsResponse};
use ringwake_wire::ErrorCode;

use crate::api::{Api, Context};

impl Api for DescribeAclsRequest {
    const SERVED: RangeInclusive<i16> = 1..=3;

    async fn answer(self, _: &Context, _: i16) -> DescribeAclsResponse {
        DescribeAclsResponse::default()
            .with_error_code(ErrorCode::SecurityDisabled.code())
            .with_error_message(Some("Ringwake has no authorisation".into()))
    }
}
