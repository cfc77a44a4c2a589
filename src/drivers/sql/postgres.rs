//! PostgreSQL's rules, with `standard_conforming_strings` on, as it is by default.

use super::lexer::{Syntax, Token};
use super::locks::PG_UNLOCKS;
use super::statement::Statement;
use super::{Leftover, Reading, Role, Rules, calls};
use crate::driver::Effect;

const PLAIN: &[&str] = &[
    "select", "insert", "update", "delete", "merge", "with", "values", "table", "show", "copy",
    "notify", "truncate",
];
const LOCAL: &[&str] = &[
    "create",
    "alter",
    "drop",
    "comment",
    "grant",
    "revoke",
    "reassign",
    "security",
    "import",
    "refresh",
    "reindex",
    "cluster",
    "vacuum",
    "analyze",
    "analyse",
    "lock",
    "savepoint",
    "release",
    "declare",
    "fetch",
    "move",
    "close",
];
/// DO is here because migrations use it for conditional DDL.
const CHANGES_NAMES: &[&str] =
    &["create", "alter", "drop", "import", "discard", "deallocate", "do"];
/// GLOBAL and LOCAL are only ever followed by one of the other two.
const TEMPORARY: &[&str] = &["temp", "temporary", "global", "local"];
const LEAVE_STATE: &[&str] = &[
    "pg_advisory_lock",
    "pg_advisory_lock_shared",
    "pg_try_advisory_lock",
    "pg_try_advisory_lock_shared",
    "dblink_connect",
    "setseed",
];
/// They use what a call before them in the same statement has left.
const USE_STATE: &[&str] = &["current_setting", "random", "random_normal", "dblink", "dblink_exec"];
/// They decide what a statement's names and literals mean, which is fixed when it is prepared.
/// The search path may name the role's own schema, and leaves out those that it may not use.
pub(super) const PARSE_SETTINGS: &[&str] = &[
    "role",
    "authorization",
    "session_authorization",
    "search_path",
    "schema",
    "all",
    "time",
    "timezone",
    "timezone_abbreviations",
    "datestyle",
    "intervalstyle",
    "lc_monetary",
    "standard_conforming_strings",
    "array_nulls",
    "transform_null_equals",
    "xmloption",
];
/// Their results take the shape of a cursor, a prepared statement or a procedure.
const BORROWS_ITS_SHAPE: &[&str] = &["fetch", "execute", "call"];
/// In a literal, these become the time of the prepare.
const RELATIVE_TIMES: &[&str] = &["now", "today", "tomorrow", "yesterday"];
const READ_ONLY_SETTINGS: &[&str] = &["transaction_read_only", "default_transaction_read_only"];

#[derive(Default)]
pub(super) struct Postgres {
    is_explained: bool,
    in_atomic_body: bool,
    set_config: Option<SetConfig>,
    has_nextval: bool,
    has_set_config: bool,
    /// What its calls so far are for, if that is the session's state.
    role: Option<Role>,
    /// It reads a table, or calls something besides `set_config`.
    does_more: bool,
}

impl Rules for Postgres {
    const SYNTAX: Syntax = Syntax {
        nested_comments: true,
        return_ends_line: true,
        mysql_comments: false,
        postgres_strings: true,
        mysql_strings: false,
        backtick_names: false,
        bracket_names: false,
    };
    const CALLS_MAKE_IDS: bool = true;

    fn observe(&mut self, statement: &mut Statement<'_>, reading: &mut Reading) {
        self.skip_explain(statement);
        self.follow_atomic_body(statement);
        if self.in_atomic_body {
            return;
        }
        self.follow_set_config(statement, reading);
        self.follow_calls(statement, reading);
        reading.asks_read_only |= statement.just_said_read_only();

        let [earlier, previous, token] = statement.recent;
        if let Token::Text(text) = token {
            // Two strings with only a line end between them are one.
            reading.may_name_time |= matches!(previous, Token::Text(_)) || may_name_a_time(text);
            reading.must_not_cache |= reading.may_name_time;
        }
        let mut makes_temporary = false;
        if previous.is("into") && statement.head[0].is_any(&["select", "with"]) {
            let is_label = earlier.is("as") || earlier == Token::Symbol(b'.');
            if !is_label && !earlier.is_any(&["insert", "merge"]) {
                reading.changes_names = true;
                reading.raise(creation_effect(token));
                makes_temporary = token.is_any(TEMPORARY);
            }
        }
        // Updating this view is a SET.
        let is_set = token.is("set") && previous.spells(&["pg_settings"]);
        let names_temporary = token == Token::Symbol(b'.') && is_temporary_schema(previous);
        let is_call = |functions| token == Token::Symbol(b'(') && previous.spells(functions);
        // Any other cursor ends with its transaction.
        let is_held = token.is("hold") && previous.is("with") && statement.head[0].is("declare");
        if is_set || is_held || names_temporary || is_call(LEAVE_STATE) || is_call(PG_UNLOCKS) {
            reading.raise(Effect::Session);
        }
        // As in `CREATE TABLE pg_temp.name`, but not in a query that fills a table from there.
        makes_temporary |= names_temporary
            && statement.head[0].is("create")
            && (earlier == statement.object() || earlier.is("exists"));
        if is_set || makes_temporary {
            self.role = Some(Role::Leaves);
        } else if statement.head[0].is_any(PLAIN) {
            self.role = match self.role {
                _ if is_call(LEAVE_STATE) => Some(Role::Leaves),
                None if is_call(PG_UNLOCKS) => Some(Role::Undoes),
                Some(Role::Leaves) if is_call(PG_UNLOCKS) || is_call(USE_STATE) => {
                    Some(Role::Works)
                }
                role => role,
            };
        }
    }

