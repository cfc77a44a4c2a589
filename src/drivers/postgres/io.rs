//! The task that does a client's I/O, and what it learns. The `postgres` and `diesel` drivers share it.

use super::canceller::Canceller;
use super::dial::{self, CancelRequest, Dialled, Heard, Status};
use super::error::{Cause, PostgresError};
use crate::BoxError;
use crate::driver::{BoxFuture, Remote, Step};
use crate::drivers::buffers;
use crate::drivers::postgres_rules::{COMMITTED_UNSEEN, Seen, ServerError, UNCONFIRMED};
use futures::channel::mpsc;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinHandle};
use tokio_postgres::error::{DbError, Severity};
use tokio_postgres::{AsyncMessage, Client, Notification};

pub(super) type NoticeHook = Arc<dyn Fn(&DbError) + Send + Sync>;
type Listener = Option<mpsc::UnboundedSender<Notification>>;
type Ending = Arc<OnceLock<Arc<tokio_postgres::Error>>>;

pub(in crate::drivers) struct Io {
    task: JoinHandle<()>,
    pub(in crate::drivers) heard: Arc<Heard>,
    pub(in crate::drivers) reset_sql: String,
    pub(super) listener: watch::Sender<Listener>,
    /// The client's own error, once the task has ended with one.
    ending: Ending,
    cancel: CancelRequest,
    /// One of the pool's transactions is open, so any commit is somebody else's.
    in_transaction: bool,
    /// The current owner's.
    canceller: OnceLock<Canceller>,
}

impl Io {
    pub(super) fn start(dialled: Dialled, on_notice: Option<NoticeHook>) -> (Client, Self) {
        let Dialled { client, connection, cancel, heard, reset_sql, notices, .. } = dialled;
        notices.iter().for_each(|notice| announce(notice, on_notice.as_ref()));
        let ((listener, listeners), ending) = (watch::channel(None), Ending::default());
        let task = tokio::spawn(drive(connection, listeners, on_notice, ending.clone()));
        let canceller = OnceLock::new();
        (
            client,
            Self {
                task,
                heard,
                reset_sql,
                listener,
                ending,
                cancel,
                in_transaction: false,
                canceller,
            },
        )
    }

    /// Runs the rest of a connect. If that is dropped, the task would wait for its answer for ever.
    pub(in crate::drivers) async fn setting_up<F: Future>(&self, work: F) -> F::Output {
        let mut abort = AbortOnDrop(Some(self.task.abort_handle()));
        let output = work.await;
        abort.0 = None;
        output
    }

    /// Waits for the goodbye that dropping the client sends.
    pub(in crate::drivers) async fn close(self) {
        // An error means that the task was aborted, which closed the socket as well.
        drop(self.task.await);
    }

    #[cfg(feature = "diesel")]
    pub(in crate::drivers) fn is_finished(&self) -> bool {
        self.task.is_finished()
    }

    pub(in crate::drivers) fn remote(&self) -> Arc<dyn Remote> {
        Arc::new(Outside { cancel: self.cancel.clone(), task: self.task.abort_handle() })
    }

    pub(in crate::drivers) fn canceller(&self) -> Canceller {
        self.canceller.get_or_init(|| Canceller::new(self.cancel.clone())).clone()
    }

    pub(in crate::drivers) fn on_return(&mut self) -> Option<Duration> {
        self.settled();
        if self.canceller.take().is_some_and(Canceller::revoke) {
            return Some(Duration::ZERO);
        }
        buffers::life_left(self.heard.largest_message())
    }

    /// Drops a warning that came for a call which nobody reviews, as under a guard.
    pub(in crate::drivers) fn settled(&self) {
        self.heard.take_unconfirmed();
    }

    pub(in crate::drivers) fn before(&mut self, step: Step) {
        self.in_transaction &= !matches!(step, Step::Commit | Step::Rollback);
    }

    pub(in crate::drivers) fn after(&mut self, step: Step) {
        if matches!(step, Step::Begin { .. }) {
            self.heard.forget_commits();
            self.in_transaction = true;
        }
    }

    pub(in crate::drivers) fn close_reason(&self) -> Option<PostgresError> {
        if self.in_transaction && self.heard.has_committed() {
            return Some(Cause::InDoubt(COMMITTED_UNSEEN).into());
        }
        let error = self.heard.last_error().filter(|error| error.is_fatal)?;
        Some(Cause::Server(Box::new(error), self.ending.get().cloned()).into())
    }

    /// Why the success of the call that has just ended proves nothing.
    pub(in crate::drivers) fn doubt(
        &self,
        seen: &mut Seen,
        was_cancelled: bool,
    ) -> Option<PostgresError> {
        // The warning is not always there to see, since `client_min_messages` can hold it back.
        let is_suspect =
            seen.take_may_commit() && was_cancelled && self.heard.status() == Status::Idle;
        (self.heard.take_unconfirmed() || is_suspect).then(|| Cause::InDoubt(UNCONFIRMED).into())
    }

    /// Checks the pool's transaction. Every request before it must have been answered.
    pub(in crate::drivers) fn verify(&self) -> Result<(), PostgresError> {
        let (sqlstate, message) = match self.heard.status() {
            _ if self.heard.has_committed() => return Err(Cause::InDoubt(COMMITTED_UNSEEN).into()),
            Status::InTransaction => return Ok(()),
            Status::Failed => {
                ("25P02", "a statement under lock() or run() has failed the transaction")
            }
            Status::Idle => ("25P01", "the transaction was rolled back under lock() or run()"),
        };
        let (sqlstate, message) = (sqlstate.to_owned(), message.to_owned());
        let error = ServerError { sqlstate, message, ..ServerError::default() };
        Err(Cause::Server(Box::new(error), None).into())
    }
}

async fn drive(
    mut connection: dial::Connection,
    listener: watch::Receiver<Listener>,
    on_notice: Option<NoticeHook>,
    ending: Ending,
) {
    while let Some(message) = poll_fn(|cx| connection.poll_message(cx)).await {
        match message {
            Ok(AsyncMessage::Notification(notification)) => {
                if let Some(listener) = &*listener.borrow() {
                    drop(listener.unbounded_send(notification));
                }
            }
            Ok(AsyncMessage::Notice(notice)) => announce(&notice, on_notice.as_ref()),
            Ok(_) => {}
            Err(error) => {
                ending.get_or_init(|| Arc::new(error));
                break;
            }
        }
    }
    listener.borrow().iter().for_each(mpsc::UnboundedSender::close_channel);
}

fn announce(notice: &DbError, hook: Option<&NoticeHook>) {
    let (sqlstate, message) = (notice.code().code(), notice.message());
    // A subscriber or a hook that panics must not take the connection with it.
    drop(catch_unwind(AssertUnwindSafe(|| {
        match notice.parsed_severity() {
            Some(Severity::Warning) => {
                tracing::warn!(target: "scopepool::notice", sqlstate, "{message}")
            }
            Some(Severity::Debug | Severity::Log) => {
                tracing::debug!(target: "scopepool::notice", sqlstate, "{message}")
            }
            _ => tracing::info!(target: "scopepool::notice", sqlstate, "{message}"),
        }
        hook.inspect(|hook| hook(notice));
    })));
}

struct AbortOnDrop(Option<AbortHandle>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(AbortHandle::abort);
    }
}

struct Outside {
    cancel: CancelRequest,
    task: AbortHandle,
}

impl Remote for Outside {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(async { Ok(self.cancel.send().await?) })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        self.task.abort();
        // A busy backend does not notice the closed socket until its statement ends.
        Box::pin(async { drop(self.cancel.send().await) })
    }
}
