//! The current scope: moved into a thread-local for each poll, and out again afterwards.

use super::holdings::{Holdings, Parting};
use crate::lease::frame::Frame;
use crate::sync::Mutex;
use std::cell::RefCell;
use std::future::poll_fn;
use std::mem::{self, ManuallyDrop};
use std::pin::pin;
use std::sync::Arc;
use tokio::task;

thread_local! {
    // Empty between polls, so it needs no destructor, and stays usable while a thread exits.
    static CURRENT: ManuallyDrop<RefCell<Option<Context>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// `LocalKey::with` is not inlined, which on this path costs more than the work inside.
#[inline(always)]
fn with_current<R>(f: impl FnOnce(&RefCell<Option<Context>>) -> R) -> R {
    let result = CURRENT.try_with(|current| f(current));
    result.expect("a thread-local with no destructor is always there")
}

/// The innermost open frame of each pool that has one.
#[derive(Clone, Default)]
pub(crate) struct Frames(Option<Arc<Vec<Arc<Frame>>>>);

impl Frames {
    fn iter(&self) -> impl Iterator<Item = &Arc<Frame>> {
        self.0.iter().flat_map(|frames| frames.iter())
    }

    fn collect<'a>(frames: impl Iterator<Item = &'a Arc<Frame>>) -> Self {
        let frames: Vec<_> = frames.cloned().collect();
        Self((!frames.is_empty()).then(|| Arc::new(frames)))
    }

    #[inline]
    pub(super) fn of(&self, pool: u64) -> Option<&Arc<Frame>> {
        self.0.as_ref()?.iter().find(|frame| frame.pool == pool)
    }
}

pub(super) enum Store {
    /// Inline, so that a scope allocates nothing until it is lent.
    Own(Holdings),
    Shared(Arc<Mutex<Holdings>>),
}

pub(super) struct Context {
    /// Another task that is polled inside this one, as on a `LocalSet`, must not see it.
    task: Option<task::Id>,
    store: Store,
    pub(super) frames: Frames,
    /// The connections that the innermost scope may not give back.
    pub(super) barred: u64,
}

impl Context {
    #[inline]
    pub(super) fn new(task: Option<task::Id>, frames: Frames) -> Self {
        Self { task, store: Store::Own(Holdings::new(task)), frames, barred: 0 }
    }

    /// An isolated scope leaves its caller's transactions, but never a sandbox.
    #[cold]
    pub(super) fn isolated(task: Option<task::Id>) -> Self {
        let sandboxes = |outer: &mut Self| {
            Frames::collect(outer.frames.iter().filter(|frame| frame.is_sandboxed()))
        };
        Self::new(task, with(sandboxes).unwrap_or_default())
    }

    pub(super) fn guest(holdings: Arc<Mutex<Holdings>>, frames: Frames) -> Self {
        Self { task: None, store: Store::Shared(holdings), frames, barred: u64::MAX }
    }

    /// `f` must not drop a loan, which could run foreign code.
    #[inline(always)]
    pub(super) fn holdings<R>(&mut self, f: impl FnOnce(&mut Holdings) -> R) -> R {
        let mut guard;
        f(match &mut self.store {
            Store::Own(holdings) => holdings,
            Store::Shared(holdings) => {
                std::hint::cold_path();
                guard = holdings.lock();
                &mut guard
            }
        })
    }

    pub(super) fn share(&mut self) -> Arc<Mutex<Holdings>> {
        let shared = match &mut self.store {
            Store::Shared(shared) => return shared.clone(),
            Store::Own(own) => Arc::new(Mutex::new(mem::replace(own, Holdings::new(None)))),
        };
        self.store = Store::Shared(shared.clone());
        shared
    }

    /// Follows the scope to another task, so that the end of the old one does not look like a leak.
    #[inline]
    pub(super) fn move_to(&mut self, task: Option<task::Id>, is_owner: bool) {
        if mem::replace(&mut self.task, task) != task && is_owner {
            self.move_loans();
        }
    }

    #[cold]
    fn move_loans(&mut self) {
        let task = self.task;
        let loans = self.holdings(|holdings| {
            holdings.task = task;
            holdings.loans()
        });
        loans.iter().for_each(|loan| loan.moved_to(task));
    }

    pub(super) fn end(&mut self) {
        while let Some((loan, last_handle)) = self.holdings(Holdings::drain) {
            loan.end(last_handle);
        }
    }
}

/// Runs `f` on the current scope, if this task has one. `f` must not run foreign code.
#[inline]
pub(super) fn with<R>(f: impl FnOnce(&mut Context) -> R) -> Option<R> {
    with_current(|current| {
        current.borrow_mut().as_mut().filter(|context| context.task == task::try_id()).map(f)
    })
}

/// Like [`with`], for the scope's holdings. Inlined, so that the result need not pass through memory.
#[inline(always)]
pub(super) fn with_holdings<R>(f: impl FnOnce(&mut Holdings) -> R) -> Option<R> {
    let task = task::try_id();
    with_current(
        #[inline(always)]
        |current| {
            let mut current = current.borrow_mut();
            Some(current.as_mut().filter(|context| context.task == task)?.holdings(f))
        },
    )
}

