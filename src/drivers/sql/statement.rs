//! The little that is remembered of a statement while its tokens go by.

use super::lexer::Token;

#[derive(Default)]
pub(super) struct Statement<'a> {
    /// Its first tokens, after any opening parentheses.
    pub(super) head: [Token<'a>; 6],
    /// Its latest tokens, the newest last.
    pub(super) recent: [Token<'a>; 3],
    /// How many parentheses are open.
    pub(super) depth: usize,
    head_length: usize,
}

impl<'a> Statement<'a> {
    pub(super) fn push(&mut self, token: Token<'a>) {
        self.recent = [self.recent[1], self.recent[2], token];
        match token {
            Token::Symbol(b'(') => self.depth += 1,
            Token::Symbol(b')') => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        let opens_statement = self.head_length == 0 && token == Token::Symbol(b'(');
        if !opens_statement && let Some(place) = self.head.get_mut(self.head_length) {
            *place = token;
            self.head_length += 1;
        }
    }

    /// Forgets a prefix such as EXPLAIN, so that the head is what follows it.
    pub(super) fn restart_head(&mut self) {
        self.head = Default::default();
        self.head_length = 0;
    }

    /// The word after CREATE or DROP, not counting OR REPLACE.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(super) fn object(&self) -> Token<'a> {
        self.head[if self.head[1].is("or") { 3 } else { 1 }]
    }

    /// Whether the latest tokens are the READ ONLY of a transaction's modes.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(super) fn just_said_read_only(&self) -> bool {
        self.recent[2].is("only")
            && self.recent[1].is("read")
            && self.head[0].is_any(&["begin", "start", "set"])
    }

    /// Whether this COMMIT or ROLLBACK, which has ended, begins another transaction.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(super) fn is_chained(&self) -> bool {
        self.head.windows(2).any(|pair| pair[0].is("and") && pair[1].is("chain"))
    }

    /// Whether the latest tokens call one of these functions with no argument.
    #[cfg(any(feature = "sqlite", feature = "mysql"))]
    pub(super) fn just_called(&self, functions: &[&str]) -> bool {
        matches!(self.recent, [name, Token::Symbol(b'('), Token::Symbol(b')')] if name.spells(functions))
    }

    /// Whether this ROLLBACK stops at a savepoint.
    pub(super) fn names_savepoint(&self) -> bool {
        self.head.iter().any(|token| token.is("to"))
    }
}
