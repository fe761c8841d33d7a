//! Finding the coordinator of a group or of a transactional id.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::messages::FindCoordinatorRequest;
use kafka_protocol::protocol::{Request, StrBytes};
use ringwake_runtime::net::Address;

use super::ClientError;
use super::cluster::Cluster;
use crate::Refusal;
use crate::codec::text;

const SEARCH_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const BATCHED_SEARCH_FROM: i16 = 4;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Group = 0,
    Transaction = 1,
}

pub struct Coordinator {
    pub(super) cluster: Rc<Cluster>,
    kind: Kind,
    key: StrBytes,
    address: RefCell<Option<Address>>,
}

impl Coordinator {
    /// It makes connections of its own.
    pub(super) fn new(cluster: &Cluster, kind: Kind, key: &str) -> Self {
        Self { cluster: cluster.fork(), kind, key: text(key), address: None.into() }
    }

    pub fn of_transaction(cluster: &Cluster, transactional_id: &str) -> Self {
        Self::new(cluster, Kind::Transaction, transactional_id)
    }

    async fn find(&self) -> Result<Address, ClientError> {
        let search = |version| {
            let search = FindCoordinatorRequest::default().with_key_type(self.kind as i8);
            match version {
                BATCHED_SEARCH_FROM.. => search.with_coordinator_keys(vec![self.key.clone()]),
                _ => search.with_key(self.key.clone()),
            }
        };
        let answer = self.cluster.ask_any(SEARCH_TIMEOUT, search).await?;
        let (code, host, port) = match answer.coordinators.first() {
            Some(found) => (found.error_code, &found.host, found.port),
            None => (answer.error_code, &answer.host, answer.port),
        };
        self.check(code)?;
        Ok(Address::new(host.as_str(), port as u16))
    }

    /// Pass the answer's error code to [`Coordinator::check`].
    pub async fn ask<R: Request + Clone>(&self, request: &R) -> Result<R::Response, ClientError> {
        self.ask_within(REQUEST_TIMEOUT, request).await
    }

    pub async fn ask_within<R: Request + Clone>(
        &self,
        limit: Duration,
        request: &R,
    ) -> Result<R::Response, ClientError> {
        self.ask_up_to(i16::MAX, limit, request).await
    }

    pub(super) async fn ask_up_to<R: Request + Clone>(
        &self,
        max_version: i16,
        limit: Duration,
        request: &R,
    ) -> Result<R::Response, ClientError> {
        let known = self.address.borrow().clone();
        let address = match known {
            Some(address) => address,
            None => self.find().await?,
        };
        self.address.replace(Some(address.clone()));
        let answer = self.cluster.ask_up_to(address, max_version, limit, |_| request.clone()).await;
        Ok(answer.inspect_err(|_| self.look_again())?)
    }

    /// After an error that may pass, the coordinator is looked for again.
    pub fn check(&self, code: i16) -> Result<(), Refusal> {
        let subject = || match self.kind {
            Kind::Group => format!("group {:?}", self.key.as_str()),
            Kind::Transaction => format!("transactional id {:?}", self.key.as_str()),
        };
        Refusal::check(code, subject).inspect_err(|refusal| {
            if refusal.kind().is_retriable() {
                self.look_again();
            }
        })
    }

    fn look_again(&self) {
        self.address.take();
        self.cluster.ask_another();
    }
}
