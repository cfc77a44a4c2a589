//! Keeping the handles that share a connection from changing each other's results.
//!
//! On a plain pool each handle has a connection of its own. Here a helper may see what its caller has
//! left, and leave something for it. Between any other two handles that would be a wrong result, so
//! the connection remembers who has left what, and the one who would meet it is refused.
//!
//! Time is the lease's count of events. Two handles are *siblings* if one of these shows it:
//!
//! - The younger was taken while the older waited for the checkout, or had a statement pending.
//! - The older had a turn after the younger was taken, and before either left the state.
//! - The older runs something while the younger, which has left state, is still there.
//! - One's statement waited while the other's left the state.
//!
//! A branch that asks late, while its sibling waits for something else, looks just like a helper. So
//! no helper may take over the very setting, lock or transaction that a live handle has.

use super::Level;
use crate::base::{Error, Site};
use crate::contract::{Driver, Kept, Leftovers, StateChange};
use crate::server::Link;
use std::sync::Weak;

/// An owner may leave state for ever. Those who have gone are forgotten first.
const MOST_MARKS: usize = 32;

/// A handle that a user has, with its clones.
#[derive(Clone, Copy)]
pub(crate) struct User {
    /// When it was taken.
    pub(crate) number: u64,
    /// The handles from this one on are its siblings, if they are older.
    pub(crate) siblings_from: u64,
    pub(crate) site: Site,
}

impl User {
    /// The number of the handle that has checked the connection out.
    pub(super) const FIRST: u64 = 1;
    pub(super) const NO_SIBLINGS: u64 = u64::MAX;

    #[inline]
    pub(crate) fn first(site: Site) -> Self {
        Self { number: Self::FIRST, siblings_from: Self::NO_SIBLINGS, site }
    }
}

/// One statement or guard.
#[derive(Clone, Copy)]
pub(crate) struct Act {
    /// `None` for a call on the pool.
    pub(crate) user: Option<User>,
    pub(crate) site: Site,
    /// Its first turn, which names it.
    pub(crate) turn: u64,
    /// It had to wait for the turns from this one on.
    pub(crate) waited_from: u64,
    /// The outermost of the pool's transactions that it is in.
    pub(crate) transaction: Option<Level>,
}

struct Mark {
    by: Act,
    /// It lasts as long as the handle.
    life: Weak<()>,
    kind: Kept,
    key: Option<std::num::NonZeroU32>,
    /// It ends with its transaction.
    is_local: bool,
}

/// The latest statement that replaced the id, or the counts.
struct Latest {
    by: Act,
    /// The oldest handle that has ever done so.
    oldest: u64,
    /// It had waited for the one before.
    is_contested: bool,
}

/// What the present owner's handles have left on a connection.
#[derive(Default)]
pub(crate) struct Marks {
    marks: Vec<Mark>,
    /// A call that only the driver can see into, and the driver's count of changes before it.
    unseen: Option<(Act, u64)>,
    id: Option<Latest>,
    counts: Option<Latest>,
}

impl<D: Driver> Link<D> {
    /// The present owner's.
    pub(crate) fn marks(&mut self) -> &mut Marks {
        let marks = self.marks.get_or_insert_default();
        if !self.session.begin_marks() {
            marks.clear();
        }
        marks
    }
}

impl Marks {
    fn clear(&mut self) {
        self.marks.clear();
        self.unseen = None;
        self.id = None;
        self.counts = None;
    }

    /// Takes the driver's count of changes as a turn begins. If `act` is given, its own show at the next.
    pub(crate) fn count_changes(&mut self, changes: u64, act: Option<Act>) {
        let earlier = std::mem::replace(&mut self.unseen, act.map(|act| (act, changes)));
        if let Some((by, _)) = earlier.filter(|(_, before)| *before != changes) {
            self.add(Mark { by, life: Weak::new(), kind: Kept::Other, key: None, is_local: false });
        }
    }

    /// Fails if another's state could change the result of `act`, or the other way round.
    pub(crate) fn check(
        &self,
        act: &Act,
        change: StateChange,
        leftovers: Leftovers,
    ) -> Result<(), Error> {
        if let Some(mark) = self.marks.iter().find(|mark| mark.clashes(act, change)) {
            let what = match mark.kind {
                Kept::Lock => "has taken a lock or a watch",
                Kept::Transaction => "has begun a transaction",
                Kept::Setting => "has changed a setting",
                Kept::Other => "has left state",
            };
            return Err(refusal(act, &mark.by, what));
        }
        let read = [
            (leftovers.reads_id, &self.id, "has replaced the last insert id"),
            (leftovers.reads_counts, &self.counts, "has replaced the last row count"),
        ];
        for (is_read, latest, what) in read {
            if let Some(latest) = latest.as_ref().filter(|it| is_read && it.misleads(act)) {
                return Err(refusal(act, &latest.by, what));
            }
        }
        Ok(())
    }

