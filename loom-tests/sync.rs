//! Stands in for `src/sync.rs`, and knows whether a lock is held.

pub(crate) use loom::sync::atomic::{AtomicBool, Ordering};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};

thread_local! {
    // A model's threads share this. That is exact: loom switches only at its own operations, and
    // none may happen under a lock.
    static IS_LOCKED: Cell<bool> = const { Cell::new(false) };
}

#[track_caller]
pub(crate) fn assert_unlocked(what: &str) {
    assert!(!IS_LOCKED.get() || std::thread::panicking(), "{what} under a lock");
}

pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> Guard<'_, T> {
        assert_unlocked("a second lock was taken");
        let guard = self.0.lock().expect("the model has already failed");
        IS_LOCKED.set(true);
        Guard(guard)
    }
}

pub(crate) struct Guard<'a, T>(loom::sync::MutexGuard<'a, T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        IS_LOCKED.set(false);
    }
}
