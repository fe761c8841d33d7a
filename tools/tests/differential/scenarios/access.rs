//! Users, quotas, and what the requests for SASL and ACLs get where neither is turned on.

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;

use super::prelude::*;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(access_rules, DescribeAcls[..], CreateAcls[..], DeleteAcls[..]),
        scenario!(needless_login, SaslHandshake[..], SaslAuthenticate[..]),
        scenario!(credentials, AlterUserScramCredentials[..], DescribeUserScramCredentials[..]),
        scenario!(quotas, AlterClientQuotas[..], DescribeClientQuotas[..]),
    ]
}

async fn access_rules(probe: &Probe) -> Result<()> {
    const ANY: i8 = 1;
    let names = message!(DescribeAclsRequest { resource_name_filter: NULL, principal_filter: NULL, host_filter: NULL });
    let any = names.with_resource_type_filter(ANY).with_operation(ANY).with_permission_type(ANY);
    probe.ask("everything", LEADER, any.clone().with_pattern_type_filter(ANY)).await;
    let one = message!(any, DescribeAclsRequest { resource_type_filter: 2, resource_name_filter: &probe.name("t") });
    probe.ask("one topic", LEADER, one).await;
    probe.ask("unknown kinds", LEADER, DescribeAclsRequest::default()).await;
    let rule = message!(AclCreation {
        resource_type: 2,
        resource_name: "t",
        principal: "User:a",
        host: "*",
        operation: 3,
        permission_type: 3
    });
    probe.ask("create", LEADER, message!(CreateAclsRequest { creations: vec![rule] })).await;
    let filter = message!(DeleteAclsFilter { resource_type_filter: ANY, operation: ANY, permission_type: ANY });
    probe.ask("delete", LEADER, message!(DeleteAclsRequest { filters: vec![filter] })).await;
    Ok(())
}

async fn needless_login(probe: &Probe) -> Result<()> {
    probe.ask("handshake", LEADER, message!(SaslHandshakeRequest { mechanism: "PLAIN" })).await;
    probe.ask("password", LEADER, message!(SaslAuthenticateRequest { auth_bytes: "\0a\0b" })).await;
    Ok(())
}

async fn credentials(probe: &Probe) -> Result<()> {
    let (name, salted) = (&probe.name("user"), &*"x".repeat(32));
    let new = message!(ScramCredentialUpsertion {
        name,
        mechanism: 1,
        iterations: 4096,
        salt: "salt",
        salted_password: salted
    });
    let set = |upsertions| message!(AlterUserScramCredentialsRequest { upsertions });
    let delete = |mechanism: i8| {
        message!(AlterUserScramCredentialsRequest {
            deletions: vec![message!(ScramCredentialDeletion { name, mechanism })]
        })
    };
    let describe =
        |count| message!(DescribeUserScramCredentialsRequest { users: Some(vec![message!(UserName { name }); count]) });
    probe.ask("unknown", LEADER, describe(1)).await;
    probe.ask("too few iterations", LEADER, set(vec![new.clone().with_iterations(1)])).await;
    probe.ask("too many iterations", LEADER, set(vec![new.clone().with_iterations(20_000)])).await;
    probe.ask("no name", LEADER, set(vec![new.clone().with_name("".into())])).await;
    probe.ask("unknown mechanism", LEADER, set(vec![new.clone().with_mechanism(0)])).await;
    probe.ask("repeated", LEADER, set(vec![new.clone(); 2])).await;
    probe.ask("set", LEADER, set(vec![new])).await;
    probe
        .ask_until("described", LEADER, describe(1), |answer| answer.results.iter().any(|found| found.error_code == 0))
        .await;
    probe.ask("described again", LEADER, describe(2)).await;
    probe.ask("delete another mechanism", LEADER, delete(2)).await;
    probe.ask("delete", LEADER, delete(1)).await;
    Ok(())
}

async fn quotas(probe: &Probe) -> Result<()> {
    const RATE: &str = "producer_byte_rate";
    let name = probe.name("user");
    let alter = |entity: &[(&str, Option<&str>)], key: &str, value: f64, remove: bool| {
        let entity = entity.iter().map(|(kind, name)| message!(EntityData { entity_type: *kind, entity_name: *name }));
        let entry =
            message!(EntryData { entity: Vec::from_iter(entity), ops: vec![message!(OpData { key, value, remove })] });
        message!(AlterClientQuotasRequest { entries: vec![entry] })
    };
    let (user, with_client) = ([("user", Some(&*name))], [("user", Some(&*name)), ("client-id", None)]);
    probe.ask("negative", LEADER, alter(&user, RATE, -1.0, false)).await;
    probe.ask("a fraction", LEADER, alter(&user, RATE, 1.5, false)).await;
    probe.ask("unknown key", LEADER, alter(&user, "bytes", 1.0, false)).await;
    probe.ask("unknown kind", LEADER, alter(&[("tenant", None)], RATE, 1.0, false)).await;
    probe.ask("nobody", LEADER, alter(&[], RATE, 1.0, false)).await;
    probe.ask("user", LEADER, alter(&user, RATE, 1000.0, false)).await;
    probe.ask("each of its clients", LEADER, alter(&with_client, RATE, 2000.0, false)).await;
    let named = message!(ComponentData { entity_type: "user", match_type: 0, _match: &name });
    let describe = |more: &[ComponentData], strict: bool| {
        message!(DescribeClientQuotasRequest { components: [std::slice::from_ref(&named), more].concat(), strict })
    };
    probe
        .ask_until("both", LEADER, describe(&[], false), |answer| {
            answer.entries.as_ref().is_some_and(|found| found.len() == 2)
        })
        .await;
    probe.ask("strictly", LEADER, describe(&[], true)).await;
    for (label, match_type) in [("default client", 1i8), ("any client", 2)] {
        probe
            .ask(
                label,
                LEADER,
                describe(&[message!(ComponentData { entity_type: "client-id", match_type, _match: NULL })], true),
            )
            .await;
    }
    probe.ask("remove", LEADER, alter(&user, RATE, 0.0, true)).await;
    probe.ask("remove the other", LEADER, alter(&with_client, RATE, 0.0, true)).await;
    Ok(())
}
