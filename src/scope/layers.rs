//! What wrappers have declared: current for each poll as a scope is, but apart from any scope.

use crate::base::Session;
use crate::contract::{Driver, Position};
use crate::rt;
use crate::server::{KeepAlive, Priority, Request, ServerPool, Who};
use scopeguard::guard;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use tokio::task;

/// No pool has either id.
const EVERY_POOL: u64 = 0;
const LINEAGE: u64 = u64::MAX;
/// A task may spawn its own successor for ever, so the list of spawners ends here.
const MOST_SPAWNERS: usize = 16;

/// What has been declared for one pool.
#[derive(Clone, Default)]
pub(crate) struct Declared {
    pool: u64,
    pub(crate) session: Option<Session>,
    /// Its work may only read.
    pub(crate) is_read: bool,
    pub(crate) position: Option<Position>,
    is_urgent: bool,
    /// The tasks that this work has come from, whose writes its reads must see.
    spawners: Vec<Option<task::Id>>,
    /// A group must not forget the pool, since the next under that key would have another id.
    _pool: Option<KeepAlive>,
}

impl Declared {
    pub(crate) fn of<D: Driver>(pool: &Arc<ServerPool<D>>) -> Self {
        Self { pool: pool.family, _pool: pool.keep_alive(), ..Self::default() }
    }

    pub(super) fn urgent() -> Self {
        Self { pool: EVERY_POOL, is_urgent: true, ..Self::default() }
    }

    fn under(&self, inner: &Self, is_lent: bool) -> Self {
        let session = match (&self.session, &inner.session) {
            (Some(outer), Some(inner)) if is_lent && outer.has_identity() => Some(inner.clone()),
            (Some(outer), Some(inner)) => Some(outer.under(inner)),
            (outer, inner) => outer.as_ref().or(inner.as_ref()).cloned(),
        };
        let is_read = self.is_read || inner.is_read;
        let position = self.position.max(inner.position);
        Self { session, is_read, position, ..inner.clone() }
    }
}

pub(crate) type Declarations = Arc<[Declared]>;

/// Another task that is polled inside this one, as on a `LocalSet`, must not see them.
type Current = Option<(Option<task::Id>, Declarations)>;

rt::local! {
    // Empty between polls, so it needs no destructor.
    static CURRENT: ManuallyDrop<Cell<Current>> = const { ManuallyDrop::new(Cell::new(None)) };
    /// Whether the current ones include `urgent`. Every waiter asks, so it is kept apart.
    static HAS_URGENT: Cell<bool> = const { Cell::new(false) };
}

fn replace(next: Current) -> Current {
    let is_urgent = next.as_ref().is_some_and(|(_, all)| all.iter().any(|it| it.is_urgent));
    _ = HAS_URGENT.try_with(|it| it.set(is_urgent));
    CURRENT.try_with(|current| current.replace(next)).ok().flatten()
}

/// What the caller is inside.
pub(crate) fn all() -> Option<Declarations> {
    let look = |current: &ManuallyDrop<Cell<Current>>| {
        let (task, all) = current.take()?;
        let own = (task == rt::task_id()).then(|| all.clone());
        current.set(Some((task, all)));
        own
    };
    CURRENT.try_with(look).ok().flatten()
}

/// What work that may run in another task takes along: what the caller is inside, and who that is.
pub(crate) fn for_hook() -> Declarations {
    handed_on().collect()
}

/// The same for a spawned task, which is neither urgent nor kept to reads.
pub(crate) fn for_spawned() -> Declarations {
    handed_on().filter(|it| !it.is_urgent).map(|it| Declared { is_read: false, ..it }).collect()
}

fn handed_on() -> impl Iterator<Item = Declared> {
    let mut all = all().map(|all| all.to_vec()).unwrap_or_default();
    let lineage = match all.iter().position(|it| it.pool == LINEAGE) {
        Some(index) => &mut all[index],
        None => all.push_mut(Declared { pool: LINEAGE, ..Declared::default() }),
    };
    if lineage.spawners.len() < MOST_SPAWNERS {
        lineage.spawners.push(rt::task_id());
    }
    all.into_iter()
}

/// The tasks that the caller has come from. `None` if they are too many to tell.
pub(crate) fn spawners() -> Option<Vec<Option<task::Id>>> {
    let known = all().and_then(|all| Some(find(&all, LINEAGE)?.spawners.clone()));
    Some(known.unwrap_or_default()).filter(|spawners| spawners.len() < MOST_SPAWNERS)
}

fn find(all: &Declarations, pool: u64) -> Option<&Declared> {
    all.iter().find(|declared| declared.pool == pool)
}

/// Reads what the caller is inside, of one pool.
pub(crate) fn read<D: Driver, R>(
    pool: &ServerPool<D>,
    f: impl FnOnce(&Declared) -> R,
) -> Option<R> {
    find(&all()?, pool.family).map(f)
}

#[inline]
pub(crate) fn is_urgent() -> bool {
    HAS_URGENT.try_with(Cell::get) == Ok(true) && all().is_some()
}

#[inline]
pub(super) fn request(who: Who) -> Request {
    Request { who, priority: Priority::new(is_urgent()) }
}

/// Declarations that go on top of whichever are current.
pub(crate) struct Layer {
    pub(super) own: Declarations,
    /// Its sessions are a lender's, and take the place of any tenant that the borrower is in.
    is_lent: bool,
    /// The latest that it was entered in, and the two together.
    merged: Option<(Declarations, Declarations)>,
    /// While it is entered, what was current before.
    outer: Current,
}

impl Layer {
    pub(crate) fn new(own: Declarations) -> Self {
        Self { own, is_lent: false, merged: None, outer: None }
    }

    pub(super) fn lent(own: Declarations) -> Self {
        Self { is_lent: true, ..Self::new(own) }
    }

    pub(super) fn enter(&mut self) {
        let task = rt::task_id();
        let outer = replace(None);
        let all = match &outer {
            Some((owner, outer)) if *owner == task => self.on_top_of(outer),
            _ => self.own.clone(),
        };
        self.outer = outer;
        replace(Some((task, all)));
    }

    pub(super) fn leave(&mut self) {
        replace(self.outer.take());
    }

    fn on_top_of(&mut self, outer: &Declarations) -> Declarations {
        self.merged.take_if(|(earlier, _)| !Arc::ptr_eq(earlier, outer));
        let merge = || {
            let others = outer.iter().filter(|it| find(&self.own, it.pool).is_none()).cloned();
            let own = self.own.iter().map(|own| {
                find(outer, own.pool)
                    .map_or_else(|| own.clone(), |outer| outer.under(own, self.is_lent))
            });
            (outer.clone(), others.chain(own).collect())
        };
        self.merged.get_or_insert_with(merge).1.clone()
    }

    pub(super) fn around<R>(&mut self, f: impl FnOnce() -> R) -> R {
        self.enter();
        let _leave = guard(self, Self::leave);
        f()
    }
}