/// The innermost transaction of a pool that the caller is inside.
#[inline(never)]
pub(crate) fn frame(pool: u64) -> Option<Arc<Frame>> {
    with_current(|current| {
        let current = current.borrow();
        let context = current.as_ref()?;
        context.frames.of(pool).filter(|_| context.task == task::try_id()).cloned()
    })
}

/// Whether the caller may be inside a transaction, of any pool.
#[inline]
pub(crate) fn has_frames() -> bool {
    with_current(|current| {
        current.borrow().as_ref().is_some_and(|context| context.frames.0.is_some())
    })
}

pub(crate) fn is_scoped() -> bool {
    with(|_| ()).is_some()
}

/// Keeps a scope current until it is dropped. Meanwhile its place holds the outer one.
pub(super) struct Installed<'a>(&'a mut Option<Context>);

#[inline]
pub(super) fn install(context: &mut Option<Context>) -> Installed<'_> {
    exchange(context);
    Installed(context)
}

/// Makes a new scope current, if the thread has none. It is built in place, since one that ends
/// in its first poll need never move.
#[inline]
pub(super) fn begin(task: Option<task::Id>) -> bool {
    with_current(|current| {
        let mut current = current.borrow_mut();
        let is_free = current.is_none();
        if is_free {
            *current = Some(Context::new(task, Frames::default()));
        }
        is_free
    })
}

#[inline(never)]
fn exchange(other: &mut Option<Context>) {
    with_current(|current| mem::swap(&mut *current.borrow_mut(), other));
}

impl<'a> Installed<'a> {
    /// For a scope that [`begin`] has made current.
    #[inline]
    pub(super) fn begun(place: &'a mut Option<Context>) -> Self {
        Self(place)
    }

    /// Leaves for the last time. The common scope is ended where it lies, and any other goes back
    /// to its place for the caller to end.
    #[inline]
    pub(super) fn finish(self) {
        if self.0.is_none()
            && let Some(parting) = with_current(|current| dissolve(&mut current.borrow_mut()))
        {
            mem::forget(self);
            if let Some((loan, last_handle)) = parting {
                loan.end(last_handle);
            }
        }
    }
}

/// Removes a scope that owns nothing but, at most, one loan.
#[inline]
fn dissolve(current: &mut Option<Context>) -> Option<Option<Parting>> {
    let Some(Context { store: Store::Own(holdings), frames: Frames(None), .. }) = current else {
        return None;
    };
    let parting = holdings.take_all()?;
    // Nothing is left to leak, and the call to its destructor is saved.
    mem::forget(current.take());
    Some(parting)
}

impl Drop for Installed<'_> {
    #[inline]
    fn drop(&mut self) {
        exchange(self.0);
    }
}

/// What a nested scope remembers between polls, to know which connections it alone has used.
#[derive(Default)]
pub(super) struct Nesting {
    barred: u64,
    uses_seen: u64,
}

pub(super) struct Joined<'a> {
    nesting: &'a mut Nesting,
    outer_barred: u64,
}

impl Nesting {
    pub(super) const NEW: Self = Self { barred: 0, uses_seen: 0 };

    #[inline]
    pub(super) fn join(&mut self, task: Option<task::Id>) -> Option<Joined<'_>> {
        let outer_barred = with_current(|current| {
            let mut current = current.borrow_mut();
            let context = current.as_mut().filter(|context| context.task == task)?;
            context.holdings(|holdings| holdings.bar_used_since(self.uses_seen, &mut self.barred));
            let barred = context.barred | self.barred;
            Some(mem::replace(&mut context.barred, barred))
        })?;
        Some(Joined { nesting: self, outer_barred })
    }
}

impl Drop for Joined<'_> {
    #[inline]
    fn drop(&mut self) {
        with_current(|current| {
            if let Some(context) = &mut *current.borrow_mut() {
                context.barred = self.outer_barred;
                self.nesting.uses_seen = context.holdings(|holdings| holdings.uses);
            }
        });
    }
}

/// Calls and polls `body` as part of a transaction. It must itself be polled inside a scope.
pub(crate) async fn inside<F: Future>(frame: &Arc<Frame>, body: impl FnOnce() -> F) -> F::Output {
    struct Swapped<'a>(&'a mut Frames);
    impl Swapped<'_> {
        fn swap(&mut self) {
            with(|context| mem::swap(&mut context.frames, self.0));
        }
    }
    impl Drop for Swapped<'_> {
        fn drop(&mut self) {
            self.swap();
        }
    }

    let add = |context: &mut Context| {
        Frames::collect(
            context.frames.iter().filter(|outer| outer.pool != frame.pool).chain([frame]),
        )
    };
    let mut frames = with(add).unwrap_or_default();
    let mut body = pin!(async { body().await });
    poll_fn(|cx| {
        let mut swapped = Swapped(&mut frames);
        swapped.swap();
        body.as_mut().poll(cx)
    })
    .await
}
