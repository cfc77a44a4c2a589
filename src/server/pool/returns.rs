//! Finding the callers that give up just after they are served, where that looks like any other return.
//!
//! They all end at the same age though their holds differ. So may callers that finish, and a handle that is dropped
//! does not say why. So the pool *delays* one grant until its caller is past that age. A caller that gives up is
//! then dropped while it still waits, which the pool does see. A patient one is served a little late.
//!
//! A delayed grant is one whose slot is dated in the future. The keeper wakes its waiter.

use super::patience::{QUIET, Vote};
use super::{Link, State, Wait};
use crate::base::Time;
use crate::contract::Driver;
use std::time::Duration;

/// How close two ages are that one timer has ended.
const TIMER_SLACK: Duration = Duration::from_millis(2);
/// After a delay there is no other for so many times as long, which bounds what patient callers lose.
const REST: u32 = 50;

#[derive(Default)]
pub(super) struct Returns {
    vote: Vote,
    /// The first hold of the vote, and how far any other has been from it.
    holds: (Duration, Duration),
    /// The age that won the latest vote.
    suspect: Duration,
    /// The next grant is to be delayed.
    is_in_doubt: bool,
    /// Until when an end at that age is a giving up.
    proven_until: Time,
    rests_until: Time,
}

impl Returns {
    /// How far from the suspect age one more caller's timer may be.
    fn margin(&self) -> Duration {
        self.suspect / 50 + TIMER_SLACK
    }

    /// Takes a checkout that had waited, and says whether its end was a giving up.
    fn is_cut_short(&mut self, age: Duration, held: Duration, now: Time) -> bool {
        if now < self.proven_until {
            return age.abs_diff(self.suspect) <= TIMER_SLACK;
        } else if now < self.rests_until {
            return false;
        } else if self.vote.lead == 0 {
            self.holds = (held, Duration::ZERO);
        }
        if self.vote.cast(age, TIMER_SLACK, age / 4, now) {
            self.holds.1 = self.holds.1.max(held.abs_diff(self.holds.0));
            if self.holds.1 > 4 * TIMER_SLACK {
                *self = Self { suspect: self.vote.age, is_in_doubt: true, ..Self::default() };
            }
        }
        false
    }
}

impl<D: Driver> State<D> {
    /// A checkout that had waited for long ends.
    #[cold]
    pub(super) fn note_return(&mut self, link: &mut Link<D>, now: Time) {
        link.has_waited = false;
        self.advance(now);
        if let Some((age, held)) = self.take_ages(link.stamp)
            && self.overload().returns.is_cut_short(age, held, now)
        {
            self.gave_up(age, true);
        }
    }

    /// Says whether a waiter may not claim its grant yet. If the pool is in doubt, this is the one that it delays.
    #[cold]
    pub(super) fn delays(&mut self, key: u32) -> bool {
        let waiter = self.waiters.at(key);
        if let Some(returns) = self.overload.as_mut().map(|it| &mut it.returns)
            && let Wait::Granted(link) = &waiter.state
            && waiter.priority.is_ordinary()
            && std::mem::take(&mut returns.is_in_doubt)
            && self.now.since(waiter.place.since) >= returns.suspect / 2
        {
            let age = returns.suspect.min(self.config.checkout_timeout) + returns.margin();
            let until = waiter.place.since + age;
            returns.rests_until = until + until.since(self.now).saturating_mul(REST);
            self.slots.at(link.stamp.key).since = until;
            self.set_alarm(until);
        }
        self.is_delayed(key)
    }

    fn is_delayed(&mut self, key: u32) -> bool {
        let Wait::Granted(link) = &self.waiters.at(key).state else { return false };
        self.slots.at(link.stamp.key).since > self.now
    }

    /// A waiter is dropped. If its grant was delayed and it has left at the suspect age, that settles the doubt.
    pub(super) fn note_dropped_waiter(&mut self, key: u32, age: Duration) {
        if self.is_delayed(key)
            && let Some(returns) = self.overload.as_mut().map(|it| &mut it.returns)
            && age.abs_diff(returns.suspect) <= returns.margin()
        {
            // Long enough for those who are in the queue now.
            returns.proven_until = self.now + QUIET.max(returns.suspect);
            returns.rests_until = self.now;
        }
    }
}
