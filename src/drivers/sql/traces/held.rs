//! The locks, temporary objects and the like that a text has made and not given up again.

use super::{Lexer, TEMPORARY, Token, identifier, tokens};
use std::collections::{HashMap, HashSet};

/// They may come between a verb and the name of what it makes.
#[rustfmt::skip]
const BEFORE_NAME: &[&str] = &[
    "or", "replace", "recursive", "table", "view", "sequence", "if", "not", "exists", "pg_temp",
];
/// A lock's key is compared by its first tokens.
const KEY_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Lock,
    Temporary,
    Channel,
    Cursor,
    Statement,
}

#[derive(Default)]
pub(super) struct Held(HashMap<Kind, HashSet<String>>);

impl Held {
    pub(super) fn is_empty(&self) -> bool {
        self.0.values().all(HashSet::is_empty)
    }

    pub(super) fn take(&mut self, kind: Kind, rest: Lexer<'_>) {
        let name = if kind == Kind::Lock { key(rest) } else { name(rest) };
        self.0.entry(kind).or_default().insert(name);
    }

    pub(super) fn unlock(&mut self, is_all: bool, rest: Lexer<'_>) {
        let Some(locks) = self.0.get_mut(&Kind::Lock) else { return };
        if is_all { locks.clear() } else { _ = locks.remove(&key(rest)) }
    }

    /// Takes note of what a statement gives up.
    pub(super) fn follow(&mut self, verb: Token<'_>, mut rest: Lexer<'_>) {
        let verbs = [
            ("drop", Kind::Temporary),
            ("unlisten", Kind::Channel),
            ("close", Kind::Cursor),
            ("deallocate", Kind::Statement),
        ];
        if verb.is("discard") {
            match rest.next_token() {
                what if what.is("all") => self.0.clear(),
                what if what.is_any(TEMPORARY) => _ = self.0.remove(&Kind::Temporary),
                _ => {}
            }
        } else if let Some((_, kind)) = verbs.iter().find(|(word, _)| verb.is(word))
            && let Some(names) = self.0.get_mut(kind)
        {
            // What was made under a computed name may be given up under any.
            names.remove("");
            for token in tokens(rest).take_while(|it| *it != Token::Symbol(b';')) {
                if token.is("all") || token == Token::Symbol(b'*') {
                    names.clear();
                } else if let Some(name) = identifier(token) {
                    names.remove(&*name);
                }
            }
        }
    }
}

fn name(rest: Lexer<'_>) -> String {
    let is_name = |it: &Token<'_>| !it.is_any(BEFORE_NAME) && !it.is_any(TEMPORARY);
    let name = tokens(rest).take(BEFORE_NAME.len()).filter(is_name).find_map(identifier);
    name.unwrap_or_default().into_owned()
}

/// The arguments of the call whose parenthesis has just opened.
fn key(rest: Lexer<'_>) -> String {
    let arguments = tokens(rest).take(KEY_TOKENS).take_while(|it| *it != Token::Symbol(b')'));
    Vec::from_iter(arguments.map(|it| String::from_utf8_lossy(it.content()))).join(" ")
}
