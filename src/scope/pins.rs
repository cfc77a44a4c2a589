//! Why an elastic scope holds a connection, and letting go of it when no reason is left.
//!
//! An elastic scope's holdings are always behind their lock. While a pool is *pinned*, the scope
//! shares one connection of it as any scope does. Each reason is a value that counts until it is
//! dropped: a [`Tie`], in a `Conn` or in the [`Nest`] of a nested scope. State sets a pin that lasts. When
//! the last goes, and the statements that shared the connection have ended, that goes back.

use super::holdings::{Claim, Holdings};
use crate::rt::Mutex;
use crate::server::AnyHandle;
use slab::Slab;
use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Weak};
use std::task::Waker;

pub(super) type SharedHoldings = Arc<Mutex<Holdings>>;

#[derive(Default)]
pub(super) struct Elastic {
    /// Only those that have a pin, a sharer or a waiter.
    pools: BTreeMap<u64, Pins>,
    /// The latest that any of them has had.
    epoch: u64,
    /// It has had a connection, so its later checkouts are no newcomers.
    pub(super) is_admitted: bool,
    /// It has begun a transaction by hand, beside which its caller may ask again.
    pub(super) has_begun_by_hand: bool,
    /// Likewise the streams that have checkouts of their own, by pool. They may outlive the scope.
    pub(super) streams: Vec<(u64, Weak<dyn AnyHandle>)>,
    /// The checkouts of transactions that began while nothing was pinned. The scope's end revokes
    /// them. A place is empty once its checkout has become the pinned one.
    pub(super) transactions: Slab<Option<Arc<dyn AnyHandle>>>,
}

#[derive(Default)]
pub(super) struct Pins {
    /// Changes at `release()`, which voids the ties so far.
    epoch: u64,
    /// How many live handles pin it.
    handles: usize,
    /// How many statements and transactions began on the pinned connection. They keep it for
    /// themselves, but draw no others to it.
    sharers: usize,
    /// It has state, and stays pinned until the scope ends.
    has_state: bool,
    /// Those who wait for a checkout of their own. Once a connection is pinned, none may be free.
    pub(super) waiting: BTreeMap<u64, Waker>,
}

impl Elastic {
    pub(super) fn pins(&mut self, pool: u64) -> &mut Pins {
        self.pools.entry(pool).or_insert_with(|| {
            self.epoch += 1;
            Pins { epoch: self.epoch, ..Pins::default() }
        })
    }

    pub(super) fn is_pinned(&self, pool: u64) -> bool {
        self.pools.get(&pool).is_some_and(Pins::is_pinned)
    }

    pub(super) fn open_streams(&self, pool: u64) -> usize {
        self.streams.iter().filter(|(of, stream)| *of == pool && stream.strong_count() > 0).count()
    }

    /// Its connection has state, and stays until the scope ends.
    pub(super) fn keep(&mut self, pool: u64) {
        self.pins(pool).has_state = true;
    }

    /// Counts one more reason to hold a connection. It must go into a [`Tie`].
    pub(super) fn count(&mut self, pool: u64, pins_it: bool) -> Reason {
        let pins = self.pins(pool);
        *pins.count(pins_it) += 1;
        Reason::Counted { pins_it, epoch: pins.epoch }
    }

    /// The pinned connection has been given back early.
    pub(super) fn unpin(&mut self, pool: u64) {
        if let Some(Pins { waiting, .. }) =
            self.pools.remove(&pool).filter(|it| !it.waiting.is_empty())
        {
            self.pins(pool).waiting = waiting;
        }
    }
}

impl Pins {
    fn is_pinned(&self) -> bool {
        self.handles > 0 || self.has_state
    }

    fn count(&mut self, pins_it: bool) -> &mut usize {
        if pins_it { &mut self.handles } else { &mut self.sharers }
    }
}

/// Runs one event that concerns a pool. Then, with the lock released, it gives back a connection that
/// is no longer needed, or wakes those who need not wait any more.
pub(super) fn update<R>(
    shared: &SharedHoldings,
    pool: u64,
    event: impl FnOnce(&mut Holdings) -> R,
) -> R {
    let mut unneeded = None;
    let mut woken = BTreeMap::new();
    let mut holdings = shared.lock();
    let result = event(&mut holdings);
    let is_held = holdings.held(pool).is_some();
    if let Some(elastic) = &mut holdings.elastic
        && let Some(pins) = elastic.pools.get_mut(&pool)
    {
        if pins.is_pinned() && is_held {
            woken = mem::take(&mut pins.waiting);
        } else if !pins.is_pinned() && pins.sharers == 0 {
            // So that a scope which visits many pools keeps nothing of those that it has left.
            if pins.waiting.is_empty() {
                elastic.pools.remove(&pool);
            }
            unneeded = holdings.entry(pool).vacate();
        }
    }
    drop(holdings);
    for waker in woken.into_values() {
        waker.wake();
    }
    if let Some((handle, last_taken)) = unneeded {
        handle.end(last_taken);
    }
    result
}

