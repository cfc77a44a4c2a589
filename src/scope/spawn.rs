//! Starting a task on the caller's behalf.

use super::{Marked, layers};
use crate::server::tasks;
use futures::FutureExt;
use scopeguard::guard;
use tokio::task::JoinHandle;

/// [`tokio::spawn`] for work that is done on the caller's behalf, and may outlive it.
///
/// The task has the caller's [declared sessions](crate::Pool::with_session) and
/// [position](crate::Pool::with_position), so its reads see what the caller has
/// committed. It has neither the caller's scope, its connection nor its transaction, and is
/// [`watch`](crate::watch)ed by the reaper.
///
/// # Panics
///
/// Outside a tokio runtime, as `tokio::spawn` does.
#[track_caller]
pub fn spawn<F>(future: F) -> JoinHandle<F::Output>
where
    F: Future + Send + 'static,
    F::Output: Send + 'static,
{
    let end = guard((), |()| tasks::note_end());
    tokio::spawn(Marked::new(layers::for_spawned(), future.inspect(move |_| drop(end))))
}
