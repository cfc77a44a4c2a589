//! Splits SQL into tokens, so that comments and strings are not taken for code.
//!
//! It works on bytes, since every delimiter is ASCII. Whatever is left open runs
//! to the end of the text.

/// Where a dialect departs from what they all share.
#[derive(Clone, Copy)]
pub(super) struct Syntax {
    pub(super) nested_comments: bool,
    /// A carriage return ends a line comment, as a line feed does.
    pub(super) return_ends_line: bool,
    /// `#` starts a comment, `--` needs a space after it, and `/*! */` is code.
    pub(super) mysql_comments: bool,
    /// `E'\''` and `$tag$ $tag$`.
    pub(super) postgres_strings: bool,
    /// A backslash escapes in every string, and `"` quotes strings too.
    pub(super) mysql_strings: bool,
    pub(super) backtick_names: bool,
    pub(super) bracket_names: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Token<'a> {
    /// A keyword, a bare name or a number.
    Word(&'a [u8]),
    /// A quoted name, without its quotes.
    Name(&'a [u8]),
    /// A string, without its quotes.
    Text(&'a [u8]),
    Symbol(u8),
    /// What lies beyond either end.
    #[default]
    Nothing,
}

impl<'a> Token<'a> {
    pub(super) fn is(self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword.as_bytes()))
    }

    pub(super) fn is_any(self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is(keyword))
    }

    /// Whether it reads as one of `names`, in any kind of quotes or none.
    pub(super) fn spells(self, names: &[&str]) -> bool {
        let content = self.content();
        names.iter().any(|name| content.eq_ignore_ascii_case(name.as_bytes()))
    }

    /// Whether it is a value that turns a setting off.
    pub(super) fn is_off(self) -> bool {
        self.spells(&["off", "false", "no", "0"])
    }

