//! What the body of a MySQL trigger, routine or view has to do with its caller's session.

use super::Rules;
use super::lexer::{Lexer, Token};
use super::mysql::MySql;
use super::statement::Statement;
use std::borrow::Cow;

const AT: Token<'_> = Token::Symbol(b'@');
const DOT: Token<'_> = Token::Symbol(b'.');
const END: Token<'_> = Token::Symbol(b';');

#[derive(Clone, Copy, Default)]
pub(crate) struct Program {
    /// It may leave a variable, a setting, a lock or a temporary table.
    pub(crate) sets_state: bool,
    /// It reads the last insert id before it has made one of its own.
    pub(crate) reads_callers_id: bool,
    pub(crate) may_write: bool,
}

impl Program {
    /// What must be assumed of one whose body the account may not see.
    pub(crate) const UNREAD: Self =
        Self { sets_state: true, reads_callers_id: true, may_write: true };

    /// `is_setting` tells a system variable from a local one, since SET names both alike.
    pub(crate) fn read(body: &str, is_setting: impl Fn(&str) -> bool) -> Self {
        let (mut program, mut statement) = (Self::default(), Statement::default());
        let (mut is_in_set, mut is_inserting, mut has_inserted) = (false, false, false);
        // A write's own SET names columns.
        let mut is_in_write = false;
        for token in tokens(body) {
            statement.push(token);
            let [earlier, previous, _] = statement.recent;
            let starts_target = |it: Token<'_>| {
                (it.is("set") && !is_in_write) || (is_in_set && it == Token::Symbol(b','))
            };
            program.sets_state |= match token {
                AT => previous.is("into") || (starts_target(previous) && statement.depth == 0),
                Token::Symbol(b'=') if previous == Token::Symbol(b':') => true,
                Token::Symbol(b'=') if starts_target(earlier) => {
                    is_setting(&String::from_utf8_lossy(previous.content()).to_ascii_lowercase())
                }
                _ => {
                    token.is_any(&["call", "temporary", "get_lock"])
                        || (starts_target(previous) && token.is_any(&["session", "local", "names"]))
                }
            };
            let is_id = token.spells(&["last_insert_id"])
                || (token.spells(&["identity"]) && matches!(previous, AT | DOT));
            program.reads_callers_id |= is_id && !has_inserted;
            is_in_write = token.is_any(&["insert", "replace", "update", "delete"])
                || (is_in_write && token != END);
            program.may_write |= is_in_write;
            is_in_set = (token.is("set") && !is_in_write) || (is_in_set && token != END);
            is_inserting |= token.is("insert");
            has_inserted |= is_inserting && token == END;
        }
        program
    }
}

/// Each name in a text, and whether it could be that of a database.
pub(crate) fn names(sql: &str) -> impl Iterator<Item = (Cow<'_, str>, bool)> {
    let (mut tokens, mut previous) = (tokens(sql).peekable(), Token::Nothing);
    std::iter::from_fn(move || {
        loop {
            let token = tokens.next()?;
            let follows_use = std::mem::replace(&mut previous, token).is("use");
            let is_qualifier = follows_use || tokens.peek() == Some(&DOT);
            // Under ANSI_QUOTES a name reads as a string here.
            if matches!(token, Token::Word(_) | Token::Name(_)) || is_qualifier {
                return Some((String::from_utf8_lossy(token.content()), is_qualifier));
            }
        }
    })
}

fn tokens(sql: &str) -> impl Iterator<Item = Token<'_>> {
    let mut lexer = Lexer::new(sql, MySql::SYNTAX);
    std::iter::from_fn(move || Some(lexer.next_token()).filter(|it| *it != Token::Nothing))
}
