//! What goes in front of a request besides the reset and the steps, and following its answers.
//!
//! Outside a transaction these pieces go first and are committed by themselves, so that they outlast
//! a statement that fails and shape a transaction that follows. Inside one they follow any savepoint,
//! which then contains their failure. Behind a pooler they are always local, and a lone statement
//! gets a transaction of the wire's own for them.

use super::own_settings::hash;
use super::script::{self, Own};
use super::send::BIND;
use super::statements::Shape;
use super::text::{LEFT_ELSEWHERE, Text};
use super::{Status, Wire};
use crate::driver::{Effect, Step};
use crate::drivers::declared::Change;
use crate::drivers::pg::rules::{refusal, settings};
use crate::drivers::sql::Traits;
use bytes::Buf;
use postgres_protocol::message::backend::ERROR_RESPONSE_TAG;
use std::collections::VecDeque;
use std::io;

const QUIET_SETTING: &str = "client_min_messages";
/// What the wire's checks fail with.
const DIVISION_BY_ZERO: &str = "22012";
const NOT_IN_STATE: &str = "55000";

/// A front that has been sent, and not wholly answered. A carrier's has all of the wire's `steps`.
#[derive(Default)]
pub(super) struct Front {
    /// How many statements of the reset are still to complete.
    pub(super) reset_left: usize,
    pub(super) before_steps: VecDeque<Piece>,
    /// The next step is a read-only savepoint, and the first of its two statements has completed.
    pub(super) is_mid_step: bool,
    pub(super) after_steps: VecDeque<Piece>,
    /// The wire's commit follows its carrier.
    pub(super) has_commit: bool,
    /// The values that the settings have taken so far.
    shown: Vec<(String, String)>,
}

/// Stands for all that a plan may depend on without the server knowing.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct PlanKey {
    declared: u64,
    /// The schema, the owner's own settings, and the declared ones that give meaning.
    rest: u64,
}

/// One statement of a front, by what its answer says.
pub(super) enum Piece {
    Nothing,
    /// It fails if this declared setting has been changed.
    Guard(String),
    /// It fails if a plan could hold the result of a function.
    NothingToFold,
    /// It is part of a change. Its row, if it has one, has these values.
    Change {
        change: Change,
        has_earlier: bool,
        has_new: bool,
    },
    /// No statement: the changes before it have all been made.
    Applied {
        is_tentative: bool,
    },
    /// It parses and describes the carrier's statement, which must have this shape.
    Reparse(Option<Shape>),
}

impl Front {
    pub(super) fn for_reset(reset_left: usize) -> Self {
        Self { reset_left, ..Self::default() }
    }

    pub(super) fn has_pieces(&self) -> bool {
        !self.before_steps.is_empty() || !self.after_steps.is_empty()
    }

    /// The pieces whose first the server is answering, if it is not at the reset or a step.
    fn current(&mut self, has_steps: bool) -> Option<&mut VecDeque<Piece>> {
        match self.before_steps.is_empty() {
            _ if self.reset_left > 0 => None,
            false => Some(&mut self.before_steps),
            true => (!has_steps).then_some(&mut self.after_steps),
        }
    }
}

/// Writes the pieces of a front.
struct Pieces<'w> {
    wire: &'w mut Wire,
    list: VecDeque<Piece>,
    /// Only beside a reset is it sure that the owner has not deallocated the script.
    is_prepared: bool,
}

