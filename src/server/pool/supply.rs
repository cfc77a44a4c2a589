//! Having connections ready for those who wait.

use super::actions::Action;
use super::{Job, Phase, Priority, State};
use crate::base::{Error, ErrorKind};
use crate::contract::Driver;

impl<D: Driver> State<D> {
    /// Matches supply to demand: uses idle connections for the waiters, then opens more.
    #[inline]
    pub(super) fn settle(&mut self) {
        if !self.idle.is_empty() {
            self.serve_from_idle();
        }
        if self.slots.total() < self.config.max_size {
            self.open_more();
        }
    }

    fn serve_from_idle(&mut self) {
        while let (Some(key), Some(link)) = (self.next_to_serve(), self.idle.last()) {
            let is_stale = link.life.verified.after(self.config.ping_after) <= self.now;
            let checking = self.slots.count(Phase::Checking);
            let has_enough = is_stale && checking >= self.servable(self.waiters.len());
            let rank = self.waiters.at(key).rank();
            match self.idle.pop_if(|_| !has_enough) {
                Some(link) if self.is_retired(&link) => self.start(link, Phase::Closing),
                Some(link) if self.must_make_room(rank, &link) => self.make_room(link),
                Some(link) if is_stale => self.start(link, Phase::Checking),
                Some(link) => self.grant(link, key),
                None => break,
            }
        }
    }

    fn open_more(&mut self) {
        // In a group, the quota decides.
        while self.share.is_none() && self.wants_another() {
            if self.backoff.retry_at() > self.now {
                return self.set_alarm(self.backoff.retry_at());
            }
            self.actions.push(Action::Start(self.slots.open(self.now), Job::Connect));
        }
    }

    pub(super) fn may_connect(&self) -> bool {
        let is_stopped = self.closed.is_some() || self.is_paused;
        let has_room = self.slots.total() < self.config.max_size;
        has_room && !is_stopped && self.slots.count(Phase::Connecting) < self.backoff.window
    }

    fn wants_another(&self) -> bool {
        if !self.may_connect() {
            return false;
        }
        let connecting = self.slots.count(Phase::Connecting);
        let coming = self.idle.len() + self.slots.count(Phase::Checking) + connecting;
        // Waiters do not count on a reset, which may be stuck behind the last owner's statement.
        let spare = self.config.min_idle.saturating_sub(self.slots.count(Phase::Resetting));
        let first = usize::from(self.warming_up > 0 && self.open_connections() == 0);
        let wanted = self.servable(self.waiting()).saturating_add(spare).max(first);
        coming < wanted
    }

    pub(super) fn open_connections(&self) -> usize {
        self.slots.total() - self.slots.count(Phase::Connecting) - self.slots.count(Phase::Closing)
    }

    pub(super) fn in_use(&self) -> usize {
        self.slots.count(Phase::Ready) - self.idle.len()
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiters.len() + self.held_back
    }

    /// The cap is on waiters beyond those for whom a connection is on its way. Urgent ones count
    /// only each other.
    pub(super) fn check_room(&self, waiters: usize, priority: Priority) -> Result<(), Error> {
        let Some(cap) = self.config.max_waiters else { return Ok(()) };
        let (waiters, size) = match priority {
            Priority::ORDINARY => (waiters, self.ordinary_size()),
            Priority::URGENT => (self.waiters.at_least(priority).count(), self.size_limit()),
            // Its caller has been let in already.
            _ => return Ok(()),
        };
        if waiters < cap.saturating_add(size.saturating_sub(self.in_use())) {
            return Ok(());
        }
        let name = &self.config.name;
        let message = format!("the queue of pool {name:?} is full: max_waiters is {cap}");
        Err(Error::new(ErrorKind::QueueFull, message))
    }
}
