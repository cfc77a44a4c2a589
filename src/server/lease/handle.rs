//! The start and the end of a lease.

use super::{Ending, Lease, Purpose, State};
use crate::base::{Report, ReportKind, Site};
use crate::contract::Driver;
use crate::rt::{AtomicBool, AtomicU32, Mutex};
use crate::server::{Link, Remembered, ServerPool};
use std::any::Any;
use std::sync::Arc;
use tokio::task;

/// What a `Conn` points to. Only those and their scope do, so its count shows whether any is left.
/// The reaper, turns and wakers point to the lease.
pub(crate) struct Handle<D: Driver> {
    pub(crate) lease: Arc<Lease<D>>,
}

/// A handle of any pool, as a scope keeps it.
pub(crate) trait AnyHandle: Any + Send + Sync {
    /// Ends the lease with its scope. `last_taken` is where the latest `Conn` was taken.
    fn end(self: Arc<Self>, last_taken: Option<Site>);
    /// The owner is now polled by another task.
    fn moved_to(&self, task: Option<task::Id>);
    /// Its scope is being lent.
    fn note_loan(&self);
    /// Its scope is being cancelled.
    fn note_giving_up(&self);
    /// Whether it leads to this lease.
    fn is_of(&self, lease: &dyn Any) -> bool;
    /// A way to report on its holder later, when the lease may have ended.
    fn reporter(&self) -> Option<Reporter>;
}

/// Takes what was found, and the line that it concerns.
pub(crate) type Reporter = Box<dyn FnOnce(ReportKind, Site) + Send + Sync>;

impl<D: Driver> Handle<D> {
    /// Makes a lease of a connection that has been checked out.
    #[inline(always)]
    pub(crate) fn open(pool: &Arc<ServerPool<D>>, mut link: Box<Link<D>>) -> Arc<Self> {
        let handle = link.spare.take().unwrap_or_else(|| Self::new(pool, &link));
        handle.lease.state.lock().open(link);
        handle
    }

    fn new(pool: &Arc<ServerPool<D>>, link: &Link<D>) -> Arc<Self> {
        let lease = Arc::new(Lease {
            pool: pool.clone(),
            state: Mutex::new(State::new()),
            polled_on: AtomicU32::new(0),
            is_abandoned: AtomicBool::new(false),
            is_interrupted: AtomicBool::new(false),
        });
        pool.attach(link.stamp, &lease);
        Arc::new(Self { lease })
    }

    pub(crate) fn downcast(handle: Arc<dyn AnyHandle>) -> Option<Arc<Self>> {
        (handle as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    pub(crate) fn is(&self, other: &Arc<dyn AnyHandle>) -> bool {
        std::ptr::addr_eq(self, Arc::as_ptr(other))
    }

    /// Gives the connection back now, unless someone has the turn or waits for it.
    pub(crate) fn release(&self) -> bool {
        let ended = self.lease.update(|state| {
            let is_free = state.holder.is_none_or(|hold| hold.purpose == Purpose::Cleanup);
            (state.ending.is_some() || (is_free && state.is_quiet()))
                .then(|| state.end(Ending::Released))
        });
        ended.map(|ended| ended.map(|ended| self.lease.wind_up(ended))).is_some()
    }

    /// Ends the lease with its owner, and reports any leak. `leaked` says that a handle lives on,
    /// and where the latest was taken. If none does, the next owner may reuse the lease.
    fn end_fully(&self, leaked: Option<Option<Site>>) {
        let lease = &self.lease;
        let Some(mut ended) = lease.update(|state| state.end(Ending::ScopeEnded)) else { return };
        let leak = match ended.holder {
            Some(hold) if matches!(hold.purpose, Purpose::Lock | Purpose::Stream) => {
                Some((ReportKind::GuardLeaked, Some(hold.site)))
            }
            Some(hold) if hold.purpose == Purpose::Loan => None,
            None if ended.link.is_none() => None,
            _ => leaked.map(|taken_at| (ReportKind::HandleLeaked, taken_at)),
        };
        let report = leak.and_then(|(kind, taken_at)| {
            let (_, holder) = lease.pool.borrower(ended.stamp)?;
            Some(Report { kind, holder, taken_at: taken_at.map(|site| site.0), revoked: true })
        });
        if let (Some(link), None) = (&mut ended.link, leaked) {
            link.spare = Some(Arc::new(Self { lease: lease.clone() }));
        }
        lease.wind_up(ended);
        if let Some(report) = report {
            lease.pool.events.report(&report);
        }
    }
}

impl<D: Driver> AnyHandle for Handle<D> {
    fn end(self: Arc<Self>, last_taken: Option<Site>) {
        if Arc::strong_count(&self) > 1 {
            return self.end_fully(Some(last_taken));
        }
        // With no other handle left, nobody can make one. If this fails, the drop ends the lease.
        let Some(mut link) = self.lease.state.lock().end_at_once() else { return };
        // The lease's count and not the pool's, which all threads would fight over.
        let lease = self.lease.clone();
        link.spare = Some(self);
        lease.pool.recycle(link);
    }

    fn moved_to(&self, task: Option<task::Id>) {
        let mut remembered = task.map(Remembered::new);
        let stamp = self.lease.update(|state| {
            if let Some(loss) = &mut state.loss {
                loss.owner.task = task;
                std::mem::swap(&mut loss._task, &mut remembered);
            }
            state.stamp
        });
        self.lease.pool.borrower_moved(stamp, task);
    }

    fn note_loan(&self) {
        self.lease.note_loan();
    }

    fn note_giving_up(&self) {
        self.lease.note_giving_up();
    }

    fn is_of(&self, lease: &dyn Any) -> bool {
        std::ptr::addr_eq(Arc::as_ptr(&self.lease), lease)
    }

    fn reporter(&self) -> Option<Reporter> {
        let (_, holder) = self.lease.pool.borrower(self.lease.stamp())?;
        let pool = Arc::downgrade(&self.lease.pool);
        Some(Box::new(move |kind, site| {
            if let Some(pool) = pool.upgrade() {
                pool.events.report(&Report {
                    kind,
                    holder,
                    taken_at: Some(site.0),
                    revoked: false,
                });
            }
        }))
    }
}

/// An unscoped lease ends with its last handle. Any other has ended before.
impl<D: Driver> Drop for Handle<D> {
    fn drop(&mut self) {
        self.end_fully(None);
    }
}
