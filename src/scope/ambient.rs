//! What a wrapper passes down to everything that it polls, besides the scope's connections.

use super::context;
use crate::lease::frame::Frame;
use crate::pool::Origin;
use crate::rt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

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
        ambient.frames.retain(|frame| frame.is_sandboxed());
        ambient.enclosing.push(outer.holdings(|holdings| holdings.origin));
        Arc::new(ambient)
    }

    pub(super) fn frame(&self, pool: u64) -> Option<&Arc<Frame>> {
        self.frames.iter().find(|frame| frame.pool == pool)
    }
}

/// The innermost transaction of a pool that the caller is inside.
#[inline]
pub(crate) fn frame(pool: u64) -> Option<Arc<Frame>> {
    #[cold]
    fn find(pool: u64) -> Option<Arc<Frame>> {
        context::with(rt::task_id(), |context| context.ambient.as_ref()?.frame(pool).cloned())?
    }
    if context::has_ambient() { find(pool) } else { None }
}

/// Calls `body`, and returns its future, as part of a transaction. Both must be inside a scope.
///
/// The future goes to the heap here, so that no level of nesting carries its size on the stack.
pub(crate) fn inside<F: Future>(frame: &Arc<Frame>, body: impl FnOnce() -> F) -> Inside<F> {
    let outer = context::with(rt::task_id(), |context| context.ambient.as_deref().cloned());
    let mut ambient = outer.flatten().unwrap_or_default();
    ambient.frames.retain(|outer| outer.pool != frame.pool);
    ambient.frames.push(frame.clone());
    let mut ambient = Some(Arc::new(ambient));
    let body = {
        let _current = Current::new(&mut ambient);
        Box::pin(body())
    };
    Inside { ambient, body }
}

pub(crate) struct Inside<F> {
    ambient: Option<Arc<Ambient>>,
    body: Pin<Box<F>>,
}

impl<F: Future> Future for Inside<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.get_mut();
        let _current = Current::new(&mut this.ambient);
        this.body.as_mut().poll(cx)
    }
}

/// Keeps an ambient current until it is dropped. Meanwhile its place holds the outer one.
struct Current<'a>(&'a mut Option<Arc<Ambient>>);

impl<'a> Current<'a> {
    fn new(ambient: &'a mut Option<Arc<Ambient>>) -> Self {
        let mut current = Self(ambient);
        current.swap();
        current
    }

    fn swap(&mut self) {
        context::with(rt::task_id(), |context| std::mem::swap(&mut context.ambient, self.0));
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        self.swap();
    }
}
