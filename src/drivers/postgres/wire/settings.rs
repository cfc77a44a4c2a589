//! A declared session as part of a front.
//!
//! Outside a transaction the settings go first and are committed by themselves, so that they outlast
//! a statement that fails and shape a transaction that follows. Inside one they follow any savepoint,
//! which then contains their failure. Behind a transaction pooler they are always local, and a lone
//! statement shares their implicit transaction.

use super::{Front, Status, Wire, script};
use crate::drivers::declared::Change;
use crate::drivers::postgres_rules::settings;
use bytes::{Buf, BufMut};
use postgres_protocol::message::backend::ERROR_RESPONSE_TAG;
use std::collections::VecDeque;
use std::io;

/// The changes of a front that have yet to be answered.
#[derive(Default)]
pub(super) struct Changes {
    left: VecDeque<Change>,
    /// How many statements that commit them follow. If any do, they come before the steps.
    commit_left: u8,
}

impl Front {
    /// Whether the next reply is about the settings.
    pub(super) fn is_at_settings(&self, has_steps: bool) -> bool {
        let Changes { left, commit_left } = &self.changes;
        self.reset_left == 0 && (*commit_left > 0 || (!left.is_empty() && !has_steps))
    }

    pub(super) fn has_settings(&self) -> bool {
        !self.changes.left.is_empty() || self.changes.commit_left > 0
    }
}

impl Wire {
    /// Whether the next request must wait for the answers to earlier ones, which decide its front.
    pub(super) fn awaits_status(&self) -> bool {
        self.declared.is_in_doubt() && self.unanswered() > 0
    }

    /// Whether settings go in front of the request that is beginning, and if so whether first.
    pub(super) fn settings_go_first(&mut self) -> Option<bool> {
        let status = self.heard.status();
        // They could not run in a failed transaction, and would keep its rollback from running.
        let is_rollback = std::mem::take(&mut self.is_rollback_next) || status == Status::Failed;
        (self.declared.is_due() && !is_rollback)
            .then_some(status == Status::Idle && !self.is_behind_pooler)
    }

    pub(super) fn send_settings(&mut self, is_first: bool, is_resetting: bool) -> io::Result<()> {
        let changes = self.declared.changes(!is_first);
        // Only beside a reset is it sure that the owner has not deallocated the script.
        let prepared = self.script.as_ref().filter(|_| is_resetting);
        script::set(&changes, prepared.is_some(), &mut self.out)?;
        // The BEGIN comes last, so that a setting that fails leaves no transaction open.
        match prepared {
            Some(script) if is_first => self.out.extend_from_slice(&script.commit),
            None if is_first => script::run_once("BEGIN; END", &mut self.out)?,
            _ => {}
        }
        let commit_left = if is_first { 2 } else { 0 };
        self.front.get_or_insert_default().changes = Changes { left: changes.into(), commit_left };
        Ok(())
    }

    /// The change that the server is answering, if it is answering one.
    pub(super) fn current_change(&self) -> Option<&Change> {
        let front = self.front.as_ref().filter(|_| self.is_front_next())?;
        front.changes.left.front().filter(|_| front.is_at_settings(!self.steps.0.is_empty()))
    }

    /// Takes the row of a change, whose first column is the value that it replaced.
    pub(super) fn take_earlier_value(&mut self, mut row: &[u8]) {
        let Some(change) = self.current_change().cloned() else { return };
        let length = row.try_get_i16().and_then(|_| row.try_get_i32()).unwrap_or(-1);
        let value = usize::try_from(length).ok().and_then(|length| row.get(..length));
        self.declared
            .note_earlier(&change, value.map(|it| String::from_utf8_lossy(it).into_owned()));
    }

    pub(super) fn confirm_setting(&mut self) {
        let Some(Front { changes, .. }) = &mut self.front else { return };
        let is_tentative = changes.commit_left == 0;
        if changes.left.pop_front().is_none() {
            changes.commit_left -= 1;
        }
        if changes.left.is_empty() && changes.commit_left == 0 {
            self.declared.note_applied(is_tentative);
        }
    }

    /// If a change has just failed: an ErrorResponse that names the setting and not its value.
    pub(super) fn setting_error(&self) -> Option<Vec<u8>> {
        let (change, error) = self.current_change().zip(self.heard.last_error())?;
        let words = settings::explain(change, &error);
        let body = format!("SERROR\0VERROR\0C{}\0M{words}\0\0", error.sqlstate);
        let mut message = vec![ERROR_RESPONSE_TAG];
        message.put_u32(u32::try_from(body.len() + size_of::<u32>()).ok()?);
        message.put_slice(body.as_bytes());
        Some(message)
    }

    /// Follows the end of a transaction or a savepoint, by the tag of a client's statement.
    pub(super) fn note_command(&mut self, tag: &[u8]) {
        match tag {
            b"ROLLBACK\0" => self.declared.note_rollback(),
            // With AND CHAIN, no ReadyForQuery shows that the transaction has ended.
            b"COMMIT\0" => self.declared.forget_local(),
            _ => {}
        }
    }
}
