//! Requests that are sent before the ones ahead of them have been answered.
//!
//! Each keeps its own Sync, so it commits or fails by itself. But it must not run if the front was
//! skipped, nor before one ahead of it that will be sent again. So each leaves a *mark*, an empty prepared
//! statement. The next begins by describing that, and the server skips it if there is none.
//!
//! ```text
//!  Close  front  Bind  Parse  Execute  Sync    Describe  Close  Bind  Execute  Parse  Sync
//!  └────────────── the leader ────────────┘    └─────────────── a follower ──────────────┘
//! ```
//!
//! - A follower's mark comes last, since another's cancel may hit it as it runs. No such cancel hits a
//!   leader, which is mostly alone, and whose text should still be in `pg_stat_activity` as it commits.
//! - In a transaction any failure stops the rest anyway. There only a leader that brings the BEGIN leaves one.

use super::heard::is_unconfirmed;
use super::receive::Route;
use super::send::{EXECUTE, STATEMENT, SYNC};
use super::text::Text;
use super::{Request, Status, Watch, Wire, script};
use crate::driver::Role;
use crate::drivers::pg::rules::{ServerError, UNCONFIRMED};
use postgres_protocol::message::backend::{
    BIND_COMPLETE_TAG, CLOSE_COMPLETE_TAG, ERROR_RESPONSE_TAG, NO_DATA_TAG,
    PARAMETER_DESCRIPTION_TAG, PARSE_COMPLETE_TAG, READY_FOR_QUERY_TAG,
};
use postgres_protocol::message::frontend;
use std::collections::VecDeque;
use std::io;

const MARK: &str = "scopepool flight";
/// No statement has this name.
const NO_MARK: &str = "scopepool skipped";
const NO_SUCH_STATEMENT: &str = "26000";
const COMPLETION_UNKNOWN: &str = "40003";
/// More than a flight has under way.
const MOST_ERRORS: usize = 512;

#[derive(Default)]
pub(crate) struct Flight {
    /// How many of its statements the driver has queued, and has yet to see the end of.
    open: usize,
    /// How many of those the wire has yet to get.
    expected: usize,
    /// The leader is among them.
    expects_leader: bool,
    /// The leader has left a mark, or will.
    is_marked: bool,
    /// A request has failed before its mark, so those behind it are skipped.
    is_broken: bool,
    /// The request that is being sent leaves one, in front of the message with this tag.
    mark_before: Option<u8>,
    /// Its requests that have had no ReadyForQuery yet, oldest first.
    requests: VecDeque<Additions>,
    /// Diesel passes on only a part of an error, and the connection's latest may be another's.
    errors: VecDeque<ServerError>,
}

/// What has been added to a request, as far as that has yet to be answered.
struct Additions {
    /// How many requests come before it.
    number: u64,
    describes: bool,
    closes: bool,
    marks: bool,
    is_bound: bool,
}

impl Flight {
    /// The driver is about to queue a statement.
    pub(crate) fn expect(&mut self, role: Role) {
        match role {
            Role::Alone => return,
            Role::Leader => {
                (self.open, self.expected, self.expects_leader) = (0, 0, true);
                self.errors.clear();
            }
            Role::Follower => {}
        }
        self.open += 1;
        self.expected += 1;
    }

    /// The driver has a statement's result. One that the client has turned down never comes here.
    pub(crate) fn note_end(&mut self) {
        self.open = self.open.saturating_sub(1);
        self.expected = self.expected.min(self.open);
    }

    /// The whole of an error that a statement of the flight has had.
    #[cfg(feature = "diesel")]
    pub(crate) fn error_like(&self, part: &ServerError) -> Option<ServerError> {
        let is_alike =
            |it: &&ServerError| it.sqlstate == part.sqlstate && it.message == part.message;
        self.errors.iter().rfind(is_alike).cloned()
    }

    /// The request that the server is answering, if it is a flight's.
    fn current(&mut self, answered: u64) -> Option<&mut Additions> {
        self.requests.front_mut().filter(|request| request.number == answered)
    }

