//! What most tests need.

pub use crate::fake::{Call, Failure, Fake, Statements};
pub use scopepool::{Builder, ErrorKind, Pool, scope};
pub use std::time::Duration;
pub use tokio::time::{Instant, sleep};

use scopepool::{Error, Report};
use std::fmt::{Debug, Display};
use std::panic::Location;
use std::sync::{Arc, Mutex};

pub type Db = Pool<Fake>;

pub fn builder(max_size: usize) -> Builder<Fake> {
    Pool::builder(Fake::default()).max_size(max_size)
}

pub fn pool_of(max_size: usize) -> Db {
    builder(max_size).build().unwrap()
}

/// A pool, and the reports that it makes.
pub fn reporting(builder: Builder<Fake>) -> (Db, Log<Report>) {
    let reports = Log::default();
    let sink = reports.clone();
    (builder.on_report(move |report| sink.push(report.clone())).build().unwrap(), reports)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Runs every task until it waits: paused time moves only once all do.
pub async fn settle() {
    sleep(millis(1)).await;
}

/// The caller's `file:line`, as the pool prints it.
#[track_caller]
pub fn here() -> String {
    line_of(Location::caller())
}

pub fn line_of(site: &Location<'_>) -> String {
    format!("{}:{}", site.file(), site.line())
}

/// Asserts the kind of a failure, and returns it.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, Error>, kind: ErrorKind) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error
}

#[track_caller]
pub fn assert_says(text: &impl Display, words: &[&str]) {
    let text = text.to_string();
    for word in words {
        assert!(text.contains(word), "{word:?} is not in {text:?}");
    }
}

/// A list that tasks append to.
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T> Log<T> {
    pub fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
