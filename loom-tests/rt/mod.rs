//! Stands in for `src/rt/`: loom's locks, atomics and thread-locals, with tasks and time that a
//! model controls.
//!
//! Once a model has failed, everything here steps around loom, which would panic again in the
//! destructors and so abort the other models too.

mod executor;
mod sync;
mod time;

pub(crate) use executor::{
    Executor, Home, as_task, live_tasks, new_task_id, on_stalling_runtime, task_id,
};
pub(crate) use std::sync::atomic::Ordering;
pub(crate) use sync::{
    AtomicBool, AtomicU32, InnerMutex, Local, Mutex, assert_unlocked, on_unlock, unseen,
};
pub(crate) use time::{Clock, advance, timeout};

use std::task::Context;

macro_rules! local {
    ($($(#[$meta:meta])* static $name:ident: $type:ty = const { $first:expr };)*) => {$(
        $(#[$meta])*
        static $name: $crate::rt::Local<$type> = {
            loom::thread_local!(static MODELLED: $type = $first);
            std::thread_local!(static UNWINDING: $type = const { $first });
            $crate::rt::Local(&MODELLED, &UNWINDING)
        };
    )*};
}

pub(crate) use local;

/// Begins an execution.
pub(crate) fn reset() {
    executor::reset();
    sync::reset();
    time::reset();
}

pub(crate) fn wake_later(cx: &mut Context<'_>) {
    cx.waker().wake_by_ref();
    loom::thread::yield_now();
}

pub(crate) async fn yield_now() {}

pub(crate) fn must_yield() -> bool {
    false
}

pub(crate) fn is_in_runtime() -> bool {
    true
}