    fn is_in_body(&self) -> bool {
        self.in_atomic_body
    }

    /// After `nextval`, a statement reads only its own state.
    fn leftover(&self, statement: &Statement<'_>) -> Option<Leftover> {
        let [_, previous, token] = statement.recent;
        let is_call = token == Token::Symbol(b'(') && previous.spells(&["lastval", "currval"]);
        (is_call && !self.has_nextval).then_some(Leftover::Id)
    }

    fn role(&self, statement: &Statement<'_>) -> Role {
        let [verb, second, ..] = statement.head;
        let is_control = effect(statement) == Effect::TransactionControl && !second.is("prepared");
        if is_control && (verb.is_any(&["begin", "start"]) || statement.is_chained()) {
            Role::Begins
        } else if is_control {
            Role::Ends
        } else if verb.is("reset") {
            Role::Undoes
        } else if verb.is_any(&["set", "prepare", "declare", "listen", "load"])
            || (verb.is("create") && statement.object().is_any(TEMPORARY))
            || (verb.is("select") && self.has_set_config && !self.does_more)
        {
            Role::Leaves
        } else {
            self.role.unwrap_or(Role::Works)
        }
    }

    fn conclude(&self, statement: &Statement<'_>, reading: &mut Reading) {
        let effect = effect(statement);
        reading.raise(effect);
        let [verb, second, ..] = statement.head;
        reading.changes_names |= verb.is_any(CHANGES_NAMES);
        reading.must_not_cache |= verb.is_any(BORROWS_ITS_SHAPE);
        reading.rolls_back |= verb.is("rollback");
        if effect == Effect::TransactionControl {
            reading.leaves_open = verb.is_any(&["begin", "start"]) || statement.is_chained();
        }
        if verb.is_any(&["set", "reset"]) {
            let has_scope = second.is_any(&["local", "session"]);
            let at = if has_scope { 2 } else { 1 };
            let (setting, value) = (statement.head[at], statement.head[at + 2]);
            reading.changes_names |= setting.spells(PARSE_SETTINGS);
            reading.asks_read_only |=
                verb.is("set") && setting.spells(READ_ONLY_SETTINGS) && !value.is_off();
        }
    }
}

impl Postgres {
    /// EXPLAIN ANALYZE runs its statement, so that is the one to judge.
    fn skip_explain(&mut self, statement: &mut Statement<'_>) {
        let [first, Token::Nothing, ..] = statement.head else {
            return;
        };
        let is_option = statement.depth > 0
            || first == Token::Symbol(b')')
            || first.is_any(&["analyze", "analyse", "verbose"]);
        if first.is("explain") || (self.is_explained && is_option) {
            self.is_explained = true;
            statement.restart_head();
        }
    }

    /// The body ends at an END that stands where a statement would, which a CASE's never does.
    fn follow_atomic_body(&mut self, statement: &Statement<'_>) {
        let [earlier, previous, token] = statement.recent;
        if self.in_atomic_body {
            let starts_statement =
                previous == Token::Symbol(b';') || (earlier.is("begin") && previous.is("atomic"));
            self.in_atomic_body = !(starts_statement && token.is("end"));
        } else {
            self.in_atomic_body = token.is("atomic")
                && previous.is("begin")
                && statement.depth == 0
                && statement.head[0].is("create")
                && statement.object().is_any(&["function", "procedure"]);
        }
    }

