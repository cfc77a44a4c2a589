//! Whose turn it is on one lent connection.
//!
//! There is one token, and holding it is having the turn. Each open transaction or savepoint is a
//! level, and only callers at the innermost level may have the token.

use super::slots::Stamp;
use std::collections::BTreeMap;
use std::task::Waker;

/// Names a transaction or savepoint. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Level(u64);

impl Level {
    /// Outside any transaction.
    pub(crate) const BASE: Self = Self(0);
}

/// Names a waiter. Sorts by level, then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seat(Level, u64);

impl Seat {
    fn all(level: Level) -> std::ops::RangeInclusive<Self> {
        Self(level, 0)..=Self(level, u64::MAX)
    }
}

/// The types that the turns carry without looking inside.
pub(crate) trait TurnParts {
    type Token;
    /// Who holds the token, and for what.
    type Holder: Copy;
    /// Why the loan ended.
    type Ending: Copy;
}

pub(crate) enum Answer<P: TurnParts> {
    Yours(P::Token),
    Wait,
    LoanEnded(P::Ending),
    LevelEnded,
}

/// What the caller must do with a token that it tried to put back.
pub(crate) enum Returned<P: TurnParts> {
    Kept,
    /// Levels were abandoned meanwhile. Roll back until this many remain, then put it back again.
    Unwind(P::Token, usize),
    /// The loan has ended, so the connection goes back to the pool.
    Surrender(P::Token),
}

pub(crate) enum Ended<P: TurnParts> {
    Token(P::Token),
    /// The token is out, and will be surrendered when it comes back.
    Held(P::Holder, Stamp),
    Already,
}

/// What keeps a waiter waiting.
pub(crate) enum Obstacle<H> {
    Held(H),
    /// Another waiter has been offered the token.
    Offered(Seat, H),
    /// A transaction that the waiter is not part of is between statements.
    Level(H),
}

struct Waiter<H> {
    holder: H,
    waker: Option<Waker>,
    /// It let an offer lapse, and is passed over until it is polled again.
    dormant: bool,
}

pub(crate) struct Turns<P: TurnParts> {
    token: Option<P::Token>,
    holder: P::Holder,
    stamp: Stamp,
    ending: Option<P::Ending>,
    levels: Vec<(Level, P::Holder)>,
    must_unwind: bool,
    waiters: BTreeMap<Seat, Waiter<P::Holder>>,
    /// Set whenever the token is here and a waiter that is not dormant may have it.
    offer: Option<Seat>,
    serial: u64,
    /// Goes up each time the token moves or is offered.
    progress: u64,
    /// For the caller to wake once it has released the lock.
    pub(crate) woken: Vec<Waker>,
}

