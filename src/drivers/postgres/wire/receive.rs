//! The server's messages on their way to the client.

use super::framer::{Framer, Piece};
use super::{Audit, Front, Request, Reset, Status, Wire};
use crate::driver::Step;
use postgres_protocol::message::backend::{
    CLOSE_COMPLETE_TAG, COMMAND_COMPLETE_TAG, COPY_IN_RESPONSE_TAG, DATA_ROW_TAG,
    ERROR_RESPONSE_TAG, NOTICE_RESPONSE_TAG, NOTIFICATION_RESPONSE_TAG, PARAMETER_STATUS_TAG,
    PARSE_COMPLETE_TAG, READY_FOR_QUERY_TAG,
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
    /// not a proxy that has given up on a request which runs on.
    withheld: Vec<u8>,
    /// The tag of the latest message that answered a request.
    last_reply: u8,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Route {
    #[default]
    Client,
    Wire,
    Withheld,
}

impl Wire {
    /// Takes bytes from the server, and adds those that are the client's to `inbox`. No bytes at
    /// all are the end of the stream.
    pub(super) fn receive(&mut self, mut bytes: &[u8], inbox: &mut Vec<u8>) -> io::Result<()> {
        if bytes.is_empty() {
            inbox.append(&mut self.incoming.withheld);
        }
        while let Some(Piece { header, body }) = self.incoming.framer.next(&mut bytes) {
            let (tag, body_left) = (self.incoming.framer.tag(), self.incoming.framer.body_left());
            if header.is_some() {
                self.heard.carried(body.len() + body_left);
                self.incoming.route = self.route(tag);
                if self.witness.takes(tag, self.incoming.route == Route::Client) {
                    self.incoming.route = Route::Wire;
                }
            }
            if self.incoming.route != Route::Wire {
                let is_clients = self.incoming.route == Route::Client;
                let to = if is_clients { &mut *inbox } else { &mut self.incoming.withheld };
                header.inspect(|header| to.extend_from_slice(header));
                to.extend_from_slice(body);
            }
            if header.is_some() && body_left == 0 {
                self.end_reply(tag, body, inbox)?;
            } else {
                self.gather(tag, body, inbox)?;
            }
        }
        Ok(())
    }

    /// Takes a piece of a message that did not come whole.
    fn gather(&mut self, tag: u8, piece: &[u8], inbox: &mut Vec<u8>) -> io::Result<()> {
        if tag != DATA_ROW_TAG {
            let room = LONGEST_KEPT - self.incoming.body.len();
            self.incoming.body.extend_from_slice(&piece[..room.min(piece.len())]);
        } else if self.current_change().is_some() {
            self.incoming.body.extend_from_slice(piece);
        }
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
    pub(in crate::drivers::postgres) fn is_copying_in(&self) -> bool {
        self.incoming.last_reply == COPY_IN_RESPONSE_TAG
    }

    #[inline]
    fn route(&self, tag: u8) -> Route {
        let is_front = match self.awaited.front() {
            Some(Request::Reset | Request::ResetDone | Request::Rehearsal | Request::Audit) => {
                false
            }
            Some(Request::Carrier { .. }) => true,
            Some(Request::Uncommitted) if tag == READY_FOR_QUERY_TAG => return Route::Wire,
            Some(Request::Committing) if tag == PARSE_COMPLETE_TAG => return Route::Wire,
            _ if tag == NOTIFICATION_RESPONSE_TAG => false,
            _ => return Route::Client,
        };
        match tag {
            NOTICE_RESPONSE_TAG | PARAMETER_STATUS_TAG => Route::Client,
            // Until the reset, they are from the last owner's channels.
            NOTIFICATION_RESPONSE_TAG if matches!(self.reset, Reset::Done) => Route::Client,
            ERROR_RESPONSE_TAG => Route::Withheld,
            READY_FOR_QUERY_TAG if is_front => Route::Withheld,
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
            NOTICE_RESPONSE_TAG | NOTIFICATION_RESPONSE_TAG | PARAMETER_STATUS_TAG => {
                self.heard.message(tag, body);
                self.has_new_user |=
                    tag == PARAMETER_STATUS_TAG && body.starts_with(b"session_authorization\0");
                return Ok(());
            }
            READY_FOR_QUERY_TAG if self.awaited.front() == Some(&Request::Uncommitted) => {
                self.awaited[0] = Request::Committing;
            }
            READY_FOR_QUERY_TAG => {
                self.heard.message(tag, body);
                if self.heard.status() == Status::Idle {
                    self.declared.note_idle();
                }
                self.end_request(inbox)?;
            }
            ERROR_RESPONSE_TAG => {
                self.heard.message(tag, body);
                self.declared.note_rollback();
                self.meet_error(inbox);
            }
            COMMAND_COMPLETE_TAG if self.is_front_next() => self.confirm()?,
            COMMAND_COMPLETE_TAG => {
                self.heard.message(tag, body);
                self.note_command(body);
            }
            DATA_ROW_TAG if self.front.is_some() && self.is_front_next() => {
                self.take_earlier_value(body);
            }
            DATA_ROW_TAG if self.awaited.front() == Some(&Request::Audit) => self.audit = Audit::No,
            _ => {}
        }
        self.incoming.last_reply = tag;
        Ok(())
    }

    fn meet_error(&mut self, inbox: &mut Vec<u8>) {
        if let Some(error) = self.setting_error().filter(|_| !self.heard.is_ended()) {
            self.incoming.withheld = error;
        }
        match self.awaited.front() {
            _ if self.heard.is_ended() => inbox.append(&mut self.incoming.withheld),
            Some(Request::Carrier { is_simple: true }) => {
                // PgBouncer waits for ever for that query's answer, and keeps its backend for it.
                (self.owes_sync, self.is_spent) = (!self.has_commit(), true);
                self.send_owed_sync();
            }
            Some(Request::Rehearsal) => self.script = None,
            Some(Request::Audit) => self.audit = Audit::No,
            _ => {}
        }
    }

    /// Whether the front's carrier has a commit behind it, and so a Sync.
    fn has_commit(&self) -> bool {
        self.front.as_ref().is_some_and(|front| front.has_commit)
    }

    /// Ends the skipping of a simple query, once all of it has been sent.
    pub(super) fn send_owed_sync(&mut self) {
        if self.owes_sync && !self.is_mid_request {
            self.owes_sync = false;
            frontend::sync(&mut self.out);
        }
    }

    /// One more of the front's statements has completed.
    fn confirm(&mut self) -> io::Result<()> {
        let Some(front) = &mut self.front else { return Ok(()) };
        if front.reset_left > 0 {
            front.reset_left -= 1;
            if front.reset_left > 0 {
                return Ok(());
            }
            self.reset = Reset::Done;
        } else if front.is_at_settings(!self.steps.0.is_empty()) {
            self.confirm_setting();
        } else {
            let is_double =
                matches!(self.steps.0.front(), Some(Step::Savepoint { read_only: true, .. }));
            front.is_mid_step = is_double && !front.is_mid_step;
            self.steps.0.pop_front_if(|_| !front.is_mid_step);
        }
        let is_whole =
            self.steps.0.is_empty() && !self.front.as_ref().is_some_and(Front::has_settings);
        let carrier = if self.has_commit() { Request::Uncommitted } else { Request::Active };
        match self.awaited.front_mut() {
            // Steps that were deferred meanwhile have yet to be sent.
            Some(request @ Request::Reset) => *request = Request::ResetDone,
            Some(request) if is_whole => *request = carrier,
            _ => return Ok(()),
        }
        self.front = None;
        self.release_held()
    }

    fn end_request(&mut self, inbox: &mut Vec<u8>) -> io::Result<()> {
        let has_failed = self.is_front_next();
        self.is_logged_in = true;
        self.awaited.pop_front();
        let withheld = std::mem::take(&mut self.incoming.withheld);
        let Some(front) = self.front.take_if(|_| has_failed) else { return self.release_held() };
        if self.incoming.last_reply != ERROR_RESPONSE_TAG {
            return Err(io::Error::other("the server's replies are out of step"));
        } else if front.reset_left > 0 {
            self.fail_reset(self.heard.last_error());
            return self.check();
        }
        // A setting that fails leaves the steps unsent, or else fails their transaction.
        if !front.is_at_settings(!self.steps.0.is_empty()) {
            self.refusal = self.refusal.take().or_else(|| self.heard.last_error());
        }
        inbox.extend_from_slice(&withheld);
        self.release_held()
    }
}
