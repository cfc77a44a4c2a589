//! Where a pool's background work runs.

use super::stay::{Host, Stay};
use crate::base::shielded;
use futures::future::{Either, select};
use parking_lot::Mutex;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use tokio::runtime::{Builder, Handle, Id, RuntimeFlavor};
use tokio::sync::oneshot;
use tokio::task::coop;
use tokio::time::Sleep;

#[derive(Clone, Debug)]
pub(crate) enum Home {
    /// The runtime of whoever caused the work, or the pool's thread if there is none or it could
    /// stall another caller.
    Caller,
    Runtime(Handle),
    OwnThread,
}

impl Home {
    /// Only a current-thread runtime can pause its time, and the pool's own never does.
    pub(crate) fn keeps_real_time(&self) -> bool {
        match self {
            Self::Caller => false,
            Self::Runtime(handle) => handle.runtime_flavor() != RuntimeFlavor::CurrentThread,
            Self::OwnThread => true,
        }
    }
}

pub(crate) struct Executor {
    home: Mutex<Home>,
    /// Dropping the sender ends the thread.
    thread: Mutex<Option<(Handle, oneshot::Sender<()>)>>,
    thread_runtime: OnceLock<Id>,
    stay: Arc<Stay>,
}

impl Executor {
    pub(crate) fn new(home: Home) -> Self {
        let stay = Arc::new(Stay::new(!matches!(home, Home::Caller)));
        Self {
            home: Mutex::new(home),
            thread: Mutex::new(None),
            thread_runtime: OnceLock::new(),
            stay,
        }
    }

    fn as_host(&self, runtime: &Handle) -> Host {
        let is_current_thread = runtime.runtime_flavor() == RuntimeFlavor::CurrentThread;
        if is_current_thread && self.thread_runtime.get() != Some(&runtime.id()) {
            Host::MayStall(runtime.id())
        } else {
            Host::Driven
        }
    }

    /// Whether the pool's upkeep is on a runtime that it leaves when another caller comes.
    pub(crate) fn may_stall(&self) -> bool {
        self.stay.may_stall()
    }

    /// Comes before a caller takes a connection or waits for the pool, with no lock held.
    #[inline(always)]
    pub(crate) fn meet_caller(&self) {
        if self.stay.is_settled() {
            return;
        }
        match Handle::try_current() {
            Ok(runtime) if self.stay.is_hosted_by(runtime.id()) => {}
            _ => self.meet_stranger(),
        }
    }

    #[cold]
    fn meet_stranger(&self) {
        self.stay.meet(Handle::try_current().map_or(Host::Driven, |it| self.as_host(&it)));
    }

    /// `None` only if the system refuses a thread.
    fn handle(&self) -> Option<Handle> {
        let home = self.home.lock().clone();
        let named = match home {
            Home::Runtime(handle) => Some(handle),
            Home::Caller => {
                Handle::try_current().ok().filter(|it| self.stay.is_open_to(self.as_host(it)))
            }
            Home::OwnThread => None,
        };
        named.filter(|handle| self.timer_on(handle, Duration::ZERO).is_some()).or_else(|| {
            let mut thread = self.thread.lock();
            *thread = thread.take().or_else(start_thread);
            let (handle, _) = thread.as_ref()?;
            self.thread_runtime.get_or_init(|| handle.id());
            Some(handle.clone())
        })
    }

    /// A runtime that is shutting down drops `work` unpolled, so its clean-up must be in `Drop`.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(handle) = self.handle() {
            handle.spawn(work);
        }
    }

    /// Like [`spawn`](Self::spawn), for work that the pool starts again once it has been dropped. It
    /// is dropped when the pool leaves its runtime.
    pub(crate) fn spawn_upkeep(&self, work: impl Future<Output = ()> + Send + 'static) {
        let Some(handle) = self.handle() else { return };
        match self.stay.admit(self.as_host(&handle), Box::pin(work)) {
            Ok(task) => drop(handle.spawn(task)),
            Err(work) => self.spawn(work),
        }
    }

    /// A timer that also works for a caller whose runtime has none, or who is outside any.
    pub(crate) fn sleep(&self, duration: Duration) -> Sleep {
        let has_own_thread = matches!(*self.home.lock(), Home::OwnThread);
        let callers = Handle::try_current().ok().filter(|_| !has_own_thread);
        callers.and_then(|handle| self.timer_on(&handle, duration)).unwrap_or_else(|| {
            let handle = self.handle();
            let _context = handle.as_ref().map(Handle::enter);
            tokio::time::sleep(duration)
        })
    }

    /// `None` if `work` takes longer than `limit`.
    pub(crate) async fn timeout<F: Future>(&self, limit: Duration, work: F) -> Option<F::Output> {
        match select(pin!(work), pin!(self.sleep(limit))).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }

    /// Unlike the `futures` executor it nests, as when a transaction's body calls a blocking helper.
    pub(crate) fn block_on<F: Future>(&self, future: F) -> F::Output {
        let runtime = self.handle();
        let (parker, unparker) = parking::pair();
        let _context = runtime.as_ref().map(Handle::enter);
        let mut future = pin!(coop::unconstrained(future));
        let waker = Waker::from(unparker);
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => parker.park(),
            }
        }
    }

    /// tokio shows that a runtime has no timers only by panicking. The pool then leaves it for good.
    fn timer_on(&self, runtime: &Handle, duration: Duration) -> Option<Sleep> {
        let _context = runtime.enter();
        let timer = shielded(|| tokio::time::sleep(duration));
        if timer.is_none() {
            self.move_on(true);
            shielded(
                || tracing::warn!(target: "scopepool", "a runtime has no timers, so the pool moves to a thread of its own. Call enable_time() on the runtime, or own_thread() on the pool's builder"),
            );
        }
        timer
    }

    /// The runtime that hosted the keeper has ended, or `is_unfit` to.
    pub(crate) fn move_on(&self, is_unfit: bool) {
        let mut home = self.home.lock();
        if is_unfit || matches!(*home, Home::Runtime(_)) {
            let old = std::mem::replace(&mut *home, Home::OwnThread);
            drop(home);
            drop(old);
        }
    }
}

fn start_thread() -> Option<(Handle, oneshot::Sender<()>)> {
    let (stop, stopped) = oneshot::channel();
    let (started, handle) = std::sync::mpsc::channel();
    // Built on its own thread, because dropping a runtime inside another one panics.
    let run = move || {
        if let Ok(runtime) = Builder::new_current_thread().enable_all().build() {
            let _ = started.send(runtime.handle().clone());
            let _ = runtime.block_on(stopped);
        }
    };
    std::thread::Builder::new().name("scopepool".to_owned()).spawn(run).ok()?;
    Some((handle.recv().ok()?, stop))
}
