//! One pool's effect on another: having it act, and giving up a connect for it.

use crate::base::TICK;
use crate::contract::Driver;
use crate::rt;
use crate::server::pool::{ServerPool, State};
use scopeguard::defer;
use std::cell::Cell;
use std::future::pending;
use std::sync::Weak;
use std::time::Duration;

/// The least time that a connect gets, however short `checkout_timeout` is.
const SHORTEST_CONNECT: Duration = Duration::from_secs(1);
/// A line for room that has not moved for this many ticks stands still.
const STILL_TICKS: u32 = 5;

type Nudge = Box<dyn FnOnce()>;

rt::local! {
    /// While this thread nudges: the nudges that follow from that. Nested, a long line of pools
    /// would overflow the stack.
    static FOLLOWING: Cell<Option<Vec<Nudge>>> = const { Cell::new(None) };
}

impl<D: Driver> ServerPool<D> {
    /// Has a pool do what the quota has for it, and then each that this leaves something to.
    pub(in crate::server::pool) fn nudge(pool: Weak<Self>) {
        let replace = |next| FOLLOWING.try_with(|it| it.replace(next)).ok().flatten();
        let nudge = move || {
            if let Some(pool) = pool.upgrade() {
                pool.update(State::nudged);
            }
        };
        if let Some(mut following) = replace(Some(Vec::new())) {
            following.push(Box::new(nudge));
            return drop(replace(Some(following)));
        }
        defer!(drop(replace(None)));
        nudge();
        while let Some(following) = replace(Some(Vec::new())).filter(|it| !it.is_empty()) {
            for nudge in following {
                nudge();
            }
        }
    }

    /// Resolves if a connect has had its place in a group for long, while the line for room stands
    /// still. Half of `checkout_timeout` leaves the first in that line time to be served.
    pub(in crate::server::pool) async fn crowded_out(&self) {
        if self.group.is_none() {
            return pending().await;
        }
        let allowed = (self.config.checkout_timeout / 2).max(SHORTEST_CONNECT);
        self.executor.sleep(allowed - TICK * STILL_TICKS).await;
        let mut first = self.lock().first_rival();
        let mut still = 0;
        while still < STILL_TICKS {
            self.executor.sleep(TICK).await;
            let before = std::mem::replace(&mut first, self.lock().first_rival());
            still = if first.is_some() && first == before { still + 1 } else { 0 };
        }
    }
}