    /// Keeps the answers to what was added from the client. `route` is where a reply would go otherwise.
    #[inline]
    pub(super) fn route(&mut self, tag: u8, answered: u64, route: Route) -> Route {
        let Some(request) = self.current(answered) else { return route };
        match tag {
            PARAMETER_DESCRIPTION_TAG if request.describes => {}
            NO_DATA_TAG if request.describes => request.describes = false,
            CLOSE_COMPLETE_TAG if request.closes => request.closes = false,
            PARSE_COMPLETE_TAG if request.is_bound && request.marks => request.marks = false,
            ERROR_RESPONSE_TAG if request.describes => return Route::Withheld,
            BIND_COMPLETE_TAG => {
                request.is_bound = route == Route::Client;
                return route;
            }
            READY_FOR_QUERY_TAG => {
                self.requests.pop_front();
                return route;
            }
            _ => return route,
        }
        Route::Wire
    }

    /// Whether an error says that the current request has found no mark.
    pub(super) fn has_skipped(&mut self, answered: u64, error: &ServerError) -> bool {
        error.sqlstate == NO_SUCH_STATEMENT && self.current(answered).is_some_and(|it| it.describes)
    }

    pub(super) fn note_error(&mut self, answered: u64, error: Option<ServerError>) {
        let Some(request) = self.current(answered) else { return };
        self.is_broken |= request.marks;
        self.errors.extend(error);
        if self.errors.len() > MOST_ERRORS {
            self.errors.pop_front();
        }
    }
}

impl Wire {
    /// Whether the next Bind is a follower's that can go at once, with no front of its own.
    pub(super) fn can_follow(&self, text: Option<&Text>) -> bool {
        let flight = &self.flight;
        // Outside a transaction, the end of each request decides what the next one needs.
        let may_change = || {
            self.may_be_quiet
                || self.own_settings.has_uncommitted()
                || text.is_some_and(Text::may_set)
        };
        let is_calm = || {
            !self.is_session_suspect
                && !self.must_discard_plans(text)
                && (self.is_in_transaction() || !may_change())
        };
        flight.expected > 0 && !flight.expects_leader && (flight.is_broken || is_calm())
    }

    /// Whether a request that is sent now runs in a transaction, if at all.
    fn is_in_transaction(&self) -> bool {
        self.heard.status() != Status::Idle || self.steps.has_begin() || self.watch != Watch::Off
    }

    /// Comes before the front of a Bind. A follower that has had to wait leads those behind it.
    pub(super) fn lead(&mut self) -> io::Result<()> {
        if self.flight.expected == 0 {
            return Ok(());
        }
        let is_marked = self.heard.status() == Status::Idle || self.unanswered() > 0;
        self.flight.is_marked = is_marked;
        self.flight.is_broken = false;
        self.add_to_request(false, is_marked)
    }

    /// Comes before the Bind of a request that [`can_follow`](Self::can_follow).
    pub(super) fn follow(&mut self) -> io::Result<()> {
        self.begin_request();
        self.may_ask_again = false;
        let is_marked = self.flight.is_marked;
        self.add_to_request(is_marked, is_marked && !self.is_in_transaction())?;
        self.awaited.push_back(Request::Active);
        Ok(())
    }

    fn add_to_request(&mut self, describes: bool, marks: bool) -> io::Result<()> {
        let number = self.answered + self.awaited.len() as u64;
        let flight = &mut self.flight;
        flight.expected -= 1;
        let is_leader = std::mem::take(&mut flight.expects_leader);
        flight.mark_before = marks.then_some(if is_leader { EXECUTE } else { SYNC });
        flight.requests.push_back(Additions {
            number,
            describes,
            closes: marks,
            marks,
            is_bound: false,
        });
        if describes {
            let name = if flight.is_broken { NO_MARK } else { MARK };
            frontend::describe(STATEMENT, name, &mut self.out)?;
        }
        if marks { frontend::close(STATEMENT, MARK, &mut self.out) } else { Ok(()) }
    }

    /// Comes before each of the client's messages.
    pub(super) fn leave_mark(&mut self, tag: u8) -> io::Result<()> {
        match self.flight.mark_before.take_if(|it| *it == tag) {
            Some(_) => frontend::parse(MARK, "", [], &mut self.out),
            None => Ok(()),
        }
    }

    /// Takes a notice which says that a commit has not waited for its standby, and fails that very request.
    /// By the time that the driver looks, the connection may have answered several.
    pub(super) fn blame_for_warning(&mut self, notice: &[u8], inbox: &mut Vec<u8>) -> bool {
        let is_to_blame = self.flight.current(self.answered).is_some() && is_unconfirmed(notice);
        if is_to_blame {
            let error = script::error(COMPLETION_UNKNOWN, UNCONFIRMED);
            script::reply(ERROR_RESPONSE_TAG, error.as_bytes(), inbox);
        }
        is_to_blame
    }
}