    fn follow_calls(&mut self, statement: &Statement<'_>, reading: &mut Reading) {
        let [_, previous, token] = statement.recent;
        if token != Token::Symbol(b'(') {
            self.does_more |= statement.depth == 0 && token.is("from");
            return;
        }
        reading.needs_primary |= is_advisory(previous);
        self.has_nextval |= previous.spells(&["nextval", "setval"]);
        if previous.spells(&["set_config"]) {
            self.has_set_config = true;
        } else {
            self.does_more |= statement.depth == 1;
        }
        let runs_calls = statement.head[0].is_any(PLAIN) || statement.head[0].is("declare");
        if let Some(name) = calls::call(statement).filter(|_| runs_calls) {
            reading.calls = calls::add(reading.calls, name);
        }
    }

    fn follow_set_config(&mut self, statement: &Statement<'_>, reading: &mut Reading) {
        let [_, previous, token] = statement.recent;
        if token == Token::Symbol(b'(') && previous.spells(&["set_config"]) {
            let call = SetConfig { depth: statement.depth, argument: 0, sets_read_only: false };
            // Only one call is followed at a time, so assume the worst of an outer one.
            if self.set_config.replace(call).is_some() {
                reading.raise(Effect::Session);
                reading.changes_names = true;
            }
        } else if self.set_config.take_if(|call| call.ends_after(statement, reading)).is_some()
            && !previous.spells(&["true"])
            && statement.head[0].is_any(PLAIN)
        {
            self.role = Some(Role::Leaves);
        }
    }
}

/// A call of `set_config(setting, value, is_local)` whose arguments are going by.
struct SetConfig {
    depth: usize,
    argument: usize,
    sets_read_only: bool,
}

impl SetConfig {
    fn ends_after(&mut self, statement: &Statement<'_>, reading: &mut Reading) -> bool {
        let [earlier, previous, token] = statement.recent;
        let is_closed = statement.depth < self.depth;
        if !is_closed && (statement.depth > self.depth || token != Token::Symbol(b',')) {
            return false;
        }
        // Anything longer than one token is an expression, whose value is unknown.
        let argument = matches!(earlier, Token::Symbol(b'(' | b',')).then_some(previous);
        match (self.argument, argument) {
            (0, Some(setting @ Token::Text(_))) => {
                reading.changes_names |= setting.spells(PARSE_SETTINGS);
                self.sets_read_only = setting.spells(READ_ONLY_SETTINGS);
            }
            (0, _) => reading.changes_names = true,
            (1, _) => {
                reading.asks_read_only |=
                    self.sets_read_only && !argument.is_some_and(Token::is_off);
            }
            _ => {}
        }
        if is_closed {
            let is_local = argument.is_some_and(|argument| argument.spells(&["true"]));
            reading.raise(if is_local { Effect::Local } else { Effect::Session });
        }
        self.argument += 1;
        is_closed
    }
}

fn effect(statement: &Statement<'_>) -> Effect {
    let [verb, second, third, ..] = statement.head;
    if verb.is_any(PLAIN) {
        Effect::Plain
    } else if verb.is("create") {
        creation_effect(statement.object())
    } else if verb.is_any(LOCAL) || (verb.is("rollback") && statement.names_savepoint()) {
        Effect::Local
    } else if verb.is("set") {
        // `SET local.x` names a custom setting.
        let is_local =
            second.is_any(&["local", "transaction", "constraints"]) && third != Token::Symbol(b'.');
        if is_local { Effect::Local } else { Effect::Session }
    } else if verb.is_any(&["begin", "commit", "end", "abort", "rollback"])
        || (verb.is("start") && second.is("transaction"))
        // Without the string, it prepares a statement that is named "transaction".
        || (verb.is("prepare") && second.is("transaction") && matches!(third, Token::Text(_)))
    {
        Effect::TransactionControl
    } else {
        Effect::Session
    }
}

/// Whether a literal has such a word anywhere, as in a range or an array, or an escape that could spell one.
fn may_name_a_time(text: &[u8]) -> bool {
    let mut words = text.split(|byte| !byte.is_ascii_alphabetic());
    let is_escape = |pair: &[u8]| matches!(pair, [b'\\', b'x' | b'u' | b'U' | b'+' | b'0' | b'1']);
    words.any(|word| Token::Word(word).is_any(RELATIVE_TIMES)) || text.windows(2).any(is_escape)
}

fn creation_effect(first_word: Token<'_>) -> Effect {
    if first_word.is_any(TEMPORARY) { Effect::Session } else { Effect::Local }
}

fn is_advisory(function: Token<'_>) -> bool {
    ["pg_advisory_", "pg_try_advisory_"].iter().any(|prefix| {
        let start = function.content().get(..prefix.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    })
}

/// `pg_temp`, or its real name, such as `pg_temp_3`.
fn is_temporary_schema(name: Token<'_>) -> bool {
    let prefix = name.content().first_chunk::<7>();
    prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(b"pg_temp"))
}
