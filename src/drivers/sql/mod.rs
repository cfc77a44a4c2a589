//! Tells from SQL text what running it does to a session.
//!
//! It reads words, not grammar, in one pass. It cannot see
//! into functions or triggers. In doubt it says [`Effect::Session`], and it says
//! [`Effect::TransactionControl`] only when sure, since the pool refuses that.

mod batch;
#[cfg(feature = "postgres")]
mod calls;
mod change;
#[cfg(feature = "postgres")]
mod copy;
pub(crate) mod latest;
mod lexer;
mod locks;
mod mask;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "mysql")]
mod program;
#[cfg(feature = "sqlite")]
mod sqlite;
mod statement;
#[cfg(test)]
mod tests;
#[cfg(feature = "postgres")]
mod traces;

use self::batch::{Batch, Leftover, Role};
use self::change::Changes;
use self::lexer::{Lexer, Syntax, Token};
use self::statement::Statement;
use crate::Driver;
use crate::driver::{Effect, Leftovers, Operation, StateChange, Writes};
#[cfg(feature = "postgres")]
pub(crate) use copy::{Copied, copied};
#[cfg(feature = "mysql")]
pub(crate) use program::{Program, names};
#[cfg(feature = "postgres")]
pub(crate) use traces::{Setting, Value, takes_snapshot};
#[cfg(feature = "postgres")]
pub(crate) use {
    calls::called_functions,
    traces::{
        Traces, Traits, begins_transaction, gives_meaning, runs_code, stateful_functions, trace,
        trace_body,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    #[cfg(feature = "postgres")]
    Postgres,
    #[cfg(feature = "sqlite")]
    Sqlite,
    #[cfg(feature = "mysql")]
    MySql,
}

/// What a text's statements do, taken together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) dialect: Dialect,
    /// The greatest of their effects.
    pub(crate) effect: Effect,
    /// A cached statement's names or types may resolve differently afterwards.
    pub(crate) changes_names: bool,
    /// One of them asks for a read-only transaction or session.
    pub(crate) asks_read_only: bool,
    /// They are queries that call nothing but well-known functions, so they commit nothing.
    pub(crate) only_reads: bool,
    /// Whether they write, as far as their words show. The functions that they call are left out.
    pub(crate) access: Writes,
    /// PostgreSQL: one of them takes or gives up an advisory lock, which each server has its own of.
    pub(crate) needs_primary: bool,
    /// There are several.
    pub(crate) is_batch: bool,
    /// PostgreSQL: the result's shape, or a literal's value, is fixed when it is prepared and is
    /// not checked again.
    pub(crate) must_not_cache: bool,
    /// That is because a literal may stand for the time at which it is read.
    pub(crate) may_name_time: bool,
    /// MySQL: what runs is not in the text, or runs only on some servers, so it may be DDL.
    pub(crate) is_opaque: bool,
    /// SQLite: one of them needs the database's write lock.
    pub(crate) writes: bool,
    /// They read the id that an earlier call has generated.
    pub(crate) reads_id: bool,
    pub(crate) makes_id: bool,
    /// MySQL: whether they leave a mode for the next transaction alone, if they set or use up one.
    pub(crate) shapes_next_transaction: Option<bool>,
    /// MySQL and SQLite: they read an earlier call's count of rows, or its warnings.
    pub(crate) reads_counts: bool,
    /// They end with state for a later call, or only take away an earlier one's.
    pub(crate) only_sets: bool,
    /// PostgreSQL: a hash of the names of the functions that they may call, or zero for none.
    pub(crate) calls: u64,
    /// PostgreSQL: one of them is a ROLLBACK, perhaps to a savepoint.
    pub(crate) rolls_back: bool,
    /// PostgreSQL: the last that begins or ends a transaction leaves one open.
    pub(crate) leaves_open: bool,
    pub(crate) change: StateChange,
}

