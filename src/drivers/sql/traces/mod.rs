//! What a PostgreSQL text, or a function's body, does to its session besides giving a result.

mod held;

use super::Rules;
use super::lexer::{Lexer, Token};
use super::locks::{PG_LOCKS, PG_UNLOCKS};
use super::postgres::{PARSE_SETTINGS, Postgres};
use held::{Held, Kind};
use std::borrow::Cow;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub(crate) struct Traits: u16 {
        /// It may change a setting that its text does not name, if only for its transaction.
        const SETS = 1;
        /// It may change what names and literals mean, by such a setting or a temporary object.
        const RENAMES = 1 << 1;
        /// It may leave something in the session that outlasts its transaction.
        const STATE = 1 << 2;
        /// Its text shows that it does.
        const KEEPS = 1 << 3;
        /// No reset removes that, as with a seed or a library.
        const LINGERS = 1 << 4;
        /// It changes the schema.
        const DEFINES = 1 << 5;
        /// Its plan may hold a result as a constant, though that result can change.
        const FOLDS = 1 << 6;
        /// It calls a volatile function of the user's by name.
        const WRITES = 1 << 7;
        /// It makes a statement with PREPARE.
        const PREPARES = 1 << 8;
        /// It is a COPY FROM STDIN.
        const COPIES_IN = 1 << 9;
        /// It runs a string as code.
        const EVALUATES = 1 << 10;
        /// It has a string that, as code, would change the schema.
        const QUOTES_DDL = 1 << 11;
        /// It takes an advisory lock, of which each server has its own.
        const LOCKS = 1 << 12;
        /// It reads the value that a sequence last gave to the session.
        const READS_SEQUENCE = 1 << 13;
        /// It is a COPY TO STDOUT.
        const COPIES_OUT = 1 << 14;
        /// All that code which cannot be read is taken to do.
        const UNREAD = Self::SETS.bits() | Self::STATE.bits();
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Traces {
    pub(crate) traits: Traits,
    pub(crate) settings: Vec<Setting>,
}

/// A change to a setting that the text names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setting {
    /// In lower case. `all` stands for every setting but the role.
    pub(crate) name: String,
    pub(crate) is_local: bool,
    pub(crate) value: Value,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value {
    Default,
    /// The same text always sets the same.
    Literal,
    Computed,
}

/// The verbs of statements that can call a function.
#[rustfmt::skip]
const RUNS_CODE: &[&str] = &[
    "select", "insert", "update", "delete", "merge", "with", "values", "table", "copy", "truncate",
    "call", "do", "execute", "explain", "declare", "refresh",
];
/// The verbs that a transaction may run before it takes its snapshot.
#[cfg(feature = "postgres")]
#[rustfmt::skip]
const TAKES_NO_SNAPSHOT: &[&str] = &[
    "set", "reset", "show", "lock", "savepoint", "release", "rollback", "begin", "start", "listen",
    "notify", "unlisten", "checkpoint",
];
/// Reserved words that a parenthesis may follow. Unquoted, they name no function.
const NO_FUNCTIONS: &[&str] = &["cast", "in", "any", "all", "array", "and", "or", "not"];
const TAKE_FROM: &[&str] = &["extract", "substring", "trim", "overlay"];
const DEFINING: &[&str] = &["create", "alter", "drop", "import", "grant", "revoke", "reassign"];
const TEMPORARY: &[&str] = &["temp", "temporary", "global", "local"];
/// A function makes and drops these in its ordinary work, and the server replans for them itself.
const ROUTINE_OBJECTS: &[&str] = &["table", "unlogged", "index", "unique", "sequence"];
#[rustfmt::skip]
const BRIEF_LOCKS: &[&str] = &[
    "pg_advisory_xact_lock", "pg_advisory_xact_lock_shared", "pg_try_advisory_xact_lock",
    "pg_try_advisory_xact_lock_shared",
];
const LINGERING: &[&str] = &["setseed", "dblink_connect", "dblink_connect_u"];
const SEQUENCE_READERS: &[&str] = &["lastval", "currval"];
/// They run a query that they are given as a string.
#[rustfmt::skip]
const EVALUATORS: &[&str] = &[
    "query_to_xml", "query_to_xmlschema", "query_to_xml_and_xmlschema", "ts_stat", "ts_rewrite", "crosstab",
];
/// How deep code in strings is followed.
const DEEPEST: u8 = 4;

/// The server's own functions that leave something in the session or its transaction, or read it.
pub(crate) fn stateful_functions() -> impl Iterator<Item = &'static str> {
    [PG_LOCKS, BRIEF_LOCKS, LINGERING, SEQUENCE_READERS, EVALUATORS, &["set_config"]]
        .into_iter()
        .flatten()
        .copied()
}

