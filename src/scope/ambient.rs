//! What a wrapper passes down to everything that it polls, besides the scope's connections.

use super::context;
use crate::lease::{Frame, Kind};
use crate::pool::Origin;
use crate::rt;
use scopeguard::defer;
use std::future::poll_fn;
use std::mem;
use std::sync::Arc;

/// Most scopes have none. It never changes: a wrapper puts a changed copy in its place.
#[derive(Clone, Default)]
pub(super) struct Ambient {
    /// The innermost open frame of each pool that has one.
    pub(super) frames: Vec<Arc<Frame>>,
    /// The scopes that cannot end before this isolated one does.
    pub(super) enclosing: Vec<Origin>,
}

impl Ambient {
    /// An isolated scope leaves its caller's transactions, but never a sandbox.
    pub(super) fn isolated_from(outer: &mut context::Context) -> Arc<Self> {
        let mut ambient = outer.ambient.as_deref().cloned().unwrap_or_default();
        ambient.frames.retain(|frame| frame.outward().any(|it| it.kind == Kind::Sandbox));
        ambient.enclosing.push(outer.holdings(|holdings| holdings.origin));
        Arc::new(ambient)
    }

    pub(super) fn with_frame(mut self, frame: Arc<Frame>) -> Self {
        self.frames.retain(|outer| outer.pool != frame.pool);
        self.frames.push(frame);
        self
    }

    pub(super) fn frame(&self, pool: u64) -> Option<&Arc<Frame>> {
        self.frames.iter().find(|frame| frame.pool == pool)
    }
}

/// The innermost transaction of a pool that the caller is inside.
#[inline]
pub(crate) fn frame(pool: u64) -> Option<Arc<Frame>> {
    let find = |context: &mut context::Context| context.ambient.as_ref()?.frame(pool).cloned();
    if context::has_ambient() { context::with(rt::task_id(), find)? } else { None }
}

/// Calls `body`, and returns its future, as part of a transaction. Both must be inside a scope.
///
/// The future goes to the heap here, so that no level of nesting carries its size on the stack.
pub(crate) fn inside<F: Future, B: FnOnce() -> F>(
    frame: &Arc<Frame>,
    body: B,
) -> impl Future<Output = F::Output> + use<F, B> {
    let outer = context::with(rt::task_id(), |context| context.ambient.as_deref().cloned());
    let mut ambient = Some(Arc::new(outer.flatten().unwrap_or_default().with_frame(frame.clone())));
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
