//! A statement in progress, where others can see whether it is being polled.
//!
//! Its caller polls it, with the lease as the waker, and parks it in the lease between polls. One
//! that owns its data can be taken over by a task of its own: when its caller drops it, or stops
//! polling it while someone waits.
//!
//! The task that has a dropped statement cancels it, waits until the server has acknowledged the cancel
//! and the statement has ended, and only then passes the turn on. One that *runs on*, as sqlx's streams
//! do in a transaction, is not cancelled until a level is abandoned or the lease ends. Both wake that
//! task.

use super::{Ending, Hold, Lease, Purpose, State, Turn};
use crate::base::{Error, ErrorKind};
use crate::contract::{BoxFuture, Driver};
use crate::rt::{self, Ordering};
use crate::server::Origin;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::task::{ArcWake, waker_ref};
use scopeguard::{defer, guard};
use std::any::Any;
use std::cell::Cell;
use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

rt::local! {
    /// The latest statement that finished on this thread. The next of its type takes over its box.
    static SPARE: Cell<Option<Pin<Box<dyn Work>>>> = const { Cell::new(None) };
}

type Erased = Box<dyn Any + Send>;
pub(super) type Answer = oneshot::Receiver<Erased>;

/// A future that has the turn, and ends with the turn and a result.
pub(super) trait Work: Send {
    /// `output` is an `Option` of the future's own output.
    fn poll_into(self: Pin<&mut Self>, cx: &mut Context<'_>, output: &mut dyn Any);
    /// Moves the box to `place`, if that is an `Option` of its type.
    fn reuse(self: Pin<Box<Self>>, place: &mut dyn Any);
    fn erased(self: Pin<Box<Self>>) -> BoxFuture<'static, (Erased, Erased)>;
}

impl<U: Any + Send, R: Any + Send, F: Future<Output = (U, R)> + Any + Send> Work for F {
    fn poll_into(self: Pin<&mut Self>, cx: &mut Context<'_>, output: &mut dyn Any) {
        if let Poll::Ready(ready) = self.poll(cx)
            && let Some(output) = output.downcast_mut::<Option<F::Output>>()
        {
            *output = Some(ready);
        }
    }

    fn reuse(self: Pin<Box<Self>>, place: &mut dyn Any) {
        if let Some(place) = place.downcast_mut() {
            *place = Some(self);
        }
    }

    fn erased(self: Pin<Box<Self>>) -> BoxFuture<'static, (Erased, Erased)> {
        Box::pin(self.map(|(turn, result)| (Box::new(turn) as _, Box::new(result) as _)))
    }
}

/// A statement between two polls.
pub(super) struct Parked {
    /// `None` if it borrows from its caller, and so cannot move.
    pub(super) work: Option<Pin<Box<dyn Work>>>,
    caller: Option<Waker>,
    /// It is plain and its checkout exists for it alone, so the checkout may end with it.
    is_lone: bool,
    /// A waiter in the pool's queue wants to hear when it is woken.
    is_watched: bool,
    /// Such a waiter has seen it woken.
    is_noted: bool,
}

/// A statement on its way to a task of its own.
pub(super) struct TakenOver {
    work: Pin<Box<dyn Work>>,
    answer: oneshot::Sender<Erased>,
    turn: u64,
    is_lone: bool,
}

impl<D: Driver> State<D> {
    /// The statement must have been woken, so that its caller comes back for the answer.
    pub(super) fn take_over(&mut self) -> Option<TakenOver> {
        let Parked { work, caller, is_lone, .. } = self.parked.take_if(|it| it.work.is_some())?;
        let (answer, receiver) = oneshot::channel();
        self.woken.extend(caller);
        self.taken_over.push((self.turn, receiver));
        self.last_taken_over = self.turn;
        self.progress += 1;
        Some(TakenOver { work: work?, answer, turn: self.turn, is_lone })
    }

    /// A statement that runs on without its caller must hear that its transaction has ended.
    pub(super) fn wake_abandoned(&mut self) {
        if self.holder.is_some_and(|hold| hold.purpose == Purpose::Cleanup) {
            self.is_woken = true;
            self.woken.extend(self.parked.as_mut().and_then(|parked| parked.caller.take()));
        }
    }

    fn unpark(&mut self, turn: u64) -> Option<Parked> {
        let parked = self.parked.take_if(|_| self.turn == turn)?;
        self.is_woken = false;
        self.progress += 1;
        Some(parked)
    }

    fn claim_answer(&mut self, turn: u64) -> Option<Answer> {
        let index = self.taken_over.iter().position(|(taken, _)| *taken == turn)?;
        Some(self.taken_over.swap_remove(index).1)
    }

