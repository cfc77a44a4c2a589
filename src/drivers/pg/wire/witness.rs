//! Asking the server whether a statement has written, whatever its text shows.
//!
//! The question goes between the statement and its Sync, so it shares the statement's transaction
//! and its flight. A statement that cannot take it along, such as a simple query, counts as a write.

use super::script;
use super::send::{EXECUTE, QUERY, SYNC};
use bytes::BytesMut;
use postgres_protocol::message::backend::{
    BIND_COMPLETE_TAG, COMMAND_COMPLETE_TAG, DATA_ROW_TAG, EMPTY_QUERY_RESPONSE_TAG,
    ERROR_RESPONSE_TAG, PARSE_COMPLETE_TAG, PORTAL_SUSPENDED_TAG, READY_FOR_QUERY_TAG,
};
use std::io;

/// It has a row if the transaction has not written. Servers before 13 know only this name.
const QUESTION: &str = "SELECT WHERE pg_catalog.txid_current_if_assigned() IS NULL";

#[derive(Default)]
pub(crate) struct Witness {
    is_watching: bool,
    /// The statements since the watch began, less those that the server has cleared.
    suspects: usize,
    /// How many the request that is being sent has.
    in_request: usize,
    /// The server is skipping messages until a Sync.
    has_failed: bool,
    question: Question,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Question {
    #[default]
    None,
    BehindStatement,
    BeingAnswered,
}

impl Witness {
    pub(crate) fn watch(&mut self) {
        if !std::mem::replace(&mut self.is_watching, true) {
            // The row of an earlier question clears only this.
            self.suspects = usize::from(self.question != Question::None);
        }
    }

    /// Ends the watch.
    pub(crate) fn has_written(&mut self) -> bool {
        self.in_request = 0;
        !std::mem::take(&mut self.is_watching) || self.suspects > 0
    }

    pub(super) fn is_watching(&self) -> bool {
        self.is_watching
    }

    /// Comes before each of the client's messages in a watch. `is_alone` says that no other request
    /// is under way, so that the next statement to complete is this one's.
    pub(super) fn send(&mut self, tag: u8, is_alone: bool, out: &mut BytesMut) -> io::Result<()> {
        self.suspects += usize::from(matches!(tag, EXECUTE | QUERY));
        self.in_request += usize::from(tag == EXECUTE);
        if tag == SYNC && std::mem::take(&mut self.in_request) == 1 && is_alone && !self.has_failed
        {
            self.question = Question::BehindStatement;
            script::run_once(QUESTION, out)?;
        }
        Ok(())
    }

    /// Sees the start of each reply, and says whether that answers the question. `is_clients` says
    /// that it is no part of a front.
    #[inline]
    pub(super) fn takes(&mut self, tag: u8, is_clients: bool) -> bool {
        use Question::{BehindStatement, BeingAnswered, None};
        let ends_statement =
            matches!(tag, COMMAND_COMPLETE_TAG | EMPTY_QUERY_RESPONSE_TAG | PORTAL_SUSPENDED_TAG);
        if tag == ERROR_RESPONSE_TAG || (ends_statement && is_clients) {
            // If its Sync has yet to be sent, it is too late for a question.
            self.in_request = 0;
            self.has_failed = tag == ERROR_RESPONSE_TAG;
        }
        self.has_failed &= tag != READY_FOR_QUERY_TAG;
        let (next, is_answer) = match (self.question, tag) {
            // After an error, a front's too, the server skips the question.
            (None, _) | (_, ERROR_RESPONSE_TAG) => (None, false),
            (BehindStatement, _) if ends_statement && is_clients => (BeingAnswered, false),
            (BeingAnswered, PARSE_COMPLETE_TAG | BIND_COMPLETE_TAG) => (BeingAnswered, true),
            (BeingAnswered, DATA_ROW_TAG) => {
                self.suspects = self.suspects.saturating_sub(1);
                (BeingAnswered, true)
            }
            (BeingAnswered, COMMAND_COMPLETE_TAG) => (None, true),
            (question, _) => (question, false),
        };
        self.question = next;
        is_answer
    }
}
