//! What the pool knows of the server's state for one connection. It starts afresh with each owner.
//!
//! A session is *plain* while its owner has run only ordinary reads and writes, inside transactions
//! too. The reaper and `Reset::UnlessPlain` go by that. It is *stateful* if its owner would miss
//! something on another connection, which is narrower: most of what is done inside a transaction
//! ends with it. And a transaction that runs again makes its own state again, so for its retry
//! that state does not count.

use crate::contract::{Effect, Step, Usage, Writes};

#[derive(Clone, Copy, Default)]
pub(crate) struct SessionState {
    activity: Activity,
    usage: Usage,
    /// The owner's use before the first attempt of its latest transaction.
    usage_before_transaction: Option<Usage>,
    state: Lifespan,
    raw_code: RawCode,
    calls: Calls,
    /// How many of the pool's transactions and savepoints the server may have open.
    depth: u8,
    extra_level: Option<ExtraLevel>,
    last_id: LastId,
    read_only: ReadOnly,
    uncommitted: Uncommitted,
    /// The driver is finding out whether the turn writes.
    is_watched: bool,
    /// A statement has left state, by its text or by the driver's word.
    has_left_state: bool,
    /// The link's marks are this owner's.
    has_marks: bool,
}

/// What the owner has done, from least to most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    #[default]
    Nothing,
    /// The pool has sent something for it.
    Steps,
    Plain,
    NotPlain,
}

/// How long the owner's state lasts, from least to most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Lifespan {
    #[default]
    NoState,
    /// It was made in the latest transaction.
    Transaction,
    /// That transaction's COMMIT is under way, and so the state may outlast it.
    Committing,
    Session,
}

/// Use that the pool cannot see, after which a statement may still be running.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum RawCode {
    #[default]
    Never,
    Earlier,
    /// It ran in the open transaction, which has not been verified since.
    Unverified,
}

#[derive(Clone, Copy, Default)]
struct Calls {
    /// One has started and has not been seen to end.
    is_unsettled: bool,
    /// One has failed or was dropped.
    has_failed: bool,
}

/// A savepoint that is no frame's. The next turn ends it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExtraLevel {
    /// Around a lone statement in a sandboxed pool.
    Lone,
    /// Around a turn that must not write, in a transaction that may.
    ReadOnly,
}

/// Whose insert generated the latest id. No rollback puts it back.
#[derive(Clone, Copy, Default, PartialEq)]
enum LastId {
    #[default]
    Owners,
    /// The open transaction is a retry, and has generated none yet.
    EarlierAttempts,
}

/// Why the server's refusal of a write would be no sign of a failover.
#[derive(Clone, Copy, Default)]
struct ReadOnly {
    by_declared_setting: bool,
    /// The latest turn may only read.
    by_turn: bool,
}

/// What the open transaction may have done, which counts once it commits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Uncommitted {
    pub(crate) writes: bool,
    pub(crate) state: bool,
}

/// What has been run.
impl SessionState {
    pub(super) fn record_step(&mut self) {
        self.activity = self.activity.max(Activity::Steps);
    }

    #[inline]
    pub(crate) fn record(&mut self, effect: Effect) {
        if effect == Effect::Plain {
            self.activity = self.activity.max(Activity::Plain);
            return;
        }
        self.activity = Activity::NotPlain;
        self.usage.changed = true;
        self.has_left_state |= matches!(effect, Effect::Session | Effect::TransactionControl);
        if effect == Effect::Session || !self.in_transaction() {
            self.record_state();
        }
        if effect == Effect::Unknown {
            self.raw_code = if self.depth > 0 {
                RawCode::Unverified
            } else {
                self.raw_code.max(RawCode::Earlier)
            };
            self.last_id = LastId::Owners;
        }
    }

    #[inline]
    pub(crate) fn record_writes(&mut self, writes: Writes) {
        self.usage.has_written |= writes >= Writes::Perhaps;
    }

    /// A statement may have left state that its text does not show.
    pub(crate) fn record_hidden_state(&mut self) {
        self.activity = Activity::NotPlain;
        self.has_left_state = true;
        self.record_state();
    }

    #[inline]
    fn record_state(&mut self) {
        let new = if self.in_transaction() { Lifespan::Transaction } else { Lifespan::Session };
        self.state = self.state.max(new);
    }

    pub(crate) fn record_new_id(&mut self) {
        self.last_id = LastId::Owners;
    }

    pub(crate) fn has_id_of_earlier_attempt(&self) -> bool {
        self.last_id == LastId::EarlierAttempts
    }

    #[inline]
    pub(super) fn usage(&self) -> Usage {
        self.usage
    }

    /// The owner's use that will not be repeated on another connection, if there was any.
    pub(super) fn unrepeated_usage(&self, is_retry: bool) -> Option<Usage> {
        match is_retry && self.depth > 0 {
            true => self.usage_before_transaction,
            false => (self.activity >= Activity::Plain).then_some(self.usage),
        }
    }