/// Whether its first statement is one that can call a function.
pub(crate) fn runs_code(sql: &str) -> bool {
    first_word(sql).is_any(RUNS_CODE)
}

pub(crate) fn begins_transaction(sql: &str) -> bool {
    first_word(sql).is_any(&["begin", "start"])
}

/// Whether a query just before it, in its transaction, changes nothing for it.
#[cfg(feature = "postgres")]
pub(crate) fn takes_snapshot(sql: &str) -> bool {
    let verb = first_word(sql);
    verb != Token::Nothing && !verb.is_any(TAKES_NO_SNAPSHOT)
}

fn first_word(sql: &str) -> Token<'_> {
    let mut tokens = tokens(Lexer::new(sql, Postgres::SYNTAX));
    tokens.find(|token| !matches!(token, Token::Symbol(_))).unwrap_or_default()
}

fn tokens<'a>(mut lexer: Lexer<'a>) -> impl Iterator<Item = Token<'a>> {
    std::iter::from_fn(move || Some(lexer.next_token()).filter(|token| *token != Token::Nothing))
}

/// Gets each name that the code uses, as the catalog has it, and whether a parenthesis follows.
pub(crate) type Visit<'v> = &'v mut dyn FnMut(&str, bool);

/// Reads statements as a client sends them.
pub(crate) fn trace(sql: &str, visit: Visit<'_>) -> Traces {
    let mut scan = Scan { traces: Traces::default(), held: Held::default(), visit };
    scan.read(sql, 0);
    scan.finish()
}

/// Reads a body in SQL or PL/pgSQL. The settings that it changes are not named in its caller's text.
pub(crate) fn trace_body(source: &str, visit: Visit<'_>) -> Traits {
    let mut scan = Scan { traces: Traces::default(), held: Held::default(), visit };
    scan.read(source, 1);
    let Traces { mut traits, settings } = scan.finish();
    for setting in settings {
        traits |= Traits::SETS;
        if gives_meaning(&setting.name) {
            traits |= Traits::RENAMES;
        }
    }
    traits
}

/// Whether a setting decides what a statement's names and literals mean.
pub(crate) fn gives_meaning(name: &str) -> bool {
    PARSE_SETTINGS.contains(&name)
}

struct Scan<'v> {
    traces: Traces,
    held: Held,
    visit: Visit<'v>,
}

