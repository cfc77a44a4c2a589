//! Tasks whose end the reaper can see.

use crate::runtime::registry;
use tokio::task::JoinHandle;

/// [`tokio::spawn`], [`watch`]ed by the reaper. It opens no scope, and the task inherits none.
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
    let task = tokio::spawn(future);
    watch(&task);
    task
}

/// Has the reaper reclaim whatever this task checked out and still holds when it has finished.
///
/// That includes an unscoped [`Conn`](crate::Conn) that the task returns or passes on.
pub fn watch<T>(task: &JoinHandle<T>) {
    registry::watch(task.abort_handle());
}