    #[inline]
    pub(super) fn is_used(&self) -> bool {
        self.activity != Activity::Nothing
    }

    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.activity != Activity::NotPlain
    }

    pub(super) fn is_stateful(&self) -> bool {
        match self.state {
            Lifespan::NoState => false,
            Lifespan::Transaction => !self.in_transaction(),
            Lifespan::Committing | Lifespan::Session => true,
        }
    }

    pub(super) fn is_stateful_on_retry(&self) -> bool {
        self.state == Lifespan::Session
    }

    /// Whether the text of its statements has shown state, which is more than a function's maybe.
    pub(super) fn is_surely_stateful(&self) -> bool {
        self.is_stateful() && !self.usage.is_plain()
    }

    pub(super) fn has_left_state(&self) -> bool {
        self.has_left_state
    }

    /// Whether it has no state even if raw code is taken to have left some.
    #[inline]
    pub(super) fn is_surely_stateless(&self) -> bool {
        !self.has_left_state & !self.has_run_raw_code()
    }

    #[inline]
    pub(crate) fn has_marks(&self) -> bool {
        self.has_marks
    }

    /// Returns whether it had any before.
    pub(super) fn begin_marks(&mut self) -> bool {
        std::mem::replace(&mut self.has_marks, true)
    }

    #[inline]
    pub(crate) fn has_run_raw_code(&self) -> bool {
        self.raw_code != RawCode::Never
    }

    pub(super) fn is_unverified(&self) -> bool {
        self.raw_code == RawCode::Unverified
    }

    /// Like [`is_unverified`](Self::is_unverified), for a caller that will verify.
    pub(super) fn take_unverified(&mut self) -> bool {
        let was_unverified = self.is_unverified();
        self.raw_code = self.raw_code.min(RawCode::Earlier);
        was_unverified
    }
}

/// How the calls have ended.
impl SessionState {
    #[inline]
    pub(super) fn begin_call(&mut self) {
        self.calls.is_unsettled = true;
    }

    #[inline]
    pub(super) fn end_call(&mut self) {
        self.calls.is_unsettled = false;
    }

    #[inline]
    pub(super) fn is_unsettled(&self) -> bool {
        self.calls.is_unsettled
    }

    pub(super) fn record_failure(&mut self) {
        self.calls.has_failed = true;
    }

    pub(super) fn forget_failure(&mut self) {
        self.calls.has_failed = false;
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.calls.has_failed
    }
}

/// Transactions and savepoints.
impl SessionState {
    #[inline]
    pub(crate) fn depth(&self) -> usize {
        self.depth.into()
    }

    #[inline]
    fn in_transaction(&self) -> bool {
        self.depth > u8::from(self.extra_level == Some(ExtraLevel::Lone))
    }

    pub(crate) fn open_level(&mut self, is_retry: bool) {
        if self.is_stateful() && !is_retry {
            self.state = Lifespan::Session;
        } else if self.state == Lifespan::Committing {
            self.state = Lifespan::Transaction;
        }
        if is_retry {
            self.last_id = LastId::EarlierAttempts;
        } else if !self.in_transaction() {
            self.last_id = LastId::Owners;
        }
        if self.depth == 0 && !is_retry {
            self.usage_before_transaction = self.unrepeated_usage(false);
        }
        self.take_unverified();
        self.extra_level = None;
        self.depth += 1;
    }

    pub(super) fn open_extra_level(&mut self, level: ExtraLevel) {
        self.extra_level = Some(level);
        self.depth += 1;
    }

    pub(super) fn extra_level(&self) -> Option<ExtraLevel> {
        self.extra_level
    }

    /// The server has ended every level but the outer `depth`.
    pub(crate) fn close_levels(&mut self, depth: usize) {
        self.depth = self.depth.min(depth.try_into().unwrap_or(u8::MAX));
        self.extra_level = None;
    }

    /// The step that leaves `depth` levels open, if more are.
    pub(super) fn unwinding_step(&self, depth: usize) -> Option<Step> {
        let step = if depth == 0 { Step::Rollback } else { Step::RollbackTo { depth: depth + 1 } };
        (self.depth() > depth).then_some(step)
    }

    pub(crate) fn begin_commit(&mut self) {
        if self.state == Lifespan::Transaction {
            self.state = Lifespan::Committing;
        }
    }

    pub(crate) fn record_commit(&mut self) {
        if self.state != Lifespan::NoState {
            self.state = Lifespan::Session;
        }
    }
}

/// Reading and writing.
impl SessionState {
    pub(super) fn set_turn_read_only(&mut self, is_read_only: bool) {
        self.read_only.by_turn = is_read_only;
    }

    pub(super) fn is_turn_read_only(&self) -> bool {
        self.read_only.by_turn
    }

    pub(super) fn set_declared_read_only(&mut self, is_read_only: bool) {
        self.read_only.by_declared_setting = is_read_only;
    }

    pub(super) fn is_declared_read_only(&self) -> bool {
        self.read_only.by_declared_setting
    }

    pub(crate) fn uncommitted(&mut self) -> &mut Uncommitted {
        &mut self.uncommitted
    }

    /// Says whether the driver is now finding out if the turn writes, and returns whether it was.
    pub(crate) fn set_watched(&mut self, is_watched: bool) -> bool {
        std::mem::replace(&mut self.is_watched, is_watched)
    }
}
