//! The error that a waiter gets when its time is up.

use super::cycles::{self, AnyPool, Party};
use super::meter::Total;
use super::shared::Shared;
use super::slots::Phase;
use super::who::Runner;
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::report::Holder;
use crate::status::Status;
use std::fmt::Write;
use std::sync::Arc;

const HOLDERS_SHOWN: usize = 8;

/// Fails the waiters that are due, with a picture taken before any of them lets go of anything.
pub(super) fn time_out<D: Driver>(shared: &Arc<Shared<D>>) {
    let picture = shared.update(|state| {
        state.expired().next()?;
        Some((shared.status(state), state.holders(Phase::Ready), state.connect_error.clone()))
    });
    let Some((status, holders, connect_error)) = picture else { return };
    let holders = list(&holders);
    let heading = format!(
        "timed out after {:?} waiting for a connection of pool {:?}",
        shared.config.checkout_timeout, shared.config.name
    );

    let busy = |reason: &str| {
        Error::new(
            ErrorKind::Busy,
            format!("{heading}: all connections are busy ({status}){reason}{holders}"),
        )
    };
    let general = match (unavailability(&status, connect_error.is_some()), connect_error) {
        (ErrorKind::Paused, _) => Error::new(
            ErrorKind::Paused,
            format!("{heading}: the pool is paused ({status}){holders}"),
        ),
        (ErrorKind::Unreachable, Some(cause)) => cause.leads_to(
            ErrorKind::Unreachable,
            format!("{heading} ({status}): the server is unreachable"),
        ),
        (ErrorKind::Unreachable, None) => Error::new(
            ErrorKind::Unreachable,
            format!(
                "{heading} ({status}): the server is unreachable or slow: it has not answered yet{holders}"
            ),
        ),
        _ => busy(&cycles::find(shared).unwrap_or_default()),
    };
    let own_fault = sole_holder(shared).map(|runner| (runner, busy(SELF_EXHAUSTED)));
    let count = shared.update(|state| {
        let expired: Vec<_> = state.expired().collect();
        for &key in &expired {
            let runner = state.waiters.at(key).who.runner();
            let own_fault = own_fault.as_ref().filter(|(holder, _)| *holder == runner);
            state.fail(key, own_fault.map_or(&general, |(_, error)| error).clone());
        }
        expired.len()
    });
    shared.events.count(Total::Timeouts, count as u64);
}

/// The task that holds every connection, unless some are in scopes of their own that can go on.
fn sole_holder<D: Driver>(shared: &Shared<D>) -> Option<Runner> {
    let holders = shared.all_holders()?;
    let runner = holders.first()?.runner();
    let mut scopes = holders.iter().filter(|who| who.is_scoped());
    let is_blocked = scopes.all(|who| Party::of(who).waits_for(shared.id));
    (is_blocked && holders.iter().all(|who| who.runner() == runner)).then_some(runner)
}

const SELF_EXHAUSTED: &str = ". This is a cycle: the task that waits holds every connection itself, and will deadlock unless one of its branches gives one back. Put the calls in one scope, which shares one connection";

fn unavailability(status: &Status, connects_fail: bool) -> ErrorKind {
    let has_room = status.in_use < status.max_size;
    if status.paused {
        ErrorKind::Paused
    } else if has_room && (connects_fail || status.connecting + status.checking > status.in_use) {
        ErrorKind::Unreachable
    } else {
        ErrorKind::Busy
    }
}

fn list(holders: &[Holder]) -> String {
    let mut text = String::new();
    for holder in holders.iter().take(HOLDERS_SHOWN) {
        let _ = write!(text, "\n  held by {holder}");
    }
    if holders.len() > HOLDERS_SHOWN {
        let _ = write!(text, "\n  and {} younger holders", holders.len() - HOLDERS_SHOWN);
    }
    text
}
