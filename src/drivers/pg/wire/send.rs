//! The client's messages on their way to the server.

use super::front::Piece;
use super::guest::Copy;
use super::statements::split_name;
use super::text::{OWN, Text};
use super::{Request, Reset, Wire, script};
use crate::drivers::pg::rules::refusal;
use crate::drivers::sql::Traits;
use bytes::BufMut;
use postgres_protocol::message::frontend;
use std::io;

pub(super) const BIND: u8 = b'B';
const CLOSE: u8 = b'C';
pub(super) const COPY_DATA: u8 = b'd';
pub(super) const COPY_DONE: u8 = b'c';
pub(super) const COPY_FAIL: u8 = b'f';
const DESCRIBE: u8 = b'D';
pub(super) const EXECUTE: u8 = b'E';
const FLUSH: u8 = b'H';
pub(super) const PARSE: u8 = b'P';
pub(super) const QUERY: u8 = b'Q';
pub(super) const SYNC: u8 = b'S';
pub(super) const TERMINATE: u8 = b'X';
/// In a Describe or a Close, as opposed to a portal.
pub(super) const STATEMENT: u8 = b'S';

/// Where the client's current message is.
#[derive(Default)]
pub(super) enum Progress {
    /// The start of its body is gathered in `head`, until that says what it runs.
    #[default]
    Gathering,
    /// It waits for the answers to earlier requests.
    Held(Option<Text>),
    Passing,
}