impl Pieces<'_> {
    fn own<const N: usize>(&mut self, piece: Piece, own: Own, values: [&str; N]) -> io::Result<()> {
        self.list.push_back(piece);
        script::run(own, self.is_prepared, values, &mut self.wire.out)
    }

    fn sql(&mut self, piece: Piece, sql: &str) -> io::Result<()> {
        self.list.push_back(piece);
        script::run_one(sql, &mut self.wire.out)
    }

    /// Gives the server the declared session. A query would take the transaction's snapshot, so
    /// without `may_query` this uses none.
    fn session(&mut self, is_local: bool, may_query: bool) -> io::Result<()> {
        if may_query && std::mem::take(&mut self.wire.is_session_suspect) {
            let kept = Vec::from_iter(self.wire.declared.to_guard());
            for (name, shown) in kept.into_iter().filter(|(name, _)| name != QUIET_SETTING) {
                self.own(Piece::Guard(name.clone()), Own::Guard, [&name, &shown])?;
            }
        }
        if !self.wire.declared.is_due() {
            return Ok(());
        }
        for change in self.wire.declared.changes(is_local) {
            self.wire.may_be_quiet |= change.name == QUIET_SETTING;
            match change.value.as_deref().filter(|_| may_query) {
                Some(value) => {
                    let values = [&*change.name, value, if change.is_local { "t" } else { "f" }];
                    self.own(part_of(&change, true, true), Own::Set, values)?;
                }
                None => self.set_by_command(&change)?,
            }
        }
        if is_local {
            self.list.push_back(Piece::Applied { is_tentative: true });
        }
        Ok(())
    }

    fn set_by_command(&mut self, change: &Change) -> io::Result<()> {
        let name = script::setting_name(&change.name);
        let show = format!("SHOW {name}");
        if !self.wire.declared.has_replaced(&change.name) {
            // SHOW fails for a custom setting until something has named it.
            if change.name.contains('.') {
                for sql in [
                    "SAVEPOINT scopepool_0",
                    &format!("SET LOCAL {name} TO DEFAULT"),
                    "ROLLBACK TO scopepool_0",
                    "RELEASE scopepool_0",
                ] {
                    self.sql(part_of(change, false, false), sql)?;
                }
            }
            self.sql(part_of(change, true, false), &show)?;
        }
        self.sql(part_of(change, false, false), &script::set_command(change))?;
        if change.value.is_some() { self.sql(part_of(change, false, true), &show) } else { Ok(()) }
    }

    /// From one tenant to the next, often only a custom setting changes, which reaches a plan only
    /// through an IMMUTABLE function. Where the server shows that there is none, the plans stay.
    fn keep_plans(&mut self) -> io::Result<()> {
        let (key, wire) = (self.wire.plan_key(), &mut *self.wire);
        let is_enough = wire.planned_under.is_some_and(|it| it != key && it.rest == key.rest);
        if !(is_enough
            && self.is_prepared
            && wire.may_ask_again
            && wire.schema.catalog().has_nothing_to_fold)
        {
            return Ok(());
        }
        wire.planned_under = Some(key);
        self.own(Piece::NothingToFold, Own::NothingToFold, [])
    }

    /// A plan may hold what was true under other settings: a name's meaning, a right to a schema,
    /// a literal, or the result of a function that is wrongly declared IMMUTABLE.
    fn discard_plans(&mut self, text: Option<&Text>) -> io::Result<()> {
        if !self.wire.must_discard_plans(text) {
            return Ok(());
        }
        self.wire.planned_under = Some(self.wire.plan_key());
        self.own(Piece::Nothing, Own::DiscardPlans, [])
    }
}

fn part_of(change: &Change, has_earlier: bool, has_new: bool) -> Piece {
    Piece::Change { change: change.clone(), has_earlier, has_new }
}

impl Wire {
    fn plan_key(&self) -> PlanKey {
        let rest = hash((self.declared.meaning(), self.own_settings.key, self.schema.generation()));
        PlanKey { declared: self.declared.key(), rest }
    }

    pub(super) fn must_discard_plans(&self, text: Option<&Text>) -> bool {
        // Under `lock()` and `run` a library caches whatever it is given.
        let may_keep_time = |text: &Text| {
            self.is_exposed && text.reading.may_name_time && self.outgoing.tag() == BIND
        };
        // Behind a pooler no statement keeps a plan.
        text.is_some_and(|text| text.traits.contains(Traits::FOLDS))
            || (self.pooler.is_none()
                && (text.is_some_and(may_keep_time) || self.planned_under != Some(self.plan_key())))
    }

    /// Behind a pooler the declared default comes only after BEGIN, which must make up for it.
    pub(super) fn must_begin_read_only(&self) -> bool {
        self.pooler.is_some() && settings::is_read_only(self.declared.wanted())
    }

    /// The session has no plans that an owner would use, or only those of its present settings.
    pub(super) fn note_no_plans(&mut self) {
        self.planned_under = Some(self.plan_key());
    }

