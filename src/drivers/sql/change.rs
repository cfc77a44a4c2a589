//! What a text leaves on its connection that another handle to it could notice.

use super::batch::Role;
use super::lexer::Token;
use super::locks::{ends_lock, takes_lock};
use super::statement::Statement;
use crate::driver::{Effect, Kept, StateChange};

#[derive(Default)]
pub(super) struct Changes<'a> {
    so_far: StateChange,
    /// What the latest call in the statement that is going by has left.
    call: Option<Kept>,
    /// That call's first argument, if it is a literal.
    argument: Option<Token<'a>>,
}

impl<'a> Changes<'a> {
    pub(super) fn observe(&mut self, statement: &Statement<'a>) {
        match statement.recent {
            [_, name, Token::Symbol(b'(')] if takes_lock(name) => {
                (self.call, self.argument) = (Some(Kept::Lock), None)
            }
            [_, name, Token::Symbol(b'(')] if name.spells(&["set_config"]) => {
                (self.call, self.argument) = (Some(Kept::Setting), None)
            }
            [_, name, Token::Symbol(b'(')] if ends_lock(name) => {
                self.so_far.ends_locks |=
                    self.so_far.leaves != Some(Kept::Lock) && self.call.is_none();
                self.call.take_if(|kind| *kind == Kept::Lock);
                self.so_far.leaves.take_if(|kind| *kind == Kept::Lock);
            }
            [
                name,
                Token::Symbol(b'('),
                literal @ (Token::Text(_) | Token::Word([b'0'..=b'9', ..])),
            ] if self.call.is_some() && (takes_lock(name) || name.spells(&["set_config"])) => {
                self.argument = Some(literal);
            }
            _ => {}
        }
    }

    pub(super) fn conclude(&mut self, role: Role, statement: &Statement<'_>) {
        let (call, argument) = (self.call.take(), self.argument.take());
        let verb = statement.head[0];
        match (role, call) {
            // A definition only keeps the call for later.
            (_, Some(kind)) if !verb.is_any(&["create", "alter"]) => {
                self.leave(kind, argument.map(|it| it.content().to_ascii_lowercase()));
            }
            (Role::Leaves, _) if verb.is_any(&["set", "pragma"]) => {
                self.leave(Kept::Setting, Some(setting(statement)))
            }
            (Role::Leaves, _) if verb.is("use") => self.leave(Kept::Setting, Some(b"use".into())),
            // A statement, a cursor or a channel is nothing to one who does not name it.
            (Role::Leaves, _) if verb.is_any(&["prepare", "declare", "listen"]) => {}
            (Role::Leaves, _) => self.leave(Kept::Other, None),
            (Role::Undoes, _) => _ = self.so_far.leaves.take_if(|kind| *kind != Kept::Transaction),
            (Role::Begins, _) => self.leave(Kept::Transaction, Some(Vec::new())),
            (Role::Works, _) => {}
            #[cfg(feature = "sqlite")]
            (Role::Savepoint, _) => self.leave(Kept::Transaction, None),
            #[cfg(feature = "mysql")]
            (Role::Completes, _) => {
                (self.so_far.leaves, self.so_far.ends_transaction) = (None, true)
            }
            _ => {
                self.so_far.leaves.take_if(|kind| *kind == Kept::Transaction);
                self.so_far.ends_transaction = true;
            }
        }
    }

    /// Of several things that a text leaves, it remembers the one that concerns most others.
    fn leave(&mut self, kind: Kept, name: Option<Vec<u8>>) {
        if self
            .so_far
            .leaves
            .is_none_or(|earlier| earlier == Kept::Lock || kind == Kept::Transaction)
        {
            let change = StateChange { leaves: Some(kind), key: None, ..self.so_far };
            self.so_far = name.map_or(change, |name| change.keyed((kind as u8, name)));
        }
    }

    pub(super) fn finish(self, effect: Effect) -> StateChange {
        let key = self.so_far.key.filter(|_| self.so_far.leaves.is_some());
        let is_local = effect <= Effect::Local && self.so_far.leaves != Some(Kept::Transaction);
        StateChange { key, is_local, ..self.so_far }
    }
}

/// The name of the first setting that a SET or a PRAGMA changes.
fn setting(statement: &Statement<'_>) -> Vec<u8> {
    let is_prefix = |it: &&Token<'_>| it.content().is_empty() || it.is_any(&["session", "local"]);
    let mut rest = statement.head[1..].iter().skip_while(is_prefix).peekable();
    let mut name = rest.next().map(|it| it.content().to_vec()).unwrap_or_default();
    while rest.next_if_eq(&&Token::Symbol(b'.')).is_some() {
        name.push(b'.');
        name.extend(rest.next().into_iter().flat_map(|it| it.content()));
    }
    name.to_ascii_lowercase()
}
