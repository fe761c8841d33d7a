//! A Kafka client's properties file: where the brokers are, and how to connect over TLS and SASL.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use regex::Regex;
use ringwake_controller::settings::list_items;
use ringwake_runtime::net::Address;
use ringwake_runtime::tls::Tls;
use ringwake_server::config::{Properties, Protocol, tls_spec};
use ringwake_wire::client::Security;
use ringwake_wire::sasl::Login;

#[derive(Clone, clap::Args)]
pub struct ClientFile {
    /// A Kafka client's properties file, for TLS and SASL
    #[arg(long, global = true, value_name = "FILE", env = "RINGWAKE_COMMAND_CONFIG")]
    command_config: Option<PathBuf>,
}

#[derive(Clone, Default)]
pub struct Client {
    pub bootstrap: Vec<Address>,
    pub security: Security,
}

impl ClientFile {
    /// Brokers that are `named` on the command line come before the file's.
    pub fn read(&self, named: &[Address]) -> anyhow::Result<Client> {
        let of_file = |path: &PathBuf| read(path).with_context(|| format!("cannot use {}", path.display()));
        let client = self.command_config.as_ref().map(of_file).transpose()?.unwrap_or_default();
        Ok(if named.is_empty() { client } else { Client { bootstrap: named.into(), ..client } })
    }
}

/// Settings of producers and consumers are passed over.
fn read(path: &Path) -> anyhow::Result<Client> {
    let mut given = Properties::parse(&std::fs::read(path)?)?;
    let servers = given.peek("bootstrap.servers").unwrap_or_default();
    let bootstrap = list_items(&servers).map(str::parse).collect::<Result<_, _>>().map_err(anyhow::Error::msg)?;
    let protocol =
        given.peek("security.protocol").map(|name| name.parse::<Protocol>()).transpose().map_err(anyhow::Error::msg)?;
    let login = login(&mut given)?;
    let spec = tls_spec(|key| given.peek(key))?;
    let is_meant_to_be_secure = login.is_some() || spec.trusted.is_some() || !spec.identity.is_empty();
    ensure!(protocol.is_some() || !is_meant_to_be_secure, "it has settings for TLS or SASL, and no security.protocol");
    let Protocol { has_tls, has_sasl } = protocol.unwrap_or_default();
    let login = has_sasl
        .then(|| login.context("SASL needs sasl.jaas.config, or sasl.username and sasl.password"))
        .transpose()?;
    Ok(Client { bootstrap, security: Security { tls: has_tls.then(|| Tls::new(spec)).transpose()?, login } })
}

fn login(given: &mut Properties) -> anyhow::Result<Option<Login>> {
    let jaas = given.peek("sasl.jaas.config").unwrap_or_default();
    let mut option = |name: &str| jaas_option(&jaas, name).or(given.peek(&format!("sasl.{name}")));
    let Some((user, password)) = option("username").zip(option("password")) else { return Ok(None) };
    let mechanism = given.peek("sasl.mechanism").or(given.peek("sasl.mechanisms")).and_then(|name| name.parse().ok());
    let mechanism = mechanism.context("sasl.mechanism must be PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")?;
    Ok(Some(Login { mechanism, user, password: password.into() }))
}

/// From `Module required name="value" other=value;`.
fn jaas_option(jaas: &str, name: &str) -> Option<String> {
    let pattern = |text| Regex::new(text).expect("it is well formed");
    let options = pattern(r#"(\w+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;]+))"#);
    let (_, [_, value]) =
        options.captures_iter(jaas).map(|found| found.extract()).find(|(_, [key, _])| *key == name)?;
    Some(pattern(r"\\(.)").replace_all(value, "$1").into())
}

#[test]
fn jaas_options_are_read_however_they_are_quoted() {
    let read = |jaas| ["username", "password"].map(|name| jaas_option(jaas, name).unwrap());
    assert_eq!(
        read(r#"a.Module required password = "username=x \"y\";" username='b\\c';"#),
        [r"b\c", r#"username=x "y";"#]
    );
    assert_eq!(read("Module required username=u password=p;"), ["u", "p"]);
}
