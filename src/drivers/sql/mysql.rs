//! The rules of MySQL and MariaDB, without `NO_BACKSLASH_ESCAPES` or `ANSI_QUOTES`.
//!
//! Bodies need no tracking. Defining a routine commits whatever it holds, and the
//! statements in an anonymous block do run.

use super::lexer::{Syntax, Token};
use super::locks::{MYSQL_LOCKS, MYSQL_UNLOCKS};
use super::statement::Statement;
use super::{Leftover, Reading, Role, Rules};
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
/// Any other that is not plain may run statements which the text does not show.
#[rustfmt::skip]
const RUN_NOTHING_ELSE: &[&str] = &[
    "set", "do", "use", "savepoint", "release", "rollback", "prepare", "deallocate", "create",
    "drop", "get", "signal", "handler", "load", "kill",
];
const CHANGES_NAMES: &[&str] = &["create", "alter", "drop", "rename", "deallocate", "use"];
const ID_VARIABLES: &[&str] = &["last_insert_id", "identity", "last_gtid"];
const COUNT_VARIABLES: &[&str] = &["warning_count", "error_count"];
const GLOBAL: &[&str] = &["global", "persist", "persist_only"];
const AT: Token<'_> = Token::Symbol(b'@');
const ISOLATION_SETTINGS: &[&str] = &["transaction_isolation", "tx_isolation"];
const READ_ONLY_SETTINGS: &[&str] = &["transaction_read_only", "tx_read_only"];

/// Where a SET is in its list of assignments.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Target,
    /// The value of a setting that makes transactions read-only.
    ReadOnlyValue,
    AutocommitValue,
    /// Any other value, or a target that is not one of the session's settings.
    Elsewhere,
}

#[derive(Default)]
pub(super) struct MySql {
    place: Place,
    /// In a SET: GLOBAL also holds for the targets after its own.
    is_global: bool,
    sets_own: bool,
    /// It names a transaction's mode as `@@name`, which holds for the next transaction alone.
    sets_next_mode: bool,
    autocommit: Option<bool>,
    /// What its calls so far are for, if that is the session's state.
    role: Option<Role>,
    /// How often it names a user variable, and how often to assign it.
    variables: usize,
    assignments: usize,
    /// It lists the system variables, so a string may name one.
    lists_variables: bool,
    /// The tokens since `@@` may still lead to a system variable's name.
    is_in_system_name: bool,
    names_system_variable: bool,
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

    fn observe(&mut self, statement: &mut Statement<'_>, reading: &mut Reading) {
        self.follow_state(statement, reading);
        reading.asks_read_only |= statement.just_said_read_only();
        if !statement.head[0].is("set") || statement.depth > 0 {
            return;
        }
        // MariaDB's SET STATEMENT runs what follows FOR, so that is the one to judge.
        if statement.head[1].is("statement") && statement.recent[2].is("for") {
            reading.raise(Effect::Session);
            statement.restart_head();
        } else {
            self.follow_assignments(statement, reading);
        }
    }

    fn leftover(&self, statement: &Statement<'_>) -> Option<Leftover> {
        let ([verb, second, ..], [earlier, previous, token]) = (statement.head, statement.recent);
        let is_variable =
            self.names_system_variable || (self.lists_variables && matches!(token, Token::Text(_)));
        let is_of_sequence = (previous.is("lastval") && token == Token::Symbol(b'('))
            || (earlier.is("previous") && previous.is("value"))
            || (previous == Token::Symbol(b'.') && token.is("currval"));
        if let (true, Token::Text(sql)) = (previous.is("immediate"), token) {
            let inner = super::inspect(&String::from_utf8_lossy(sql), super::Dialect::MySql);
            return inner
                .reads_id
                .then_some(Leftover::Id)
                .or(inner.reads_counts.then_some(Leftover::Diagnostics));
        }
        if statement.just_called(&["last_insert_id"])
            || (is_variable && token.spells(ID_VARIABLES))
            || is_of_sequence
        {
            return Some(Leftover::Id);
        }
        let is_shown = verb.is("show") && (previous == verb || second.is("count"));
        (statement.just_called(&["row_count", "found_rows"])
            || (is_variable && token.spells(COUNT_VARIABLES))
            || (is_shown && token.is_any(&["warnings", "errors"]))
            || (verb.is("get") && token.is("diagnostics")))
        .then_some(Leftover::Diagnostics)
    }

