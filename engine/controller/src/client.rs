//! Finds the active controller among the voters and puts requests to it.

use std::cell::{Cell, RefCell};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringwake_runtime::net::Address;
use ringwake_runtime::{now, sleep};

use crate::Trust;
use crate::peer::Channel;
use crate::protocol::{Ask, Question, Redirect, Status};

const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// The pause once no controller has been found for a while.
const LONG_RETRY_PAUSE: Duration = Duration::from_millis(100);
const QUICK_RETRIES: u32 = 100;
/// A voter that did not answer is passed over for this long, whatever the others say of it.
const SHUNNED_FOR: Duration = Duration::from_millis(1500);
const IDLE_CHANNELS: usize = 2;
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct ControllerClient {
    voters: Vec<Address>,
    trust: Arc<Trust>,
    target: RefCell<Address>,
    next_voter: Cell<usize>,
    shunned: RefCell<Option<(Address, Instant)>>,
    failures: Cell<u32>,
    idle: RefCell<Vec<Channel>>,
}

impl ControllerClient {
    pub fn new(voters: Vec<Address>, trust: &Arc<Trust>) -> Self {
        let (target, (shunned, failures, idle)) = (RefCell::new(voters[0].clone()), Default::default());
        Self { voters, trust: trust.clone(), target, next_voter: Cell::new(1), shunned, failures, idle }
    }

    /// Asks the node most likely to be the controller. After a failure the next call tries another.
    pub async fn try_ask<R: Ask>(&self, request: &R, limit: Duration) -> Option<R::Answer> {
        let target = self.target.borrow().clone();
        self.idle.borrow_mut().retain(|channel| channel.address == target);
        let mut channel = self.idle.borrow_mut().pop().unwrap_or_else(|| Channel::new(target.clone(), &self.trust));
        let hint = match channel.call(limit, &Question::Controller(request.clone().into())).await {
            Ok(Ok(answer)) => {
                let mut idle = self.idle.borrow_mut();
                idle.truncate(IDLE_CHANNELS - 1);
                idle.push(channel);
                self.failures.set(0);
                return Some(answer);
            }
            Ok(Err(Redirect(hint))) => hint,
            Err(error) => {
                if error.kind() == ErrorKind::TimedOut {
                    self.shunned.replace(Some((target.clone(), now() + SHUNNED_FOR)));
                }
                None
            }
        };
        if *self.target.borrow() == target {
            self.retarget(hint);
        }
        self.failures.update(|failures| failures.saturating_add(1));
        sleep(if self.failures.get() < QUICK_RETRIES { RETRY_PAUSE } else { LONG_RETRY_PAUSE }).await;
        None
    }

    /// Asks until a controller answers, giving each try `limit`.
    pub async fn ask<R: Ask>(&self, request: &R, limit: Duration) -> R::Answer {
        loop {
            if let Some(answer) = self.try_ask(request, limit).await {
                return answer;
            }
        }
    }

    fn retarget(&self, hint: Option<Address>) {
        let shunned = self.shunned.borrow().clone().filter(|(_, until)| now() < *until).map(|(address, _)| address);
        let next_voter =
            |_| self.voters[self.next_voter.replace(self.next_voter.get() + 1) % self.voters.len()].clone();
        let mut candidates = hint.into_iter().chain((0..self.voters.len()).map(next_voter));
        if let Some(target) = candidates.find(|candidate| Some(candidate) != shunned.as_ref()) {
            self.target.replace(target);
        }
    }
}

pub(crate) enum Probe {
    Answered(Status),
    /// Nothing listens there, so the process is gone.
    Refused,
    Silent,
}

pub(crate) async fn probe(address: &Address, trust: &Arc<Trust>) -> Probe {
    // A dying process may still accept a connection, only to break it.
    for _ in 0..5 {
        match Channel::new(address.clone(), trust).call(PROBE_TIMEOUT, &Question::Status).await {
            Ok(status) => return Probe::Answered(status),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Probe::Refused,
            Err(error) if error.kind() == ErrorKind::TimedOut => break,
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
    Probe::Silent
}