impl Scan<'_> {
    fn finish(mut self) -> Traces {
        if !self.held.is_empty() {
            self.traces.traits |= Traits::KEEPS;
        }
        self.traces
    }

    /// `depth` is zero for a client's statements, and more inside a body.
    fn read(&mut self, code: &str, depth: u8) {
        let is_body = depth > 0;
        let mut lexer = Lexer::new(code, Postgres::SYNTAX);
        let [mut verb, mut object, mut earlier, mut previous] = [Token::Nothing; 4];
        // For each open parenthesis, whether a FROM in it only parts arguments.
        let mut parts_arguments = Vec::new();
        let (mut is_running, mut awaits_code) = (false, false);
        loop {
            let (_, token, source) = lexer.next_with_source();
            let is_syntax = match previous.is("from") {
                true => earlier.is("distinct") || parts_arguments.last() == Some(&true),
                false => previous.is_any(NO_FUNCTIONS) && earlier != Token::Symbol(b'.'),
            };
            if is_running
                && !is_syntax
                && let Some(name) = identifier(previous)
            {
                (self.visit)(&name, token == Token::Symbol(b'('));
            }
            match token {
                Token::Symbol(b'(') => parts_arguments.push(previous.is_any(TAKE_FROM)),
                Token::Symbol(b')') => _ = parts_arguments.pop(),
                _ => {}
            }
            let is_first = matches!(previous, Token::Nothing | Token::Symbol(b';'))
                || (is_body && previous.is_any(&["begin", "then", "else", "loop", "atomic"]));
            if is_first {
                verb = token;
                object = object_of(lexer.clone());
                is_running = is_body || token == Token::Symbol(b'(') || token.is_any(RUNS_CODE);
                awaits_code = token.is("do");
                self.statement(token, lexer.clone(), is_body);
            }
            let makes_table = || object.is_any(TEMPORARY) || object.is_any(ROUTINE_OBJECTS);
            match token {
                Token::Nothing => return,
                Token::Word(_) if token.is("as") && verb.is("create") => {
                    is_running |= makes_table() || object.is("materialized");
                }
                Token::Word(_) if token.is("execute") && is_body => {
                    awaits_code = true;
                    self.dynamic(lexer.clone());
                }
                Token::Word(_) if token.is("stdin") && verb.is("copy") => {
                    self.traces.traits |= Traits::COPIES_IN;
                }
                Token::Word(_) if token.is("stdout") && verb.is("copy") => {
                    self.traces.traits |= Traits::COPIES_OUT;
                }
                Token::Word(_) if token.is("set") && previous.spells(&["pg_settings"]) => {
                    self.traces.traits |= Traits::UNREAD | Traits::RENAMES | Traits::KEEPS;
                }
                Token::Word(_)
                    if token.is("into")
                        && !is_body
                        && verb.is_any(&["select", "with"])
                        && !previous.is_any(&["insert", "merge"]) =>
                {
                    let next = lexer.clone().next_token();
                    match next.is_any(TEMPORARY) || next.is("pg_temp") {
                        true => self.hold(Kind::Temporary, lexer.clone()),
                        false => self.traces.traits |= Traits::DEFINES,
                    }
                }
                Token::Word(_) | Token::Name(_)
                    if token.spells(&["pg_temp"])
                        && verb.is("create")
                        && (previous == object || previous.is_any(&["exists", "table"])) =>
                {
                    self.hold(Kind::Temporary, lexer.clone());
                }
                Token::Text(text) if std::mem::take(&mut awaits_code) && depth < DEEPEST => {
                    let text = String::from_utf8_lossy(text);
                    let is_dollar_quoted = source.starts_with(b"$");
                    let text = if is_dollar_quoted { text } else { text.replace("''", "'").into() };
                    self.read(&text, depth + 1);
                }
                Token::Text(text) if is_running => {
                    let start = String::from_utf8_lossy(&text[..text.len().min(64)]);
                    let mut words = Lexer::new(&start, Postgres::SYNTAX);
                    if defines_in_body(words.next_token(), words.next_token()) {
                        self.traces.traits |= Traits::QUOTES_DDL;
                    }
                }
                Token::Symbol(b'(') if is_running && previous.spells(EVALUATORS) => {
                    awaits_code = true;
                    self.traces.traits |= Traits::UNREAD | Traits::EVALUATES;
                }
                Token::Symbol(b'(') if is_running => self.call(previous, lexer.clone()),
                _ => {}
            }
            earlier = previous;
            previous = token;
        }
    }

    /// What it holds is named next in `rest`.
    fn hold(&mut self, kind: Kind, rest: Lexer<'_>) {
        self.traces.traits |= Traits::STATE;
        if matches!(kind, Kind::Temporary) {
            self.traces.traits |= Traits::RENAMES;
        }
        self.held.take(kind, rest);
    }

    /// Judges a statement by how it begins.
    fn statement(&mut self, verb: Token<'_>, rest: Lexer<'_>, is_body: bool) {
        let object = object_of(rest.clone());
        self.held.follow(verb, rest.clone());
        if !matches!(verb, Token::Word(_)) || matches!(object, Token::Symbol(b':' | b'=' | b'.')) {
            return;
        }
        let says = |first: &str, second: &str| {
            let mut earlier = Token::Nothing;
            let mut words = tokens(rest.clone()).take_while(|it| *it != Token::Symbol(b';'));
            words.any(|word| std::mem::replace(&mut earlier, word).is(first) && word.is(second))
        };
        if verb.is("set") {
            self.set(rest, Value::Literal);
        } else if verb.is("reset") {
            self.set(rest, Value::Default);
        } else if verb.is("discard") && object.is("all") {
            self.change("all".into(), false, Value::Default);
            self.change("role".into(), false, Value::Default);
        } else if verb.is("create") && object.is_any(TEMPORARY) {
            self.traces.traits |= Traits::RENAMES;
            if !says("commit", "drop") {
                self.hold(Kind::Temporary, rest);
            }
        } else if verb.is("listen") {
            self.hold(Kind::Channel, rest);
        } else if verb.is("declare") && says("with", "hold") {
            self.hold(Kind::Cursor, rest);
        } else if verb.is("prepare") && !object.is("transaction") {
            self.traces.traits |= if is_body { Traits::LINGERS } else { Traits::PREPARES };
            self.hold(Kind::Statement, rest);
        } else if verb.is("load") && matches!(object, Token::Text(_)) {
            self.traces.traits |= Traits::STATE | Traits::LINGERS;
        } else if defines_in_body(verb, object) || (!is_body && verb.is_any(DEFINING)) {
            self.traces.traits |= Traits::DEFINES;
        }
    }

    /// Reads what follows SET or RESET.
    fn set(&mut self, rest: Lexer<'_>, value: Value) {
        let words = Vec::from_iter(tokens(rest).take(16));
        let word = |index: usize| words.get(index).copied().unwrap_or_default();
        let is_name = matches!(word(1), Token::Symbol(b'.' | b'=')) || word(1).is("to");
        let has_scope = word(0).is_any(&["local", "session"]) && !is_name;
        let (is_local, words) = (has_scope && word(0).is("local"), &words[has_scope.into()..]);
        let parts = words.chunks(2).scan(true, |goes_on, pair| {
            let part = identifier(pair[0]).filter(|_| *goes_on)?;
            *goes_on = pair.get(1) == Some(&Token::Symbol(b'.'));
            Some(part.to_ascii_lowercase())
        });
        let name = Vec::from_iter(parts).join(".");
        let names: &[&str] = match name.as_str() {
            "transaction" | "constraints" => &[],
            "" => return self.change_unnamed(is_local),
            "time" => &["timezone"],
            "schema" => &["search_path"],
            "names" => &["client_encoding"],
            "xml" => &["xmloption"],
            "session" | "authorization" => &["role"],
            "characteristics" => &[
                "default_transaction_isolation",
                "default_transaction_read_only",
                "default_transaction_deferrable",
            ],
            name => &[name],
        };
        for name in names {
            self.change((*name).into(), is_local, value);
        }
    }

    fn change(&mut self, name: String, is_local: bool, value: Value) {
        // These three last for a transaction, however they are set.
        if matches!(
            name.strip_prefix("transaction_"),
            Some("isolation" | "read_only" | "deferrable")
        ) {
            return;
        } else if name == "seed" {
            self.traces.traits |= Traits::STATE | Traits::LINGERS;
        }
        if !is_local {
            let is_kept = value != Value::Default;
            self.traces.traits |=
                if is_kept { Traits::STATE | Traits::KEEPS } else { Traits::STATE };
        }
        let name = if name == "session_authorization" { "role".into() } else { name };
        self.traces.settings.push(Setting { name, is_local, value });
    }

    fn change_unnamed(&mut self, is_local: bool) {
        self.traces.traits |= Traits::SETS | Traits::RENAMES;
        if !is_local {
            self.traces.traits |= Traits::STATE | Traits::KEEPS;
        }
    }

    /// Judges a call, whose arguments are next in `rest`.
    fn call(&mut self, name: Token<'_>, rest: Lexer<'_>) {
        if name.spells(PG_LOCKS) {
            self.traces.traits |= Traits::LOCKS;
            self.hold(Kind::Lock, rest);
        } else if name.spells(BRIEF_LOCKS) {
            self.traces.traits |= Traits::LOCKS;
        } else if name.spells(PG_UNLOCKS) {
            self.held.unlock(name.spells(&["pg_advisory_unlock_all"]), rest);
        } else if name.spells(LINGERING) {
            self.traces.traits |= Traits::STATE | Traits::LINGERS;
        } else if name.spells(SEQUENCE_READERS) {
            self.traces.traits |= Traits::READS_SEQUENCE;
        } else if name.spells(&["set_limit"]) {
            self.change("pg_trgm.similarity_threshold".into(), false, Value::Computed);
        } else if name.spells(&["set_config"]) {
            let [setting, _, is_local] = literal_arguments(rest);
            let is_local = is_local.spells(&["true", "t", "on", "yes", "1"]);
            match setting {
                Token::Text(name) if !name.contains(&b'\\') => {
                    let name = String::from_utf8_lossy(name).to_ascii_lowercase();
                    self.change(name, is_local, Value::Computed);
                }
                _ => self.change_unnamed(is_local),
            }
        }
    }

    /// Judges an EXECUTE in a body. Only a write to a table is taken to be no more than it seems.
    fn dynamic(&mut self, rest: Lexer<'_>) {
        let mut start = tokens(rest).skip_while(|it| it.is("format") || *it == Token::Symbol(b'('));
        let is_write = matches!(start.next(), Some(Token::Text(code))
            if first_word(&String::from_utf8_lossy(code)).is_any(&["insert", "update", "delete"]));
        if !is_write {
            self.traces.traits |= Traits::UNREAD | Traits::EVALUATES;
        }
    }
}

