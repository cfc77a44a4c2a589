//! Whether a call committed or rolled back, as SQLite's hooks tell.
//!
//! The hooks must capture nothing, so they write to a thread-local. rusqlite 0.44 frees a hook's data
//! before a close rolls back, and SQLite then calls the hook.

use rusqlite::Connection;
use std::cell::Cell;

thread_local! {
    static SEEN: Cell<Ends> = const { Cell::new(Ends { committed: false, rolled_back: false }) };
}

#[derive(Clone, Copy, Default)]
pub(super) struct Ends {
    pub(super) committed: bool,
    pub(super) rolled_back: bool,
}

impl Ends {
    pub(super) fn install(raw: &mut Connection) -> rusqlite::Result<()> {
        raw.commit_hook(Some(|| {
            SEEN.set(Self { committed: true, ..SEEN.get() });
            // Lets the commit go on.
            false
        }))?;
        raw.rollback_hook(Some(|| SEEN.set(Self { rolled_back: true, ..SEEN.get() })))
    }

    /// `call` must use one connection, on this thread.
    pub(super) fn during<T>(call: impl FnOnce() -> T) -> (T, Self) {
        let outer = SEEN.take();
        let output = call();
        (output, SEEN.replace(outer))
    }

    pub(super) fn add(&mut self, other: Self) {
        self.committed |= other.committed;
        self.rolled_back |= other.rolled_back;
    }
}
