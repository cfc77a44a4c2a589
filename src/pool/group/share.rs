//! One pool's dealings with its group.

use super::Group;
use super::ledger::{Next, Standing};
use crate::Driver;
use crate::pool::effects::Effect;
use crate::pool::waiters::Rank;
use crate::pool::{Job, Phase, Shared, State};
use crate::time::{TICK, Time};
use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// For how long a close or a reset is counted on. One whose server is silent takes far longer.
const PATIENCE: Duration = Duration::from_millis(250);

pub(in crate::pool) struct Share<D: Driver> {
    pub(in crate::pool) group: Arc<Group<D>>,
    pool: Weak<Shared<D>>,
    reported: Standing,
    /// Its place while it wants room in no waiter's place.
    own_rank: Option<Rank>,
    /// The ledger has something for it to do, though its standing may not have changed.
    is_nudged: bool,
}

impl<D: Driver> Share<D> {
    pub(in crate::pool) fn new(group: Arc<Group<D>>, pool: Weak<Shared<D>>) -> Box<Self> {
        let reported = Standing::default();
        Box::new(Self { group, pool, reported, own_rank: None, is_nudged: false })
    }
}

impl<D: Driver> State<D> {
    /// Whether a connection must be closed for another pool, rather than serve a caller of this rank.
    pub(in crate::pool) fn must_make_room(&self, rank: Rank) -> bool {
        let Some(share) = &self.share else { return false };
        share.group.ledger.lock().is_short_before(rank, share.reported.wants)
    }

    /// Whether only the group's cap keeps it from opening a connection.
    pub(in crate::pool) fn waits_for_room(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.reported.wants.is_some())
    }

    /// Whether one more connection would need another's place.
    pub(in crate::pool) fn is_short_of_room(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.group.ledger.lock().free() == 0)
    }

    /// Whether another pool of its group waits for room.
    pub(in crate::pool) fn others_wait_for_room(&self) -> bool {
        let own = usize::from(self.waits_for_room());
        self.share.as_ref().is_some_and(|share| share.group.ledger.lock().wanting() > own)
    }

    /// Reports to the group, and does as it is told. Every event ends with this.
    pub(in crate::pool) fn share_out(&mut self) {
        while let Some(next) = self.report() {
            match next {
                Next::Open => self.effects.push(Effect::Start(self.slots.open(), Job::Connect)),
                Next::Evict => {
                    let link = self.idle.remove(0);
                    self.start(link, Phase::Closing);
                }
                Next::Nudge(pool) => return self.effects.push(Effect::Nudge(pool)),
                Next::Rest => return,
            }
        }
    }

    fn report(&mut self) -> Option<Next<Weak<Shared<D>>>> {
        let standing = self.standing();
        // A tick finds that nothing is left to wait for, which lets the group forget the pool.
        if standing.size == 0 && self.share.as_ref()?.reported.size > 0 && self.has_keeper {
            self.keep_ticking();
        }
        let Share { group, pool, reported, is_nudged, .. } = self.share.as_deref_mut()?;
        let is_news = std::mem::take(is_nudged) || standing != *reported || standing.wants_spare;
        let next = is_news.then(|| group.ledger.lock().report(pool, reported, standing))?;
        // Whatever it does next, it must report again.
        *is_nudged = matches!(next, Next::Open | Next::Evict);
        Some(next)
    }

    fn standing(&mut self) -> Standing {
        let (closing, resetting) = (self.brief(Phase::Closing), self.brief(Phase::Resetting));
        let connecting = self.slots.count(Phase::Connecting);
        // Slow start, so that a server which does not answer ties up little of the cap.
        let mut may_open = connecting < self.open_connections().max(1) && self.wants_another();
        if may_open && self.backoff.retry_at() > self.now {
            self.look_again(self.backoff.retry_at());
            may_open = false;
        }
        let coming = self.idle.len() + self.slots.count(Phase::Checking) + connecting + resetting;
        let is_needed = may_open && self.servable(self.waiters.len()) > coming;
        let waiter = is_needed.then(|| self.waiters.iter().nth(coming)).flatten();
        let rank = waiter.map(|(_, waiter)| waiter.rank());
        let is_warming_up = may_open && self.warming_up > 0 && self.open_connections() == 0;
        // After a failed connect it goes to the back, or its waiters would hold up all behind them.
        let has_failed = rank.is_some() && self.connect_error.is_some();
        let own_rank = self.own_rank(has_failed || (rank.is_none() && is_warming_up));
        Standing {
            size: self.slots.total(),
            closing,
            wants: own_rank.or(rank),
            wants_spare: may_open && coming < self.config.min_idle + self.held_back,
            idle_since: self.idle.first().map(|link| link.life.idle_order),
        }
    }

    fn own_rank(&mut self, is_needed: bool) -> Option<Rank> {
        let Share { group, own_rank, .. } = self.share.as_deref_mut()?;
        *own_rank = is_needed.then(|| own_rank.unwrap_or_else(|| Rank::last(group.next_order())));
        *own_rank
    }

    /// How many jobs of a phase are still counted on. The keeper comes when the first no longer is.
    fn brief(&mut self, phase: Phase) -> usize {
        if self.slots.count(phase) == 0 {
            return 0;
        }
        let ends = self.slots.since(phase).map(|since| since + PATIENCE);
        let (count, first) = (ends.filter(|end| *end > self.now))
            .fold((0, Time::NEVER), |(count, first), end| (count + 1, first.min(end)));
        self.look_again(first);
        count
    }

    /// Starting a keeper is left to the waiters. A runtime that is ending would drop one after another.
    fn look_again(&mut self, at: Time) {
        if self.has_keeper {
            self.set_alarm(at);
        }
    }
}

impl<D: Driver> Shared<D> {
    /// Has a pool do what the ledger has for it, and then each that this leaves something to.
    pub(in crate::pool) fn nudge(first: Weak<Self>) {
        let mut next = Some(first);
        while let Some(pool) = next.and_then(|pool| pool.upgrade()) {
            next = pool.update(|state| {
                state.share.iter_mut().for_each(|share| share.is_nudged = true);
                state.share_out();
                match state.effects.others.pop_if(|it| matches!(it, Effect::Nudge(_)))? {
                    Effect::Nudge(next) => Some(next),
                    _ => None,
                }
            });
        }
    }

    /// Resolves if a connect has had its place in a group for long, while another pool needs it.
    /// Half of `checkout_timeout` leaves that pool's waiter time to be served.
    pub(in crate::pool) async fn crowded_out(&self) {
        if self.group.is_none() {
            return pending().await;
        }
        self.executor.sleep((self.config.checkout_timeout / 2).max(PATIENCE)).await;
        while !self.lock().others_wait_for_room() {
            self.executor.sleep(TICK).await;
        }
    }
}