/// Functions that write nothing, and keywords that a parenthesis may follow.
const HARMLESS_CALLS: &[&str] = &[
    "select",
    "do",
    "from",
    "join",
    "on",
    "using",
    "where",
    "and",
    "or",
    "not",
    "in",
    "exists",
    "any",
    "all",
    "as",
    "over",
    "values",
    "union",
    "cast",
    "coalesce",
    "if",
    "ifnull",
    "concat",
    "count",
    "sum",
    "avg",
    "min",
    "max",
    "lower",
    "upper",
    "length",
    "repeat",
    "md5",
    "now",
    "rand",
    "sleep",
    "benchmark",
    "get_lock",
    "pg_sleep",
    "generate_series",
];

/// The verbs of statements that write nothing, unless a word or a function in them does.
const QUERY_VERBS: &[&str] = &["select", "with", "values", "table"];
/// The verbs of statements that run nothing of the database's.
const READ_VERBS: &[&str] = &["show", "set", "reset", "savepoint", "release", "rollback"];
#[rustfmt::skip]
const WRITE_VERBS: &[&str] = &[
    "insert", "update", "delete", "merge", "replace", "truncate", "create", "alter", "drop",
    "comment", "grant", "revoke", "reassign", "refresh", "reindex", "cluster", "vacuum", "notify",
];
/// In a query: a statement inside WITH, SELECT INTO, a lock on rows, or one of PostgreSQL's own
/// functions that write. Any may also be a mere name.
#[rustfmt::skip]
const WRITE_WORDS: &[&str] = &[
    "into", "update", "delete", "share", "nextval", "setval", "pg_notify", "txid_current",
    "pg_current_xact_id", "pg_logical_emit_message", "lo_creat", "lo_create", "lo_from_bytea",
    "lo_import", "lo_put", "lo_truncate", "lo_truncate64", "lo_unlink", "lowrite",
];

impl Reading {
    fn raise(&mut self, effect: Effect) {
        self.effect = self.effect.max(effect);
    }

    /// Whether they replace the count of rows that a later statement can read.
    fn makes_counts(self) -> bool {
        match self.dialect {
            #[cfg(feature = "postgres")]
            Dialect::Postgres => false,
            #[cfg(feature = "sqlite")]
            Dialect::Sqlite => self.writes,
            #[cfg(feature = "mysql")]
            Dialect::MySql => true,
        }
    }

    /// Tells the pool what it needs to know of `sql`, besides the effect.
    pub(crate) fn describe<D: Driver>(self, operation: Operation<D>, sql: &str) -> Operation<D> {
        let mut operation = operation.traced(|| masked(sql, self.dialect));
        operation.mark_writes(self.access);
        operation.mark_change(self.change);
        let Self { reads_id, makes_id, reads_counts, .. } = self;
        operation.mark_leftovers(Leftovers {
            reads_id,
            makes_id,
            reads_counts,
            makes_counts: self.makes_counts(),
        });
        if self.needs_primary {
            operation.mark_for_primary();
        }
        if self.reads_id || self.reads_counts {
            operation = operation.reading_state();
        }
        if self.only_sets { operation.only_setting() } else { operation }
    }
}

/// One dialect's way to read a statement. Each statement gets a fresh value.
trait Rules: Default {
    const SYNTAX: Syntax;
    /// The verbs of statements that change nothing by themselves.
    const QUERIES: &[&str] = &["select"];
    /// The id that a function generates is its caller's latest afterwards.
    const CALLS_MAKE_IDS: bool = false;

