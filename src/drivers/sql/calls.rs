//! Finding the functions that a PostgreSQL statement calls by name.

use super::Rules;
use super::lexer::{Lexer, Token};
use super::postgres::Postgres;
use super::statement::Statement;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Keywords that a parenthesis may follow, and the commonest of the server's own functions.
#[rustfmt::skip]
const NOT_THE_USERS: &[&str] = &[
    "all", "and", "any", "array", "as", "between", "by", "case", "cast", "coalesce", "conflict",
    "distinct", "else", "except", "exists", "extract", "filter", "from", "greatest", "group",
    "having", "in", "intersect", "join", "lateral", "least", "like", "limit", "materialized", "not",
    "nullif", "offset", "on", "or", "over", "returning", "row", "select", "set", "some", "then",
    "union", "using", "values", "when", "where", "array_agg", "avg", "char", "count",
    "current_setting", "generate_series", "length", "lower", "max", "min", "nextval", "now",
    "numeric", "pg_backend_pid", "pg_sleep", "repeat", "set_config", "string_agg", "sum", "unnest",
    "upper", "varchar",
];

/// The name before the parenthesis that the statement has just opened, if it may be a user's function.
pub(super) fn call<'a>(statement: &Statement<'a>) -> Option<Token<'a>> {
    let [earlier, name @ (Token::Word(_) | Token::Name(_)), Token::Symbol(b'(')] = statement.recent
    else {
        return None;
    };
    let is_table = earlier.is_any(&["into", "copy"]);
    (earlier == Token::Symbol(b'.') || !(is_table || name.is_any(NOT_THE_USERS))).then_some(name)
}

/// Adds a name to a hash of names. The result is never zero.
pub(super) fn add(calls: u64, name: Token<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (calls, matches!(name, Token::Name(_)), name.content()).hash(&mut hasher);
    hasher.finish().max(1)
}

/// The names, as the catalog has them and without their schemas.
pub(crate) fn called_functions(sql: &str) -> Vec<String> {
    let (mut lexer, mut statement) = (Lexer::new(sql, Postgres::SYNTAX), Statement::default());
    let tokens = std::iter::from_fn(|| Some(lexer.next_token()).filter(|it| *it != Token::Nothing));
    let mut names = Vec::from_iter(tokens.filter_map(|token| {
        statement.push(token);
        let name = call(&statement)?;
        let text = String::from_utf8_lossy(name.content());
        Some(match name {
            Token::Name(_) => text.replace("\"\"", "\""),
            _ => text.to_ascii_lowercase(),
        })
    }));
    names.sort();
    names.dedup();
    names
}
