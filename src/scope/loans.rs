//! Keeping a loan by hand from missing its lender's transaction in silence.
//!
//! A loan has the transactions that its lender was inside. If the lender begins one later, a borrower
//! that shares its connection waits for that to end, and fails if it never does. A borrower that would
//! get another connection waits likewise. One whose lender was in no scope is reported instead, and so
//! is a loan of a transaction that nobody uses.

use super::context::{self, Context};
use crate::base::{Error, ErrorKind, ReportKind, Site};
use crate::contract::{BoxFuture, Driver};
use crate::rt::{self, Mutex};
use crate::server::{AnyHandle, Handle, Lease, Origin, Reporter, ServerPool, Undelivered, next_id};
use futures::channel::oneshot;
use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;
use tokio::task;

/// A `lock_timeout` of zero must not make a borrower spin.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);

/// A task, or the thread if there is none.
type Runner = Result<task::Id, u32>;

/// The lenders that are in no scope.
static UNSCOPED: LazyLock<scc::HashMap<Runner, Weak<Lender>>> = LazyLock::new(scc::HashMap::new);

fn runner() -> Runner {
    rt::task_id().ok_or_else(|| Origin::unscoped().thread())
}

/// A scope, a stand-in or a task that has lent by hand.
pub(super) struct Lender {
    /// Those that it has open, by when they began.
    transactions: Mutex<BTreeMap<u64, Begun>>,
    unscoped: Option<Runner>,
}

struct Begun {
    pool: u64,
    site: Site,
    lease: Arc<dyn Any + Send + Sync>,
    /// A borrower would not wait for it by itself.
    is_apart: bool,
    reporter: Option<Reporter>,
    /// Dropped as it ends.
    waiting: Vec<oneshot::Sender<()>>,
}

impl Lender {
    fn new(unscoped: Option<Runner>) -> Arc<Self> {
        Arc::new(Self { transactions: Mutex::new(BTreeMap::new()), unscoped })
    }

    fn of_runner() -> Option<Arc<Self>> {
        UNSCOPED.read_sync(&runner(), |_, lender| lender.upgrade())?
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        if let Some(runner) = self.unscoped {
            UNSCOPED.remove_if_sync(&runner, |lender| lender.strong_count() == 0);
        }
    }
}

/// One call of `lend`.
pub(super) struct Loan {
    lender: Arc<Lender>,
    made_at: u64,
    site: Site,
    /// Until its first use, if it was made in a transaction.
    unused: Mutex<Option<(Undelivered, Reporter)>>,
}

impl Loan {
    pub(super) fn new(context: Option<&mut Context>, site: Site) -> Arc<Self> {
        let mut unused = None;
        let lender = match context {
            Some(context) => {
                let frame =
                    context.ambient.as_ref().and_then(|it| it.frames().next_back().cloned());
                if let Some(reporter) = frame.and_then(|it| it.handle().ok()?.reporter()) {
                    let origin = context.holdings(|holdings| holdings.origin);
                    unused = Some((Undelivered::new(origin, None, site, true), reporter));
                }
                context
                    .rare
                    .get_or_insert_default()
                    .lender
                    .get_or_insert_with(|| Lender::new(None))
                    .clone()
            }
            None => Lender::of_runner().unwrap_or_else(|| {
                let lender = Lender::new(Some(runner()));
                UNSCOPED.upsert_sync(runner(), Arc::downgrade(&lender));
                lender
            }),
        };
        Arc::new(Self { lender, made_at: next_id(), site, unused: Mutex::new(unused) })
    }

    pub(super) fn note_use(&self) {
        let unused = self.unused.lock().take();
        drop(unused);
    }

    /// Reports a borrower that is about to run outside its unscoped lender's transaction.
    pub(super) fn note_run(&self) {
        // In the lender's own task, the stand-in joins the transaction.
        if self.lender.unscoped.is_some_and(|lender| lender != runner()) {
            let mut transactions = self.lender.transactions.lock();
            let reporter =
                transactions.range_mut(self.made_at..).find_map(|(_, it)| it.reporter.take());
            drop(transactions);
            if let Some(report) = reporter {
                report(ReportKind::LoanMissed, self.site);
            }
        }
    }

    /// A transaction of this pool that the lender has begun since, and the news of its end.
    fn missed<D: Driver>(&self, pool: u64) -> Option<(Arc<Lease<D>>, Site, oneshot::Receiver<()>)> {
        let mut transactions = self.lender.transactions.lock();
        let mut later = transactions.range_mut(self.made_at..).map(|(_, begun)| begun);
        let begun = later.find(|begun| begun.pool == pool && begun.is_apart)?;
        let (sender, ended) = oneshot::channel();
        begun.waiting.push(sender);
        Some((begun.lease.clone().downcast().ok()?, begun.site, ended))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let unused = self.unused.lock().take();
        if let Some((_, report)) = unused {
            report(ReportKind::LoanMissed, self.site);
        }
    }
}

/// Tells a lender's loans of its transaction, until it is dropped.
pub(crate) struct Announced(Arc<Lender>, u64);

/// `None` if the caller has lent nothing. `is_apart` is asked only otherwise.
pub(crate) fn announce<D: Driver>(
    handle: &Handle<D>,
    site: Site,
    is_apart: impl FnOnce() -> bool,
) -> Option<Announced> {
    let scoped = context::with(rt::task_id(), |context| context.rare.as_ref()?.lender.clone());
    let lender = scoped.flatten().or_else(Lender::of_runner)?;
    let begun = Begun {
        pool: handle.lease.pool.family,
        site,
        lease: handle.lease.clone(),
        is_apart: is_apart(),
        reporter: lender.unscoped.and_then(|_| handle.reporter()),
        waiting: Vec::new(),
    };
    let number = next_id();
    lender.transactions.lock().insert(number, begun);
    Some(Announced(lender, number))
}

impl Drop for Announced {
    fn drop(&mut self) {
        let begun = self.0.transactions.lock().remove(&self.1);
        drop(begun);
    }
}

/// What a borrower at `site` must wait for before it asks this pool, if anything.
pub(super) fn gate<D: Driver>(
    context: &Context,
    pool: &Arc<ServerPool<D>>,
    site: Site,
) -> Option<BoxFuture<'static, Result<(), Error>>> {
    let loan = context.rare.as_ref()?.loan.as_ref()?;
    let (lease, begun_at, mut ended) = loan.missed::<D>(pool.family)?;
    let (pool, lent_at) = (pool.clone(), loan.site);
    Some(Box::pin(async move {
        let limit = pool.config.lock_timeout;
        loop {
            let before = lease.idle_turn();
            if pool.executor.timeout(limit.max(SHORTEST_WAIT), &mut ended).await.is_some() {
                return Ok(());
            } else if before.is_some() && before == lease.idle_turn() {
                let words = format!(
                    "{site} timed out after {limit:?} waiting for the transaction begun at {begun_at}. \
                     Its scope was lent before that, at {lent_at}, so it is no part of it. Call lend() inside the transaction"
                );
                return Err(Error::new(ErrorKind::LockTimeout, words));
            }
        }
    }))
}
