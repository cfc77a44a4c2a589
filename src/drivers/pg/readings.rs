//! What was read in the texts that this thread has run of late.

use crate::drivers::sql::{Dialect, Reading, inspect};
use hashlink::LruCache;
use std::cell::RefCell;

const MOST: usize = 256;
const LONGEST: usize = 2 << 10;

thread_local! {
    static RECENT: RefCell<LruCache<Box<str>, Reading>> = RefCell::new(LruCache::new(MOST));
}

/// Reading even a short text takes a tenth of the client's instructions for a statement.
pub(super) fn read(sql: &str) -> Reading {
    let afresh = || inspect(sql, Dialect::Postgres);
    let recall = |recent: &RefCell<LruCache<_, _>>| {
        let mut recent = recent.borrow_mut();
        recent.get(sql).copied().unwrap_or_else(|| {
            let reading = afresh();
            recent.insert(Box::from(sql), reading);
            reading
        })
    };
    if sql.len() > LONGEST {
        afresh()
    } else {
        RECENT.try_with(recall).unwrap_or_else(|_| afresh())
    }
}
