//! SQLite's rules.

use super::lexer::{Syntax, Token};
use super::statement::Statement;
use super::{Leftover, Reading, Role, Rules};
use crate::driver::Effect;

const PLAIN: &[&str] = &["select", "insert", "update", "delete", "replace", "with", "values"];
const LOCAL: &[&str] =
    &["create", "alter", "drop", "reindex", "vacuum", "analyze", "savepoint", "release"];
const CHANGES_NAMES: &[&str] = &["create", "alter", "drop", "attach", "detach"];
const WRITES: &[&str] = &["insert", "update", "delete", "replace", "create", "alter", "drop"];
const TEMPORARY: &[&str] = &["temp", "temporary"];
/// Given a value, any other pragma changes a setting of its connection alone.
#[rustfmt::skip]
const WHOLE_PRAGMAS: &[&str] = &[
    "application_id", "default_cache_size", "foreign_key_check", "foreign_key_list",
    "hard_heap_limit", "incremental_vacuum", "index_info", "index_list", "index_xinfo",
    "integrity_check", "journal_mode", "optimize", "quick_check", "schema_version",
    "soft_heap_limit", "table_info", "table_list", "table_xinfo", "temp_store_directory",
    "user_version", "wal_checkpoint",
];

#[derive(Default)]
pub(super) struct Sqlite {
    is_explained: bool,
    in_trigger: bool,
}

impl Rules for Sqlite {
    const SYNTAX: Syntax = Syntax {
        nested_comments: false,
        return_ends_line: false,
        mysql_comments: false,
        postgres_strings: false,
        mysql_strings: false,
        backtick_names: true,
        bracket_names: true,
    };

    fn observe(&mut self, statement: &mut Statement<'_>, reading: &mut Reading) {
        let verb = statement.head[0];
        if verb.is("explain") || (self.is_explained && verb.is_any(&["query", "plan"])) {
            self.is_explained = true;
            statement.restart_head();
        }

        let [earlier, previous, token] = statement.recent;
        if token.is("trigger") && verb.is("create") {
            self.in_trigger |=
                previous.is("create") || (earlier.is("create") && previous.is_any(TEMPORARY));
        } else if token.is("end") && previous == Token::Symbol(b';') {
            // A CASE's END never follows a semicolon.
            self.in_trigger = false;
        } else if token == Token::Symbol(b'.') && previous.spells(&["temp"]) {
            reading.raise(Effect::Session);
        }

        // The verb of a WITH follows the last of its parentheses.
        let is_verb = previous == Token::Nothing
            || (verb.is("with") && previous == Token::Symbol(b')') && statement.depth == 0);
        reading.writes |= is_verb && token.is_any(WRITES);

        if verb.is("pragma") && earlier.spells(&["query_only"]) {
            reading.asks_read_only |= !token.is_off();
        }
    }

    fn is_in_body(&self) -> bool {
        self.in_trigger
    }

    fn leftover(&self, statement: &Statement<'_>) -> Option<Leftover> {
        let id = statement.just_called(&["last_insert_rowid"]).then_some(Leftover::Id);
        id.or(statement.just_called(&["changes", "total_changes"]).then_some(Leftover::Changes))
    }

    fn role(&self, statement: &Statement<'_>) -> Role {
        let verb = statement.head[0];
        if self.is_explained {
            Role::Works
        } else if effect(statement) == Effect::TransactionControl {
            if verb.is("begin") { Role::Begins } else { Role::Ends }
        } else if verb.is("savepoint") {
            Role::Savepoint
        } else if verb.is("release") {
            Role::Release
        } else if verb.is("detach") {
            Role::Undoes
        } else if leaves_state(statement) {
            Role::Leaves
        } else {
            Role::Works
        }
    }

    fn conclude(&self, statement: &Statement<'_>, reading: &mut Reading) {
        let verb = statement.head[0];
        reading.changes_names |= verb.is_any(CHANGES_NAMES);
        reading.raise(match effect(statement) {
            // EXPLAIN only compiles it.
            Effect::TransactionControl if self.is_explained => Effect::Local,
            effect => effect,
        });
    }
}

fn leaves_state(Statement { head, .. }: &Statement<'_>) -> bool {
    let [verb, second, third, ..] = *head;
    let at = if third == Token::Symbol(b'.') { 3 } else { 1 };
    let is_temporary = second.is_any(TEMPORARY)
        || (third.spells(&["temp"]) && head[3] == Token::Symbol(b'.'))
        || (third.is("if") && head[5].spells(&["temp"]));
    verb.is("attach")
        || (verb.is("create") && is_temporary)
        || (verb.is("pragma") && head[at + 1] != Token::Nothing && !head[at].spells(WHOLE_PRAGMAS))
}

fn effect(statement: &Statement<'_>) -> Effect {
    let [verb, second, ..] = statement.head;
    if verb.is_any(PLAIN) {
        Effect::Plain
    } else if verb.is("create") && second.is_any(TEMPORARY) {
        Effect::Session
    } else if verb.is_any(LOCAL) || (verb.is("rollback") && statement.names_savepoint()) {
        Effect::Local
    } else if verb.is_any(&["begin", "commit", "end", "rollback"]) {
        Effect::TransactionControl
    } else {
        Effect::Session
    }
}
