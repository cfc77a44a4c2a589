//! The identity of a borrower, cheap enough to record on every checkout.

use super::Label;
use crate::base::{Holder, Site, Time};
use crate::rt;
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use tokio::task;

rt::local! {
    static LAST_SCOPE: Cell<Origin> = const { Cell::new(Origin(0)) };
}

/// A thread's number in the low half. The high half numbers a scope that began there, or is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Origin(u64);

impl Origin {
    const ONE_SCOPE: u64 = 1 << 32;

    #[inline]
    pub(crate) fn unscoped() -> Self {
        Self(Self::last().thread().into())
    }

    #[inline]
    pub(crate) fn new_scope() -> Self {
        let last = Self::last();
        let next = last.0.checked_add(Self::ONE_SCOPE);
        let next = Self(next.unwrap_or(u64::from(last.thread()) + Self::ONE_SCOPE));
        LAST_SCOPE.with(|last| last.set(next));
        next
    }

    /// Never zero.
    pub(crate) fn thread(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    fn last() -> Self {
        static THREADS: AtomicU32 = AtomicU32::new(1);
        LAST_SCOPE.with(|last| {
            if last.get().0 == 0 {
                last.set(Self(THREADS.fetch_add(1, Ordering::Relaxed).into()));
            }
            last.get()
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Who {
    pub(crate) site: Site,
    pub(crate) task: Option<task::Id>,
    pub(crate) origin: Origin,
}

/// A checkout, as its caller asks for it.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) who: Who,
    pub(crate) priority: Priority,
}

impl Request {
    /// The same for a caller that holds `held` of the pool's connections already.
    #[inline]
    pub(crate) fn holding(self, held: Priority) -> Self {
        Self { priority: self.priority.max(held), ..self }
    }
}

/// Which checkouts go first: urgent ones, and then those whose callers hold the most connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Priority(u8);

impl Priority {
    pub(crate) const ORDINARY: Self = Self(0);
    pub(crate) const URGENT: Self = Self(u8::MAX);

    #[inline]
    pub(crate) fn new(is_urgent: bool) -> Self {
        if is_urgent { Self::URGENT } else { Self::ORDINARY }
    }

    pub(super) fn of_holder(held: usize) -> Self {
        Self(held.min(usize::from(u8::MAX - 1)) as u8)
    }

    #[inline]
    pub(crate) fn is_ordinary(self) -> bool {
        self == Self::ORDINARY
    }

    /// How many connections the caller of a second checkout holds.
    pub(super) fn held(self) -> Option<usize> {
        (!self.is_ordinary() && self != Self::URGENT).then_some(self.0.into())
    }
}

/// Whoever must move on before a connection comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Party {
    Scope(Origin),
    Task(task::Id),
    Thread(u32),
}

impl Who {
    pub(crate) fn unscoped(site: Site, task: Option<task::Id>) -> Self {
        Self { site, task, origin: Origin::unscoped() }
    }

    pub(super) fn is_scoped(&self) -> bool {
        self.origin.0 >= Origin::ONE_SCOPE
    }

    pub(super) fn owner(&self) -> Party {
        if self.is_scoped() { Party::Scope(self.origin) } else { self.runner() }
    }

    /// The task, or the thread if it is in none.
    #[inline]
    pub(super) fn runner(&self) -> Party {
        self.task.map_or(Party::Thread(self.origin.thread()), Party::Task)
    }

    pub(super) fn holder(&self, since: Time, label: Option<&Label>, now: Time) -> Holder {
        let site = self.site.0;
        let age = now.since(since);
        let scoped = self.is_scoped();
        let hides_site = label.is_some_and(|label| label.replaces_site);
        Holder {
            site,
            label: label.map(Label::text),
            task: self.task,
            age,
            scoped,
            state: None,
            backend: None,
            statement: None,
            hides_site,
        }
    }
}
