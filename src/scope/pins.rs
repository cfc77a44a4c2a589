//! Why an elastic scope holds a connection, and letting go of it when no reason is left.
//!
//! An elastic scope's holdings are always behind their lock. While a pool is *pinned*, the scope
//! shares one connection of it as any scope does. Each reason is a value that counts until it is
//! dropped: a [`Tie`] in a `Conn`, or a [`Nest`] in a nested scope. State sets a pin that lasts. When
//! the last goes, and the statements that shared the connection have ended, that goes back.

use super::holdings::{Claim, Holdings};
use crate::rt::Mutex;
use crate::server::AnyHandle;
use slab::Slab;
use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

pub(super) type SharedHoldings = Arc<Mutex<Holdings>>;

#[derive(Default)]
pub(super) struct Elastic {
    /// How many ordinary scopes are running inside it. They pin every pool.
    nested: usize,
    pools: Vec<Pins>,
    /// The checkouts of transactions that began while nothing was pinned. The scope's end revokes
    /// them. A place is empty once its checkout has become the pinned one.
    pub(super) transactions: Slab<Option<Arc<dyn AnyHandle>>>,
}

#[derive(Default)]
pub(super) struct Pins {
    pool: u64,
    /// Goes up at `release()`, which voids the ties so far.
    epoch: u32,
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
        match self.pools.iter().position(|pins| pins.pool == pool) {
            Some(index) => &mut self.pools[index],
            None => self.pools.push_mut(Pins { pool, ..Pins::default() }),
        }
    }

    pub(super) fn is_pinned(&mut self, pool: u64) -> bool {
        self.nested > 0 || self.pins(pool).is_pinned()
    }

    /// Counts one more reason to hold a connection. It must go into a [`Tie`].
    pub(super) fn count(&mut self, pool: u64, pins_it: bool) -> Reason {
        let pins = self.pins(pool);
        *pins.count(pins_it) += 1;
        Reason::Counted { pins_it, epoch: pins.epoch }
    }

    /// The pinned connection has been given back early.
    pub(super) fn unpin(&mut self, pool: u64) {
        let pins = self.pins(pool);
        pins.epoch = pins.epoch.wrapping_add(1);
        pins.has_state = false;
        pins.handles = 0;
        pins.sharers = 0;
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

/// Runs one event. Then, with the lock released, it gives back what is no longer needed, and wakes
/// those who need not wait any more.
pub(super) fn update<R>(shared: &SharedHoldings, event: impl FnOnce(&mut Holdings) -> R) -> R {
    let mut unneeded = Vec::new();
    let mut woken = Vec::new();
    let mut holdings = shared.lock();
    let result = event(&mut holdings);
    if let Some(mut elastic) = holdings.elastic.take() {
        let is_ended = holdings.is_ended;
        for pins in &mut elastic.pools {
            let is_pinned = elastic.nested > 0 || pins.is_pinned();
            if is_ended || (is_pinned && holdings.held(pins.pool).is_some()) {
                woken.extend(mem::take(&mut pins.waiting).into_values());
            } else if !is_pinned && pins.sharers == 0 {
                unneeded.extend(holdings.entry(pins.pool).take_handle());
            }
        }
        holdings.elastic = Some(elastic);
    }
    drop(holdings);
    for waker in woken {
        waker.wake();
    }
    for (handle, last_taken) in unneeded {
        handle.end(last_taken);
    }
    result
}

/// What a `Conn` is to its elastic scope.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Counted {
        pins_it: bool,
        epoch: u32,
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
        update(&self.holdings, |holdings| {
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
        let own = update(&self.holdings, |holdings| {
            let elastic = holdings.elastic.as_mut()?;
            match self.reason {
                Reason::Counted { pins_it, epoch } => {
                    let pins = Some(elastic.pins(self.pool)).filter(|pins| pins.epoch == epoch)?;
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

/// Pins an elastic scope for an ordinary one that has joined it.
pub(super) struct Nest(SharedHoldings);

impl Nest {
    pub(super) fn new(holdings: &SharedHoldings) -> Self {
        update(holdings, |holdings| {
            if let Some(elastic) = &mut holdings.elastic {
                elastic.nested += 1;
            }
        });
        Self(holdings.clone())
    }

    pub(super) fn is_in(&self, holdings: &SharedHoldings) -> bool {
        Arc::ptr_eq(&self.0, holdings)
    }
}

impl Drop for Nest {
    fn drop(&mut self) {
        update(&self.0, |holdings| {
            if let Some(elastic) = &mut holdings.elastic {
                elastic.nested -= 1;
            }
        });
    }
}
