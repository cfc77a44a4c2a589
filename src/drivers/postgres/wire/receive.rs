//! The server's messages on their way to the client.

use super::framer::{Framer, Piece};
use super::{Audit, Heard, Request, Reset, Wire};
use postgres_protocol::message::backend::{
    BIND_COMPLETE_TAG, COMMAND_COMPLETE_TAG, COPY_IN_RESPONSE_TAG, DATA_ROW_TAG,
    ERROR_RESPONSE_TAG, NOTICE_RESPONSE_TAG, NOTIFICATION_RESPONSE_TAG, PARAMETER_STATUS_TAG,
    PARSE_COMPLETE_TAG, READY_FOR_QUERY_TAG,
};
use postgres_protocol::message::frontend;
use std::io;

/// How much of a message is looked at. An error's severity and code come first, and its words may be long.
pub(super) const LONGEST_KEPT: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Incoming {
    framer: Framer,
    route: Route,
    /// The current message's body, if that is wanted.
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
        while let Some(piece) = self.incoming.framer.next(&mut bytes) {
            let tag = self.incoming.framer.tag();
            let piece = match &piece {
                Piece::Header(header) => {
                    self.heard.carried(self.incoming.framer.body_left());
                    self.incoming.route = self.route(tag);
                    self.incoming.body.clear();
                    &header[..]
                }
                Piece::Body(piece) => {
                    if Heard::wants(tag) {
                        let room = LONGEST_KEPT - self.incoming.body.len();
                        self.incoming.body.extend_from_slice(&piece[..room.min(piece.len())]);
                    }
                    piece
                }
            };
            match self.incoming.route {
                Route::Client => inbox.extend_from_slice(piece),
                Route::Withheld => self.incoming.withheld.extend_from_slice(piece),
                Route::Wire => {}
            }
            if self.incoming.framer.body_left() == 0 {
                self.end_reply(tag, inbox)?;
            }
        }
        Ok(())
    }

    pub(super) fn has_just_failed(&self) -> bool {
        self.incoming.last_reply == ERROR_RESPONSE_TAG && self.front.is_none()
    }

    /// Whether the server waits for the data of a COPY.
    pub(in crate::drivers::postgres) fn is_copying_in(&self) -> bool {
        self.incoming.last_reply == COPY_IN_RESPONSE_TAG
    }

    fn route(&self, tag: u8) -> Route {
        let request = self.awaited.front();
        let is_own = matches!(request, Some(Request::Reset | Request::Rehearsal | Request::Audit));
        let is_front = self.is_front_next();
        match tag {
            NOTICE_RESPONSE_TAG | PARAMETER_STATUS_TAG => Route::Client,
            // Until the reset, they are from the last owner's channels.
            NOTIFICATION_RESPONSE_TAG if !matches!(self.reset, Reset::Done) => Route::Wire,
            NOTIFICATION_RESPONSE_TAG => Route::Client,
            ERROR_RESPONSE_TAG if is_own || is_front => Route::Withheld,
            _ if is_own => Route::Wire,
            READY_FOR_QUERY_TAG if is_front => Route::Withheld,
            PARSE_COMPLETE_TAG | BIND_COMPLETE_TAG | DATA_ROW_TAG | COMMAND_COMPLETE_TAG
                if is_front =>
            {
                Route::Wire
            }
            _ => Route::Client,
        }
    }

    /// Whether the next reply is the front's.
    fn is_front_next(&self) -> bool {
        let may_have_front = |it: &Request| matches!(it, Request::Carrier { .. } | Request::Reset);
        self.front.is_some() && self.awaited.front().is_some_and(may_have_front)
    }

    fn end_reply(&mut self, tag: u8, inbox: &mut Vec<u8>) -> io::Result<()> {
        let (route, request) = (self.incoming.route, self.awaited.front().copied());
        if route != Route::Wire || tag == READY_FOR_QUERY_TAG {
            self.heard.message(tag, &self.incoming.body);
        }
        match (tag, request) {
            (NOTICE_RESPONSE_TAG | NOTIFICATION_RESPONSE_TAG | PARAMETER_STATUS_TAG, _) => {
                return Ok(());
            }
            (READY_FOR_QUERY_TAG, _) => self.end_request(inbox)?,
            (ERROR_RESPONSE_TAG, _) if self.heard.is_ended() => {
                inbox.append(&mut self.incoming.withheld);
            }
            (ERROR_RESPONSE_TAG, Some(Request::Carrier { is_simple: true }))
                if route == Route::Withheld =>
            {
                self.owes_sync = true;
                self.send_owed_sync();
            }
            (ERROR_RESPONSE_TAG, Some(Request::Rehearsal)) => self.script = None,
            (ERROR_RESPONSE_TAG | DATA_ROW_TAG, Some(Request::Audit)) => self.audit = Audit::No,
            (COMMAND_COMPLETE_TAG, _) if self.is_front_next() => self.confirm()?,
            _ => {}
        }
        self.incoming.last_reply = tag;
        Ok(())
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
            if front.reset_left == 0 {
                self.reset = Reset::Done;
            }
        } else if let Some(left) = front.steps_left.front_mut() {
            *left -= 1;
            if front.steps_left.pop_front_if(|left| *left == 0).is_some() {
                self.steps.0.pop_front();
            }
        }
        self.front.take_if(|front| front.reset_left == 0 && front.steps_left.is_empty());
        self.release_held()
    }

    fn end_request(&mut self, inbox: &mut Vec<u8>) -> io::Result<()> {
        let has_failed = self.is_front_next();
        self.is_logged_in = true;
        self.awaited.pop_front();
        let withheld = std::mem::take(&mut self.incoming.withheld);
        let Some(front) = self.front.take_if(|_| has_failed) else { return Ok(()) };
        if self.incoming.last_reply != ERROR_RESPONSE_TAG {
            return Err(io::Error::other("the server's replies are out of step"));
        } else if front.reset_left > 0 {
            self.fail_reset(self.heard.last_error());
            return self.check();
        }
        self.refusal = self.refusal.take().or_else(|| self.heard.last_error());
        self.was_refused = true;
        inbox.extend_from_slice(&withheld);
        self.release_held()
    }
}