    /// Has the newest waiter look whether the statement, which has been woken, gets polled.
    fn alert_waiters(&mut self) {
        let holder =
            self.holder.filter(|_| self.parked.as_ref().is_some_and(|it| it.work.is_some()));
        if let Some((waiters, holder)) = self.waiters.as_mut().zip(holder) {
            waiters.alert(holder, &mut self.woken);
        }
    }
}

impl<D: Driver> ArcWake for Lease<D> {
    fn wake_by_ref(lease: &Arc<Self>) {
        let mut state = lease.state.lock();
        state.is_woken = true;
        state.wakes += 1;
        let Some(parked) = &mut state.parked else { return };
        let Some(caller) = parked.caller.take() else { return };
        let is_watched = parked.is_watched;
        let stamp = state.stamp;
        state.progress += 1;
        let has_waiters = state.waiters.is_some();
        drop(state);
        caller.wake();
        if has_waiters {
            lease.update(State::alert_waiters);
        } else if is_watched {
            lease.pool.statement_woken(stamp);
        }
    }
}

impl<D: Driver> Lease<D> {
    /// Runs one poll of the statement that has the turn.
    #[inline]
    fn poll_statement<R>(self: &Arc<Self>, poll: impl FnOnce(&mut Context<'_>) -> R) -> R {
        self.polled_on.store(Origin::unscoped().thread(), Ordering::Relaxed);
        defer!(self.polled_on.store(0, Ordering::Relaxed));
        poll(&mut Context::from_waker(&waker_ref(self)))
    }

    /// Leaves a statement to wait for its wake-up. Returns the name of its turn.
    #[inline]
    fn park(
        self: &Arc<Self>,
        work: Option<Pin<Box<dyn Work>>>,
        is_lone: bool,
        caller: &Waker,
    ) -> u64 {
        let caller = Some(caller.clone());
        let mut state = self.state.lock();
        state.parked = Some(Parked { work, caller, is_lone, is_watched: false, is_noted: false });
        let turn = state.turn;
        let is_woken = state.is_woken;
        let may_board = state.waiters.is_some() && state.is_boardable();
        drop(state);
        if may_board {
            self.update(State::offer);
        }
        if is_woken {
            // The wake-up came during the poll, when there was nobody to pass it on to.
            Self::wake_by_ref(self);
        }
        turn
    }

    /// Gives a statement back to its caller, unless it has been taken over.
    #[inline]
    fn resume(&self, turn: u64) -> Option<Pin<Box<dyn Work>>> {
        let mut state = self.state.lock();
        // After a takeover, what is parked under this turn belongs to the other task.
        let parked = if state.last_taken_over == turn { None } else { state.unpark(turn) };
        drop(state);
        parked?.work
    }

    fn poll_answer<T: 'static>(
        &self,
        turn: Option<u64>,
        answer: &mut Option<Answer>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<T, Error>> {
        *answer = answer.take().or_else(|| self.update(|state| state.claim_answer(turn?)));
        let result =
            answer.as_mut().map_or(Poll::Ready(None), |it| it.poll_unpin(cx).map(Result::ok));
        let lost = || Err(task_lost());
        result.map(|result| result.and_then(|it| it.downcast().ok()).map_or_else(lost, |it| *it))
    }

    /// The statement's caller has been dropped before the end.
    fn abandon_statement(self: &Arc<Self>, turn: u64) {
        let (taken, answer) = self.update(|state| {
            let has_turn = state.turn == turn && state.holder.is_some();
            let taken = has_turn.then(|| {
                state.set_holder(Hold::CLEANUP);
                state.take_over()
            });
            (taken.flatten(), state.claim_answer(turn))
        });
        // The task that finishes it sees that nobody wants the answer.
        drop(answer);
        self.note_giving_up();
        if let Some(statement) = taken {
            self.finish_elsewhere(statement);
        }
    }

    pub(super) fn finish_elsewhere(self: &Arc<Self>, statement: TakenOver) {
        let lease = self.clone();
        let TakenOver { work, mut answer, turn: name, is_lone } = statement;
        self.pool.executor.spawn(async move {
            let mut work = work.erased();
            let polled = poll_fn(|cx| {
                lease.is_abandoned.store(answer.poll_canceled(cx).is_ready(), Ordering::Relaxed);
                defer!(lease.is_abandoned.store(false, Ordering::Relaxed));
                work.poll_unpin(cx)
            });
            let (turn, result) = in_view(&lease, polled).await;
            // A caller that has stopped polling must not sit on the turn, nor on a checkout.
            let (_ended, has_place) = lease.update(|state| {
                let is_asleep = state.taken_over.iter().any(|(taken, _)| *taken == name);
                (
                    (is_lone && is_asleep).then(|| state.end(Ending::Released)),
                    state.has_kept_place(),
                )
            });
            if has_place {
                // Until its caller has been told, its place would pass for a sleeper's.
                lease.tell_of_dropped_call();
                lease.update(|state| state.set_holder(Hold::CLEANUP));
                return drop((answer.send(result), turn));
            }
            drop(turn);
            drop(answer.send(result));
        });
    }

    /// Whether a statement has this checkout to itself, and so will give it back by itself.
    pub(crate) fn has_lone_statement(&self) -> bool {
        self.state.lock().parked.as_ref().is_some_and(|parked| parked.is_lone)
    }

    /// Whether its lone statement was taken over, and the checkout ended with that.
    pub(crate) fn was_released(&self) -> bool {
        self.state.lock().ending == Some(Ending::Released)
    }

    /// Takes a lone statement over if that is allowed and it has not been polled since the last
    /// probe saw it woken. Otherwise it tells the pool when it is next woken.
    pub(crate) fn probe(self: &Arc<Self>, may_take: bool) -> bool {
        let taken = self.update(|state| {
            let parked = state.parked.as_mut().filter(|parked| parked.is_lone)?;
            parked.is_watched = true;
            let was_noted = mem::replace(&mut parked.is_noted, state.is_woken);
            (was_noted && may_take).then(|| state.take_over())?
        });
        taken.map(|statement| self.finish_elsewhere(statement)).is_some()
    }
}

pub(super) fn task_lost() -> Error {
    let words =
        "outcome unknown: the task that was finishing the statement panicked, or its runtime ended";
    Error::new(ErrorKind::OutcomeUnknown, words)
}

/// Polls a future that has the turn and cannot move, so that waiters can see how it fares.
pub(super) async fn in_view<D: Driver, F: Future>(lease: &Arc<Lease<D>>, future: F) -> F::Output {
    let unpark = |turn| drop(lease.update(|state| state.unpark(turn)));
    let mut future = pin!(future);
    let mut parked = None;
    poll_fn(|cx| {
        parked = None;
        let poll = lease.poll_statement(|cx| future.as_mut().poll(cx));
        parked = poll.is_pending().then(|| guard(lease.park(None, false, cx.waker()), unpark));
        poll
    })
    .await
}

/// Runs `work`, which has the lease's turn, to its end whatever the caller does. The turn comes
/// back unless the work was taken over.
#[inline]
pub(crate) fn run<D: Driver, T: Send + 'static>(
    lease: &Arc<Lease<D>>,
    is_lone: bool,
    work: impl Future<Output = (Turn<D>, Result<T, Error>)> + Send + 'static,
) -> impl Future<Output = (Option<Turn<D>>, Result<T, Error>)> + Send {
    let mut work = Some(boxed(work));
    let mut answer = None;
    // The name of the turn while the statement is in the lease or in another task.
    let mut away = guard(None, |turn: Option<u64>| {
        if let Some(it) = turn {
            lease.abandon_statement(it);
        }
    });
    poll_fn(
        #[inline]
        move |cx| {
            let work = match *away {
                None => work.take(),
                Some(turn) => lease.resume(turn),
            };
            let Some(mut work) = work else {
                let result = ready!(lease.poll_answer(*away, &mut answer, cx));
                *away = None;
                return Poll::Ready((None, result));
            };
            let mut output = None::<(Turn<D>, Result<T, Error>)>;
            *away = None;
            lease.poll_statement(|cx| work.as_mut().poll_into(cx, &mut output));
            let Some((turn, result)) = output else {
                *away = Some(lease.park(Some(work), is_lone, cx.waker()));
                return Poll::Pending;
            };
            _ = SPARE.try_with(|spare| spare.set(Some(work)));
            Poll::Ready((Some(turn), result))
        },
    )
}

#[inline]
fn boxed<W: Work + 'static>(work: W) -> Pin<Box<dyn Work>> {
    let mut reused = None::<Pin<Box<W>>>;
    if let Ok(Some(spare)) = SPARE.try_with(Cell::take) {
        spare.reuse(&mut reused);
    }
    let Some(mut boxed) = reused else { return Box::pin(work) };
    boxed.set(work);
    boxed
}

/// Runs work that has the lease's turn and no caller. Its value is dropped when an answer would be sent.
pub(super) fn run_abandoned<D: Driver, T: Send + 'static>(
    lease: &Arc<Lease<D>>,
    work: impl Future<Output = (Turn<D>, Result<T, Error>)> + Send + 'static,
) {
    let work = Box::pin(work);
    let answer = oneshot::channel().0;
    lease.finish_elsewhere(TakenOver { work, answer, turn: 0, is_lone: false });
}
