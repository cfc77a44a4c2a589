//! What passes between tokio-postgres and the server, and what the pool adds to it.
//!
//! A deferred reset, a declared session and deferred transaction steps form the *front* of the
//! client's next request. They go before it with no Sync between, so the server skips the request if one of them fails.
//! The client's later requests are held back until the front has been answered, and those answers
//! are kept from the client. A front that has failed goes before the next request again, so no
//! request ever runs without it.
//!
//! [`Wire`] is a plain state machine, and [`Tap`] does its I/O.

mod framer;
mod heard;
mod receive;
mod script;
mod send;
mod settings;
mod tap;
#[cfg(test)]
mod tests;
mod witness;

pub(crate) use heard::{Heard, Status};
pub(super) use tap::Tap;

use crate::drivers::declared::Declared;
use crate::drivers::postgres_rules::{ServerError, Unsent, shorten};
use bytes::BytesMut;
use framer::Framer;
use parking_lot::Mutex;
use postgres_protocol::message::frontend;
use receive::Incoming;
use script::Script;
use settings::Changes;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// How long a deferred reset waits for a request to carry it. The pool promises 100 ms.
const CARRIED_WITHIN: Duration = Duration::from_millis(60);

pub(super) type SharedWire = Arc<Mutex<Wire>>;

#[derive(Default)]
pub(crate) struct Wire {
    pub(super) heard: Arc<Heard>,
    /// Until then the client's messages have no tags.
    is_logged_in: bool,
    outgoing: Framer,
    incoming: Incoming,
    /// What is ready for the socket.
    out: BytesMut,
    /// The header of a message that must wait until the front has been answered.
    held: Option<[u8; 5]>,
    /// The requests that have had no ReadyForQuery yet, oldest first.
    awaited: VecDeque<Request>,
    /// The last of them has yet to end.
    is_mid_request: bool,
    /// The tag of the client's last message, if that ended the data of a COPY. The Sync after it
    /// ends no request, if one was sent as the COPY began.
    copy_end: Option<u8>,
    /// The server is skipping a simple query, and will answer nothing until it gets a Sync.
    owes_sync: bool,
    /// The simple query that is being sent needs [`script::end_implicit`] behind it.
    owes_commit: bool,
    /// The socket takes no more for now.
    is_blocked: bool,
    writer: Option<Waker>,

    /// `None` unless a rehearsal has shown that the reset works.
    script: Option<Script>,
    reset: Reset,
    front: Option<Front>,
    /// A step stays here until the server has confirmed it.
    pub(super) steps: Unsent,
    /// Why a step failed, until a rollback has made up for that.
    pub(super) refusal: Option<ServerError>,
    pub(super) declared: Declared,
    pub(super) is_behind_pooler: bool,
    /// The client's next request is a rollback of the pool's, which needs no session.
    pub(super) is_rollback_next: bool,
    /// Replies may be miscounted from now on, so no other owner should get the connection.
    pub(super) is_spent: bool,
    /// The server has named the session's user since the last reset, as it does at a change.
    has_new_user: bool,
    /// Something has run since the last reset.
    is_used: bool,
    /// The next request that executes anything is the client's `copy_in`.
    pub(super) is_copy_next: bool,
    pub(super) audit: Audit,
    pub(super) witness: witness::Witness,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Request {
    /// One of the client's that runs nothing: a ping, or the closing of a statement.
    Passive,
    Active,
    /// An active one behind a front that has yet to be answered. A simple query has no Sync, which
    /// would end the skipping.
    Carrier {
        is_simple: bool,
    },
    /// A simple query with the wire's commit behind it. Its own ReadyForQuery is kept back.
    Uncommitted,
    /// That commit, whose error and ReadyForQuery the client takes for the query's.
    Committing,
    /// The rest are the wire's own, and the client hears nothing of them.
    Reset,
    ResetDone,
    Rehearsal,
    Audit,
}

#[derive(Default)]
enum Reset {
    #[default]
    Done,
    Owed {
        waited: Duration,
        timeout: Duration,
    },
    /// Only one that travels alone has a deadline. The other shares its carrier's.
    Sent {
        time_left: Option<Duration>,
    },
    /// The server's error, unless no answer came in time.
    Failed(Option<ServerError>),
}

/// A front that has been sent, and not wholly answered. A carrier's has all of `steps`, after any reset.
#[derive(Default)]
struct Front {
    /// How many statements of the reset are still to complete.
    reset_left: usize,
    /// The next step is a read-only savepoint, and the first of its two statements has completed.
    is_mid_step: bool,
    changes: Changes,
    /// The wire's commit follows its carrier.
    has_commit: bool,
}

/// A look for statements that code out of the pool's sight has prepared with SQL.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Audit {
    #[default]
    No,
    /// It follows the client's next request.
    Wanted,
    /// It was sent, and has found nothing so far.
    Passing,
}

