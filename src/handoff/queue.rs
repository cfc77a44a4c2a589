//! The fair queue: the pool's machine behind its lock, and the future that waits in it.

use crate::machine::lending::{Asked, Condition, Grant, Limits, Machine, Polled};
use crate::machine::line::{Place, WaiterId};
use crate::machine::slots::Stamp;
use crate::machine::time::Time;
use crate::machine::{Effect, Effects, Job, Parts};
use crate::sync::{AtomicBool, Mutex, Ordering};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

/// The world around a queue. Only `now` is ever called under the lock.
pub(crate) trait Host: Sized {
    type Parts: Parts;

    fn queue(&self) -> &Queue<Self::Parts>;
    fn now(&self) -> Time;
    /// Whether the keeper has missed its ticks, as in a process that was frozen. Must be cheap.
    fn is_keeper_late(&self) -> bool;
    fn start(&self, stamp: Stamp, job: Job<Self::Parts>);
    fn rouse_keeper(&self);
    fn changed(&self);

    /// Runs one event, then carries out its effects with the lock released.
    #[inline]
    fn apply<R>(
        &self,
        event: impl FnOnce(&mut Machine<Self::Parts>, &mut Effects<Self::Parts>) -> R,
    ) -> R {
        let mut effects = Effects::new();
        let mut machine = self.queue().machine.0.lock();
        if machine.is_dozing() {
            machine.advance(self.now());
        }
        let result = event(&mut machine, &mut effects);
        drop(machine);
        if effects.is_empty() {
            // Nothing was pushed, so nothing leaks, and the call to its destructor is saved.
            std::mem::forget(effects);
        } else {
            perform(self, &mut effects);
        }
        result
    }

    /// Like `apply`, for an event that needs the exact time.
    #[inline(always)]
    fn apply_now<R>(
        &self,
        event: impl FnOnce(&mut Machine<Self::Parts>, &mut Effects<Self::Parts>) -> R,
    ) -> R {
        let now = self.now();
        self.apply(|machine, effects| {
            machine.advance(now);
            event(machine, effects)
        })
    }

    #[inline]
    fn give_back(&self, stamp: Stamp, item: <Self::Parts as Parts>::Item, condition: Condition) {
        self.apply(|machine, effects| machine.give_back(stamp, item, condition, effects));
    }
}

fn perform<H: Host>(host: &H, effects: &mut Effects<H::Parts>) {
    let one = |effect| match effect {
        Effect::Wake(waker) => waker.wake(),
        Effect::Start(stamp, job) => host.start(stamp, job),
        Effect::Rouse => host.rouse_keeper(),
        Effect::Changed => host.changed(),
        Effect::DropWaker(waker) => drop(waker),
        Effect::DropTether(tether) => drop(tether),
        Effect::DropFailure(failure) => drop(failure),
    };
    // Popping is far cheaper than a draining iterator.
    effects.reverse();
    while let Some(effect) = effects.pop() {
        one(effect);
    }
}

/// On cache lines of its own, so that writing it does not slow those who read its neighbours.
#[repr(align(128))]
struct Apart<T>(T);

pub(crate) struct Queue<P: Parts> {
    machine: Apart<Mutex<Machine<P>>>,
    /// Whether the last caller had to wait. Only a hint, to spare the next one a futile attempt.
    crowded: AtomicBool,
}

impl<P: Parts> Queue<P> {
    pub(crate) fn new(limits: Limits) -> Self {
        Self { machine: Apart(Mutex::new(Machine::new(limits))), crowded: AtomicBool::new(false) }
    }

    /// Looks without reading the clock, for a caller whose runtime may keep another time.
    pub(crate) fn peek<R>(&self, look: impl FnOnce(&Machine<P>) -> R) -> R {
        look(&self.machine.0.lock())
    }
}

pub(crate) enum Refusal<F> {
    Full,
    Failed(F),
}

pub(crate) enum Entry<'a, H: Host> {
    Served(Grant<H::Parts>),
    Queued(Ticket<'a, H>),
}

