//! A future that usually needs no state machine.

use pin_project::pin_project;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll};

/// Calls `attempt` when it is first polled. That gives the output, or a future to get it from.
///
/// Unlike the body of an `async` block, the attempt is inlined into whoever awaits it.
#[inline]
pub(crate) fn eager<A, F>(attempt: A) -> Eager<A, F>
where
    A: FnOnce() -> ControlFlow<F::Output, F>,
    F: Future,
{
    Eager { attempt: Some(attempt), rest: None }
}

#[pin_project]
pub(crate) struct Eager<A, F> {
    attempt: Option<A>,
    #[pin]
    rest: Option<F>,
}

impl<A, F> Future for Eager<A, F>
where
    A: FnOnce() -> ControlFlow<F::Output, F>,
    F: Future,
{
    type Output = F::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut this = self.project();
        if let Some(attempt) = this.attempt.take() {
            match attempt() {
                ControlFlow::Break(output) => return Poll::Ready(output),
                ControlFlow::Continue(rest) => this.rest.set(Some(rest)),
            }
        }
        this.rest.as_pin_mut().expect("a future was polled after it had finished").poll(cx)
    }
}
