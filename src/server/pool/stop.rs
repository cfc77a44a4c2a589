//! Stopping a statement so that the cancel cannot hit the next one.

use crate::base::BoxError;
use crate::rt::Executor;
use futures::future::{Either, select};
use std::pin::{Pin, pin};
use std::time::Duration;

/// A statement that ends this soon is cheaper to wait for than to cancel.
pub(crate) const BRIEF: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Drives `work` to its end, cancelling it if that takes longer than `patience`.
///
/// `None` means that a cancel failed and may still arrive, so the connection must not be used
/// again. The caller sets the deadline.
pub(crate) async fn stop<F, C>(
    executor: &Executor,
    mut work: Pin<&mut F>,
    cancel: Option<impl Fn() -> C>,
    patience: Duration,
) -> Option<F::Output>
where
    F: Future,
    C: Future<Output = Result<(), BoxError>>,
{
    let Some(cancel) = cancel else { return Some(work.await) };
    let mut pause = patience;
    // A cancel that overtakes its statement does nothing, so it is repeated.
    loop {
        if let Some(output) = executor.timeout(pause, work.as_mut()).await {
            return Some(output);
        }
        match select(work.as_mut(), pin!(cancel())).await {
            Either::Left((output, cancel)) => return cancel.await.ok().map(|()| output),
            Either::Right((cancelled, _)) => cancelled.ok()?,
        }
        pause = (pause * 4).clamp(BRIEF * 4, LONGEST_PAUSE);
    }
}
