//! Noticing a statement that the server does not answer, and asking the server why.
//!
//! The keeper samples each lent connection on its round, so a statement pays nothing. One that has been
//! silent for 2 s is looked into from a side connection, and again at growing intervals.
//!
//! | The server says | Then |
//! |---|---|
//! | Twice running, that its backend is idle or gone | The network has lost it, and it is cut |
//! | That it waits for a lock of a transaction that in turn waits for it | It fails with both lines |
//! | Anything else, or nothing | It goes on |

mod inquiry;
mod knots;
mod messages;
mod sight;

#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
pub(crate) use messages::Serving;
pub(crate) use messages::Undelivered;
pub(super) use sight::Lent;

use super::{ServerPool, Stamp, State};
use crate::base::{Holder, Time};
use crate::contract::{Activity, Driver};
use scopeguard::guard;
use sight::{Mark, Sight};
use std::sync::Arc;
use std::time::Duration;

/// How long a statement is silent before the server is asked, and the least time between questions.
const SILENT_FOR: Duration = Duration::from_secs(2);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// The same for a guard that was found idle, and may be meant to lie so for hours.
const LONGEST_IDLE_INTERVAL: Duration = Duration::from_secs(60);

/// What the watchdog remembers of a checkout. It starts afresh whenever that moves.
#[derive(Clone, Copy, Default)]
pub(super) struct Watch {
    mark: Mark,
    since: Time,
    is_working: bool,
    ask_at: Time,
    found: Found,
}

/// What the server last said of a backend.
#[derive(Clone, Copy, Default, PartialEq)]
enum Found {
    #[default]
    Nothing,
    Idle,
    Blocked,
}

impl Watch {
    fn after(self, found: Found, is_owed_an_answer: bool, now: Time) -> Self {
        let longest = match found {
            Found::Idle if is_owed_an_answer => SILENT_FOR,
            Found::Idle => LONGEST_IDLE_INTERVAL,
            Found::Nothing | Found::Blocked => LONGEST_INTERVAL,
        };
        Self { found, ask_at: now + (now.since(self.since) / 4).clamp(SILENT_FOR, longest), ..self }
    }
}

pub(super) fn patrol<D: Driver>(pool: &Arc<ServerPool<D>>) {
    let lent = pool.update(|state| state.lent_connections());
    let sights = Vec::from_iter(lent.into_iter().filter_map(Lent::look));
    for sight in sights.iter().filter(|it| it.is_surely_idle_closure()) {
        sight.lease.note_idle_closure(sight.glance.turn);
    }
    let must_ask = pool.update(|state| {
        for sight in &sights {
            state.set_watch(sight.lent.stamp, sight.watch);
        }
        sights.iter().any(Sight::is_due) && !std::mem::replace(&mut state.is_inquiring, true)
    });
    if must_ask {
        let asking = guard(pool.clone(), |pool| pool.update(|state| state.is_inquiring = false));
        pool.executor.spawn_upkeep(async move { inquiry::inquire(&asking).await });
    }
}

impl<D: Driver> State<D> {
    fn set_watch(&mut self, stamp: Stamp, watch: Watch) {
        if let Some(slot) = self.slots.find(stamp) {
            // An inquiry may have noted its finding since the look.
            let known = slot.watch().filter(|it| it.mark == watch.mark && it.ask_at > watch.ask_at);
            slot.set_watch(Watch { is_working: watch.is_working, ..known.unwrap_or(watch) });
        }
    }
}

impl<D: Driver> ServerPool<D> {
    fn lent_under(self: &Arc<Self>, stamp: Stamp) -> Option<Lent<D>> {
        self.update(|state| Lent::of(stamp, state.slots.get(stamp)?, state.now))
    }

    /// A holder, with what its connection is doing.
    pub(super) fn describe(self: &Arc<Self>, stamp: Stamp) -> Option<Holder> {
        self.lent_under(stamp).map(|lent| lent.describe())
    }

    pub(crate) fn activity(self: &Arc<Self>, stamp: Stamp) -> Activity {
        self.lent_under(stamp).map(|lent| lent.activity()).unwrap_or_default()
    }
}