    /// Whether a request must wait for the answers to earlier ones, which decide its front.
    pub(super) fn awaits_status(&self, text: Option<&Text>) -> bool {
        self.is_set_up
            && self.unanswered() > 0
            && (self.pooler.is_some()
                || self.declared.is_in_doubt()
                || self.is_session_suspect
                || self.may_be_quiet
                || self.own_settings.has_uncommitted()
                || text.is_some_and(Text::may_set)
                || self.must_discard_plans(text))
    }

    /// Sends what follows the reset in front of a request. `is_resetting` says that one was sent.
    pub(super) fn send_front(&mut self, text: Option<&Text>, is_resetting: bool) -> io::Result<()> {
        let status = self.heard.status();
        // Pieces could not run in a failed transaction, and would keep its rollback from running.
        let is_bare = self.is_rollback_next
            || !self.is_set_up
            || status == Status::Failed
            || text.is_some_and(Text::only_rolls_back);
        let goes_first = status == Status::Idle && self.pooler.is_none();
        let is_prepared = is_resetting && self.script.is_some();
        if goes_first && !is_bare {
            self.send_committed_pieces(text, is_prepared)?;
        }
        let is_read_only = self.must_begin_read_only();
        for mut step in self.steps.0.iter().copied() {
            if let Step::Begin { read_only, read_write: false, .. } = &mut step {
                *read_only |= is_read_only;
            }
            let is_usual = matches!(
                step,
                Step::Begin {
                    isolation: None,
                    read_only: false,
                    read_write: false,
                    deferrable: false,
                    ..
                }
            );
            match is_usual {
                true => script::run(Own::Begin, is_prepared, [], &mut self.out)?,
                false => script::run_once(&step.sql(), &mut self.out)?,
            }
            self.front.get_or_insert_default();
        }
        if goes_first || is_bare { Ok(()) } else { self.send_local_pieces(text) }
    }

    fn send_committed_pieces(&mut self, text: Option<&Text>, is_prepared: bool) -> io::Result<()> {
        let is_due = self.declared.is_due();
        if !(is_due
            || self.is_session_suspect
            || self.may_be_quiet
            || self.must_discard_plans(text))
        {
            return Ok(());
        }
        let mut pieces = Pieces { wire: self, list: VecDeque::new(), is_prepared };
        pieces.own(Piece::Nothing, Own::Isolate, [])?;
        pieces.keep_plans()?;
        pieces.session(false, true)?;
        if std::mem::take(&mut pieces.wire.may_be_quiet) {
            pieces.own(Piece::Nothing, Own::Warn, ["f"])?;
        }
        pieces.discard_plans(text)?;
        // The BEGIN comes last, so that a piece that fails leaves no transaction open.
        pieces.own(Piece::Nothing, Own::Begin, [])?;
        pieces.own(Piece::Nothing, Own::End, [])?;
        if is_due {
            pieces.list.push_back(Piece::Applied { is_tentative: false });
        }
        let list = pieces.list;
        self.front.get_or_insert_default().before_steps = list;
        Ok(())
    }

    fn send_local_pieces(&mut self, text: Option<&Text>) -> io::Result<()> {
        let is_lone = self.heard.status() == Status::Idle && !self.steps.has_begin();
        let is_control = text.is_some_and(Text::is_control);
        let may_query = text.is_none_or(|text| text.takes_snapshot);
        let is_wrappable =
            |text: &&Text| text.reading.effect == Effect::Plain && !self.is_raw_copy(text);
        let is_lone_write = is_lone && text.filter(is_wrappable).is_some_and(Text::may_write);
        let reads_sequence = text.is_some_and(|text| text.traits.contains(Traits::READS_SEQUENCE));
        // The backend's sequences still have the values that they last gave to another client.
        let must_forget = self.pooler.is_some()
            && !self.has_own_sequences
            && may_query
            && !is_control
            && (reads_sequence || (!is_lone && text.is_some_and(Text::may_write)));
        let must_warn =
            self.may_be_quiet && may_query && (is_lone_write || (is_control && !is_lone));
        // A raw BEGIN needs no session, and the statement after it brings that.
        let has_commit =
            is_lone && !is_control && (self.declared.is_due() || must_warn || must_forget);
        if is_lone && !has_commit {
            return Ok(());
        }
        let mut pieces = Pieces { wire: self, list: VecDeque::new(), is_prepared: false };
        if has_commit {
            let mode = if pieces.wire.must_begin_read_only() { " READ ONLY" } else { "" };
            pieces.sql(Piece::Nothing, &format!("BEGIN{mode}"))?;
        }
        pieces.session(true, may_query)?;
        if pieces.wire.may_be_quiet && may_query && (has_commit || is_control) {
            pieces.own(Piece::Nothing, Own::Warn, ["t"])?;
        }
        if must_forget {
            pieces.wire.has_own_sequences = true;
            pieces.sql(Piece::Nothing, "DISCARD SEQUENCES")?;
        }
        if may_query && !is_control {
            pieces.discard_plans(text)?;
        }
        let list = pieces.list;
        if !list.is_empty() {
            let front = self.front.get_or_insert_default();
            front.after_steps = list;
            front.has_commit = has_commit;
        }
        Ok(())
    }