/// The word after a verb, not counting OR REPLACE.
fn object_of(rest: Lexer<'_>) -> Token<'_> {
    tokens(rest).take(3).find(|it| !it.is_any(&["or", "replace"])).unwrap_or_default()
}

fn defines_in_body(verb: Token<'_>, object: Token<'_>) -> bool {
    let is_routine = object.is_any(ROUTINE_OBJECTS) || object.is_any(TEMPORARY);
    verb.is_any(DEFINING) && matches!(object, Token::Word(_)) && (verb.is("alter") || !is_routine)
}

/// A call's first three arguments. One that is more than a token, perhaps with a cast, is `Nothing`.
fn literal_arguments(rest: Lexer<'_>) -> [Token<'_>; 3] {
    // Further than this, nested calls would cost the square of their number.
    const MOST_TOKENS: usize = 4096;
    let (mut arguments, mut number) = ([Token::Nothing; 3], 0);
    let (mut depth, mut length, mut is_cast) = (0_usize, 0, false);
    for token in tokens(rest).take(MOST_TOKENS) {
        match token {
            Token::Symbol(b')') if depth == 0 => return arguments,
            Token::Symbol(b',') if depth == 0 => {
                number += 1;
                length = 0;
                is_cast = false;
                continue;
            }
            Token::Symbol(b'(' | b'[') => depth += 1,
            Token::Symbol(b')' | b']') => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_cast = token == Token::Symbol(b':') || (is_cast && matches!(token, Token::Word(_)));
        if let Some(argument) = arguments.get_mut(number).filter(|_| !is_cast) {
            *argument = if length == 0 { token } else { Token::Nothing };
            length += 1;
        }
    }
    [Token::Nothing; 3]
}

/// A name as the catalog has it.
fn identifier(token: Token<'_>) -> Option<Cow<'_, str>> {
    let text = String::from_utf8_lossy(token.content());
    match token {
        Token::Word(word) if word.iter().any(u8::is_ascii_uppercase) => {
            Some(text.to_ascii_lowercase().into())
        }
        Token::Name(name) if name.contains(&b'\\') => {
            Some(unescaped(&text).unwrap_or(text.into_owned()).into())
        }
        Token::Name(name) if name.contains(&b'"') => Some(text.replace("\"\"", "\"").into()),
        Token::Word(_) | Token::Name(_) => Some(text),
        _ => None,
    }
}

/// Reads the escapes of a `U&"name"`.
fn unescaped(name: &str) -> Option<String> {
    let mut parts = name.split('\\');
    let mut name = parts.next()?.to_owned();
    for part in parts {
        let (code, rest) = match part.strip_prefix('+') {
            Some(long) => long.split_at_checked(6)?,
            None => part.split_at_checked(4)?,
        };
        name.push(char::from_u32(u32::from_str_radix(code, 16).ok()?)?);
        name.push_str(rest);
    }
    Some(name)
}

#[cfg(test)]
mod tests;