    fn role(&self, statement: &Statement<'_>) -> Role {
        let [verb, second, third, ..] = statement.head;
        let is_end = verb.is("commit") || (verb.is("rollback") && !statement.names_savepoint());
        let is_lasting = second.is_any(&["password", "default"])
            || (!self.sets_own && statement.head[1..4].iter().any(|it| it.is_any(GLOBAL)));
        if verb.is_any(&["end", "until"])
            // A prepared XA transaction outlives its session.
            || (verb.is("xa") && second.is_any(&["prepare", "commit", "rollback"]))
        {
            Role::Completes
        } else if (verb.is("begin") && ends_transaction(statement))
            || (verb.is("start") && second.is("transaction"))
            || (verb.is("xa") && second.is_any(&["start", "begin"]))
            || (is_end && statement.is_chained())
            || self.autocommit == Some(false)
        {
            Role::Begins
        } else if is_end || self.autocommit == Some(true) {
            Role::Ends
        } else if verb.is("unlock") {
            Role::Undoes
        } else if verb.is_any(&["use", "prepare", "lock", "savepoint"])
            || (verb.is("set") && !is_lasting)
            || (verb.is("create") && statement.object().is("temporary"))
            || (verb.is("flush") && statement.recent[2].is_any(&["lock", "export"]))
            || (verb.is("handler") && third.is("open"))
            || (verb.is("call") && self.variables > 0)
            || (self.assignments > 0 && self.assignments == self.variables)
        {
            Role::Leaves
        } else {
            self.role.unwrap_or(Role::Works)
        }
    }

    fn conclude(&self, statement: &Statement<'_>, reading: &mut Reading) {
        reading.raise(effect(statement));
        let [verb, second, ..] = statement.head;
        reading.is_opaque |=
            second == Token::Symbol(b':') || !(verb.is_any(PLAIN) || verb.is_any(RUN_NOTHING_ELSE));
        reading.changes_names |= statement.head[0].is_any(CHANGES_NAMES);
        if self.sets_next_mode || (verb.is("set") && second.is("transaction")) {
            reading.shapes_next_transaction = Some(true);
        } else if ends_transaction(statement) {
            reading.shapes_next_transaction = Some(false);
        }
    }
}

impl MySql {
    fn follow_state(&mut self, statement: &Statement<'_>, reading: &mut Reading) {
        let [earlier, previous, token] = statement.recent;
        let is_prefix = token.is_any(&["session", "local"]) || token == Token::Symbol(b'.');
        self.names_system_variable = self.is_in_system_name && !is_prefix;
        self.is_in_system_name =
            (self.is_in_system_name && is_prefix) || (previous == AT && token == AT);
        self.lists_variables |= token.spells(&["variables", "session_variables"]);
        self.variables += usize::from(earlier != AT && previous == AT && token != AT);

        let is_call = |functions| token == Token::Symbol(b'(') && previous.spells(functions);
        let is_assignment = previous == Token::Symbol(b':') && token == Token::Symbol(b'=');
        let leaves = is_call(MYSQL_LOCKS) || (token == AT && previous.is("into"));
        if is_assignment || leaves || is_call(MYSQL_UNLOCKS) {
            reading.raise(Effect::Session);
            if statement.head[0].is_any(PLAIN) || statement.head[0].is("do") {
                self.assignments += usize::from(is_assignment);
                self.role = match self.role {
                    role if is_assignment => role,
                    _ if leaves => Some(Role::Leaves),
                    Some(Role::Leaves) => Some(Role::Works),
                    role => role.or(Some(Role::Undoes)),
                };
            }
        }
    }

    fn follow_assignments(&mut self, statement: &Statement<'_>, reading: &mut Reading) {
        let [earlier, previous, token] = statement.recent;
        let is_user_variable = earlier != AT && previous == AT && token != AT;
        self.place = match (self.place, token) {
            (_, Token::Symbol(b',')) => Place::Target,
            (Place::Target, _) if is_user_variable || token.is_any(GLOBAL) => {
                self.sets_own |= is_user_variable;
                self.is_global |= previous != AT;
                Place::Elsewhere
            }
            (Place::Target, Token::Symbol(b'=' | b':')) => {
                self.is_global &= !earlier.is_any(&["session", "local"]);
                self.sets_own |= !self.is_global || matches!(earlier, Token::Symbol(b'@' | b'.'));
                self.sets_next_mode |= earlier == AT
                    && (previous.spells(ISOLATION_SETTINGS) || previous.spells(READ_ONLY_SETTINGS));
                if previous.spells(&["autocommit"]) {
                    reading.raise(Effect::TransactionControl);
                    Place::AutocommitValue
                } else if previous.spells(READ_ONLY_SETTINGS) {
                    Place::ReadOnlyValue
                } else {
                    Place::Elsewhere
                }
            }
            (Place::AutocommitValue, value) if value != Token::Symbol(b'=') => {
                self.autocommit = Some(!value.is_off());
                Place::Elsewhere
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
