//! Kafka's `ssl.` settings, which brokers and clients share.

use ringwake_controller::settings::list_items;
use ringwake_runtime::tls::{ClientCertificates, Pem, Spec};

use super::properties::{ConfigError, invalid};

/// `value` gives a setting as it was written. librdkafka's names are understood too.
pub fn tls_spec(mut value: impl FnMut(&str) -> Option<String>) -> Result<Spec, ConfigError> {
    let ignores_host_name = value("ssl.endpoint.identification.algorithm")
        .is_some_and(|name| name.is_empty() || name.eq_ignore_ascii_case("none"));
    let mut value = |key: &str| value(key).filter(|value| !value.is_empty());
    for key in ["ssl.keystore.type", "ssl.truststore.type"] {
        if let Some(other) = value(key).filter(|kind| !kind.eq_ignore_ascii_case("PEM")) {
            return Err(invalid(
                key,
                format!("only PEM is supported, and not {other}; docs/security.md says how to convert"),
            ));
        }
    }
    let mut sources = |keys: &[&str]| {
        let source = |key: &&str| {
            value(key)
                .map(|given| if key.ends_with(".location") { Pem::File(given.into()) } else { Pem::Text(given.into()) })
        };
        Vec::from_iter(keys.iter().filter_map(source))
    };
    let identity = sources(&[
        "ssl.keystore.location",
        "ssl.keystore.key",
        "ssl.keystore.certificate.chain",
        "ssl.key.location",
        "ssl.certificate.location",
    ]);
    let trusted =
        sources(&["ssl.truststore.location", "ssl.truststore.certificates", "ssl.ca.location"]).into_iter().next();
    let client_certificates = match value("ssl.client.auth").map(|given| given.to_lowercase()).as_deref() {
        None | Some("none") => ClientCertificates::None,
        Some("requested") => ClientCertificates::Requested,
        Some("required") => ClientCertificates::Required,
        Some(other) => {
            return Err(invalid("ssl.client.auth", format!("{other:?} is not one of none, requested, required")));
        }
    };
    let mut list = |key| Vec::from_iter(list_items(&value(key).unwrap_or_default()).map(String::from));
    Ok(Spec {
        identity,
        trusted,
        client_certificates,
        ignores_host_name,
        versions: list("ssl.enabled.protocols"),
        cipher_suites: list("ssl.cipher.suites"),
    })
}
