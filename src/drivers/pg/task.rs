//! The task that does a client's I/O.

use super::dial::Connection;
use super::wire::SharedWire;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::time::{Sleep, sleep};
use tokio_postgres::AsyncMessage;
use tokio_postgres::error::{DbError, Severity};

/// How often the task looks at a deferred reset.
const TICK: Duration = Duration::from_millis(20);

pub(super) type NoticeHook = Arc<dyn Fn(&DbError) + Send + Sync>;

/// How a connection reaches its task.
#[derive(Default)]
pub(super) struct Mailbox {
    waker: AtomicWaker,
    is_ticking: AtomicBool,
    /// Who waits until the client has nothing left to send, and nothing unanswered.
    settling: Mutex<Option<oneshot::Sender<()>>>,
    /// The client's own error, once the task has ended with one.
    pub(super) ending: OnceLock<Arc<tokio_postgres::Error>>,
}

impl Mailbox {
    #[cfg(feature = "sqlx")]
    pub(super) fn wake(&self) {
        self.waker.wake();
    }

    /// Call it after deferring a reset. On a busy pool the task is ticking already.
    pub(super) fn start_ticking(&self) {
        if !self.is_ticking.load(Ordering::SeqCst) {
            self.waker.wake();
        }
    }

    /// Resolves once the client's requests have been answered, the server waits for the data of
    /// a COPY, or the task has ended. The wire alone cannot tell, since the client has a queue.
    pub(super) async fn settled(&self, wire: &SharedWire) {
        let (sender, settled) = oneshot::channel();
        *self.settling.lock() = Some(sender);
        self.waker.wake();
        if !wire.lock().heard.is_ended() {
            _ = settled.await;
        }
    }
}

pub(super) struct Task {
    connection: Connection,
    wire: SharedWire,
    mailbox: Arc<Mailbox>,
    on_notice: Option<NoticeHook>,
    timer: Option<Pin<Box<Sleep>>>,
    settling: Option<oneshot::Sender<()>>,
}

impl Task {
    pub(super) fn new(
        connection: Connection,
        wire: SharedWire,
        mailbox: Arc<Mailbox>,
        on_notice: Option<NoticeHook>,
    ) -> Self {
        Self { connection, wire, mailbox, on_notice, timer: None, settling: None }
    }

    pub(super) async fn run(mut self) {
        while let Some(message) = poll_fn(|cx| self.poll_message(cx)).await {
            match message {
                Ok(AsyncMessage::Notice(notice)) => announce(&notice, self.on_notice.as_ref()),
                Ok(_) => {}
                Err(error) => return drop(self.mailbox.ending.set(Arc::new(error))),
            }
        }
    }

    fn poll_message(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<AsyncMessage, tokio_postgres::Error>>> {
        self.mailbox.waker.register(cx.waker());
        // Taken before the client is polled, so that its queue is emptied after the question came.
        self.settling = self.mailbox.settling.lock().take().or(self.settling.take());
        self.keep_time(cx);
        let message = self.connection.poll_message(cx);
        if self.settling.is_some() && message.is_pending() {
            let wire = self.wire.lock();
            if wire.is_copying_in() || (wire.unanswered() == 0 && !wire.is_holding_back()) {
                drop(wire);
                self.settling = None;
            }
        }
        message
    }

    fn keep_time(&mut self, cx: &mut Context<'_>) {
        while self.timer.as_mut().is_none_or(|timer| timer.poll_unpin(cx).is_ready()) {
            let mut wire = self.wire.lock();
            if self.timer.take().is_some() {
                wire.tick(TICK);
            }
            // Under the wire's lock, so that whoever defers a reset next sees it.
            self.mailbox.is_ticking.store(wire.needs_ticks(), Ordering::SeqCst);
            if !wire.needs_ticks() {
                return;
            }
            self.timer = Some(Box::pin(sleep(TICK)));
        }
    }
}

/// Also when the task is aborted, or its runtime ends.
impl Drop for Task {
    fn drop(&mut self) {
        let mut wire = self.wire.lock();
        wire.heard.end();
        // A guest that was never served would wait for ever.
        wire.relay = None;
        if let Some(guest) = &mut wire.guest {
            guest.socket = None;
        }
        drop(wire);
        self.mailbox.settling.lock().take();
    }
}

pub(super) fn announce(notice: &DbError, hook: Option<&NoticeHook>) {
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