impl Wire {
    /// Prepares the reset, and tries it. It can be deferred only if that works.
    pub(super) fn rehearse(&mut self, reset: &[String]) -> io::Result<()> {
        let mut rehearsal = BytesMut::new();
        // A server that has named the user at the login will also say if that changes.
        self.script = Some(Script::new(shorten(reset, self.has_new_user), &mut rehearsal)?);
        self.out.extend_from_slice(&rehearsal);
        self.awaited.extend([Request::Rehearsal; 2]);
        Ok(())
    }

    /// Has the session reset before anything more runs in it. `false` if that cannot be promised.
    pub(super) fn defer_reset(&mut self, timeout: Duration) -> bool {
        // A call ends at its error, a little before its ReadyForQuery.
        let is_over = self.unanswered() == 0 || (self.unanswered() == 1 && self.has_just_failed());
        let is_idle = self.heard.status() == Status::Idle && self.steps.0.is_empty();
        let is_enough = self.script.is_some() && !self.has_new_user;
        if !is_over || !is_idle || !is_enough || self.heard.is_ended() {
            return false;
        }
        self.declared = Declared::default();
        if std::mem::take(&mut self.is_used) {
            self.reset = Reset::Owed { waited: Duration::ZERO, timeout };
        }
        true
    }

    /// The session is as it was after the login.
    pub(super) fn mark_clean(&mut self) {
        (self.is_used, self.has_new_user) = (false, false);
    }

    /// Whether [`tick`](Self::tick) has anything to wait for.
    pub(super) fn needs_ticks(&self) -> bool {
        matches!(self.reset, Reset::Owed { .. } | Reset::Sent { time_left: Some(_) })
    }

    /// Sends a reset that no request has come to carry, and gives up on one that is not answered.
    pub(super) fn tick(&mut self, elapsed: Duration) {
        let is_between_requests = !self.is_mid_request && self.outgoing.is_between_messages();
        match &mut self.reset {
            Reset::Owed { waited, timeout } => {
                *waited += elapsed;
                if *waited >= CARRIED_WITHIN && is_between_requests {
                    let time_left = Some(*timeout);
                    self.send_reset(time_left);
                    frontend::sync(&mut self.out);
                    self.awaited.push_back(Request::Reset);
                }
            }
            Reset::Sent { time_left: Some(time_left) } => {
                *time_left = time_left.saturating_sub(elapsed);
                if time_left.is_zero() {
                    self.fail_reset(None);
                }
            }
            _ => {}
        }
    }

    fn send_reset(&mut self, time_left: Option<Duration>) {
        let Some(script) = &self.script else { return self.fail_reset(None) };
        self.out.extend_from_slice(&script.reset);
        self.reset = Reset::Sent { time_left };
        self.front = Some(Front { reset_left: script.statements, ..Front::default() });
    }

    fn fail_reset(&mut self, error: Option<ServerError>) {
        self.reset = Reset::Failed(error);
        self.heard.end();
    }

    /// If a reset has failed: the server's error, unless no answer came in time.
    pub(super) fn reset_failure(&self) -> Option<Option<ServerError>> {
        if let Reset::Failed(error) = &self.reset { Some(error.clone()) } else { None }
    }

    /// How many requests that can change the transaction's status, or the audit's, are under way.
    pub(super) fn unanswered(&self) -> usize {
        use Request::{Active, Audit, Carrier, Committing, Uncommitted};
        let counts = |it: &&Request| {
            matches!(it, Active | Carrier { .. } | Uncommitted | Committing | Audit)
        };
        self.awaited.iter().filter(counts).count()
    }

    /// Whether the client may have requests that the wire has not seen, for want of room.
    pub(super) fn is_holding_back(&self) -> bool {
        self.is_blocked || self.held.is_some()
    }

    fn check(&self) -> io::Result<()> {
        match self.reset {
            Reset::Failed(_) => Err(io::Error::other("the session could not be reset")),
            _ => Ok(()),
        }
    }
}
