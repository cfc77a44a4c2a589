//! The server's messages on their way to the client.

use super::framer::{self, Framer};
use super::front::{Front, Piece};
use super::{Request, Reset, Status, Watch, Wire, script};
use crate::driver::Step;
use postgres_protocol::message::backend::{
    BACKEND_KEY_DATA_TAG, BIND_COMPLETE_TAG, CLOSE_COMPLETE_TAG, COMMAND_COMPLETE_TAG,
    COPY_IN_RESPONSE_TAG, DATA_ROW_TAG, ERROR_RESPONSE_TAG, NO_DATA_TAG, NOTICE_RESPONSE_TAG,
    NOTIFICATION_RESPONSE_TAG, PARAMETER_DESCRIPTION_TAG, PARAMETER_STATUS_TAG, PARSE_COMPLETE_TAG,
    READY_FOR_QUERY_TAG, ROW_DESCRIPTION_TAG,
};
use postgres_protocol::message::frontend;
use std::io;

/// How much of a message in pieces is kept. An error's severity and code come first, and its words may be long.
pub(super) const LONGEST_KEPT: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Incoming {
    framer: Framer,
    route: Route,
    /// The start of the body of a message that comes in pieces.
    body: Vec<u8>,
    /// An error that may be the front's. Only a ReadyForQuery shows that the server sent it, and
    /// not a proxy that has given up on a request which runs on. Or one in the pool's transaction,
    /// where only that shows whether the transaction is still open, or one that may be restated.
    withheld: Vec<u8>,
    /// The tag of the latest message that answered a request.
    last_reply: u8,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Route {
    #[default]
    Client,
    Wire,
    Withheld,
    /// To the client that has logged in for a guest.
    Host,
}

impl Wire {
    /// Takes bytes from the server, and adds those that are the client's to `inbox`. No bytes at
    /// all are the end of the stream.
    pub(super) fn receive(&mut self, mut bytes: &[u8], inbox: &mut Vec<u8>) -> io::Result<()> {
        self.note_received();
        if bytes.is_empty() {
            inbox.append(&mut self.incoming.withheld);
        }
        while let Some(framer::Piece { header, body }) = self.incoming.framer.next(&mut bytes) {
            let (tag, body_left) = (self.incoming.framer.tag(), self.incoming.framer.body_left());
            if header.is_some() {
                self.heard.carried(body.len() + body_left);
                self.incoming.route = self.flight.route(tag, self.answered, self.route(tag));
                if self.witness.takes(tag, self.incoming.route == Route::Client) {
                    self.incoming.route = Route::Wire;
                }
                if let Some(guest) = &mut self.guest {
                    self.incoming.route = guest.route(tag, self.incoming.route);
                }
            }
            let to = match self.incoming.route {
                Route::Client => Some(&mut *inbox),
                Route::Withheld => Some(&mut self.incoming.withheld),
                Route::Host => self.guest.as_mut().map(|guest| &mut guest.notices),
                Route::Wire => None,
            };
            if let Some(to) = to {
                header.inspect(|header| to.extend_from_slice(header));
                to.extend_from_slice(body);
            }
            if header.is_some() && body_left == 0 {
                self.end_reply(tag, body, inbox)?;
            } else {
                self.gather(tag, body, inbox)?;
            }
            if tag == DATA_ROW_TAG && body_left == 0 && self.incoming.route == Route::Client {
                // The rows that follow go the same way, and change nothing.
                let (rows, longest) = framer::split_off_run(DATA_ROW_TAG, &mut bytes);
                self.heard.carried(longest);
                inbox.extend_from_slice(rows);
            }
        }
        Ok(())
    }

    /// Takes a piece of a message that did not come whole.
    fn gather(&mut self, tag: u8, piece: &[u8], inbox: &mut Vec<u8>) -> io::Result<()> {
        let room = match tag {
            DATA_ROW_TAG if self.current_piece().is_none() => 0,
            DATA_ROW_TAG | PARAMETER_DESCRIPTION_TAG | ROW_DESCRIPTION_TAG => piece.len(),
            _ => LONGEST_KEPT - self.incoming.body.len(),
        };
        self.incoming.body.extend_from_slice(&piece[..room.min(piece.len())]);
        if self.incoming.framer.body_left() > 0 {
            return Ok(());
        }
        let body = std::mem::take(&mut self.incoming.body);
        self.end_reply(tag, &body, inbox)
    }

    pub(super) fn has_just_failed(&self) -> bool {
        self.incoming.last_reply == ERROR_RESPONSE_TAG && self.front.is_none()
    }

    /// Whether the server waits for the data of a COPY.
    pub(crate) fn is_copying_in(&self) -> bool {
        self.incoming.last_reply == COPY_IN_RESPONSE_TAG
    }

    #[inline]
    fn route(&self, tag: u8) -> Route {
        let is_front = match (self.awaited.front(), tag) {
            (Some(Request::Reset | Request::Own | Request::Rehearsal), _) => false,
            (Some(Request::Carrier { .. }), _) => true,
            (Some(Request::Uncommitted), READY_FOR_QUERY_TAG) => return Route::Wire,
            (
                Some(Request::Committing),
                PARSE_COMPLETE_TAG | BIND_COMPLETE_TAG | COMMAND_COMPLETE_TAG,
            ) => return Route::Wire,
            (Some(Request::Active | Request::Uncommitted), ERROR_RESPONSE_TAG)
                if (self.watch != Watch::Off || self.pooler.is_some())
                    && !self.is_in_copy
                    && !self.is_copying_in() =>
            {
                return Route::Withheld;
            }
            (Some(Request::Active), READY_FOR_QUERY_TAG) if !self.incoming.withheld.is_empty() => {
                return Route::Withheld;
            }
            _ if tag == NOTIFICATION_RESPONSE_TAG => false,
            _ => return Route::Client,
        };
        match tag {
            NOTICE_RESPONSE_TAG | PARAMETER_STATUS_TAG => Route::Client,
            // Until the reset, they are from the last owner's channels.
            NOTIFICATION_RESPONSE_TAG if matches!(self.reset, Reset::Done) => Route::Client,
            ERROR_RESPONSE_TAG => Route::Withheld,
            READY_FOR_QUERY_TAG if is_front && !self.has_commit() => Route::Withheld,
            CLOSE_COMPLETE_TAG if is_front => Route::Client,
            _ => Route::Wire,
        }
    }

    /// Whether the next reply is the front's.
    pub(super) fn is_front_next(&self) -> bool {
        matches!(self.awaited.front(), Some(Request::Carrier { .. } | Request::Reset))
    }

    #[inline]
    fn end_reply(&mut self, tag: u8, body: &[u8], inbox: &mut Vec<u8>) -> io::Result<()> {
        match tag {
            NOTICE_RESPONSE_TAG if self.blame_for_warning(body, inbox) => return Ok(()),
            NOTICE_RESPONSE_TAG | NOTIFICATION_RESPONSE_TAG | PARAMETER_STATUS_TAG => {
                self.heard.message(tag, body);
                if tag == PARAMETER_STATUS_TAG {
                    self.has_new_user |= body.starts_with(b"session_authorization\0");
                    let is_declared = |name: &str| self.declared.wanted().get(name).is_some();
                    self.own_settings.note_report(body, self.is_set_up, is_declared);
                }
                return Ok(());
            }
            BACKEND_KEY_DATA_TAG => self.heard.message(tag, body),
            READY_FOR_QUERY_TAG => self.end_request(body, inbox)?,
            ERROR_RESPONSE_TAG => {
                self.heard.message(tag, body);
                self.meet_error(inbox);
            }
            COMMAND_COMPLETE_TAG if self.is_front_next() => self.confirm()?,
            COMMAND_COMPLETE_TAG => self.note_command(body),
            DATA_ROW_TAG if self.front.is_some() => self.take_values(body),
            PARAMETER_DESCRIPTION_TAG => self.statements.note_parameters(body),
            ROW_DESCRIPTION_TAG | NO_DATA_TAG => self.check_shape(body, inbox)?,
            _ => {}
        }
        self.incoming.last_reply = tag;
        Ok(())
    }

    /// Follows the end of a transaction or a savepoint, by the tag of a client's statement.
    fn note_command(&mut self, tag: &[u8]) {
        self.heard.message(COMMAND_COMPLETE_TAG, tag);
        self.watch.note_command(tag);
        match tag {
            b"ROLLBACK\0" => self.note_rollback(),
            // With AND CHAIN, no ReadyForQuery shows that the transaction has ended.
            b"COMMIT\0" => {
                self.declared.forget_local();
                self.own_settings.note_end(true);
            }
            _ => {}
        }
        if self.is_defining && matches!(tag, b"ROLLBACK\0" | b"COMMIT\0") {
            self.schema.note_change();
        }
    }

    fn note_rollback(&mut self) {
        self.declared.note_rollback();
        self.own_settings.note_end(false);
    }

    /// The client reads a named statement's rows by what it was once told, so that must still hold.
    fn check_shape(&mut self, columns: &[u8], inbox: &mut Vec<u8>) -> io::Result<()> {
        let found = self.statements.note_columns(columns);
        let Some(&Piece::Reparse(told)) = self.current_piece() else { return Ok(()) };
        if let Some(told) = told.filter(|&told| told != found) {
            // Only sqlx takes a description in front of any rows, and it looks no type up for that.
            if self.guest.is_none() || told.looked_up != found.looked_up || columns.is_empty() {
                return Err(io::Error::other(
                    "a prepared statement's columns or parameters have changed",
                ));
            }
            script::reply(ROW_DESCRIPTION_TAG, columns, inbox);
            self.statements.are_outdated = true;
        }
        self.confirm()
    }

    fn meet_error(&mut self, inbox: &mut Vec<u8>) {
        self.note_rollback();
        self.statements.note_failure(self.answered + 1);
        if !self.heard.is_ended()
            && !self.incoming.withheld.is_empty()
            && let Some(error) = self.restated_error()
        {
            self.incoming.withheld = error;
        }
        self.flight.note_error(self.answered, self.heard.last_error());
        match self.awaited.front() {
            _ if self.heard.is_ended() => inbox.append(&mut self.incoming.withheld),
            Some(Request::Carrier { is_simple: true }) => {
                // PgBouncer waits for ever for that query's answer, and keeps its backend for it.
                self.is_spent = true;
                // The server skips that query too, and answers nothing until it gets a Sync.
                if !self.has_commit() {
                    frontend::sync(&mut self.out);
                }
            }
            Some(Request::Carrier { .. }) if self.is_in_copy => {
                self.is_spent = true;
                inbox.append(&mut self.incoming.withheld);
            }
            Some(Request::Rehearsal) => self.script = None,
            _ => {}
        }
    }

    /// Whether the front's carrier has a commit behind it.
    fn has_commit(&self) -> bool {
        self.front.as_ref().is_some_and(|front| front.has_commit)
    }

    /// One more of the front's statements has completed.
    fn confirm(&mut self) -> io::Result<()> {
        let is_piece = self.confirm_piece();
        let Some(front) = &mut self.front else { return Ok(()) };
        if front.reset_left > 0 {
            front.reset_left -= 1;
            if front.reset_left > 0 {
                return Ok(());
            }
            self.reset = Reset::Done;
        } else if !is_piece {
            let is_double =
                matches!(self.steps.0.front(), Some(Step::Savepoint { read_only: true, .. }));
            front.is_mid_step = is_double && !front.is_mid_step;
            if let Some(Step::Begin { .. }) = self.steps.0.pop_front_if(|_| !front.is_mid_step) {
                self.watch.begin();
            }
        }
        let is_whole =
            self.steps.0.is_empty() && !self.front.as_ref().is_some_and(Front::has_pieces);
        let carrier = if self.has_commit() { Request::Uncommitted } else { Request::Active };
        match self.awaited.front_mut() {
            // Steps that were deferred meanwhile have yet to be sent.
            Some(request @ Request::Reset) => *request = Request::Own,
            Some(request) if is_whole => *request = carrier,
            _ => return Ok(()),
        }
        self.front = None;
        self.release_held()
    }

    /// Takes a ReadyForQuery.
    fn end_request(&mut self, status: &[u8], inbox: &mut Vec<u8>) -> io::Result<()> {
        self.is_logged_in = true;
        let (request, has_commit) = (self.awaited.front().copied(), self.has_commit());
        let has_failed = self.is_front_next();
        let withheld = std::mem::take(&mut self.incoming.withheld);
        if request == Some(Request::Uncommitted) || (has_failed && has_commit) {
            self.awaited[0] = Request::Committing;
        } else {
            self.heard.message(READY_FOR_QUERY_TAG, status);
            self.answered += u64::from(self.awaited.pop_front().is_some());
            if self.heard.status() == Status::Idle {
                self.note_idle();
            }
        }
        if has_failed {
            self.fail_front()?;
        }
        // The commit was skipped along with a simple query.
        if has_commit && request == Some(Request::Carrier { is_simple: true }) {
            script::commit(&mut self.out)?;
        }
        if matches!(request, Some(Request::Active | Request::Uncommitted | Request::Carrier { .. }))
        {
            inbox.extend_from_slice(&withheld);
        }
        self.release_held()
    }

    fn note_idle(&mut self) {
        self.declared.note_idle();
        self.own_settings.note_end(true);
        self.watch.note_idle();
        self.is_session_suspect &= self.pooler.is_none();
        self.has_own_sequences = false;
        if self.is_defining {
            self.schema.note_change();
            self.is_defining = self.unanswered() > 0;
        }
    }

    /// The server has skipped the rest of the front, and its carrier.
    fn fail_front(&mut self) -> io::Result<()> {
        let Some(front) = self.front.take() else { return Ok(()) };
        if self.incoming.last_reply != ERROR_RESPONSE_TAG {
            return Err(io::Error::other("the server's replies are out of step"));
        } else if front.reset_left > 0 {
            self.fail_reset(self.heard.last_error());
            return self.check();
        }
        if front.has_pieces() {
            self.doubt_pieces();
        }
        // A piece that fails leaves the steps unsent, or else fails their transaction.
        if front.before_steps.is_empty() && !self.steps.0.is_empty() {
            self.refusal = self.refusal.take().or_else(|| self.heard.last_error());
        }
        Ok(())
    }
}
