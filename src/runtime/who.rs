//! The identity of a borrower, cheap enough to record on every checkout.

use crate::machine::time::Time;
use crate::report::{Holder, Site};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use tokio::task;

thread_local! {
    static LAST_SCOPE: Cell<Origin> = const { Cell::new(Origin { thread: 0, scope: 0 }) };
}

/// A thread and, unless it is zero, the number of a scope that began there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(crate) thread: u32,
    scope: u32,
}

impl Origin {
    #[inline]
    pub(crate) fn unscoped() -> Self {
        static THREADS: AtomicU32 = AtomicU32::new(1);
        let mut last = LAST_SCOPE.get();
        if last.thread == 0 {
            last.thread = THREADS.fetch_add(1, Ordering::Relaxed);
            LAST_SCOPE.set(last);
        }
        Self { scope: 0, ..last }
    }

    #[inline]
    pub(crate) fn new_scope() -> Self {
        let next =
            Self { scope: LAST_SCOPE.get().scope.wrapping_add(1).max(1), ..Self::unscoped() };
        LAST_SCOPE.set(next);
        next
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Who {
    pub(crate) site: Site,
    pub(crate) task: Option<task::Id>,
    pub(crate) origin: Origin,
}

/// Whoever must move on before a connection comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Party {
    Scope(Origin),
    Task(task::Id),
    Thread(u32),
}

impl Who {
    pub(crate) fn unscoped(site: Site) -> Self {
        Self { site, task: task::try_id(), origin: Origin::unscoped() }
    }

    pub(crate) fn is_scoped(&self) -> bool {
        self.origin.scope != 0
    }

    pub(crate) fn party(&self) -> Party {
        if self.is_scoped() { Party::Scope(self.origin) } else { self.runner() }
    }

    /// The task, or the thread where there is none.
    pub(crate) fn runner(&self) -> Party {
        self.task.map_or(Party::Thread(self.origin.thread), Party::Task)
    }

    pub(crate) fn holder(&self, since: Time, now: Time) -> Holder {
        Holder { site: self.site, task: self.task, age: now.since(since), scoped: self.is_scoped() }
    }
}
