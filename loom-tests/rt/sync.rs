//! Locks, atomics and thread-locals. The locks know whether one is held.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::thread::panicking;

thread_local! {
    // A model's threads all run on one of the system's, and so share these.
    static LOCKS_HELD: Cell<usize> = const { Cell::new(0) };
    static IS_UNSEEN: Cell<bool> = const { Cell::new(false) };
    static AUDIT: RefCell<Option<Rc<dyn Fn()>>> = const { RefCell::new(None) };
}

super::local! {
    static HOLDS_LOCK: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn reset() {
    LOCKS_HELD.set(0);
    IS_UNSEEN.set(false);
    std::mem::forget(AUDIT.take());
}

fn is_modelled() -> bool {
    !IS_UNSEEN.get() && !panicking()
}

/// Runs a model's own look at the state, which adds no schedules.
pub(crate) fn unseen<R>(look: impl FnOnce() -> R) -> R {
    let before = IS_UNSEEN.replace(true);
    let result = look();
    IS_UNSEEN.set(before);
    result
}

/// Has `audit` called, unseen, whenever the last lock is released.
pub(crate) fn on_unlock(audit: Option<Rc<dyn Fn()>>) {
    drop(AUDIT.replace(audit));
}

#[track_caller]
pub(crate) fn assert_unlocked(what: &str) {
    if is_modelled() && LOCKS_HELD.get() > 0 && HOLDS_LOCK.with(Cell::get) {
        crate::support::violate(format!("{what} under a lock"));
    }
}

pub(crate) struct Mutex<T> {
    gate: loom::sync::Mutex<()>,
    value: std::sync::Mutex<T>,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { gate: loom::sync::Mutex::new(()), value: std::sync::Mutex::new(value) }
    }

    pub(crate) fn lock(&self) -> Guard<'_, T> {
        assert_unlocked("a second lock was taken");
        self.lock_under_any()
    }

    fn lock_under_any(&self) -> Guard<'_, T> {
        let gate = is_modelled().then(|| self.gate.lock().expect("the model has already failed"));
        let is_inner = gate.is_some() && {
            LOCKS_HELD.set(LOCKS_HELD.get() + 1);
            HOLDS_LOCK.with(|holds| holds.replace(true))
        };
        let value = match self.value.try_lock() {
            Ok(value) => value,
            Err(std::sync::TryLockError::Poisoned(value)) => value.into_inner(),
            Err(std::sync::TryLockError::WouldBlock) => panic!("a lock was taken twice"),
        };
        Guard { value: Some(value), gate, is_inner }
    }

    /// Never fails: its caller falls back on `lock`, which does the same work.
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        Some(self.lock())
    }
}

/// It may be locked under another.
pub(crate) struct InnerMutex<T>(Mutex<T>);

impl<T> InnerMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.0.lock_under_any()
    }
}

pub(crate) struct Guard<'a, T> {
    value: Option<std::sync::MutexGuard<'a, T>>,
    gate: Option<loom::sync::MutexGuard<'a, ()>>,
    is_inner: bool,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().unwrap()
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().unwrap()
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.value = None;
        let Some(gate) = self.gate.take() else { return };
        if panicking() {
            return std::mem::forget(gate);
        }
        LOCKS_HELD.set(LOCKS_HELD.get() - 1);
        HOLDS_LOCK.with(|holds| holds.set(self.is_inner));
        if let Some(audit) = AUDIT.with_borrow(Clone::clone).filter(|_| LOCKS_HELD.get() == 0) {
            unseen(|| audit());
        }
    }
}

macro_rules! atomic {
    ($name:ident, $value:ty) => {
        pub(crate) struct $name(loom::sync::atomic::$name);

        impl $name {
            pub(crate) fn new(value: $value) -> Self {
                Self(loom::sync::atomic::$name::new(value))
            }

            pub(crate) fn load(&self, ordering: Ordering) -> $value {
                if is_modelled() { self.0.load(ordering) } else { <$value>::default() }
            }

            pub(crate) fn store(&self, value: $value, ordering: Ordering) {
                if is_modelled() {
                    self.0.store(value, ordering);
                }
            }
        }
    };
}

atomic!(AtomicBool, bool);
atomic!(AtomicU32, u32);

pub(crate) struct Local<T: 'static>(
    pub(crate) &'static loom::thread::LocalKey<T>,
    pub(crate) &'static std::thread::LocalKey<T>,
);

impl<T> Local<T> {
    pub(crate) fn try_with<R>(&'static self, f: impl FnOnce(&T) -> R) -> Result<R, ()> {
        if panicking() {
            self.1.try_with(f).map_err(drop)
        } else {
            self.0.try_with(f).map_err(drop)
        }
    }

    pub(crate) fn with<R>(&'static self, f: impl FnOnce(&T) -> R) -> R {
        self.try_with(f).expect("the thread has ended")
    }
}
