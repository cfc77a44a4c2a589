//! What the wire does for a client that has a socket of its own, as sqlx has.
//!
//! tokio-postgres has logged in, and stays as the *host*: it hears the notices, and says goodbye.
//! Every request is the *guest's*. sqlx can lose track of the protocol in two ways, and the wire
//! then keeps its requests from the server:
//!
//! - It does not count the answer to a COPY. If one is left unread, each later statement would get
//!   the rows of the one before.
//! - It rolls back two levels when a nested `begin` fails or is cancelled. Later statements would
//!   run outside the transaction that their caller still holds.
//!
//! | sqlx | So the wire |
//! |---|---|
//! | Changes its count of transactions only by a query | Answers such a query itself, with an *echo* |
//! | Does not count the answer to a COPY | Sends the ReadyForQuery behind more padding than the socket holds. Only a reader that still waits gets that far, and a request that comes first ends the connection |
//! | Rolls back two levels when a nested `begin` fails | Knows that sequence, and refuses what follows. Under `Acquire::begin` sqlx counts a spare level, so that its `commit` still sends something to refuse |
//! | Never forgets what a type consists of | Gives the session to a new guest at each generation of the schema |
//! | Alone can make a `PgDatabaseError` | Sends the pool's own statements past it, and repeats their answer to it if that is an error |

use super::framer::Framer;
use super::receive::Route;
use super::relay::Socket;
use super::send::{BIND, COPY_DATA, COPY_DONE, COPY_FAIL, PARSE, QUERY, SYNC, TERMINATE};
use super::{Request, Status, Wire, script};
use bytes::BytesMut;
use postgres_protocol::message::backend::{
    COMMAND_COMPLETE_TAG, ERROR_RESPONSE_TAG, NOTICE_RESPONSE_TAG, NOTIFICATION_RESPONSE_TAG,
    PARAMETER_STATUS_TAG, READY_FOR_QUERY_TAG,
};
use postgres_protocol::message::frontend;
use std::collections::VecDeque;
use std::io;

/// A query that the wire answers, and that never reaches the server.
pub(crate) const ECHO: &str = "/* scopepool */";
/// The count of rows in each answer that the wire gives in the server's place.
pub(crate) const ECHOED_ROWS: u64 = 0x5C09_E900_15C0_9E90;
pub(super) const LOST_LEVEL: &str = "sqlx has rolled back the enclosing transaction, as it does when a nested begin() fails or is \
    cancelled. Return after such a failure";

const SAVE: &[u8] = b"SAVEPOINT _sqlx_savepoint_";
const ROLL_BACK_TO: &[u8] = b"ROLLBACK TO SAVEPOINT _sqlx_savepoint_";
/// What sqlx sends for the level above a spare one, and what that means.
const ABOVE_SPARE: [(&[u8], &[u8]); 3] = [
    (b"SAVEPOINT _sqlx_savepoint_1\0", b"BEGIN\0"),
    (b"RELEASE SAVEPOINT _sqlx_savepoint_1\0", b"COMMIT\0"),
    (b"ROLLBACK TO SAVEPOINT _sqlx_savepoint_1\0", b"ROLLBACK\0"),
];

#[derive(Default)]
pub(crate) struct Guest {
    /// The next requests are the driver's way to reach sqlx's own state. The wire answers each
    /// with one of these statuses, and the server hears nothing.
    pub(crate) echoes: VecDeque<Status>,
    /// sqlx counts one level that the server does not have. So its `commit` still sends something
    /// after it has lost a level, and that can be refused.
    pub(crate) has_spare_level: bool,
    pub(crate) nesting: Nesting,
    pub(super) copy: Copy,
    /// The request under way is the pool's own, and its answer goes to `unheard`.
    pub(crate) is_bypassed: bool,
    pub(super) unheard: Vec<u8>,
    /// That answer is the next echo.
    pub(crate) repeats_unheard: bool,
    /// The wire's answers, until the relay takes them.
    pub(super) echoed: Vec<u8>,
    /// What the server has said unasked, for the host.
    pub(super) notices: Vec<u8>,
    /// Its socket, until the relay takes it in place of an earlier guest's.
    pub(crate) socket: Option<Box<dyn Socket>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Copy {
    #[default]
    None,
    Running,
    /// Its ReadyForQuery is kept back until sqlx shows that it waits for it.
    Ended,
    /// Another request has come first.
    Abandoned,
}

/// How far the latest requests match those of a nested `begin` that has failed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Nesting {
    #[default]
    Sound,
    Saved,
    Undone,
    LostLevel,
    /// The connection has left its pool, so nothing would ever end a refusal.
    Unwatched,
}

impl Guest {
    /// Changes the route of a message that is the client's.
    pub(super) fn route(&mut self, tag: u8, route: Route) -> Route {
        match tag {
            _ if route == Route::Wire => route,
            NOTICE_RESPONSE_TAG | NOTIFICATION_RESPONSE_TAG | PARAMETER_STATUS_TAG => Route::Host,
            READY_FOR_QUERY_TAG if self.copy == Copy::Running => {
                self.copy = Copy::Ended;
                Route::Wire
            }
            _ => route,
        }
    }

