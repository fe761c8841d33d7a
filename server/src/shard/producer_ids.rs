//! Each shard draws blocks of producer ids from the controller, so none is reused.

use std::time::Duration;

use ringwake_controller::protocol::AllocateProducerIds;
use ringwake_runtime::timeout;
use ringwake_wire::ProducerId;

use super::Shard;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);

impl Shard {
    /// Ids from before a topic's deletion get laxer checks on newer topics, so they are given up when possible.
    pub async fn stock_producer_ids(&self) {
        let is_stale = self.producer_ids.borrow().start < self.image().producer_id_at_last_deletion;
        if (is_stale || self.producer_ids.borrow().is_empty())
            && let Some(block) =
                timeout(ATTEMPT_TIMEOUT * 2, self.controller.ask(&AllocateProducerIds, ATTEMPT_TIMEOUT)).await
        {
            self.producer_ids.replace(block);
        }
    }

    pub fn take_producer_id(&self) -> Option<ProducerId> {
        let mut ids = self.producer_ids.borrow_mut();
        let id = Some(ids.start).filter(|_| !ids.is_empty())?;
        ids.start.0 += 1;
        Some(id)
    }
}
