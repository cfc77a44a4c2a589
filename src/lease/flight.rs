//! An operation in progress, where others can see whether it is being polled.
//!
//! The caller normally polls it. One that owns its data can move to a task of its own: when the
//! caller drops it, or stops polling it while a sibling waits.

use super::turn::Turn;
use crate::driver::{BoxFuture, Driver};
use crate::error::{Error, ErrorKind};
use crate::runtime::executor::Executor;
use crate::runtime::who::Origin;
use crate::sync::Mutex;
use futures::FutureExt;
use futures::task::{ArcWake, AtomicWaker, waker_ref};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll};
use tokio::sync::oneshot;

enum Stage {
    /// Being polled on this thread.
    Polling(u32),
    /// Between polls. `None` if the future borrows from its caller, and so cannot move.
    Parked(Option<BoxFuture<'static, ()>>),
    Adopted,
    Landed,
}

/// What a waiter can tell of a flight.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pulse {
    Running,
    /// The waiter is being polled from inside the flight, so each waits for the other.
    AroundCaller,
    /// Woken since the poll with this number, and not polled again.
    Unpolled {
        polls: u64,
        can_move: bool,
    },
    Landed,
}

pub(crate) struct Flight {
    stage: Mutex<Stage>,
    woken: AtomicBool,
    polls: AtomicU64,
    caller: AtomicWaker,
    abandoned: AtomicBool,
    on_abandon: AtomicWaker,
}

impl ArcWake for Flight {
    fn wake_by_ref(flight: &Arc<Self>) {
        flight.woken.store(true, Ordering::Release);
        flight.caller.wake();
    }
}

impl Flight {
    fn take_off<D: Driver>(turn: &mut Turn<D>) -> Arc<Self> {
        let flight = Arc::new(Self {
            stage: Mutex::new(Stage::Parked(None)),
            woken: AtomicBool::new(false),
            polls: AtomicU64::new(0),
            caller: AtomicWaker::new(),
            abandoned: AtomicBool::new(false),
            on_abandon: AtomicWaker::new(),
        });
        let previous = turn.lease.flight.lock().replace(flight.clone());
        drop(previous);
        turn.flight = Some(flight.clone());
        flight
    }

    pub(super) fn pulse(&self) -> Pulse {
        match &*self.stage.lock() {
            Stage::Polling(thread) if *thread == Origin::unscoped().thread => Pulse::AroundCaller,
            Stage::Parked(future) if self.woken.load(Ordering::Acquire) => Pulse::Unpolled {
                polls: self.polls.load(Ordering::Relaxed),
                can_move: future.is_some(),
            },
            Stage::Landed => Pulse::Landed,
            _ => Pulse::Running,
        }
    }

    /// Moves the operation to a task of its own, if it is parked and can move.
    pub(super) fn adopt(&self, executor: &Executor) {
        let mut stage = self.stage.lock();
        if let Stage::Parked(parked) = &mut *stage
            && let Some(future) = parked.take()
        {
            *stage = Stage::Adopted;
            drop(stage);
            executor.spawn(future);
            self.caller.wake();
        }
    }

    pub(super) fn poll_abandoned(&self, cx: &Context<'_>) -> Poll<()> {
        self.on_abandon.register(cx.waker());
        if self.abandoned.load(Ordering::Acquire) { Poll::Ready(()) } else { Poll::Pending }
    }

    fn poll_inside<F: Future + ?Sized>(
        self: &Arc<Self>,
        future: Pin<&mut F>,
        cx: &Context<'_>,
    ) -> Poll<F::Output> {
        self.caller.register(cx.waker());
        self.woken.store(false, Ordering::Release);
        self.polls.fetch_add(1, Ordering::Relaxed);
        future.poll(&mut Context::from_waker(&waker_ref(self)))
    }

    /// Returns whether the operation had moved to its own task.
    fn land(&self) -> bool {
        let stage = std::mem::replace(&mut *self.stage.lock(), Stage::Landed);
        drop((self.caller.take(), self.on_abandon.take()));
        matches!(stage, Stage::Adopted)
    }

