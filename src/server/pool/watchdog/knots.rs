//! Deadlocks that a server cannot see, since one of their waits is in this program.
//!
//! | A transaction waits for a statement | Known | It fails |
//! |---|---|---|
//! | Of an isolated scope inside it | For sure | At once, as misuse |
//! | That blocks an actor which it has asked | For sure | At once, as a conflict |
//! | On a second checkout of its scope | It may be another branch's | After `lock_timeout`, as misuse |
//! | Of a borrower, while a loan of its own is undelivered | That may be to another borrower | After `lock_timeout`, as a conflict |

use super::inquiry::Findings;
use super::messages::{self, Awaited};
use super::sight::Sight;
use crate::base::{Error, ErrorKind, Site};
use crate::contract::{Driver, Finding};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How a connection's owner waits for a statement on another.
#[derive(Clone, Copy)]
enum Wait {
    Caller,
    /// For the answer to a message that was sent at this line.
    Message(Site),
}

/// The statements to fail, one of each deadlock.
pub(super) fn find<D: Driver>(
    sights: &[Sight<D>],
    findings: Findings,
    lock_timeout: Duration,
) -> Vec<(&Sight<D>, Error)> {
    let blocked_by = |(backend, finding)| match finding {
        Finding::Blocked(blockers) => Some((backend, blockers)),
        _ => None,
    };
    let mut blockers = BTreeMap::from_iter(findings.into_iter().filter_map(blocked_by));
    let own = BTreeMap::from_iter(sights.iter().filter_map(|it| Some((it.activity.backend?, it))));
    let mut blocked =
        Vec::from_iter(own.iter().filter(|(backend, _)| blockers.contains_key(backend)));
    blocked.sort_by_key(|(_, sight)| Reverse(sight.lent.since));
    let mut waits = BTreeMap::<u64, BTreeMap<u64, Wait>>::new();
    for (backend, holder) in own.iter().filter(|_| !blocked.is_empty()) {
        let awaited = messages::awaited_by(holder.lent.who.origin);
        let edges = blocked
            .iter()
            .filter(|(other, _)| *other != backend)
            .filter_map(|(other, it)| Some((**other, wait(holder, &awaited, it, lock_timeout)?)));
        waits.insert(*backend, edges.collect());
    }
    let mut knots = Vec::new();
    for (backend, victim) in blocked {
        let mut seen = BTreeSet::from([*backend]);
        let mut next = blockers.get(backend).cloned().unwrap_or_default();
        while let Some(other) = next.pop() {
            let edges = waits.get(&other);
            if let Some((wait, holder)) = edges.and_then(|it| it.get(backend)).zip(own.get(&other))
            {
                knots.push((*victim, error(victim, holder, *wait)));
                blockers.remove(backend);
                break;
            } else if seen.insert(other) {
                next.extend(blockers.get(&other).into_iter().flatten());
                next.extend(edges.into_iter().flat_map(BTreeMap::keys));
            }
        }
    }
    knots
}

/// How the owner of `holder` waits for the statement on `blocked`, if it does.
fn wait<D: Driver>(
    holder: &Sight<D>,
    awaited: &[Awaited],
    blocked: &Sight<D>,
    lock_timeout: Duration,
) -> Option<Wait> {
    let callers = &blocked.glance.callers;
    let mut frames = callers.frames.iter().filter_map(|frame| frame.handle().ok());
    if frames.any(|handle| handle.is_of(&*holder.lease)) {
        return Some(Wait::Caller);
    }
    let has_lasted =
        !holder.watch.is_working && holder.still_for().min(blocked.still_for()) >= lock_timeout;
    let (owner, runner) = (blocked.lent.who, blocked.glance.holder.and_then(|hold| hold.task));
    let is_under = |scope| owner.origin == scope || callers.scopes.contains(&scope);
    if has_lasted
        && holder.glance.is_held_by_hand()
        && holder.lent.who.is_scoped()
        && is_under(holder.lent.who.origin)
    {
        return Some(Wait::Caller);
    }
    let is_behind = |message: &&Awaited| match message.actor {
        Some(actor) => {
            let is_actors = actor.task.is_some() && [owner.task, runner].contains(&actor.task);
            (is_actors || actor.serving.is_some_and(is_under)) && (message.is_sure || has_lasted)
        }
        None => has_lasted && runner.is_some() && runner != owner.task,
    };
    awaited.iter().find(is_behind).map(|message| Wait::Message(message.site))
}

fn error<D: Driver>(victim: &Sight<D>, holder: &Sight<D>, wait: Wait) -> Error {
    let here = victim.glance.holder.map_or(victim.lent.who.site, |hold| hold.site);
    let there = holder.glance.kept_at().unwrap_or(holder.lent.who.site);
    let (kind, why) = match wait {
        Wait::Caller => (
            ErrorKind::Misuse,
            "is its own caller. Run it in that transaction, or after it".to_owned(),
        ),
        Wait::Message(site) => (
            ErrorKind::Conflict,
            format!(
                "waits for the message sent at {site}, and that is behind this statement in an actor's mailbox"
            ),
        ),
    };
    let words = format!(
        "deadlock: the statement at {here} was stopped, because it waits for a lock of the transaction at {there}, which {why}"
    );
    Error::new(kind, words)
}
