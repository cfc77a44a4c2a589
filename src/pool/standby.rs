//! Finding out whether a pool that has only seen read-only sessions could now get a writable one.
//!
//! An open session cannot tell: the role's settings may have changed since its login, or the address
//! may lead to another server. Only a new connection can, and the driver takes note as it opens.

use super::shared::Shared;
use crate::driver::Driver;
use crate::shield::bounded;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;

/// A pool that is meant for a standby must not log in for every write that is sent to it by mistake.
const INTERVAL: Duration = Duration::from_secs(1);
const BURST: u32 = 3;

pub(crate) async fn look_again<D: Driver>(shared: &Arc<Shared<D>>) {
    let now = shared.clock.now();
    {
        let mut used_until = shared.standby_checks.lock();
        let next = now.max(*used_until) + INTERVAL;
        if next > now + INTERVAL * BURST {
            return;
        }
        *used_until = next;
    }
    let ((done, is_done), pool) = (oneshot::channel::<()>(), shared.clone());
    shared.executor.spawn(async move {
        let opened = bounded(pool.config.connect_timeout, pool.driver.connect()).await;
        if let Some(Ok(connection)) = opened {
            bounded(pool.config.cleanup_timeout, pool.driver.close(connection)).await;
        }
        drop(done);
    });
    shared.executor.timeout(shared.config.ping_timeout, is_done).await;
}
