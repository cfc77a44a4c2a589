//! A lent connection's turns behind their lock, and the future that waits for one.

use crate::machine::slots::Stamp;
use crate::machine::turns::{Answer, Ended, Level, Seat, TurnParts, Turns};
use crate::sync::Mutex;
use std::ops::DerefMut;
use std::task::{Context, Poll, Waker};

pub(crate) struct Gate<P: TurnParts> {
    turns: Mutex<Turns<P>>,
}

/// Why there will be no turn.
pub(crate) enum Shut<E> {
    LoanEnded(E),
    LevelEnded,
}

pub(crate) enum Arrival<'a, P: TurnParts> {
    Admitted(P::Token),
    Waiting(Waiting<'a, P>),
}

impl<P: TurnParts> Gate<P> {
    pub(crate) fn new(holder: P::Holder, ending: P::Ending) -> Self {
        Self { turns: Mutex::new(Turns::new(holder, ending)) }
    }

    /// Runs one event, then wakes whom it concerns with the lock released.
    #[inline]
    pub(crate) fn apply<R>(&self, event: impl FnOnce(&mut Turns<P>) -> R) -> R {
        let mut turns = self.turns.lock();
        let result = event(&mut turns);
        if !turns.woken.is_empty() {
            wake(turns);
        }
        result
    }

    /// Takes the token if that needs no waiting.
    #[inline]
    pub(crate) fn try_take(&self, level: Level, holder: P::Holder) -> Option<P::Token> {
        match self.turns.lock().try_take(level, holder) {
            Answer::Yours(token) => Some(token),
            _ => None,
        }
    }

    /// Takes the token, or a seat behind those who wait for it.
    #[inline]
    pub(crate) fn arrive(
        &self,
        level: Level,
        holder: P::Holder,
    ) -> Result<Arrival<'_, P>, Shut<P::Ending>> {
        let mut turns = self.turns.lock();
        match verdict(turns.try_take(level, holder)) {
            Poll::Ready(result) => result.map(Arrival::Admitted),
            Poll::Pending => {
                Ok(Arrival::Waiting(Waiting { gate: self, seat: turns.enqueue(level, holder) }))
            }
        }
    }

    /// Ends the loan that the reaper saw, unless it has ended or `is_spared` since.
    pub(crate) fn revoke(
        &self,
        stamp: Stamp,
        ending: P::Ending,
        is_spared: impl FnOnce(&Turns<P>) -> bool,
    ) -> Ended<P> {
        self.apply(|turns| {
            if turns.is_loan(stamp) && !is_spared(turns) {
                turns.end(ending)
            } else {
                Ended::Already
            }
        })
    }
}

#[cold]
fn wake<P: TurnParts>(mut turns: impl DerefMut<Target = Turns<P>>) {
    let woken = std::mem::take(&mut turns.woken);
    drop(turns);
    woken.into_iter().for_each(Waker::wake);
}

/// A seat at a gate. Dropping it leaves, and passes on any offer.
pub(crate) struct Waiting<'a, P: TurnParts> {
    gate: &'a Gate<P>,
    pub(crate) seat: Seat,
}

impl<P: TurnParts> Waiting<'_, P> {
    pub(crate) fn poll(&self, cx: &mut Context<'_>) -> Poll<Result<P::Token, Shut<P::Ending>>> {
        let mut waker = Some(cx.waker().clone());
        verdict(self.gate.apply(|turns| turns.poll(self.seat, &mut waker)))
    }
}

impl<P: TurnParts> Drop for Waiting<'_, P> {
    fn drop(&mut self) {
        drop(self.gate.apply(|turns| turns.leave(self.seat)));
    }
}

#[inline]
fn verdict<P: TurnParts>(answer: Answer<P>) -> Poll<Result<P::Token, Shut<P::Ending>>> {
    Poll::Ready(match answer {
        Answer::Yours(token) => Ok(token),
        Answer::LoanEnded(ending) => Err(Shut::LoanEnded(ending)),
        Answer::LevelEnded => Err(Shut::LevelEnded),
        Answer::Wait => return Poll::Pending,
    })
}