type Who<H> = <<H as Host>::Parts as Parts>::Who;
pub(crate) type Failure<H> = <<H as Host>::Parts as Parts>::Failure;

/// Takes an idle connection without a waker, a timer or a precise clock.
#[inline]
pub(crate) fn try_take<H: Host>(host: &H, who: Who<H>) -> Option<Grant<H::Parts>> {
    if host.queue().crowded.load(Ordering::Relaxed) || host.is_keeper_late() {
        return None;
    }
    host.apply(|machine, effects| machine.try_take(who, effects))
}

/// Takes a connection or joins the line. A caller that was lent a `dead` one keeps its place.
#[inline(always)]
pub(crate) fn enter<'a, H: Host>(
    host: &'a H,
    who: Who<H>,
    dead: Option<Box<Grant<H::Parts>>>,
    waker: &Waker,
) -> Result<Entry<'a, H>, Refusal<Failure<H>>> {
    let waker = waker.clone();
    let place: Option<Place> = dead.as_ref().map(|grant| grant.place);
    // Unboxed first, so that nothing is freed under the lock.
    let dead = dead.map(|dead| (dead.stamp, dead.item));
    let asked = host.apply_now(|machine, effects| {
        if let Some((stamp, item)) = dead {
            machine.give_back(stamp, item, Condition::Broken, effects);
        }
        machine.ask(who, place, waker, effects)
    });
    let crowded = !matches!(asked, Asked::Served(_));
    if host.queue().crowded.load(Ordering::Relaxed) != crowded {
        host.queue().crowded.store(crowded, Ordering::Relaxed);
    }
    match asked {
        Asked::Served(grant) => Ok(Entry::Served(grant)),
        Asked::Queued(id) => {
            Ok(Entry::Queued(Ticket { host, id, member: 0, stage: Stage::JustQueued }))
        }
        Asked::Full => Err(Refusal::Full),
        Asked::Closed(failure) => Err(Refusal::Failed(failure)),
    }
}

#[derive(PartialEq)]
enum Stage {
    /// The machine already has the waker of the poll that is under way.
    JustQueued,
    Waiting,
    Done,
}

/// One member's share of a wait. Dropping it leaves the line.
pub(crate) struct Ticket<'a, H: Host> {
    host: &'a H,
    pub(crate) id: WaiterId,
    pub(crate) member: usize,
    stage: Stage,
}

impl<'a, H: Host> Ticket<'a, H> {
    /// Shares a sibling's wait, if that is still going on.
    pub(crate) fn join(host: &'a H, id: WaiterId) -> Option<Self> {
        let member = host.apply(|machine, _| machine.join(id))?;
        Some(Self { host, id, member, stage: Stage::Waiting })
    }

    #[inline(always)]
    fn poll_with(&self, mut waker: Option<Waker>) -> Polled<H::Parts> {
        self.host.apply(|machine, effects| machine.poll(self.id, self.member, &mut waker, effects))
    }
}

impl<H: Host> Future for Ticket<'_, H> {
    /// `None` means that another member took the connection.
    type Output = Result<Option<Grant<H::Parts>>, Failure<H>>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.stage == Stage::JustQueued {
            self.stage = Stage::Waiting;
            return Poll::Pending;
        }
        // Most polls follow a grant, and need not pay for a clone of the waker.
        let mut waker = None;
        let output = loop {
            let is_last = waker.is_some();
            match self.poll_with(waker) {
                Polled::Pending if is_last => return Poll::Pending,
                Polled::Pending => waker = Some(cx.waker().clone()),
                Polled::Served(grant) => break Ok(Some(grant)),
                Polled::Gone => break Ok(None),
                Polled::Failed(failure) => break Err(failure),
            }
        };
        self.stage = Stage::Done;
        Poll::Ready(output)
    }
}

impl<H: Host> Drop for Ticket<'_, H> {
    fn drop(&mut self) {
        if self.stage != Stage::Done {
            self.host.apply(|machine, effects| machine.leave(self.id, self.member, effects));
        }
    }
}
