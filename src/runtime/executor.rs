//! Where a pool's background work runs.

use crate::sync::Mutex;
use std::time::Duration;
use tokio::runtime::{Builder, Handle, RuntimeFlavor};
use tokio::sync::oneshot;
use tokio::time::Sleep;

#[derive(Clone, Debug)]
pub(crate) enum Home {
    /// The runtime of whoever caused the work, or the pool's thread if there is none.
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
}

impl Executor {
    pub(crate) fn new(home: Home) -> Self {
        Self { home: Mutex::new(home), thread: Mutex::new(None) }
    }

    /// `None` only if the system refuses a thread.
    pub(crate) fn handle(&self) -> Option<Handle> {
        let home = self.home.lock().clone();
        match home {
            Home::Runtime(handle) => Some(handle),
            Home::Caller => Handle::try_current().ok().or_else(|| self.own_thread()),
            Home::OwnThread => self.own_thread(),
        }
    }

    /// A runtime that is shutting down drops `work` unpolled, so its clean-up must be in `Drop`.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(handle) = self.handle() {
            handle.spawn(work);
        }
    }

    /// A timer that also works for a caller outside any runtime.
    pub(crate) fn sleep(&self, duration: Duration) -> Sleep {
        let borrowed = Handle::try_current().is_err().then(|| self.handle()).flatten();
        let _context = borrowed.as_ref().map(Handle::enter);
        tokio::time::sleep(duration)
    }

    /// The runtime that hosted the keeper has ended, or turned out to have no timers.
    pub(crate) fn move_on(&self, is_unfit: bool) {
        let mut home = self.home.lock();
        if is_unfit || matches!(*home, Home::Runtime(_)) {
            let old = std::mem::replace(&mut *home, Home::OwnThread);
            drop(home);
            drop(old);
        }
    }

    fn own_thread(&self) -> Option<Handle> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            *thread = start_thread();
        }
        thread.as_ref().map(|(handle, _)| handle.clone())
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
