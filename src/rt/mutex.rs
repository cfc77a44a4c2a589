//! A lock for state that is held for a few dozen instructions, and never around foreign code.
//!
//! Release is a plain store. A parking lock's atomic exchanges would be a quarter of a checkout.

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
        let mut rounds = 0u64..;
        loop {
            match rounds.next() {
                Some(0..64) => (0..2).for_each(|_| std::hint::spin_loop()),
                Some(64..72) => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
            if let Some(guard) = (!self.0.is_locked()).then(|| self.0.try_lock()).flatten() {
                return guard;
            }
        }
    }
}
