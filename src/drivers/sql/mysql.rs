//! The rules of MySQL and MariaDB, without `NO_BACKSLASH_ESCAPES` or `ANSI_QUOTES`.
//!
//! Bodies need no tracking. Defining a routine commits whatever it holds, and the
//! statements in an anonymous block do run.

use super::lexer::{Syntax, Token};
use super::statement::Statement;
use super::{Reading, Rules};
use crate::driver::Effect;

const PLAIN: &[&str] = &[
    "select", "insert", "update", "delete", "replace", "with", "values", "table", "show",
    "explain", "describe", "desc",
];
const ALWAYS_COMMITS: &[&str] = &[
    "commit",
    "xa",
    "start",
    "stop",
    "change",
    "alter",
    "rename",
    "truncate",
    "grant",
    "revoke",
    "lock",
    "flush",
    "check",
    "optimize",
    "repair",
    "cache",
    "install",
    "uninstall",
];
const CHANGES_NAMES: &[&str] = &["create", "alter", "drop", "rename", "deallocate", "use"];
/// They decide what a statement's text means, which is fixed when it is prepared.
const PARSE_SETTINGS: &[&str] =
    &["sql_mode", "names", "charset", "character", "collation_connection"];
const SESSION_FUNCTIONS: &[&str] = &["get_lock", "release_lock", "release_all_locks"];
const STATE_VARIABLES: &[&str] = &["last_insert_id", "identity", "warning_count", "error_count"];
const READ_ONLY_SETTINGS: &[&str] = &["transaction_read_only", "tx_read_only"];

/// Where a SET is in its list of assignments.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Target,
    /// The value of a setting that makes transactions read-only.
    ReadOnlyValue,
    /// Any other value, or a target that is not one of the session's settings.
    Elsewhere,
}

#[derive(Default)]
pub(super) struct MySql {
    place: Place,
}

impl Rules for MySql {
    const SYNTAX: Syntax = Syntax {
        nested_comments: false,
        return_ends_line: false,
        mysql_comments: true,
        postgres_strings: false,
        mysql_strings: true,
        backtick_names: true,
        bracket_names: false,
    };
    const QUERIES: &[&str] = &["select", "do"];
    const READ_STATE: &[&str] = &["last_insert_id", "row_count", "found_rows"];

    fn observe(&mut self, statement: &mut Statement<'_>, reading: &mut Reading) {
        let [earlier, previous, token] = statement.recent;
        let is_variable = earlier == Token::Symbol(b'@') && previous == earlier;
        reading.reads_state |= (is_variable && token.is_any(STATE_VARIABLES))
            || (previous.is("show") && token.is_any(&["warnings", "errors"]));
        let leaves_state = match token {
            Token::Symbol(b'(') => previous.spells(SESSION_FUNCTIONS),
            Token::Symbol(b'=') => previous == Token::Symbol(b':'),
            Token::Symbol(b'@') => previous.is("into"),
            _ => false,
        };
        if leaves_state {
            reading.raise(Effect::Session);
        }
        reading.asks_read_only |= statement.just_said_read_only();
        if !statement.head[0].is("set") || statement.depth > 0 {
            return;
        }
        // MariaDB's SET STATEMENT runs what follows FOR, so that is the one to judge.
        if statement.head[1].is("statement") && token.is("for") {
            reading.raise(Effect::Session);
            statement.restart_head();
        } else {
            reading.changes_names |= token.spells(PARSE_SETTINGS);
            self.follow_assignments(statement, reading);
        }
    }

    fn only_sets(&self, statement: &Statement<'_>) -> bool {
        let lasting = ["global", "persist", "persist_only", "password", "default", "statement"];
        let is_lasting = statement.head[1..4].iter().any(|token| token.is_any(&lasting));
        statement.head[0].is("use") || (statement.head[0].is("set") && !is_lasting)
    }

    fn conclude(&self, statement: &Statement<'_>, reading: &mut Reading) {
        reading.raise(effect(statement));
        reading.is_opaque |= statement.head[0].is("execute");
        reading.changes_names |= statement.head[0].is_any(CHANGES_NAMES);
    }
}

impl MySql {
    fn follow_assignments(&mut self, statement: &Statement<'_>, reading: &mut Reading) {
        const AT: Token<'_> = Token::Symbol(b'@');
        let [earlier, previous, token] = statement.recent;
        let is_user_variable = earlier != AT && previous == AT && token != AT;
        self.place = match (self.place, token) {
            (_, Token::Symbol(b',')) => Place::Target,
            (Place::Target, _)
                if is_user_variable || token.is_any(&["global", "persist", "persist_only"]) =>
            {
                Place::Elsewhere
            }
            (Place::Target, Token::Symbol(b'=' | b':')) => {
                if previous.spells(&["autocommit"]) {
                    reading.raise(Effect::TransactionControl);
                }
                if previous.spells(READ_ONLY_SETTINGS) {
                    Place::ReadOnlyValue
                } else {
                    Place::Elsewhere
                }
            }
            (Place::ReadOnlyValue, value) if value != Token::Symbol(b'=') => {
                reading.asks_read_only |= !value.is_off();
                Place::Elsewhere
            }
            (place, _) => place,
        };
    }
}

/// Every SET is `Session`: LOCAL is a synonym of SESSION here, and SET TRANSACTION
/// lingers until the next transaction.
fn effect(statement: &Statement<'_>) -> Effect {
    let verb = statement.head[0];
    if verb.is_any(PLAIN) {
        Effect::Plain
    } else if ends_transaction(statement) {
        Effect::TransactionControl
    } else if verb.is_any(&["savepoint", "release", "rollback"]) {
        Effect::Local
    } else {
        Effect::Session
    }
}

fn ends_transaction(statement: &Statement<'_>) -> bool {
    let [verb, second, ..] = statement.head;
    // A block's label, which may be any word that is not reserved.
    if second == Token::Symbol(b':') {
        return false;
    }
    verb.is_any(ALWAYS_COMMITS)
        // Any other BEGIN opens a block.
        || (verb.is("begin") && (second == Token::Nothing || second.is("work")))
        || (verb.is("rollback") && !statement.names_savepoint())
        || (verb.is_any(&["create", "drop"]) && !statement.object().is_any(&["temporary", "prepare"]))
        // MariaDB's ANALYZE SELECT is a kind of EXPLAIN.
        || (verb.is("analyze") && second.is_any(&["table", "tables", "local", "no_write_to_binlog"]))
        || (verb.is("load") && second.is("index"))
        || (verb.is("reset") && !second.is("persist"))
        || (verb.is("set") && second.is_any(&["password", "default"]))
}
