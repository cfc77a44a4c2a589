//! The error that a waiter gets when its time is up.

use super::census::{borrowers, oldest_first};
use super::registry;
use super::shared::Shared;
use super::who::{Party, Who};
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::handoff::queue::Host;
use crate::machine::cycle::{Standoff, deadlocked};
use crate::report::{Holder, Line};
use crate::status::Status;
use std::fmt::Write;
use std::sync::Arc;

const HOLDERS_SHOWN: usize = 8;

/// Fails the waiters that are due, with a picture taken before any of them lets go of anything.
pub(super) fn time_out<D: Driver>(shared: &Arc<Shared<D>>) {
    let (status, lent, now) = shared.apply(|machine, _| {
        (shared.status_of(machine), borrowers(machine).collect::<Vec<_>>(), machine.now)
    });
    let is_exhausted = lent.len() >= status.max_size;
    let sole_holder = lent
        .first()
        .map(|(who, _)| who.runner())
        .filter(|first| is_exhausted && lent.iter().all(|(who, _)| who.runner() == *first));
    let holders = list(&oldest_first(lent.into_iter(), now));
    let heading = format!(
        "timed out after {:?} waiting for a connection of pool {:?}",
        shared.config.checkout_timeout, shared.config.name
    );

    let cycle = if is_exhausted { find_cycle(shared.id) } else { None };
    let busy = |reason: &str| {
        Error::new(
            ErrorKind::Busy,
            format!("{heading}: all connections are busy ({status}){reason}{holders}"),
        )
    };
    let connect_error = shared.connect_error.lock().clone();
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
        _ => busy(cycle.as_deref().unwrap_or_default()),
    };
    let own_fault = sole_holder.map(|runner| (runner, busy(SELF_EXHAUSTED)));
    let failure = |who: &Who| match &own_fault {
        Some((runner, error)) if *runner == who.runner() => error.clone(),
        _ => general.clone(),
    };
    let count = shared.apply(|machine, effects| machine.time_out(failure, effects));
    shared.events.timed_out(count);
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

/// Describes the deadlock that the pool is part of, if it is in one.
fn find_cycle(pool: u64) -> Option<String> {
    let jams: Vec<_> = registry::pools().into_iter().filter_map(registry::AnyPool::jam).collect();
    let parties = |whos: &[Who]| whos.iter().map(Who::party).collect::<Vec<Party>>();
    let standoffs: Vec<_> = jams
        .iter()
        .map(|jam| Standoff { holders: parties(&jam.holders), waiters: parties(&jam.waiters) })
        .collect();
    let stuck: Vec<_> = jams
        .iter()
        .zip(deadlocked(&standoffs))
        .filter_map(|(jam, is_stuck)| is_stuck.then_some(jam))
        .collect();
    let start = stuck.iter().find(|jam| jam.pool == pool)?;

    let mut text = ". This is a cycle, a deadlock that only a timeout ends".to_owned();
    let mut visited = Vec::new();
    let mut jam = start;
    while !visited.contains(&jam.pool) {
        visited.push(jam.pool);
        let holder = jam.holders.first()?;
        let (next, wait) = stuck.iter().find_map(|next| {
            Some((next, next.waiters.iter().find(|who| who.party() == holder.party())?))
        })?;
        let _ = write!(
            text,
            "\n  {} holds pool {:?} and waits at {} for pool {:?}",
            Line(holder.site),
            jam.name,
            Line(wait.site),
            next.name
        );
        jam = next;
    }
    Some(text)
}
