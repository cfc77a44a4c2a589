//! Seeing a transaction's hooks through, when its caller leaves before it has ended.

use super::attempt::{Attempt, End};
use super::open::OpenFrame;
use crate::base::{Error, ErrorKind};
use crate::contract::Transactional;
use crate::server::Hooks;
use futures::channel::oneshot;
use scopeguard::{ScopeGuard, guard};

/// Tells how a COMMIT has ended, whichever task has seen it through.
pub(super) type Teller = oneshot::Sender<Result<(), Error>>;

/// A way to hear how a COMMIT ends, if any hook waits for that.
pub(super) fn listen(
    hooks: &Hooks,
) -> (Option<Teller>, impl Future<Output = Result<(), Error>> + Send + use<>) {
    let (teller, answer) = (!hooks.is_empty()).then(oneshot::channel).unzip();
    let answer = async {
        let words = "outcome unknown: the task that was finishing the COMMIT has ended";
        let answer = futures::future::OptionFuture::from(answer).await.and_then(Result::ok);
        answer.unwrap_or_else(|| Err(Error::new(ErrorKind::OutcomeUnknown, words)))
    };
    (teller, answer)
}

impl<D: Transactional> Attempt<D> {
    /// A cancellation or a panic leaves the hooks in the frame. They run in the background, once the
    /// rollback has shown that there is something to undo.
    pub(super) fn abandon(&self, open: &OpenFrame<D>) {
        if open.frame.open.lock().is_none() {
            return;
        }
        match open.frame.unknown_outcome() {
            Some(cause) => End::<(), ()>::Unknown(cause).record(self.pool.primary(), &self.span),
            None => End::<(), ()>::Failed((), open.frame.failure())
                .record(self.pool.primary(), &self.span),
        }
        let Some(due) = self.due(open.close().undoing()) else { return };
        let frame = open.frame.clone();
        open.abandon(Some(Box::new(guard(due, move |due| {
            if let Some(cause) = frame.unknown_outcome() {
                due.pool.events.hooks_dropped(frame.site, &cause);
                due.put_off();
            }
        }))));
    }

    /// Holds the hooks while the caller waits for the outcome. If it leaves, a task waits for `end`
    /// in its place, and runs them.
    pub(super) fn hold(
        &self,
        hooks: Hooks,
        end: impl Future<Output = End<(), Error>> + Send + 'static,
    ) -> ScopeGuard<Hooks, impl FnOnce(Hooks) + Send> {
        guard(hooks, move |hooks| {
            if !hooks.is_empty() {
                self.pool.primary().executor.spawn(self.clone().go_on_alone(hooks, end));
            }
        })
    }

    async fn go_on_alone(self, mut hooks: Hooks, end: impl Future<Output = End<(), Error>>) {
        let end = self.ask_ledger(end.await).await;
        end.record(self.pool.primary(), &self.span);
        let due = match end {
            End::Committed(()) => hooks.after_commit,
            End::Failed(..) => hooks.undoing(),
            End::InDoubt((), error, _) | End::Unknown(error) => {
                return self.pool.primary().events.hooks_dropped(self.options.site, &error);
            }
        };
        drop(self.due(due));
    }
}
