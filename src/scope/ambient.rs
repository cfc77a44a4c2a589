//! What a wrapper passes down to everything that it polls, besides the scope's connections.

use super::{Tie, context};
use crate::rt;
use crate::server::{Frame, Origin};
use scopeguard::defer;
use std::future::poll_fn;
use std::mem;
use std::sync::Arc;

/// Most scopes have none. It never changes: a wrapper puts a changed copy in its place.
#[derive(Clone, Default)]
pub(super) struct Ambient {
    /// The innermost open frame of each pool that has one.
    frames: Vec<Open>,
    /// The scopes that cannot end before this isolated one does.
    pub(super) enclosing: Vec<Origin>,
    /// Their transactions.
    pub(super) left: Vec<Arc<Frame>>,
}

#[derive(Clone)]
pub(super) struct Open {
    pub(super) frame: Arc<Frame>,
    /// For the tickets that are issued in it, in an elastic scope.
    pub(super) tie: Option<Arc<Tie>>,
}

impl Ambient {
    /// An isolated scope leaves its caller's transactions.
    pub(super) fn isolated_from(outer: &mut context::Context) -> Arc<Self> {
        let mut ambient = outer.ambient.as_deref().cloned().unwrap_or_default();
        ambient.left.extend(ambient.frames.drain(..).map(|open| open.frame));
        ambient.enclosing.push(outer.holdings(|holdings| holdings.origin));
        Arc::new(ambient)
    }

    fn with(mut self, open: Open) -> Self {
        self.frames.retain(|outer| outer.frame.pool != open.frame.pool);
        self.frames.push(open);
        self
    }

    /// The innermost frame of each pool.
    pub(super) fn frames(&self) -> impl DoubleEndedIterator<Item = &Arc<Frame>> {
        self.frames.iter().map(|open| &open.frame)
    }

    pub(super) fn open(&self, pool: u64) -> Option<&Open> {
        self.frames.iter().find(|open| open.frame.pool == pool)
    }
}

/// The innermost transaction of a pool that the caller is inside.
#[inline]
pub(crate) fn frame(pool: u64) -> Option<Arc<Frame>> {
    let find =
        |context: &mut context::Context| Some(context.ambient.as_ref()?.open(pool)?.frame.clone());
    if context::has_ambient() { context::with(rt::task_id(), find)? } else { None }
}

/// Whether the caller is inside a transaction of a pool that has not ended.
pub(crate) fn is_open(pool: u64) -> bool {
    frame(pool).is_some_and(|frame| frame.handle().is_ok())
}

/// Calls `body`, and returns its future, as part of a transaction. Both must be inside a scope.
///
/// The future goes to the heap here, so that no level of nesting carries its size on the stack.
pub(crate) fn inside<F: Future, B: FnOnce() -> F>(
    frame: &Arc<Frame>,
    tie: &Option<Arc<Tie>>,
    body: B,
) -> impl Future<Output = F::Output> + use<F, B> {
    let outer = context::with(rt::task_id(), |context| context.ambient.as_deref().cloned());
    let open = Open { frame: frame.clone(), tie: tie.clone() };
    let mut ambient = Some(Arc::new(outer.flatten().unwrap_or_default().with(open)));
    let mut body = within(&mut ambient, || Box::pin(body()));
    poll_fn(move |cx| within(&mut ambient, || body.as_mut().poll(cx)))
}

/// Runs `f` with an ambient current. Meanwhile its place holds the outer one.
fn within<R>(ambient: &mut Option<Arc<Ambient>>, f: impl FnOnce() -> R) -> R {
    let swap = |ambient: &mut _| {
        _ = context::with(rt::task_id(), |it| mem::swap(&mut it.ambient, ambient))
    };
    swap(ambient);
    defer!(swap(ambient));
    f()
}