    /// Whether the pool's own request has worked, once it has been answered.
    pub(crate) fn bypass_outcome(&self) -> Option<bool> {
        let (mut framer, mut rest, mut has_worked) = (Framer::default(), &self.unheard[..], true);
        loop {
            framer.next(&mut rest)?;
            has_worked &= framer.tag() != ERROR_RESPONSE_TAG;
            if framer.tag() == READY_FOR_QUERY_TAG && framer.body_left() == 0 {
                return Some(has_worked);
            }
        }
    }

    fn echo(&mut self, status: Status) {
        if std::mem::take(&mut self.repeats_unheard) {
            return self.echoed.append(&mut self.unheard);
        }
        let rows = format!("SELECT {ECHOED_ROWS}\0");
        script::reply(COMMAND_COMPLETE_TAG, rows.as_bytes(), &mut self.echoed);
        script::reply(READY_FOR_QUERY_TAG, &[status as u8], &mut self.echoed);
    }

    /// Both rollbacks come from a drop, so the second is sent before the first has its answer.
    fn follow(&mut self, query: &[u8], is_pipelined: bool) {
        let is_rollback = is_rollback(query);
        self.nesting = match self.nesting {
            Nesting::LostLevel | Nesting::Unwatched => self.nesting,
            Nesting::Undone if is_rollback && is_pipelined => Nesting::LostLevel,
            Nesting::Saved if is_rollback => Nesting::Undone,
            _ if query.starts_with(SAVE) => Nesting::Saved,
            _ => Nesting::Sound,
        };
    }
}

fn is_rollback(query: &[u8]) -> bool {
    query.starts_with(ROLL_BACK_TO) || query == b"ROLLBACK\0"
}

impl Wire {
    /// Sends a query of the pool's own, and spares it the way through the guest's socket.
    pub(crate) fn bypass_guest(&mut self, sql: &str) -> io::Result<()> {
        let mut query = BytesMut::new();
        frontend::query(sql, &mut query)?;
        if let Some(guest) = &mut self.guest {
            guest.unheard.clear();
            guest.is_bypassed = true;
        }
        self.send(&query).map(drop)
    }

    /// Gives the session to a new guest, which has no caches. The last must have had all its answers.
    pub(crate) fn replace_guest(&mut self, socket: Box<dyn Socket>) -> io::Result<()> {
        // The new one will use the same names.
        let names = self.statements.take_names();
        if self.pooler.is_none() && !names.is_empty() {
            names.iter().try_for_each(|name| frontend::close(b'S', name, &mut self.out))?;
            frontend::sync(&mut self.out);
            self.awaited.push_back(Request::Own);
        }
        let socket = (!self.heard.is_ended()).then_some(socket);
        self.guest = Some(Guest { socket, ..Guest::default() });
        Ok(())
    }

    /// Sees the head of each of the client's messages. `true` if the wire has answered it.
    pub(super) fn intercept(&mut self) -> io::Result<bool> {
        let (tag, is_pipelined) = (self.outgoing.tag(), self.unanswered() > 0);
        let Some(guest) = &mut self.guest else { return Ok(false) };
        // A COPY that was dropped unread may come before the request that an echo is meant for.
        let may_echo = || {
            tag == SYNC
                || is_rollback(&self.head)
                || self.head.strip_suffix(b"\0") == Some(ECHO.as_bytes())
        };
        match tag {
            COPY_DATA | COPY_DONE | COPY_FAIL | TERMINATE => {}
            _ if guest.copy != Copy::None => {
                guest.copy = Copy::Abandoned;
                self.heard.end();
                return Err(io::Error::other("a request has come in the middle of a COPY"));
            }
            QUERY if guest.is_bypassed => {}
            QUERY | SYNC if let Some(status) = guest.echoes.pop_front_if(|_| may_echo()) => {
                guest.echo(status);
                self.head.clear();
                return Ok(true);
            }
            QUERY => {
                guest.follow(&self.head, is_pipelined);
                let meant = ABOVE_SPARE.iter().find(|(sent, _)| *sent == self.head);
                if let Some((_, meant)) = meant.filter(|_| guest.has_spare_level) {
                    self.head = meant.to_vec();
                }
            }
            PARSE | BIND => guest.follow(b"", false),
            _ => {}
        }
        Ok(false)
    }

    /// Whether the guest has yet to be given the end of a COPY.
    pub(crate) fn is_guest_copying(&self) -> bool {
        self.guest.as_ref().is_some_and(|guest| guest.copy != Copy::None)
    }

    pub(crate) fn is_out_of_step(&self) -> bool {
        self.guest.as_ref().is_some_and(|guest| guest.copy == Copy::Abandoned)
    }
}
