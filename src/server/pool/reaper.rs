//! The keeper's round of the leases: what has been held too long, or by a task that has finished.
//!
//! It runs on the keeper's tick, at least twice a second while anything is lent, and never on a
//! checkout.
//!
//! | What happened | What the pool does |
//! |---|---|
//! | A scope ended, and handles live on | Revokes them, reuses the connection and reports it |
//! | A scope ended while a guard or a stream was out | Reports it, waits `guard_grace`, then cuts the connection |
//! | A task from `spawn` or `watch` finished, and its scope or handle lives on | The same two |
//! | An unscoped handle lies unused while others wait | After `unused_timeout`, revokes a plain session and reports any other |
//! | A waiter leaves its grant unclaimed | Takes it back after 0.6 s |
//! | A connection is held for long | Reports it once, and revokes it only at `max_hold` |

use super::{Phase, ServerPool, Stamp, Who, tasks};
use crate::base::{Config, Report, ReportKind, TICK, Time};
use crate::contract::Driver;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// What the reaper remembers of a lease from one round to the next.
#[derive(Default)]
pub(super) struct Notes {
    /// The lease's progress while nobody used it, and when that was first seen.
    unused: Option<(u64, Time)>,
    reported: Vec<ReportKind>,
}

pub(super) fn patrol<D: Driver>(pool: &Arc<ServerPool<D>>, all_notes: &mut HashMap<Stamp, Notes>) {
    let (leases, now, others_wait) = pool.update(|state| {
        let held = state.slots.lent(Phase::Ready);
        let held = held.filter(|(.., slot)| slot.cut_at == Time::NEVER && slot.since < state.now);
        let held = held.filter_map(|(stamp, who, it)| {
            Some((stamp, who, it.since, it.label().cloned(), it.lease.clone()?))
        });
        (Vec::from_iter(held), state.now, state.waiters.len() > 0 || state.others_wait_for_room())
    });
    let mut earlier = std::mem::take(all_notes);
    for (stamp, who, since, label, lease) in leases {
        if others_wait && lease.probe(true) {
            pool.update(|state| state.overslept(who.runner()));
        }
        let mut notes = earlier.remove(&stamp).unwrap_or_default();
        let rest = lease.rest();
        let same = notes.unused.filter(|(seen, _)| rest.is_some_and(|(it, _)| it == *seen));
        notes.unused = same.or(rest.map(|(progress, _)| (progress, now)));
        let unused = notes.unused.zip(rest).filter(|_| others_wait);
        let unused = unused.map(|((_, since), (_, is_plain))| (now.since(since), is_plain));
        if let Some((kind, revoked)) = judge(&pool.config, who, now.since(since), unused) {
            let is_told = !revoked && notes.reported.contains(&kind);
            let described = (!is_told).then(|| pool.describe(stamp)).flatten();
            let is_news = if revoked {
                lease.revoke(
                    stamp,
                    kind,
                    rest.filter(|_| kind == ReportKind::Unused).map(|it| it.0),
                )
            } else {
                !is_told
            };
            if is_news {
                notes.reported.push(kind);
                let holder = described.unwrap_or_else(|| who.holder(since, label.as_ref(), now));
                pool.events.report(&Report { kind, holder, taken_at: None, revoked });
            }
        }
        all_notes.insert(stamp, notes);
    }
}

/// What to report of a lease, and whether to revoke it. `unused` is for how long it has lain so,
/// and whether its session is plain, if others wait.
fn judge(
    config: &Config,
    who: Who,
    held_for: Duration,
    unused: Option<(Duration, bool)>,
) -> Option<(ReportKind, bool)> {
    let reached = |time: Duration, limit: Option<Duration>| limit.is_some_and(|it| time >= it);
    if who.task.is_some_and(tasks::has_finished) {
        return Some((ReportKind::TaskFinished, true));
    }
    // A lease's start may be recorded a tick early, and nobody is revoked early.
    if reached(held_for.saturating_sub(TICK), config.max_hold) {
        return Some((ReportKind::LongHold, true));
    }
    match unused {
        // A session that is not plain may hold a leader's lock, which is meant to lie unused.
        Some((time, is_plain)) if !who.is_scoped() && reached(time, config.unused_timeout) => {
            Some((ReportKind::Unused, is_plain || config.revoke_unused_sessions))
        }
        _ => reached(held_for, config.report_hold_after).then_some((ReportKind::LongHold, false)),
    }
}
