//! The client's messages on their way to the server.

use super::framer::Piece;
use super::{Audit, Request, Reset, Wire, script};
use std::io;

const SYNC: u8 = b'S';
const FLUSH: u8 = b'H';
const QUERY: u8 = b'Q';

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
            match self.outgoing.next(&mut rest) {
                Some(Piece::Header(header)) => {
                    self.heard.carried(self.outgoing.body_left());
                    self.held = Some(header);
                    self.release_held()?;
                }
                Some(Piece::Body(piece)) => {
                    self.out.extend_from_slice(piece);
                    self.end_message();
                }
                None => break,
            }
        }
        Ok(bytes.len() - rest.len())
    }

    /// Passes on the header of the next message, unless a front has yet to be answered.
    pub(super) fn release_held(&mut self) -> io::Result<()> {
        // The client reads nothing more after its Terminate.
        let is_free = self.front.is_none() || self.is_mid_request || self.outgoing.tag() == b'X';
        let Some(mut header) = self.held.take_if(|_| is_free) else { return Ok(()) };
        match header {
            [b'd' | b'c' | b'f' | b'X', ..] => {}
            [SYNC, ..] if self.follows_copy && !self.is_mid_request => {}
            [b'C' | SYNC | FLUSH, ..] | [QUERY, 0, 0, 0, 5] => self.join_request(),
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
        self.out.extend_from_slice(&header);
        self.end_message();
        self.writer.take().into_iter().for_each(|writer| writer.wake());
        Ok(())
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
        if matches!(self.reset, Reset::Owed { .. }) {
            self.send_reset(None);
        }
        for step in &self.steps.0 {
            let sql = step.sql();
            sql.split("; ").try_for_each(|sql| script::run_once(sql, &mut self.out))?;
            self.front.get_or_insert_default().steps_left.push_back(sql.split("; ").count());
        }
        self.awaited.push_back(match self.front {
            Some(_) => Request::Carrier { is_simple: tag == QUERY },
            None => Request::Active,
        });
        self.check()
    }

    fn end_message(&mut self) {
        if self.outgoing.body_left() > 0 {
            return;
        }
        let tag = self.outgoing.tag();
        self.follows_copy = matches!(tag, b'c' | b'f');
        if !matches!(tag, SYNC | QUERY) || !std::mem::take(&mut self.is_mid_request) {
            return;
        }
        self.send_owed_sync();
        let is_due = self.audit == Audit::Wanted && self.awaited.back() == Some(&Request::Active);
        if let Some(script) = self.script.as_ref().filter(|_| is_due) {
            self.out.extend_from_slice(&script.audit);
            self.awaited.push_back(Request::Audit);
            self.audit = Audit::Passing;
        }
    }
}
