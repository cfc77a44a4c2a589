//! What the reaper does about a loan that has not come back.

use std::time::Duration;

#[derive(Clone, Debug)]
pub(crate) struct ReaperLimits {
    pub(crate) unused_timeout: Option<Duration>,
    pub(crate) revoke_unused_sessions: bool,
    pub(crate) report_hold_after: Option<Duration>,
    pub(crate) max_hold: Option<Duration>,
}

/// What is known of one loan.
pub(crate) struct Facts {
    pub(crate) held_for: Duration,
    /// For how long nobody has taken a turn, and whether the session is plain. `None` while in use.
    pub(crate) unused: Option<(Duration, bool)>,
    pub(crate) scoped: bool,
    pub(crate) task_finished: bool,
    pub(crate) others_wait: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    TaskFinished,
    Unused { revoke: bool },
    LongHold { revoke: bool },
}

impl ReaperLimits {
    pub(crate) fn judge(&self, facts: &Facts) -> Option<Finding> {
        let reached =
            |time: Duration, limit: Option<Duration>| limit.is_some_and(|limit| time >= limit);
        if facts.task_finished {
            return Some(Finding::TaskFinished);
        }
        if reached(facts.held_for, self.max_hold) {
            return Some(Finding::LongHold { revoke: true });
        }
        match facts.unused {
            // A session that is not plain may hold a leader's lock, which is meant to lie unused.
            Some((time, plain))
                if !facts.scoped && facts.others_wait && reached(time, self.unused_timeout) =>
            {
                Some(Finding::Unused { revoke: plain || self.revoke_unused_sessions })
            }
            _ => reached(facts.held_for, self.report_hold_after)
                .then_some(Finding::LongHold { revoke: false }),
        }
    }
}
