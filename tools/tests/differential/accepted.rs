//! The ways in which Ringwake differs from Kafka on purpose. `docs/compatibility.md` lists the same ones.

/// The name of a row in that page's table, and the differences that it covers. A pattern matches a whole line of the
/// report less its versions, `scenario/label Api path: kafka=... ringwake=...`, and a `*` stands for any text.
const ACCEPTED: &[(&str, &[&str])] = &[
    ("Wording", &["*error_message: kafka=*", "*.documentation: kafka=<text> ringwake=null"]),
    ("Features", &["api_versions/* ApiVersions finalized_features*", "api_versions/* ApiVersions supported_features*"]),
    (
        "Repeated items",
        &[
            "*twice* *+]: kafka={* ringwake=<absent>",
            "appending/partition twice Produce *",
            "appending/log after partition twice *",
            "deleting_records/partition twice *",
            "deleting_topics/by name and by id *",
            "deleting_topics/by id *",
        ],
    ),
    (
        "Senseless requests",
        &[
            "*error_code: kafka=UnknownServerError ringwake=Invalid*",
            "topic_pages/empty name *.topic_authorized_operations: *",
            "elections/unknown type * replica_election_results*",
            "access_rules/unknown kinds * kafka=<connection closed> *",
            "topic_metadata/by id Metadata *",
            "topic_metadata/by unknown id Metadata *",
        ],
    ),
    ("Topics made on first use", &["topic_metadata/created by asking *", "topic_metadata/offsets topic *.topic_id: *"]),
    ("Refused writes", &["* Produce *.log_start_offset: kafka=0 ringwake=-1"]),
    ("Retried writes", &["idempotence/*repeated Produce *.log_append_time_ms: * ringwake=-1"]),
    (
        "A producer's first batch",
        &["idempotence/from the middle in an empty log *", "idempotence/producers *[producer 2]: *"],
    ),
    ("Batch headers", &["appending/log Fetch *.max_timestamp: * ringwake=-1"]),
    ("Markers", &["*_protocol/* Fetch *.contents[*].value: kafka=\\0*", "*_protocol/* *.coordinator_epoch: *"]),
    ("AddPartitionsToTxn", &["api_versions/* api_keys[24].max_version: kafka=5 ringwake=3"]),
    ("Whole batches", &["*.records.ends_mid_batch: kafka=true ringwake=false"]),
    ("Reads at a follower", &["reading/follower Fetch *"]),
    ("Replicas' fields", &["reading/diverged Fetch *", "reading/unknown last epoch Fetch *"]),
    ("Waiting members", &["* ConsumerGroupHeartbeat heartbeat_interval_ms: kafka=5000 ringwake=250"]),
    ("Lost heartbeat answers", &["one_consumer/the answer was lost * assignment: kafka=null *"]),
    (
        "Where a default comes from",
        &[
            "*.synonyms[*]: kafka=<absent> ringwake={name=* source=5}",
            "*configs[min.insync.replicas]*source: *",
            "*configs[min.insync.replicas].synonyms[2]: *",
            "describing_brokers/cluster defaults *configs[min.insync.replicas]: *",
            "*minimum in sync* responses[*].error_code: kafka=InvalidConfig ringwake=0",
            "describing_brokers/*configs[default.replication.factor].synonyms[1]: *",
            "describing_brokers/*configs[log.retention.ms].value: kafka=null *",
        ],
    ),
    ("Decompressed size", &["*configs[max.decompressed.message.bytes]*value: kafka=2147483639 ringwake=67108864"]),
    (
        "Broker settings",
        &[
            "*configs[ssl.keystore.password]: *",
            "*_broker_settings/unknown key, *",
            "*_broker_settings/another broker *",
        ],
    ),
    (
        "Letter case",
        &["setting_values/*=\"Compact\" *", "setting_values/*=\"GZIP\" *", "setting_values/*=\"logappendtime\" *"],
    ),
    (
        "Listed resources",
        &["listing_resources/* resource_type=8} ringwake=<absent>", "listing_resources/groups *[g]: *"],
    ),
    ("Throttles", &["describing_brokers/*.replication.throttled.rate]: kafka=<absent> *value=104857600 *"]),
    (
        "Changing voters",
        &[
            "changing_voters/* error_code: kafka=UnsupportedVersion ringwake=DuplicateVoter",
            "changing_voters/add at * error_code: kafka=UnsupportedVersion ringwake=InvalidRequest",
            "changing_voters/remove * error_code: kafka=UnsupportedVersion ringwake=VoterNotFound",
        ],
    ),
    ("Voters", &["quorum/*.replica_directory_id: kafka=nil *"]),
];

/// The row that covers a difference.
pub fn find(difference: &str) -> Option<&'static str> {
    let covers = |patterns: &[&str]| patterns.iter().any(|pattern| matches(pattern, difference));
    ACCEPTED.iter().find(|(_, patterns)| covers(patterns)).map(|(row, _)| *row)
}

#[test]
fn every_accepted_difference_is_documented() {
    let page = include_str!("../../../docs/compatibility.md");
    for (row, _) in ACCEPTED {
        assert!(page.contains(&format!("\n| {row} |")), "{row}");
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    (0..=text.len()).filter_map(|skipped| text.get(skipped..)).any(|rest| matches(pattern, rest))
}

#[test]
fn a_pattern_matches_whole_lines_only() {
    assert!(matches("*Fetch *.records: *", "limits/one byte Fetch responses[t].records: kafka=[] ringwake=null"));
    assert!(!matches("*kafka=1", "path: kafka=1 ringwake=2"));
    assert!(!matches("kafka=1*", "path: kafka=1 ringwake=2"));
}
