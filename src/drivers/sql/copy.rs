//! Finding what a PostgreSQL COPY reads or fills.

use super::Rules;
use super::lexer::{Lexer, Token};
use super::postgres::Postgres;

/// A query with the columns of a COPY.
pub(crate) struct Copied {
    pub(crate) query: String,
    /// It is of a whole table, so it also has the generated columns, which COPY leaves out.
    pub(crate) is_whole_table: bool,
}

/// `None` unless the text is a COPY.
pub(crate) fn copied(sql: &str) -> Option<Copied> {
    let mut lexer = Lexer::new(sql, Postgres::SYNTAX);
    // What lies outside the first parentheses, and what lies inside.
    let (mut table, mut inside, mut depth) = (Vec::new(), Vec::new(), 0_usize);
    lexer.next_token().is("copy").then_some(())?;
    loop {
        let before = lexer.rest();
        let token = lexer.next_token();
        let source = &before[..before.len() - lexer.rest().len()];
        match (token, depth) {
            (Token::Nothing, _) => return None,
            (Token::Symbol(b'('), 0) | (Token::Symbol(b')'), 1) => {}
            (_, 0) if token.is_any(&["from", "to"]) && !table.ends_with(b".") => break,
            (_, 0) if token.is("binary") && table.is_empty() => {}
            (_, 0) => table.extend_from_slice(source),
            _ => inside.extend_from_slice(source),
        }
        match token {
            Token::Symbol(b'(') => depth += 1,
            Token::Symbol(b')') => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    let (table, inside) = (String::from_utf8(table).ok()?, String::from_utf8(inside).ok()?);
    let is_whole_table = inside.is_empty();
    let query = match (table.is_empty(), is_whole_table) {
        (true, _) => inside,
        (false, true) => format!("SELECT * FROM {table}"),
        (false, false) => format!("SELECT {inside} FROM {table}"),
    };
    Some(Copied { query, is_whole_table })
}