/// Tells those who wait that their scope has ended.
pub(super) fn wake_all(shared: &SharedHoldings) {
    let mut holdings = shared.lock();
    let pools = holdings.elastic.iter_mut().flat_map(|elastic| elastic.pools.values_mut());
    let woken = Vec::from_iter(pools.flat_map(|pins| mem::take(&mut pins.waiting).into_values()));
    drop(holdings);
    for waker in woken {
        waker.wake();
    }
}

/// What a `Conn` is to its elastic scope.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Counted {
        pins_it: bool,
        epoch: u64,
    },
    /// The key of a transaction's own checkout.
    Transaction(usize),
    /// It was issued in a transaction, whose own tie counts.
    Inside,
}

/// Connects a `Conn` with its elastic scope. It must be dropped after that `Conn`'s handle.
pub(crate) struct Tie {
    pub(super) holdings: SharedHoldings,
    pub(super) pool: u64,
    pub(super) reason: Reason,
}

impl Tie {
    /// The tie of the handles that are issued inside this one's transaction.
    pub(super) fn inside(&self) -> Arc<Self> {
        Arc::new(Self { holdings: self.holdings.clone(), pool: self.pool, reason: Reason::Inside })
    }

    /// Pins a connection until the scope ends. `false` if it is a transaction's own, and another
    /// has been pinned meanwhile. That one then stays pinned, for the transaction's next attempt.
    pub(super) fn pin_for_good(&self, is_it: impl Fn(&Arc<dyn AnyHandle>) -> bool) -> bool {
        update(&self.holdings, self.pool, |holdings| {
            let entry = holdings.entry(self.pool);
            let is_vacant = matches!(entry.claim, Claim::Vacant);
            let is_pinned = entry.handle().is_some_and(&is_it);
            let Some(elastic) = holdings.elastic.as_mut().filter(|_| !holdings.is_ended) else {
                return true;
            };
            let mut places = elastic.transactions.iter_mut().map(|(_, place)| place);
            let Some(own) = places.find(|place| place.as_ref().is_some_and(&is_it)) else {
                elastic.pins(self.pool).has_state |= is_pinned;
                return true;
            };
            let handle = own.take_if(|_| is_vacant);
            elastic.pins(self.pool).has_state = true;
            handle.map(|handle| holdings.entry(self.pool).claim = Claim::Held(handle)).is_some()
        })
    }
}

impl Drop for Tie {
    fn drop(&mut self) {
        let own = update(&self.holdings, self.pool, |holdings| {
            let elastic = holdings.elastic.as_mut()?;
            match self.reason {
                Reason::Counted { pins_it, epoch } => {
                    let pins =
                        elastic.pools.get_mut(&self.pool).filter(|pins| pins.epoch == epoch)?;
                    *pins.count(pins_it) -= 1;
                    None
                }
                Reason::Transaction(key) => elastic.transactions.try_remove(key)?,
                Reason::Inside => None,
            }
        });
        if let Some(handle) = own {
            handle.end(None);
        }
    }
}

/// Pins the pools that an ordinary scope uses, for as long as it runs inside an elastic one.
pub(super) struct Nest {
    holdings: SharedHoldings,
    ties: Mutex<BTreeMap<u64, Tie>>,
}

impl Nest {
    pub(super) fn new(holdings: &SharedHoldings) -> Arc<Self> {
        Arc::new(Self { holdings: holdings.clone(), ties: Mutex::new(BTreeMap::new()) })
    }

    pub(super) fn is_in(&self, holdings: &SharedHoldings) -> bool {
        Arc::ptr_eq(&self.holdings, holdings)
    }

    /// Anew each time, since `release()` may have voided the last tie.
    pub(super) fn pin(&self, pool: u64) {
        let count =
            |it: &mut Holdings| it.elastic.as_mut().map(|elastic| elastic.count(pool, true));
        if let Some(reason) = update(&self.holdings, pool, count) {
            let tie = Tie { holdings: self.holdings.clone(), pool, reason };
            let earlier = self.ties.lock().insert(pool, tie);
            drop(earlier);
        }
    }
}
