//! A statement's text without its values, for traces.

use super::lexer::{Lexer, Syntax, Token};

const MOST_BYTES: usize = 2048;

/// Has a `?` for each string and number, and one space for any run of spaces and comments.
pub(super) fn mask(sql: &str, syntax: Syntax) -> String {
    let (mut lexer, mut text, mut earlier) = (Lexer::new(sql, syntax), Vec::new(), Token::Nothing);
    let is_whole = loop {
        let (is_spaced, token, source) = lexer.next_with_source();
        let is_parameter = !is_spaced && matches!(earlier, Token::Symbol(b'$' | b'?'));
        let shown = match token {
            Token::Nothing => break true,
            Token::Text(_) => b"?",
            Token::Word([b'0'..=b'9', ..]) if !is_parameter => b"?",
            _ => source,
        };
        if text.len() + shown.len() > MOST_BYTES {
            break false;
        }
        text.extend((is_spaced && !text.is_empty()).then_some(b' '));
        text.extend(shown);
        // Where such a string ends depends on the server's settings, so what follows may be part of it.
        let may_run_on = |pair: &[u8]| matches!(pair, [b'\\', b'\'' | b'"']);
        if matches!(token, Token::Text(_)) && source.windows(2).any(may_run_on) {
            break false;
        }
        earlier = token;
    };
    String::from_utf8_lossy(&text).into_owned() + if is_whole { "" } else { " ..." }
}
