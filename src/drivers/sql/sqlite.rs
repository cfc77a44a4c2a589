//! SQLite's rules.

use super::lexer::{Syntax, Token};
use super::statement::Statement;
use super::{Reading, Rules};
use crate::driver::Effect;

const PLAIN: &[&str] = &["select", "insert", "update", "delete", "replace", "with", "values"];
const LOCAL: &[&str] =
    &["create", "alter", "drop", "reindex", "vacuum", "analyze", "savepoint", "release"];
const CHANGES_NAMES: &[&str] = &["create", "alter", "drop", "attach", "detach"];
const WRITES: &[&str] = &["insert", "update", "delete", "replace", "create", "alter", "drop"];
const TEMPORARY: &[&str] = &["temp", "temporary"];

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
    const READ_STATE: &[&str] = &["last_insert_rowid", "changes", "total_changes"];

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