    pub(super) fn content(self) -> &'a [u8] {
        match self {
            Self::Word(content) | Self::Name(content) | Self::Text(content) => content,
            Self::Symbol(_) | Self::Nothing => &[],
        }
    }
}

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    rest: &'a [u8],
    syntax: Syntax,
    in_executable_comment: bool,
    pub(super) met_executable_comment: bool,
    /// A string that continues an `E''` string on a new line has escapes too.
    after_escape_string: bool,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(sql: &'a str, syntax: Syntax) -> Self {
        Self {
            rest: sql.trim_start_matches('\u{feff}').as_bytes(),
            syntax,
            in_executable_comment: false,
            met_executable_comment: false,
            after_escape_string: false,
        }
    }

    #[cfg(feature = "postgres")]
    pub(super) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// The next token, between whether anything was skipped before it and how it is written.
    pub(super) fn next_with_source(&mut self) -> (bool, Token<'a>, &'a [u8]) {
        let before = self.rest.len();
        self.skip_spaces_and_comments();
        let (from, token) = (self.rest, self.next_token());
        (from.len() < before, token, &from[..from.len() - self.rest.len()])
    }

    pub(super) fn next_token(&mut self) -> Token<'a> {
        self.skip_spaces_and_comments();
        let syntax = self.syntax;
        let continues_escapes = std::mem::take(&mut self.after_escape_string);
        match *self.rest {
            [] => Token::Nothing,
            [b'e' | b'E', b'\'', ..] if syntax.postgres_strings => {
                self.take(1);
                self.escape_string()
            }
            [b'\'', ..] if continues_escapes => self.escape_string(),
            [b'\'', ..] => Token::Text(self.quoted(b'\'', syntax.mysql_strings)),
            [b'"', ..] if syntax.mysql_strings => Token::Text(self.quoted(b'"', true)),
            [b'"', ..] => Token::Name(self.quoted(b'"', false)),
            [b'`', ..] if syntax.backtick_names => Token::Name(self.quoted(b'`', false)),
            [b'[', ..] if syntax.bracket_names => {
                self.take(1);
                Token::Name(self.take_through(b"]"))
            }
            [b'$', ..] if syntax.postgres_strings => self.dollar(),
            [byte, ..] if is_word_byte(byte) => Token::Word(self.take_while(is_word_byte)),
            [byte, ..] => {
                self.take(1);
                Token::Symbol(byte)
            }
        }
    }

    fn skip_spaces_and_comments(&mut self) {
        let mysql = self.syntax.mysql_comments;
        loop {
            self.take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r'));
            match *self.rest {
                // Two minus signs, as in `1--1`.
                [b'-', b'-', next, ..] if mysql && next > b' ' => return,
                [b'-', b'-', ..] => self.skip_line(),
                [b'#', ..] if mysql => self.skip_line(),
                [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] if mysql => {
                    self.take_through(b"!");
                    self.take_while(|byte| byte.is_ascii_digit());
                    self.in_executable_comment = true;
                    self.met_executable_comment = true;
                }
                [b'*', b'/', ..] if self.in_executable_comment => {
                    self.take(2);
                    self.in_executable_comment = false;
                }
                [b'/', b'*', ..] => self.skip_block_comment(),
                _ => return,
            }
        }
    }

    fn skip_line(&mut self) {
        let return_ends_line = self.syntax.return_ends_line;
        self.take_while(|byte| !(byte == b'\n' || (byte == b'\r' && return_ends_line)));
    }

    fn skip_block_comment(&mut self) {
        self.take(2);
        let mut depth = 1_usize;
        while depth > 0 {
            let (length, new_depth) = match self.rest {
                [] => return,
                [b'*', b'/', ..] => (2, depth - 1),
                [b'/', b'*', ..] if self.syntax.nested_comments => (2, depth + 1),
                _ => (1, depth),
            };
            self.take(length);
            depth = new_depth;
        }
    }

    fn escape_string(&mut self) -> Token<'a> {
        self.after_escape_string = true;
        Token::Text(self.quoted(b'\'', true))
    }

    fn quoted(&mut self, quote: u8, backslash_escapes: bool) -> &'a [u8] {
        self.take(1);
        let mut length = 0;
        while let Some(&byte) = self.rest.get(length) {
            let is_doubled_quote = byte == quote && self.rest.get(length + 1) == Some(&quote);
            if is_doubled_quote || (byte == b'\\' && backslash_escapes) {
                length += 2;
            } else if byte == quote {
                break;
            } else {
                length += 1;
            }
        }
        let content = self.take(length);
        self.take(1);
        content
    }

    /// A dollar-quoted string, or else the `$` of a parameter.
    fn dollar(&mut self) -> Token<'a> {
        let is_tag_byte = |&&byte: &&u8| byte != b'$' && is_word_byte(byte);
        let tag_length = self.rest.iter().skip(1).take_while(is_tag_byte).count();
        let is_parameter = self.rest.get(1).is_some_and(u8::is_ascii_digit);
        if is_parameter || self.rest.get(tag_length + 1) != Some(&b'$') {
            self.take(1);
            return Token::Symbol(b'$');
        }
        let delimiter = self.take(tag_length + 2);
        Token::Text(self.take_through(delimiter))
    }

    /// Moves past the next `delimiter`, and returns what came before it.
    fn take_through(&mut self, delimiter: &[u8]) -> &'a [u8] {
        let mut windows = self.rest.windows(delimiter.len());
        let found =
            windows.position(|window| window.first() == delimiter.first() && window == delimiter);
        let content = self.take(found.unwrap_or(self.rest.len()));
        self.take(delimiter.len());
        content
    }

    fn take_while(&mut self, belongs: impl Fn(u8) -> bool) -> &'a [u8] {
        self.take(self.rest.iter().take_while(|&&byte| belongs(byte)).count())
    }

    /// Takes `length` bytes, or as many as are left.
    fn take(&mut self, length: usize) -> &'a [u8] {
        let (taken, rest) = self.rest.split_at(length.min(self.rest.len()));
        self.rest = rest;
        taken
    }
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}
