//! A pool's stay on its callers' runtimes.
//!
//! A current-thread runtime runs only while someone blocks on it, so the sockets and timers that it
//! hosts may stall for good. It may therefore host a pool only while it is the pool's one caller.
//! When another comes, the pool leaves it as if it had ended: the upkeep there is dropped, and that
//! retires the connections.

use super::Mutex;
use futures::future::BoxFuture;
use scopeguard::guard;
use slab::Slab;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use tokio::runtime::Id;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Host {
    /// Any runtime with threads of its own.
    Driven,
    MayStall(Id),
}

/// A task's future, where another thread can take it away.
type Work = parking_lot::Mutex<Option<BoxFuture<'static, ()>>>;

pub(super) struct Stay {
    /// No caller can end the stay. Every checkout reads this.
    is_settled: AtomicBool,
    state: Mutex<State>,
    /// Held until the pool has left, so that no other caller takes a connection meanwhile.
    leaving: parking_lot::Mutex<()>,
}

struct State {
    /// `None` before the first caller, and once the host's tasks have all ended, as with its runtime.
    host: Option<Host>,
    tasks: Slab<Arc<Work>>,
    is_over: bool,
}

impl Stay {
    /// It `is_over` from the start for a pool that has been given a home.
    pub(super) fn new(is_over: bool) -> Self {
        let state = Mutex::new(State { host: None, tasks: Slab::new(), is_over });
        Self { is_settled: is_over.into(), state, leaving: parking_lot::Mutex::new(()) }
    }

    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.is_settled.load(Ordering::Acquire)
    }

    /// Whether this runtime is the host, and one that may stall.
    #[inline]
    pub(super) fn is_hosted_by(&self, runtime: Id) -> bool {
        matches!(self.state.lock().host, Some(Host::MayStall(host)) if host == runtime)
    }

    /// Whether the pool is on a runtime that it may have to leave.
    pub(super) fn may_stall(&self) -> bool {
        let state = self.state.lock();
        !state.is_over && matches!(state.host, Some(Host::MayStall(_)))
    }

    /// Whether a caller's runtime may have the pool's work.
    pub(super) fn is_open_to(&self, caller: Host) -> bool {
        caller == Host::Driven || {
            let state = self.state.lock();
            !state.is_over && state.host.is_none_or(|host| host == caller)
        }
    }

    /// Takes note of a caller, and leaves a host that could stall it.
    pub(super) fn meet(&self, caller: Host) {
        let host = self.choose(&mut self.state.lock(), caller);
        if host == caller || host == Host::Driven {
            return;
        }
        let _leaving = self.leaving.lock();
        let mut state = self.state.lock();
        state.is_over = true;
        let tasks = Vec::from_iter(state.tasks.iter().map(|(_, work)| work.clone()));
        drop(state);
        for work in tasks {
            let future = work.lock().take();
            drop(future);
        }
        self.is_settled.store(true, Ordering::Release);
    }

    /// The task to spawn on `runtime`. The work comes back if that is not the host.
    pub(super) fn admit(
        self: &Arc<Self>,
        runtime: Host,
        work: BoxFuture<'static, ()>,
    ) -> Result<impl Future<Output = ()> + Send + use<>, BoxFuture<'static, ()>> {
        let mut state = self.state.lock();
        if state.is_over || self.choose(&mut state, runtime) != runtime {
            return Err(work);
        }
        let work = Arc::new(Work::new(Some(work)));
        let stay = self.clone();
        let key = state.tasks.insert(work.clone());
        drop(state);
        let work = guard(work, move |work| {
            let future = work.lock().take();
            drop(future);
            stay.forget(key);
        });
        Ok(poll_fn(move |cx| {
            work.lock().as_mut().map_or(Poll::Ready(()), |future| future.as_mut().poll(cx))
        }))
    }

    /// The host, which `caller` becomes if there is none.
    fn choose(&self, state: &mut State, caller: Host) -> Host {
        if state.host.is_none() && caller == Host::Driven {
            self.is_settled.store(true, Ordering::Release);
        }
        *state.host.get_or_insert(caller)
    }

    fn forget(&self, key: usize) {
        let mut state = self.state.lock();
        state.tasks.try_remove(key);
        if state.tasks.is_empty() && !state.is_over {
            state.host = None;
            self.is_settled.store(false, Ordering::Release);
        }
    }
}