    pub(crate) fn note_change(&mut self, by: Act, life: Weak<()>, change: StateChange) {
        self.marks.retain(|mark| match mark.kind {
            Kept::Lock => !(change.ends_locks && mark.by.handle() == by.handle()),
            Kept::Transaction => !change.ends_transaction,
            Kept::Setting | Kept::Other => true,
        });
        if let Some(kind) = change.leaves.filter(|_| !change.is_local || by.transaction.is_some()) {
            self.add(Mark { by, life, kind, key: change.key, is_local: change.is_local });
        }
    }

    pub(crate) fn note_leftovers(&mut self, by: Act, leftovers: Leftovers) {
        if leftovers.makes_id {
            Latest::replace(&mut self.id, by);
        }
        if leftovers.makes_counts {
            Latest::replace(&mut self.counts, by);
        }
    }

    /// The turn that left the value which a statement reads, or zero.
    pub(crate) fn made_in(&self, leftovers: Leftovers) -> u64 {
        let latest = if leftovers.reads_counts { &self.counts } else { &self.id };
        latest.as_ref().map_or(0, |latest| latest.by.turn)
    }

    fn add(&mut self, new: Mark) {
        let name = |it: &Mark| (it.by.handle(), it.kind, it.key, it.is_local);
        self.marks.retain(|mark| name(mark) != name(&new));
        if self.marks.len() == MOST_MARKS {
            self.marks.remove(self.marks.iter().position(|mark| !mark.is_live()).unwrap_or(0));
        }
        self.marks.push(new);
    }
}

impl Act {
    fn handle(&self) -> Option<u64> {
        self.user.map(|user| user.number)
    }

    fn is_same_as(&self, other: &Self) -> bool {
        self.turn == other.turn || (self.user.is_some() && self.handle() == other.handle())
    }

    fn has_waited_for(&self, other: &Self) -> bool {
        other.turn >= self.waited_from
    }

    fn describe(&self) -> String {
        match self.user {
            Some(user) => format!("{}, on the handle taken at {},", self.site, user.site),
            None => self.site.to_string(),
        }
    }
}

impl Mark {
    fn is_live(&self) -> bool {
        self.life.strong_count() > 0
    }

    fn clashes(&self, act: &Act, change: StateChange) -> bool {
        if self.by.is_same_as(act) || (self.is_local && self.by.transaction != act.transaction) {
            return false;
        }
        let are_locks = self.kind == Kept::Lock && change.leaves == Some(Kept::Lock);
        // A lock whose name is a parameter could be any.
        let is_same_thing = self.key.zip(change.key).map_or(are_locks, |(one, other)| one == other);
        let has_waited = act.has_waited_for(&self.by);
        let is_sibling = match (self.by.user, act.user) {
            // Calls on the pool may well be one caller's, as in `join!` of its set-up.
            (None, None) => return has_waited && is_same_thing,
            (Some(older), Some(user)) if older.number < user.number => {
                older.number >= user.siblings_from || self.by.turn > user.number
            }
            (Some(younger), Some(user)) => user.number >= younger.siblings_from || self.is_live(),
            _ => false,
        };
        let touches_locks = change.leaves == Some(Kept::Lock) || change.ends_locks;
        ((is_sibling || has_waited) && (self.kind != Kept::Lock || touches_locks))
            || (is_same_thing && self.is_live() && !self.is_local)
    }
}

impl Latest {
    fn replace(latest: &mut Option<Self>, by: Act) {
        let oldest = latest.as_ref().map_or(u64::MAX, |it| it.oldest);
        let oldest = by.handle().map_or(oldest, |number| number.min(oldest));
        let is_contested = latest.as_ref().is_some_and(|it| match it.by.turn == by.turn {
            true => it.is_contested,
            false => by.has_waited_for(&it.by),
        });
        *latest = Some(Self { by, oldest, is_contested });
    }

    /// Whether `act` may mean the value of an earlier statement than this one.
    fn misleads(&self, act: &Act) -> bool {
        !self.by.is_same_as(act)
            && match act.user {
                Some(user) => self.oldest <= user.number && self.by.turn > user.number,
                None => self.is_contested || act.has_waited_for(&self.by),
            }
    }
}

fn refusal(act: &Act, other: &Act, what: &str) -> Error {
    let (here, there) = (act.describe(), other.describe());
    Error::misuse(format!(
        "the call at {here} was not run: the one at {there} {what} on the connection that their scope shares. \
         Give each branch a connection of its own with scopepool::isolated(), or make both calls on one handle"
    ))
}
