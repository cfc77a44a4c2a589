//! A lock for state that is held for a few dozen instructions, and never around foreign code.
//!
//! Releasing it is a plain store, where a lock that parks its waiters needs an atomic exchange.
//! Those exchanges would be a quarter of a checkout's time.

use spin::mutex::{SpinMutex, SpinMutexGuard};
use std::time::Duration;

pub(crate) struct Mutex<T>(SpinMutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    pub(crate) fn lock(&self) -> SpinMutexGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    pub(crate) fn try_lock(&self) -> Option<SpinMutexGuard<'_, T>> {
        self.0.try_lock()
    }

    /// Sleeps in the end, since the holder may have been preempted by this very thread.
    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, T> {
        let mut round = 0u32;
        loop {
            match round {
                // Each look takes the cache line from the holder, so the looks are far apart.
                0..16 => (0..24).for_each(|_| std::hint::spin_loop()),
                16..24 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
            if let Some(guard) = (!self.0.is_locked()).then(|| self.0.try_lock()).flatten() {
                return guard;
            }
            round = round.saturating_add(1);
        }
    }
}
