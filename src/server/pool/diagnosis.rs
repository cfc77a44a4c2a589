//! The error that a waiter gets when its time is up.

use super::cycles::AnyPool;
use super::{Party, Phase, ServerPool, Total, cycles};
use crate::base::{Config, Error, ErrorKind, Holder, Time};
use crate::contract::Driver;
use std::sync::Arc;

const HOLDERS_SHOWN: usize = 8;

/// Fails the waiters that are due, with a picture taken before any of them lets go of anything.
pub(super) fn time_out<D: Driver>(pool: &Arc<ServerPool<D>>) {
    let picture = pool.update(|state| {
        state.expired().next()?;
        // A connect that could begin only late has had no time to show anything.
        let is_late = |time: Option<Time>| {
            time.is_some_and(|it| state.now.since(it) < state.config.checkout_timeout / 2)
        };
        let waits_for_room = state.waits_for_room()
            || (state.connect_error.is_none() && is_late(state.got_room_at()));
        let limits = (state.unused_reserve(), waits_for_room, is_late(state.returned_at));
        let holders = state.holders(Phase::Ready);
        Some((pool.status_of(state), holders, state.connect_error.clone(), limits))
    });
    let Some((status, holders, connect_error, (reserved, waits_for_room, was_busy))) = picture
    else {
        return;
    };
    let holders = list(&holders);
    let Config { checkout_timeout, name, .. } = &pool.config;
    let heading =
        format!("timed out after {checkout_timeout:?} waiting for a connection of pool {name:?}");
    let error = |kind, why: String| Error::new(kind, format!("{heading}{why}{holders}"));
    let all = match reserved {
        0 => "all connections are busy".to_owned(),
        _ if pool.config.reserve == 0 => {
            format!("all connections are busy, but for {reserved} kept for second checkouts")
        }
        _ => format!("all connections are busy, but for a reserve of {reserved} for urgent work"),
    };
    let busy = |why: &str| error(ErrorKind::Busy, format!(": {all} ({status}){why}"));
    let unreachable = format!(" ({status}): the server is unreachable");
    let has_room = status.in_use + reserved < status.max_size;
    let max_total = pool.group.as_ref().map_or(0, |group| group.max_total);
    let full = format!("its group's max_total of {max_total} is in use");
    let general = match connect_error {
        _ if status.paused => error(ErrorKind::Paused, format!(": the pool is paused ({status})")),
        Some(cause) if waits_for_room => {
            let words = format!("{heading} ({status}): {full}, and its last connect failed");
            cause.leads_to(ErrorKind::Unreachable, words)
        }
        Some(cause) if has_room => {
            cause.leads_to(ErrorKind::Unreachable, format!("{heading}{unreachable}"))
        }
        _ if waits_for_room => error(ErrorKind::Busy, format!(": {full} ({status})")),
        None if has_room && !was_busy && status.connecting + status.checking > status.in_use => {
            error(ErrorKind::Unreachable, unreachable + " or slow: it has not answered yet")
        }
        _ => busy(&cycles::find(pool).unwrap_or_default()),
    };
    let own_fault = sole_holder(pool).map(|runner| (runner, busy(SELF_EXHAUSTED)));
    let count = pool.update(|state| {
        let expired: Vec<_> = state.expired().collect();
        for &key in &expired {
            let runner = state.waiters.at(key).who.runner();
            if general.kind() == ErrorKind::Busy {
                state.gave_up(*checkout_timeout, false);
            }
            let own_fault = own_fault.as_ref().filter(|(holder, _)| *holder == runner);
            state.fail(key, own_fault.map_or(&general, |(_, error)| error).clone());
        }
        expired.len()
    });
    pool.events.count(Total::Timeouts, count as u64);
}

/// The task that holds every connection, unless some are in scopes of their own that can go on.
fn sole_holder<D: Driver>(pool: &ServerPool<D>) -> Option<Party> {
    let holders = pool.all_holders()?;
    let runner = holders.first()?.runner();
    let mut scopes = holders.iter().filter(|who| who.is_scoped());
    let is_blocked = scopes.all(|who| cycles::is_waiting(who, pool.id));
    (is_blocked && holders.iter().all(|who| who.runner() == runner)).then_some(runner)
}

const SELF_EXHAUSTED: &str = ". This is a cycle: the task that waits holds every connection itself, and will deadlock unless one of its branches gives one back. Put the calls in one scope, which shares one connection";

fn list(holders: &[Holder]) -> String {
    let shown = holders.iter().take(HOLDERS_SHOWN);
    let mut text: String = shown.map(|holder| format!("\n  held by {holder}")).collect();
    if holders.len() > HOLDERS_SHOWN {
        text += &format!("\n  and {} younger holders", holders.len() - HOLDERS_SHOWN);
    }
    text
}
