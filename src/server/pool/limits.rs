//! Taking and offering connections in a pool that has a reserve or is in a group.
//!
//! Such a pool stays off the short paths of `state.rs`, so that no other pays for its checks.

use super::waiters::Rank;
use super::{Link, Phase, Place, Request, State};
use crate::contract::Driver;

impl<D: Driver> State<D> {
    /// The next place in the order of service, which a group's pools have in common.
    #[inline]
    pub(super) fn next_order(&mut self) -> u64 {
        match &self.share {
            None => self.slots.next_serial(),
            Some(share) => share.group.next_order(),
        }
    }

    pub(super) fn note_use(&mut self) {
        if let Some(share) = &mut self.share {
            share.last_asked = self.now;
        }
    }

    pub(super) fn take_within_limits(
        &mut self,
        Request { who, priority }: Request,
        place: Option<Place>,
    ) -> Option<Box<Link<D>>> {
        self.note_use();
        let place = place.unwrap_or_else(|| Place { order: self.next_order(), since: self.now });
        let rank = Rank::new(priority, place);
        let is_next = self.waiters.iter().next().is_none_or(|(_, first)| rank < first.rank());
        let link = self.idle.last().filter(|link| is_next && link.life.is_fresh(self.now))?;
        let is_free = self.may_lend(priority) && !self.must_make_room(rank, link);
        let mut link = self.idle.pop_if(|_| is_free)?;
        self.lend(&mut link, who);
        link.place = place;
        if !priority.is_ordinary() {
            self.count_against_reserve(&link);
        }
        Some(link)
    }

    /// A new connection always serves a waiter of its own pool, so that each connect pays off.
    pub(super) fn offer_within_limits(&mut self, mut link: Box<Link<D>>, was: Phase) {
        // A keepalive is not a use, so the connection keeps its place among the idle.
        if was != Phase::Checking {
            link.life.idle_order = self.next_order();
        }
        let at = self.idle.partition_point(|it| it.life.idle_order < link.life.idle_order);
        self.idle.insert(at, link);
        let Some(key) = self.next_to_serve() else { return };
        let link = self.idle.remove(at);
        let rank = self.waiters.at(key).rank();
        if was != Phase::Connecting && self.must_make_room(rank, &link) {
            self.make_room(link);
        } else {
            self.grant(link, key);
        }
    }
}
