//! Showing a caller the pool's own error, where a library hands it one of its own.

use crate::{Error, rt};
use scopeguard::guard;
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

/// A pool's id, and its latest failure.
type Watch = Option<(u64, Option<Error>)>;

rt::local! {
    static WATCH: Cell<Watch> = const { Cell::new(None) };
}

/// Also returns how the latest statement of this pool failed outside a transaction, if any did.
pub(crate) async fn watch<F: Future>(pool: u64, future: F) -> (F::Output, Option<Error>) {
    let swap = |watch: &mut Watch| _ = WATCH.try_with(|it| *watch = it.replace(watch.take()));
    let (mut future, mut watch) = (pin!(future), Some((pool, None)));
    let polled = poll_fn(|cx| {
        swap(&mut watch);
        let _restore = guard(&mut watch, swap);
        future.as_mut().poll(cx)
    });
    let output = polled.await;
    (output, watch.and_then(|(_, failure)| failure))
}

pub(super) fn note(pool: u64, error: &Error) {
    _ = WATCH.try_with(|watch| {
        let note = |(watched, earlier)| match watched == pool {
            true => (watched, Some(error.clone())),
            false => (watched, earlier),
        };
        watch.set(watch.take().map(note));
    });
}
