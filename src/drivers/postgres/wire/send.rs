//! The client's messages on their way to the server.

use super::{Audit, Request, Reset, Status, Wire, script};
use crate::driver::Step;
use std::io;

const CLOSE: u8 = b'C';
const COPY_DATA: u8 = b'd';
const COPY_DONE: u8 = b'c';
const COPY_FAIL: u8 = b'f';
const FLUSH: u8 = b'H';
const QUERY: u8 = b'Q';
const SYNC: u8 = b'S';
const TERMINATE: u8 = b'X';

impl Wire {
    /// Takes some of the client's bytes, and says how many. None at all means that they must wait
    /// until the front has been answered.
    pub(super) fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check()?;
        if !self.is_logged_in {
            self.out.extend_from_slice(bytes);
            return Ok(bytes.len());
        }
        let mut rest = bytes;
        while self.held.is_none() {
            if self.outgoing.body_left() == 0 {
                let Some(header) = self.outgoing.next_header(&mut rest) else { break };
                self.heard.carried(self.outgoing.body_left());
                self.held = Some(header);
                self.release_held()?;
            } else {
                let Some(piece) = self.outgoing.next(&mut rest) else { break };
                self.out.extend_from_slice(piece.body);
                self.end_message()?;
            }
        }
        Ok(bytes.len() - rest.len())
    }

    /// Passes on the header of the next message, unless a front has yet to be answered.
    pub(super) fn release_held(&mut self) -> io::Result<()> {
        // The client reads nothing more after its Terminate.
        let is_free =
            self.front.is_none() || self.is_mid_request || self.outgoing.tag() == TERMINATE;
        let is_too_soon = self.awaits_status() && self.held.is_some_and(|it| self.activates(it));
        let Some(mut header) = self.held.take_if(|_| is_free && !is_too_soon) else {
            return Ok(());
        };
        match header {
            [COPY_DATA | COPY_DONE | COPY_FAIL | TERMINATE, ..] => {}
            [SYNC, ..] if self.copy_end.is_some() && !self.is_mid_request => {
                // After a COPY that failed early, the server answers this one too.
                self.is_spent |= self.copy_end == Some(COPY_FAIL);
            }
            [CLOSE | SYNC | FLUSH, ..] | [QUERY, 0, 0, 0, 5] => self.join_request(),
            [tag, ..] => self.activate(tag)?,
        }
        // tokio-postgres sends a Sync at each end of a `copy_in`, and counts on the server to ignore
        // the first. If the COPY fails early, the server answers both, and every later reply goes to
        // the wrong request.
        let is_active = self.awaited.back().is_some_and(|last| *last != Request::Passive);
        if header[0] == SYNC && self.is_mid_request && is_active && self.is_copy_next {
            (header[0], self.is_copy_next) = (FLUSH, false);
            self.out.extend_from_slice(&header);
            return Ok(());
        }
        if self.witness.is_watching() {
            let is_alone = self.unanswered() == 1;
            self.witness.send(header[0], is_alone, &mut self.out)?;
        }
        self.out.extend_from_slice(&header);
        self.end_message()?;
        self.writer.take().into_iter().for_each(|writer| writer.wake());
        Ok(())
    }

    /// Whether a message is the first of its request that runs anything.
    fn activates(&self, header: [u8; 5]) -> bool {
        let is_passive = matches!(
            header,
            [COPY_DATA | COPY_DONE | COPY_FAIL | TERMINATE | CLOSE | SYNC | FLUSH, ..]
                | [QUERY, 0, 0, 0, 5]
        );
        !is_passive && (!self.is_mid_request || self.awaited.back() == Some(&Request::Passive))
    }

    fn join_request(&mut self) {
        if !std::mem::replace(&mut self.is_mid_request, true) {
            self.awaited.push_back(Request::Passive);
        }
    }

    /// Comes before each message that runs something, and sends any front before the first.
    fn activate(&mut self, tag: u8) -> io::Result<()> {
        self.join_request();
        self.is_used = true;
        if self.awaited.pop_back_if(|last| *last == Request::Passive).is_none() {
            return Ok(());
        }
        let is_resetting = matches!(self.reset, Reset::Owed { .. });
        if is_resetting {
            self.send_reset(None);
        }
        let settings_go_first = self.settings_go_first();
        if settings_go_first == Some(true) {
            self.send_settings(true, is_resetting)?;
        }
        for step in &self.steps.0 {
            let is_usual = matches!(
                step,
                Step::Begin { isolation: None, read_only: false, deferrable: false, .. }
            );
            // Only beside a reset is it sure that the owner has not deallocated it.
            match self.script.as_ref().filter(|_| is_resetting && is_usual) {
                Some(script) => self.out.extend_from_slice(&script.begin),
                None => script::run_once(&step.sql(), &mut self.out)?,
            }
            self.front.get_or_insert_default();
        }
        if settings_go_first == Some(false) {
            self.send_settings(false, is_resetting)?;
            // PostgreSQL 18 leaves the settings' implicit transaction open after a simple query.
            self.owes_commit =
                tag == QUERY && self.steps.0.is_empty() && self.heard.status() == Status::Idle;
            self.front.get_or_insert_default().has_commit = self.owes_commit;
        }
        self.awaited.push_back(match self.front {
            Some(_) => Request::Carrier { is_simple: tag == QUERY },
            None => Request::Active,
        });
        self.check()
    }

    fn end_message(&mut self) -> io::Result<()> {
        if self.outgoing.body_left() > 0 {
            return Ok(());
        }
        let tag = self.outgoing.tag();
        self.copy_end = matches!(tag, COPY_DONE | COPY_FAIL).then_some(tag);
        if !matches!(tag, SYNC | QUERY) || !std::mem::take(&mut self.is_mid_request) {
            return Ok(());
        }
        if std::mem::take(&mut self.owes_commit) {
            return script::end_implicit(&mut self.out);
        }
        self.send_owed_sync();
        let is_due = self.audit == Audit::Wanted && self.awaited.back() == Some(&Request::Active);
        if let Some(script) = self.script.as_ref().filter(|_| is_due) {
            self.out.extend_from_slice(&script.audit);
            self.awaited.push_back(Request::Audit);
            self.audit = Audit::Passing;
        }
        Ok(())
    }
}