impl Wire {
    /// Takes some of the client's bytes, and says how many. None at all means that they must wait
    /// until earlier requests have been answered.
    pub(super) fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check()?;
        if !self.is_logged_in {
            self.send_login(bytes)?;
            return Ok(bytes.len());
        }
        self.note_sent(bytes.len());
        let mut rest = bytes;
        while !self.is_held()
            && let Some(piece) = self.outgoing.next(&mut rest)
        {
            if piece.header.is_some() {
                self.heard.carried(piece.body.len() + self.outgoing.body_left());
                self.progress = Progress::Gathering;
            }
            if matches!(self.progress, Progress::Passing) {
                self.out.extend_from_slice(piece.body);
                self.end_message()?;
                continue;
            }
            self.head.extend_from_slice(piece.body);
            if self.has_head() && !self.intercept()? {
                let text = self.read_head();
                let copies =
                    |text: &Text| text.traits.intersects(Traits::COPIES_IN | Traits::COPIES_OUT);
                if let Some(guest) = &mut self.guest
                    && self.outgoing.tag() == QUERY
                    && text.as_ref().is_some_and(copies)
                {
                    guest.copy = Copy::Running;
                }
                self.progress = Progress::Held(text);
                self.release_held()?;
            }
        }
        Ok(bytes.len() - rest.len())
    }

    /// The client writes its StartupMessage first, and whole: a length, pairs, and a zero byte.
    fn send_login(&mut self, bytes: &[u8]) -> io::Result<()> {
        let more = std::mem::take(&mut self.startup);
        let ([_, _, _, _, pairs @ .., 0], false) = (bytes, more.is_empty()) else {
            self.out.extend_from_slice(bytes);
            return Ok(());
        };
        self.out.put_u32(u32::try_from(bytes.len() + more.len()).map_err(io::Error::other)?);
        self.out.extend_from_slice(&[pairs, &more, &[0]].concat());
        Ok(())
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.progress, Progress::Held(_))
    }

    fn has_head(&self) -> bool {
        let has_two_names = || self.head.iter().filter(|&&byte| byte == 0).nth(1).is_some();
        self.outgoing.body_left() == 0
            || self.outgoing.tag() == COPY_DATA
            || (self.outgoing.tag() == BIND && has_two_names())
    }

    /// The text that the current message parses or runs.
    fn read_head(&mut self) -> Option<Text> {
        let (first, rest) = split_name(&self.head);
        match self.outgoing.tag() {
            QUERY => Some(Text::read(first, &self.schema)),
            PARSE => Some(Text::read(split_name(rest).0, &self.schema)),
            BIND => self.statements.text(split_name(rest).0, &self.schema),
            _ => None,
        }
    }

    fn is_passive(&self) -> bool {
        matches!(
            (self.outgoing.tag(), &self.head[..]),
            (COPY_DATA | COPY_DONE | COPY_FAIL | TERMINATE | CLOSE | SYNC | FLUSH, _)
                | (QUERY, [0])
        )
    }

    /// Passes on the message that is held, unless it must wait for an answer.
    pub(super) fn release_held(&mut self) -> io::Result<()> {
        let (Progress::Held(text), mut tag) = (&self.progress, self.outgoing.tag()) else {
            return Ok(());
        };
        // The client reads nothing more after its Terminate.
        let is_free = self.front.is_none() || self.is_mid_request || tag == TERMINATE;
        let is_opening = !self.is_mid_request || self.awaited.back() == Some(&Request::Passive);
        let is_first = is_opening && !self.is_passive();
        // PgBouncer loses count of the requests behind a COPY, and gives their replies to nobody.
        let is_early_close =
            tag == CLOSE && !self.is_mid_request && self.pooler.is_some() && self.unanswered() > 0;
        let follows = is_first && tag == BIND && self.can_follow(text.as_ref());
        let must_wait =
            !is_free || is_early_close || (is_first && self.awaits_status(text.as_ref()));
        if must_wait && !follows {
            return Ok(());
        }
        let Progress::Held(text) = std::mem::replace(&mut self.progress, Progress::Passing) else {
            return Ok(());
        };
        // The front may apply the session, so the text is judged as things are before it.
        let is_judged = self.is_set_up && !self.is_rollback_next && matches!(tag, QUERY | BIND);
        let objection = text.as_ref().filter(|_| is_judged).and_then(|text| self.objection(text));
        match tag {
            COPY_DATA | COPY_DONE | COPY_FAIL | TERMINATE => {}
            SYNC if self.copy_end.is_some() && !self.is_mid_request => {
                // After a COPY that failed early, the server answers this one too.
                self.is_spent |= self.copy_end == Some(COPY_FAIL);
            }
            _ if follows => self.follow()?,
            _ if is_first => self.activate(text.as_ref())?,
            _ => self.join_request(),
        }
        match (objection, &text) {
            (Some(why), _) => self.refuse(&why)?,
            (None, Some(text)) if is_judged => self.note_text(text),
            // Preparing it may have to wait for a lock too.
            (None, Some(text)) if tag == PARSE && text.start.is_some() => {
                self.pulse.latest.clone_from(&text.start)
            }
            _ => {}
        }
        self.follow_statements(text);
        // tokio-postgres sends a Sync at each end of a `copy_in`, and counts on the server to ignore
        // the first. If the COPY fails early, the server answers both, and every later reply goes to
        // the wrong request.
        let is_active = self.awaited.back().is_some_and(|last| *last != Request::Passive);
        let opens_copy = tag == SYNC && self.is_mid_request && is_active && self.is_copy_next;
        if opens_copy {
            tag = FLUSH;
            self.is_copy_next = false;
            self.is_in_copy = true;
        }
        self.leave_mark(tag)?;
        let is_own = || tag == QUERY && self.head.starts_with(OWN.as_bytes());
        if self.witness.is_watching() && !is_own() {
            self.witness.send(tag, self.unanswered() == 1, &mut self.out)?;
        }
        self.out.put_u8(tag);
        let length = size_of::<u32>() + self.head.len() + self.outgoing.body_left();
        self.out.put_u32(u32::try_from(length).map_err(io::Error::other)?);
        self.out.extend_from_slice(&self.head);
        self.head.clear();
        if !opens_copy {
            self.end_message()?;
        }
        if let Some(writer) = self.writer.take() {
            writer.wake();
        }
        Ok(())
    }

    fn join_request(&mut self) {
        if !std::mem::replace(&mut self.is_mid_request, true) {
            self.awaited.push_back(Request::Passive);
        }
    }

    pub(super) fn begin_request(&mut self) {
        self.awaited.pop_back_if(|_| self.is_mid_request);
        self.is_mid_request = true;
        self.is_used = true;
    }

    /// Comes before the first message of a request that runs anything, and sends its front.
    fn activate(&mut self, text: Option<&Text>) -> io::Result<()> {
        self.begin_request();
        if self.outgoing.tag() == BIND {
            self.lead()?;
        }
        let is_resetting = matches!(self.reset, Reset::Owed { .. });
        if is_resetting {
            self.send_reset(None);
        }
        self.may_ask_again &= self.outgoing.tag() != QUERY;
        self.send_front(text, is_resetting)?;
        self.is_rollback_next = false;
        self.may_ask_again = false;
        // sqlx parses an unnamed statement in one request and binds it in the next, and a front
        // between them replaces it.
        let is_replaced = || self.front.is_some() && self.bound_name().is_empty();
        if self.outgoing.tag() == BIND && (self.pooler.is_some() || is_replaced()) {
            self.parse_again()?;
        }
        self.owes_commit = self.front.as_ref().is_some_and(|front| front.has_commit);
        self.awaited.push_back(match self.front {
            Some(_) => Request::Carrier { is_simple: self.outgoing.tag() == QUERY },
            None => Request::Active,
        });
        self.check()
    }

    fn bound_name(&self) -> &[u8] {
        split_name(split_name(&self.head).1).0
    }

    /// Parses the statement of the current Bind, as the last piece of its front.
    fn parse_again(&mut self) -> io::Result<()> {
        let name = split_name(split_name(&self.head).1).0;
        let Some(prepared) = self.statements.get(name) else {
            return Err(io::Error::other("a statement of another connection was used on this one"));
        };
        self.out.put_u8(PARSE);
        let length = size_of::<u32>() + 1 + prepared.definition.len();
        self.out.put_u32(u32::try_from(length).map_err(io::Error::other)?);
        self.out.put_u8(0);
        self.out.extend_from_slice(&prepared.definition);
        self.front.get_or_insert_default().after_steps.push_back(Piece::Reparse(prepared.shape));
        frontend::describe(STATEMENT, "", &mut self.out)
    }

    /// Has the server fail the current request in place of running it, and so its transaction.
    fn refuse(&mut self, why: &str) -> io::Result<()> {
        let sql = refusal::sql(why);
        if self.outgoing.tag() == QUERY {
            self.head = [sql.as_bytes(), b"\0"].concat();
            return Ok(());
        }
        frontend::parse("", &sql, [], &mut self.out)
    }

    /// Keeps track of the statement that the current message names. Behind a pooler, drops the name.
    fn follow_statements(&mut self, text: Option<Text>) {
        let tag = self.outgoing.tag();
        let start = match (tag, self.head.first()) {
            (PARSE, _) => 0,
            (BIND, _) => split_name(&self.head).0.len() + 1,
            (DESCRIBE | CLOSE, Some(&STATEMENT)) => 1,
            _ => return,
        };
        let (name, rest) = split_name(self.head.get(start..).unwrap_or_default());
        let request = self.answered + self.awaited.len() as u64;
        match (tag, text) {
            (PARSE, Some(text)) => {
                if self.is_exposed {
                    self.statements.note_user_types(rest);
                    self.statements.are_outdated |= self.own_settings.meaning != 0;
                }
                self.statements.insert(name, rest, text, request);
            }
            (DESCRIBE, _) => self.statements.expect_description(name),
            (CLOSE, _) => self.statements.close(name),
            _ => {}
        }
        if self.pooler.is_some() && !name.is_empty() {
            self.head.drain(start..start + name.len());
        }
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
        self.is_in_copy = false;
        if std::mem::take(&mut self.owes_commit) { script::commit(&mut self.out) } else { Ok(()) }
    }
}
