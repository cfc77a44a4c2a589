//! Showing a caller the pool's own error, where a library hands it one of its own.

use crate::base::Error;
use crate::rt;
use scopeguard::defer;
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

/// A pool's id, and its latest failure.
type Watch = (u64, Option<Error>);

rt::local! {
    /// Those around the caller, outermost first.
    static WATCHES: Cell<Vec<Watch>> = const { Cell::new(Vec::new()) };
}

fn change<R>(f: impl FnOnce(&mut Vec<Watch>) -> R) -> Option<R> {
    let mut watches = WATCHES.try_with(Cell::take).ok()?;
    let result = f(&mut watches);
    WATCHES.try_with(|it| it.set(watches)).ok().map(|()| result)
}

/// Also returns how the latest statement of this pool failed outside a transaction, if any did.
pub(crate) async fn watch<F: Future>(pool: u64, future: F) -> (F::Output, Option<Error>) {
    let mut future = pin!(future);
    let mut failure = None;
    let polled = poll_fn(|cx| {
        change(|watches| watches.push((pool, failure.take())));
        defer!(failure = change(Vec::pop).flatten().and_then(|(_, failure)| failure));
        future.as_mut().poll(cx)
    });
    let output = polled.await;
    (output, failure)
}

pub(super) fn note(pool: u64, error: &Error) {
    change(|watches| {
        for (_, failure) in watches.iter_mut().filter(|(watched, _)| *watched == pool) {
            *failure = Some(error.clone());
        }
    });
}
