//! Where a seed's first violation is kept. A panic would not do: the pool and tokio catch those.

use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::sync::Once;
use tokio::time::Instant;

thread_local! {
    static VIOLATION: RefCell<Option<String>> = const { RefCell::new(None) };
    static TRACED_SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
}

macro_rules! ensure {
    ($holds:expr, $($violation:tt)+) => {
        if !$holds {
            $crate::verdict::violate(format!($($violation)+));
        }
    };
}

macro_rules! trace {
    ($($event:tt)+) => { $crate::verdict::print_if_traced(format_args!($($event)+)) };
}

pub(crate) use {ensure, trace};

pub fn begin(is_traced: bool) {
    static HOOK: Once = Once::new();
    // Planted panics skip the hook, so any that reaches it is a bug.
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            violate(panic.to_string());
            print(panic);
        }));
    });
    VIOLATION.set(None);
    TRACED_SINCE.set(is_traced.then(Instant::now));
}

pub fn violate(violation: String) {
    trace!("VIOLATION: {violation}");
    VIOLATION.with_borrow_mut(|first| {
        first.get_or_insert(violation);
    });
}

pub fn end() -> Result<(), String> {
    TRACED_SINCE.set(None);
    VIOLATION.take().map_or(Ok(()), Err)
}

pub fn print_if_traced(event: Arguments<'_>) {
    if let Some(start) = TRACED_SINCE.get() {
        let task = tokio::task::try_id().map(|id| id.to_string()).unwrap_or_default();
        println!("{:>7} ms  task {task:<3} {event}", start.elapsed().as_millis());
    }
}
