//! The keeper's round of the loans: gathers the facts, and acts on the machine's finding.

use super::registry;
use super::shared::Shared;
use super::who::Who;
use crate::config::Config;
use crate::driver::{Driver, Remote};
use crate::handoff::queue::Host;
use crate::machine::lending::TICK;
use crate::machine::reaper::{Facts, Finding, ReaperLimits};
use crate::machine::slots::{Stamp, State};
use crate::machine::time::Time;
use crate::report::{Report, ReportKind};
use std::collections::HashMap;
use std::sync::Arc;

/// The pool's way to a connection that is lent.
#[derive(Clone)]
pub(crate) struct Tether {
    pub(crate) lease: Arc<dyn Revocable>,
    pub(crate) remote: Option<Arc<dyn Remote>>,
}

/// A lent connection that nobody is using.
#[derive(Clone, Copy)]
pub(crate) struct Rest {
    /// Changes with each use.
    pub(crate) progress: u64,
    pub(crate) is_plain: bool,
}

pub(crate) trait Revocable: Send + Sync {
    fn rest(&self) -> Option<Rest>;
    /// Ends the loan if it is still the same one and, given a `rest`, has not been used since.
    fn revoke(self: Arc<Self>, stamp: Stamp, why: ReportKind, rest: Option<Rest>) -> bool;
}

struct Notes {
    progress: u64,
    unused_since: Time,
    reported: Vec<ReportKind>,
}

pub(super) struct Reaper {
    limits: ReaperLimits,
    notes: HashMap<Stamp, Notes>,
}

impl Reaper {
    pub(super) fn new(config: &Config) -> Self {
        let limits = ReaperLimits {
            unused_timeout: config.unused_timeout,
            revoke_unused_sessions: config.revoke_unused_sessions,
            report_hold_after: config.report_hold_after,
            // A loan's start may be recorded a tick early, and nobody is revoked early.
            max_hold: config.max_hold.map(|limit| limit.saturating_add(TICK)),
        };
        Self { limits, notes: HashMap::new() }
    }

    pub(super) fn patrol<D: Driver>(&mut self, shared: &Arc<Shared<D>>) {
        let (loans, now, others_wait) = shared.apply(|machine, _| {
            let loans = machine.slots.iter().filter_map(|(stamp, slot)| match slot.state() {
                &State::Lent { who, cut_at: Time::NEVER } if slot.since < machine.now => {
                    Some((stamp, who, slot.since, slot.tether.clone()?))
                }
                _ => None,
            });
            (
                loans.collect::<Vec<(Stamp, Who, Time, Tether)>>(),
                machine.now,
                !machine.line.is_empty(),
            )
        });
        let mut earlier = std::mem::take(&mut self.notes);
        for (stamp, who, since, tether) in loans {
            let rest = tether.lease.rest();
            let mut notes = earlier.remove(&stamp).unwrap_or(Notes {
                progress: u64::MAX,
                unused_since: now,
                reported: Vec::new(),
            });
            if rest.is_none_or(|rest| rest.progress != notes.progress) {
                (notes.progress, notes.unused_since) =
                    (rest.map_or(u64::MAX, |rest| rest.progress), now);
            }
            let facts = Facts {
                held_for: now.since(since),
                unused: rest.map(|rest| (now.since(notes.unused_since), rest.is_plain)),
                scoped: who.is_scoped(),
                task_finished: who.task.is_some_and(registry::has_finished),
                others_wait,
            };
            if let Some(finding) = self.limits.judge(&facts) {
                let (kind, revoked, unless_used) = match finding {
                    Finding::TaskFinished => (ReportKind::TaskFinished, true, None),
                    Finding::Unused { revoke } => (ReportKind::Unused, revoke, rest),
                    Finding::LongHold { revoke } => (ReportKind::LongHold, revoke, None),
                };
                let is_news = if revoked {
                    tether.lease.revoke(stamp, kind, unless_used)
                } else {
                    !notes.reported.contains(&kind)
                };
                if is_news {
                    notes.reported.push(kind);
                    shared.events.report(&Report {
                        kind,
                        holder: who.holder(since, now),
                        taken_at: None,
                        revoked,
                    });
                }
            }
            self.notes.insert(stamp, notes);
        }
    }
}