    /// `Ready` once the operation has finished or moved.
    fn poll_owned(self: &Arc<Self>, cx: &Context<'_>) -> Poll<()> {
        let mut stage = self.stage.lock();
        let Stage::Parked(parked) = &mut *stage else { return Poll::Ready(()) };
        let Some(mut future) = parked.take() else { return Poll::Ready(()) };
        *stage = Stage::Polling(Origin::unscoped().thread);
        drop(stage);
        let poll = self.poll_inside(future.as_mut(), cx);
        if poll.is_pending() {
            *self.stage.lock() = Stage::Parked(Some(future));
        }
        poll
    }
}

/// Watches a future that borrows from its caller.
pub(super) fn watch<D: Driver>(turn: &mut Turn<D>) -> Watched {
    Watched(Flight::take_off(turn))
}

/// Dropping it lands the flight, so that one which panicked is not taken to be running.
pub(super) struct Watched(Arc<Flight>);

impl Watched {
    /// Returns whether the operation had moved to its own task.
    fn land(self) -> bool {
        self.0.land()
    }

    pub(super) async fn run<F: Future>(self, future: F) -> F::Output {
        let mut future = pin!(future);
        poll_fn(|cx| {
            *self.0.stage.lock() = Stage::Polling(Origin::unscoped().thread);
            let poll = self.0.poll_inside(future.as_mut(), cx);
            *self.0.stage.lock() = Stage::Parked(None);
            poll
        })
        .await
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.land();
    }
}

/// Runs `work` to its end, whatever the caller does. The turn comes back unless the work moved.
pub(crate) async fn fly<D, T, F>(
    mut turn: Turn<D>,
    work: impl FnOnce(Turn<D>) -> F,
) -> (Option<Turn<D>>, Result<T, Error>)
where
    D: Driver,
    T: Send + 'static,
    F: Future<Output = (Turn<D>, Result<T, Error>)> + Send + 'static,
{
    let watched = watch(&mut turn);
    let mut pilot = Pilot { flight: watched.0.clone(), lease: Some(turn.lease.clone()) };
    let (sender, mut receiver) = oneshot::channel();
    let future = work(turn).map(move |(turn, result)| {
        // A caller that has stopped polling must not sit on the turn.
        let turn = (!watched.land()).then_some(turn);
        drop(sender.send((turn, result)));
    });
    *pilot.flight.stage.lock() = Stage::Parked(Some(Box::pin(future)));
    poll_fn(|cx| pilot.flight.poll_owned(cx)).await;
    // Not through `await` at first: a spent budget would park a turn in the channel.
    let answer = match receiver.try_recv() {
        Ok(answer) => Ok(answer),
        Err(oneshot::error::TryRecvError::Empty) => receiver.await.map_err(drop),
        Err(oneshot::error::TryRecvError::Closed) => Err(()),
    };
    pilot.lease = None;
    let lost = "the task that was finishing the statement panicked, or its runtime ended";
    answer.unwrap_or_else(|()| {
        (None, Err(Error::new(ErrorKind::OutcomeUnknown, format!("outcome unknown: {lost}"))))
    })
}

/// Hands the operation over to the pool if the caller is dropped before the end.
struct Pilot<D: Driver> {
    flight: Arc<Flight>,
    lease: Option<Arc<super::Lease<D>>>,
}

impl<D: Driver> Drop for Pilot<D> {
    fn drop(&mut self) {
        let Some(lease) = &self.lease else { return };
        let stage = self.flight.stage.lock();
        if matches!(*stage, Stage::Parked(_) | Stage::Adopted) {
            // Under the flight's lock, so that the turn cannot have passed to another.
            lease.gate.apply(|turns| turns.set_holder(super::Hold::JANITOR));
        }
        drop(stage);
        self.flight.abandoned.store(true, Ordering::Release);
        self.flight.on_abandon.wake();
        self.flight.adopt(&lease.shared.executor);
    }
}
