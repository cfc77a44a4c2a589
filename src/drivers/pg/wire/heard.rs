//! What the server has said on one connection that the client does not pass on.

use crate::drivers::pg::rules::{Cached, ServerError};
use parking_lot::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize};

/// The transaction status of the latest ReadyForQuery.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub(crate) enum Status {
    Idle = b'I',
    InTransaction = b'T',
    Failed = b'E',
}

/// It is written before the client sees the same bytes, so it is never behind a call's result.
#[derive(Default)]
pub(crate) struct Heard {
    status: AtomicU8,
    /// The process that the cancel key names. A proxy makes one up.
    backend: AtomicI32,
    is_unconfirmed: AtomicBool,
    is_ended: AtomicBool,
    last_error: Mutex<Option<ServerError>>,
    errors: AtomicUsize,
    largest_message: AtomicUsize,
    has_lost_statements: AtomicBool,
    has_just_lost_statements: AtomicBool,
    stale: Mutex<Option<ServerError>>,
}

impl Heard {
    pub(super) fn message(&self, tag: u8, body: &[u8]) {
        match (tag, body) {
            (b'Z', &[status]) => self.status.store(status, Release),
            (b'K', &[a, b, c, d, ..]) => {
                self.backend.store(i32::from_be_bytes([a, b, c, d]), Release)
            }
            (b'C', b"DEALLOCATE ALL\0" | b"DISCARD ALL\0") => {
                self.has_lost_statements.store(true, Release);
                self.has_just_lost_statements.store(true, Release);
            }
            (b'N', _) if is_unconfirmed(body) => self.is_unconfirmed.store(true, Release),
            (b'E', _) => self.error(body),
            _ => {}
        }
    }

    fn error(&self, body: &[u8]) {
        let error = read_error(body);
        if Cached::UNSEEN.explains(&error) {
            *self.stale.lock() = Some(error.clone());
        }
        let is_fatal = error.is_fatal;
        // A proxy may add an error of its own to the server's.
        if !self.is_ended() {
            *self.last_error.lock() = Some(error);
        }
        self.errors.fetch_add(1, Release);
        self.is_ended.fetch_or(is_fatal, Release);
    }

    pub(super) fn carried(&self, bytes: usize) {
        if bytes > self.largest_message() {
            self.largest_message.store(bytes, Relaxed);
        }
    }

    pub(crate) fn largest_message(&self) -> usize {
        self.largest_message.load(Relaxed)
    }

    pub(crate) fn status(&self) -> Status {
        match self.status.load(Acquire) {
            b'T' => Status::InTransaction,
            b'E' => Status::Failed,
            _ => Status::Idle,
        }
    }

    pub(crate) fn backend(&self) -> i32 {
        self.backend.load(Acquire)
    }

    /// Puts the wire's own words in place of the server's last error.
    pub(super) fn replace_error(&self, body: &[u8]) {
        *self.last_error.lock() = Some(read_error(body));
    }

    /// Whether a commit has stopped waiting for its synchronous standby since the last call.
    pub(crate) fn take_unconfirmed(&self) -> bool {
        self.is_unconfirmed.load(Acquire) && self.is_unconfirmed.swap(false, Acquire)
    }

    pub(crate) fn end(&self) {
        self.is_ended.store(true, Release);
    }

    /// Whether the connection is closed, or the server has said that it is closing it.
    pub(crate) fn is_ended(&self) -> bool {
        self.is_ended.load(Acquire)
    }

    pub(crate) fn last_error(&self) -> Option<ServerError> {
        self.last_error.lock().clone()
    }

    /// How many errors the server has sent.
    pub(crate) fn errors(&self) -> usize {
        self.errors.load(Acquire)
    }

    /// Whether the server has dropped every prepared statement, the client's hidden ones included.
    pub(crate) fn has_lost_statements(&self) -> bool {
        self.has_lost_statements.load(Acquire)
    }

    /// Whether it has done so since the last call.
    pub(crate) fn take_lost_statements(&self) -> bool {
        self.has_lost_statements() && self.has_just_lost_statements.swap(false, Acquire)
    }

    /// An error that has shown a cache to be stale since the last call.
    #[cfg(any(feature = "diesel", feature = "sqlx"))]
    pub(crate) fn take_stale(&self) -> Option<ServerError> {
        self.stale.lock().take()
    }
}

pub(super) fn is_unconfirmed(notice: &[u8]) -> bool {
    field(notice, b'R').is_some_and(|routine| routine == "SyncRepWaitForLSN")
}

fn read_error(body: &[u8]) -> ServerError {
    // PgBouncer sends only the severity that a server may translate.
    let severity = field(body, b'V').or_else(|| field(body, b'S'));
    ServerError {
        sqlstate: field(body, b'C').unwrap_or_default(),
        message: field(body, b'M').unwrap_or_default(),
        is_fatal: matches!(severity.as_deref(), Some("FATAL" | "PANIC")),
        routine: field(body, b'R'),
        context: field(body, b'W'),
    }
}

/// One field of an error or a notice.
fn field(body: &[u8], kind: u8) -> Option<String> {
    let value = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(&[kind]))?;
    Some(String::from_utf8_lossy(value).into_owned())
}
