//! Writers take turns in order. SQLite lets in one at a time, and has the others poll.
//!
//! There are two queues. A writer without a connection waits in the outer one, so that it holds none.
//! One with a connection waits in the inner one, on its blocking thread. Only the inner one excludes:
//! a writer that is let out of the outer one may never arrive, as when nobody polls it.

use parking_lot::{Condvar, Mutex, MutexGuard};
use rusqlite::ffi;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// How long the outer queue waits for a writer to reach the inner one, before it lets the next go.
const ARRIVE_WITHIN: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(super) struct Writers {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    outer: VecDeque<Waiter>,
    /// Tickets. The first has the turn.
    inner: VecDeque<u64>,
    next_ticket: u64,
    /// When the turn last changed hands.
    moved: Option<Instant>,
    /// Until when the writer that was last let out of the outer queue is waited for.
    expected: Option<Instant>,
    /// Turns that have ended since then.
    turns_since: u32,
    has_thread: bool,
}

#[derive(Debug)]
struct Waiter {
    since: Instant,
    patience: Duration,
    /// Dropping it says that the database is busy.
    go: oneshot::Sender<()>,
}

/// A place in the inner queue, and then the turn to write.
pub(super) struct WriteTurn(Arc<Writers>, u64);

impl State {
    /// A wait fails only once one writer has kept the turn for all of `patience`.
    fn deadline(&self, since: Instant, patience: Duration) -> Instant {
        self.moved.map_or(since, |moved| moved.max(since)) + patience
    }

    /// Writers that have a connection go first, but cannot shut the others out.
    fn may_let_out(&self, now: Instant) -> bool {
        self.expected.is_none_or(|until| until <= now)
            && (self.inner.is_empty() || self.turns_since > 1)
    }

    fn let_out(&mut self, now: Instant) {
        self.expected = Some(now + ARRIVE_WITHIN);
        self.turns_since = 0;
    }
}

impl Writers {
    /// Waits in the outer queue. Cancelling gives the place up.
    pub(super) async fn wait(self: &Arc<Self>, patience: Duration) -> rusqlite::Result<()> {
        let ((go, may_go), now) = (oneshot::channel(), Instant::now());
        {
            let mut state = self.state.lock();
            if state.outer.is_empty() && state.may_let_out(now) {
                state.let_out(now);
                return Ok(());
            }
            // A thread and not a task, since no runtime is sure to outlast every waiter.
            let writers = self.clone();
            let thread = std::thread::Builder::new().name("scopepool-sqlite".to_owned());
            if !state.has_thread && thread.spawn(move || writers.serve_outer()).is_err() {
                return Ok(());
            }
            state.has_thread = true;
            state.outer.push_back(Waiter { since: now, patience, go });
        }
        may_go.await.map_err(|_| busy())
    }

    fn serve_outer(&self) {
        let mut state = self.state.lock();
        while let Some(first) = state.outer.front() {
            let (now, deadline) = (Instant::now(), state.deadline(first.since, first.patience));
            let is_next = !first.go.is_closed() && state.may_let_out(now);
            let is_stuck = !state.inner.is_empty() && deadline <= now;
            if !(is_next || is_stuck || first.go.is_closed()) {
                let expected = state.expected.filter(|&until| until > now);
                let alarms = expected.into_iter().chain((deadline > now).then_some(deadline));
                self.changed.wait_until(&mut state, alarms.min().unwrap_or(now));
                continue;
            }
            let waiter = state.outer.pop_front();
            if is_next {
                state.let_out(now);
            }
            MutexGuard::unlocked(&mut state, || {
                waiter.filter(|_| is_next).map(|it| it.go.send(()))
            });
        }
        state.has_thread = false;
    }

    /// Blocks in the inner queue. `is_cancelled` is asked after each [`interrupt`](Self::interrupt).
    pub(super) fn take_turn(
        self: &Arc<Self>,
        patience: Duration,
        is_cancelled: impl Fn() -> bool,
    ) -> rusqlite::Result<WriteTurn> {
        let (mut state, since) = (self.state.lock(), Instant::now());
        let turn = WriteTurn(self.clone(), state.next_ticket);
        state.next_ticket += 1;
        state.expected = None;
        if state.inner.is_empty() {
            state.moved = Some(since);
        }
        state.inner.push_back(turn.1);
        let result = loop {
            let deadline = state.deadline(since, patience);
            if is_cancelled() {
                break Err(super::connection::failure(ffi::SQLITE_INTERRUPT, "interrupted"));
            } else if state.inner.front() == Some(&turn.1) {
                break Ok(());
            } else if deadline <= Instant::now() {
                break Err(busy());
            }
            self.changed.wait_until(&mut state, deadline);
        };
        drop(state);
        result.map(|()| turn)
    }

    /// For a writer that may have come from the outer queue, and takes no turn.
    pub(super) fn pass_by(&self) {
        self.state.lock().expected = None;
        self.changed.notify_all();
    }

    pub(super) fn interrupt(&self) {
        let _state = self.state.lock();
        self.changed.notify_all();
    }
}

impl Drop for WriteTurn {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if state.inner.front() == Some(&self.1) {
            state.moved = Some(Instant::now());
            state.turns_since = state.turns_since.saturating_add(1);
        }
        state.inner.retain(|&ticket| ticket != self.1);
        self.0.changed.notify_all();
    }
}

fn busy() -> rusqlite::Error {
    let words = "database is locked: another writer has kept it for all of busy_timeout";
    super::connection::failure(ffi::SQLITE_BUSY, words)
}