impl<P: TurnParts> Turns<P> {
    /// Starts with no loan.
    pub(crate) fn new(holder: P::Holder, ending: P::Ending) -> Self {
        Self {
            token: None,
            holder,
            stamp: Stamp::default(),
            ending: Some(ending),
            levels: Vec::new(),
            must_unwind: false,
            waiters: BTreeMap::new(),
            offer: None,
            serial: 0,
            progress: 0,
            woken: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn open(&mut self, token: P::Token, stamp: Stamp) {
        self.token = Some(token);
        self.stamp = stamp;
        self.ending = None;
    }

    /// The holder of the token put another connection in it.
    pub(crate) fn restamp(&mut self, stamp: Stamp) -> Result<(), P::Ending> {
        self.stamp = stamp;
        self.ending.map_or(Ok(()), Err)
    }

    pub(crate) fn stamp(&self) -> Stamp {
        self.stamp
    }

    pub(crate) fn is_loan(&self, stamp: Stamp) -> bool {
        self.ending.is_none() && self.stamp == stamp
    }

    pub(crate) fn progress(&self) -> u64 {
        self.progress
    }

    /// The token, if nobody has it or waits for it, and no transaction is open.
    pub(crate) fn resting(&self) -> Option<&P::Token> {
        self.token.as_ref().filter(|_| self.is_quiet())
    }

    /// Who has the token, if it is out.
    pub(crate) fn holder(&self) -> Option<P::Holder> {
        self.token.is_none().then_some(self.holder)
    }

    /// Whether nobody waits for the token, and no transaction is open.
    pub(crate) fn is_quiet(&self) -> bool {
        self.waiters.is_empty() && self.levels.is_empty()
    }

    pub(crate) fn is_ended(&self) -> bool {
        self.ending.is_some()
    }

    pub(crate) fn set_holder(&mut self, holder: P::Holder) {
        self.holder = holder;
        self.progress += 1;
    }

    #[inline]
    pub(crate) fn try_take(&mut self, level: Level, holder: P::Holder) -> Answer<P> {
        if let Some(ending) = self.ending {
            return Answer::LoanEnded(ending);
        }
        if level != self.top() {
            return if self.is_open(level) { Answer::Wait } else { Answer::LevelEnded };
        }
        match self.token.take_if(|_| self.offer.is_none()) {
            Some(token) => {
                self.set_holder(holder);
                Answer::Yours(token)
            }
            None => Answer::Wait,
        }
    }

    /// Call only after `try_take` answered `Wait`, under the same lock.
    pub(crate) fn enqueue(&mut self, level: Level, holder: P::Holder) -> Seat {
        self.serial += 1;
        let seat = Seat(level, self.serial);
        self.waiters.insert(seat, Waiter { holder, waker: None, dormant: false });
        seat
    }

    /// Any answer but `Wait` gives up the seat. `waker` is left holding whichever is not needed.
    pub(crate) fn poll(&mut self, seat: Seat, waker: &mut Option<Waker>) -> Answer<P> {
        let Some(waiter) = self.waiters.get_mut(&seat) else {
            return self.ending.map_or(Answer::LevelEnded, Answer::LoanEnded);
        };
        std::mem::swap(&mut waiter.waker, waker);
        waiter.dormant = false;
        let holder = waiter.holder;
        self.offer.take_if(|offer| *offer == seat);
        let answer = self.try_take(seat.0, holder);
        if !matches!(answer, Answer::Wait) {
            // Only one waker can go back to the caller. Waking the older one does no harm.
            let mine = self.waiters.remove(&seat).and_then(|waiter| waiter.waker);
            self.woken.extend(std::mem::replace(waker, mine));
        }
        answer
    }

    /// Gives up a seat, passing on any offer. Returns the waker, for the caller to drop.
    pub(crate) fn leave(&mut self, seat: Seat) -> Option<Waker> {
        let waiter = self.waiters.remove(&seat)?;
        if self.offer == Some(seat) {
            self.make_offer();
        }
        waiter.waker
    }

    pub(crate) fn obstacle(&self, seat: Seat) -> Option<Obstacle<P::Holder>> {
        self.waiters.get(&seat)?;
        if self.token.is_none() {
            return Some(Obstacle::Held(self.holder));
        }
        match self.offer {
            Some(offer) if offer == seat => None,
            Some(offer) => Some(Obstacle::Offered(offer, self.waiters.get(&offer)?.holder)),
            None => self.levels.last().map(|(_, holder)| Obstacle::Level(*holder)),
        }
    }

    /// Passes over a waiter that was offered the token and is not being polled.
    pub(crate) fn skip(&mut self, seat: Seat) {
        if self.offer == Some(seat)
            && let Some(waiter) = self.waiters.get_mut(&seat)
        {
            waiter.dormant = true;
            self.make_offer();
        }
    }

    #[inline]
    pub(crate) fn put_back(&mut self, token: P::Token, janitor: P::Holder) -> Returned<P> {
        if self.ending.is_some() {
            return Returned::Surrender(token);
        }
        if std::mem::take(&mut self.must_unwind) {
            self.set_holder(janitor);
            return Returned::Unwind(token, self.levels.len());
        }
        self.token = Some(token);
        self.progress += 1;
        if !self.waiters.is_empty() {
            self.make_offer();
        }
        Returned::Kept
    }

    /// Opens a level inside `parent`, unless that has ended. Only the token's holder may call it.
    pub(crate) fn push_level(&mut self, parent: Level, holder: P::Holder) -> Option<Level> {
        (self.ending.is_none() && self.top() == parent).then(|| {
            self.serial += 1;
            self.levels.push((Level(self.serial), holder));
            Level(self.serial)
        })
    }

    /// Ends a level and those inside it, and returns whether it was open. The caller holds the
    /// token, and finishes the transaction itself.
    pub(crate) fn pop_level(&mut self, level: Level) -> bool {
        let Some(index) = self.levels.iter().position(|(open, _)| *open == level) else {
            return false;
        };
        self.levels.truncate(index);
        let inside = self.waiters.split_off(&Seat(level, 0));
        self.woken.extend(inside.into_values().filter_map(|waiter| waiter.waker));
        true
    }

    /// Ends a level from outside. Nobody gets the token until it has been rolled back.
    pub(crate) fn abandon_level(&mut self, level: Level, janitor: P::Holder) -> Returned<P> {
        if !self.pop_level(level) {
            return Returned::Kept;
        }
        self.must_unwind = true;
        self.offer = None;
        self.token.take().map_or(Returned::Kept, |token| self.put_back(token, janitor))
    }

    #[inline]
    pub(crate) fn end(&mut self, ending: P::Ending) -> Ended<P> {
        if self.ending.is_some() {
            return Ended::Already;
        }
        self.ending = Some(ending);
        self.levels.clear();
        self.must_unwind = false;
        if !self.waiters.is_empty() {
            self.turn_all_away();
        }
        self.token.take().map_or(Ended::Held(self.holder, self.stamp), Ended::Token)
    }

    #[cold]
    fn turn_all_away(&mut self) {
        self.offer = None;
        let waiters = std::mem::take(&mut self.waiters);
        self.woken.extend(waiters.into_values().filter_map(|waiter| waiter.waker));
    }

    #[inline]
    fn top(&self) -> Level {
        self.levels.last().map_or(Level::BASE, |(level, _)| *level)
    }

    fn is_open(&self, level: Level) -> bool {
        level == Level::BASE || self.levels.iter().any(|(open, _)| *open == level)
    }

    fn make_offer(&mut self) {
        self.progress += 1;
        let next =
            self.waiters.range_mut(Seat::all(self.top())).find(|(_, waiter)| !waiter.dormant);
        self.offer = next.map(|(seat, waiter)| {
            self.woken.extend(waiter.waker.take());
            *seat
        });
    }
}