    /// Looks at the statement after each of its tokens.
    fn observe(&mut self, statement: &mut Statement<'_>, reading: &mut Reading);

    /// Whether a semicolon here belongs to the statement, as in a trigger's body.
    fn is_in_body(&self) -> bool {
        false
    }

    /// What the latest token reads of earlier statements.
    fn leftover(&self, statement: &Statement<'_>) -> Option<Leftover>;

    /// What the statement, which has ended, is for.
    fn role(&self, statement: &Statement<'_>) -> Role;

    /// Judges the statement, which is not empty, by how it began.
    fn conclude(&self, statement: &Statement<'_>, reading: &mut Reading);
}

pub(crate) fn inspect(sql: &str, dialect: Dialect) -> Reading {
    match dialect {
        #[cfg(feature = "postgres")]
        Dialect::Postgres => read::<postgres::Postgres>(sql, dialect),
        #[cfg(feature = "sqlite")]
        Dialect::Sqlite => read::<sqlite::Sqlite>(sql, dialect),
        #[cfg(feature = "mysql")]
        Dialect::MySql => read::<mysql::MySql>(sql, dialect),
    }
}

fn masked(sql: &str, dialect: Dialect) -> String {
    let syntax = match dialect {
        #[cfg(feature = "postgres")]
        Dialect::Postgres => postgres::Postgres::SYNTAX,
        #[cfg(feature = "sqlite")]
        Dialect::Sqlite => sqlite::Sqlite::SYNTAX,
        #[cfg(feature = "mysql")]
        Dialect::MySql => mysql::MySql::SYNTAX,
    };
    mask::mask(sql, syntax)
}

fn read<R: Rules>(sql: &str, dialect: Dialect) -> Reading {
    let mut reading = Reading {
        dialect,
        effect: Effect::Plain,
        changes_names: false,
        asks_read_only: false,
        only_reads: true,
        access: Writes::No,
        needs_primary: false,
        is_batch: false,
        must_not_cache: false,
        may_name_time: false,
        is_opaque: false,
        writes: false,
        reads_id: false,
        makes_id: false,
        shapes_next_transaction: None,
        reads_counts: false,
        only_sets: false,
        calls: 0,
        rolls_back: false,
        leaves_open: false,
        change: StateChange::default(),
    };
    let (mut is_first, mut is_explained) = (true, false);
    let (mut lexer, mut batch) = (Lexer::new(sql, R::SYNTAX), Batch::default());
    let mut changes = Changes::default();
    let (mut rules, mut statement) = (R::default(), Statement::default());
    loop {
        let token = lexer.next_token();
        let is_separator =
            token == Token::Symbol(b';') && statement.depth == 0 && !rules.is_in_body();
        if !is_separator && token != Token::Nothing {
            statement.push(token);
            is_explained |= statement.head[0].is("explain");
            if matches!(token, Token::Word(_) | Token::Name(_)) && token.spells(WRITE_WORDS) {
                reading.access = reading.access.max(Writes::Perhaps);
            }
            rules.observe(&mut statement, &mut reading);
            batch.observe(&statement, R::CALLS_MAKE_IDS);
            changes.observe(&statement);
            if let Some(leftover) = rules.leftover(&statement) {
                batch.read(leftover, &statement, &mut reading);
            }
            reading.only_reads = reading.only_reads && !may_write(&statement);
            continue;
        }
        if statement.head[0] != Token::Nothing {
            rules.conclude(&statement, &mut reading);
            let role = rules.role(&statement);
            batch.conclude(role, &statement);
            changes.conclude(role, &statement);
            reading.is_batch = !std::mem::take(&mut is_first);
            reading.only_reads &= statement.head[0].is_any(R::QUERIES);
            reading.access = reading.access.max(match statement.head[0] {
                verb if verb.is_any(READ_VERBS) && !reading.writes => Writes::No,
                verb if verb.is_any(QUERY_VERBS) && !reading.writes => Writes::Unlikely,
                // Without ANALYZE, it only plans the write.
                _ if is_explained => Writes::Perhaps,
                verb if verb.is_any(WRITE_VERBS) || reading.writes => Writes::Yes,
                _ => Writes::Perhaps,
            });
        }
        if !is_separator {
            reading.is_opaque |= lexer.met_executable_comment;
            reading.only_reads &= !reading.is_opaque;
            reading.only_sets = !batch.is_whole();
            reading.makes_id = batch.has_made_id;
            // SQLite's SAVEPOINT can begin one.
            if batch.leaves_transaction_open() {
                reading.raise(Effect::Session);
            }
            reading.change = changes.finish(reading.effect);
            return reading;
        }
        rules = R::default();
        statement = Statement::default();
        is_explained = false;
    }
}

/// Whether the latest token of a query shows that it may change something.
fn may_write(statement: &Statement<'_>) -> bool {
    match statement.recent {
        [_, Token::Symbol(_) | Token::Nothing, Token::Symbol(b'(')] => false,
        [earlier, name, Token::Symbol(b'(')] => {
            earlier == Token::Symbol(b'.') || !name.is_any(HARMLESS_CALLS)
        }
        [.., token] => token.is("into"),
    }
}