    /// The piece that the server is answering, if it is answering one.
    pub(super) fn current_piece(&mut self) -> Option<&Piece> {
        let (is_front_next, has_steps) = (self.is_front_next(), !self.steps.0.is_empty());
        self.front.as_mut().filter(|_| is_front_next)?.current(has_steps)?.front()
    }

    /// Takes a row of a front.
    pub(super) fn take_values(&mut self, mut row: &[u8]) {
        let Some(&Piece::Change { ref change, has_earlier, has_new }) = self.current_piece() else {
            return;
        };
        let change = change.clone();
        _ = row.try_get_i16();
        let mut next_value = || {
            let length = usize::try_from(row.try_get_i32().ok()?).ok()?;
            Some(String::from_utf8_lossy(row.split_off(..length)?).into_owned())
        };
        if has_earlier {
            self.declared.note_earlier(&change, next_value());
        }
        if let Some((front, value)) = self.front.as_mut().zip(next_value()).filter(|_| has_new) {
            front.shown.push((change.name, value));
        }
    }

    /// The current piece has completed. `false` if the server is not at one.
    pub(super) fn confirm_piece(&mut self) -> bool {
        let Some(front) = &mut self.front else { return false };
        let Some(pieces) = front.current(!self.steps.0.is_empty()) else { return false };
        pieces.pop_front();
        if let Some(Piece::Applied { is_tentative }) =
            pieces.pop_front_if(|piece| matches!(piece, Piece::Applied { .. }))
        {
            self.declared.note_applied(is_tentative);
            self.declared.note_shown(std::mem::take(&mut front.shown));
        }
        true
    }

    /// Some of a front's pieces have failed or were skipped, so nothing is taken from them.
    pub(super) fn doubt_pieces(&mut self) {
        self.planned_under = None;
        self.may_be_quiet = true;
        self.has_own_sequences = false;
        self.declared.doubt();
    }

    /// The wire's own ErrorResponse in place of the one that has just come, if it knows the cause
    /// better. That of a setting names it, and not its value.
    pub(super) fn restated_error(&mut self) -> Option<Vec<u8>> {
        let error = self.heard.last_error()?;
        let lacks_sequence = self.pooler.is_some()
            && error.sqlstate == NOT_IN_STATE
            && matches!(error.routine.as_deref(), Some("lastval" | "currval_oid"));
        let is_skipped = self.flight.has_skipped(self.answered, &error);
        let (sqlstate, words) = match self.current_piece() {
            _ if is_skipped => (refusal::SQLSTATE, refusal::SEND_AGAIN.to_owned()),
            Some(Piece::Change { change, .. }) => {
                (&*error.sqlstate, settings::explain(change, &error))
            }
            Some(Piece::Guard(name)) if error.sqlstate == DIVISION_BY_ZERO => {
                (refusal::SQLSTATE, refusal::words(&settings::changed_unseen(name)))
            }
            Some(Piece::NothingToFold) if error.sqlstate == DIVISION_BY_ZERO => {
                self.schema.note_change();
                (refusal::SQLSTATE, refusal::SEND_AGAIN.to_owned())
            }
            _ if lacks_sequence => {
                (refusal::SQLSTATE, refusal::words(&self.behind_pooler(LEFT_ELSEWHERE)))
            }
            _ => return None,
        };
        let body = script::error(sqlstate, &words);
        // A driver that hears only the code from its client looks the rest up there.
        self.heard.replace_error(body.as_bytes());
        let mut message = Vec::new();
        script::reply(ERROR_RESPONSE_TAG, body.as_bytes(), &mut message);
        Some(message)
    }
}
