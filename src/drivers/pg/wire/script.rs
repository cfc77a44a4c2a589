//! The messages that the wire sends of its own accord.

use crate::drivers::declared::Change;
use crate::drivers::pg::rules::{ISOLATE, literal};
use bytes::BytesMut;
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;
use std::io;

/// Settings whose value is a list of names. SET would take the whole of one for a single name.
const NAME_LISTS: &[&str] = &["search_path", "temp_tablespaces"];

/// A statement that fronts have often, so it is prepared at the login.
#[derive(Clone, Copy)]
pub(super) enum Own {
    Begin,
    End,
    Isolate,
    DiscardPlans,
    /// Fails if the user has an IMMUTABLE function that is not compiled.
    NothingToFold,
    /// Selects a setting's value, changes it, and selects it again.
    Set,
    /// Fails unless a setting has this value.
    Guard,
    /// Lets warnings through. Only a warning says that a commit has not waited for its standby.
    Warn,
}

impl Own {
    const ALL: [Self; 8] = [
        Self::Begin,
        Self::End,
        Self::Isolate,
        Self::DiscardPlans,
        Self::NothingToFold,
        Self::Set,
        Self::Guard,
        Self::Warn,
    ];

    /// Its name, which tells a reader of the server's log what it is, and its text.
    fn definition(self) -> (&'static str, &'static str) {
        match self {
            Self::Begin => ("scopepool begin", "BEGIN"),
            Self::End => ("scopepool end", "END"),
            Self::Isolate => ("scopepool isolation", ISOLATE),
            Self::DiscardPlans => ("scopepool plans", "DISCARD PLANS"),
            Self::NothingToFold => (
                "scopepool functions",
                "SELECT 1 / (oid = 0)::int FROM pg_catalog.pg_proc \
                 WHERE oid >= 16384 AND provolatile = 'i' AND prolang NOT IN (12, 13)",
            ),
            Self::Set => (
                "scopepool session",
                "SELECT pg_catalog.current_setting($1, true), pg_catalog.set_config($1, $2, $3)",
            ),
            Self::Guard => (
                "scopepool guard",
                "SELECT 1 / (pg_catalog.current_setting($1, true) IS NOT DISTINCT FROM $2)::int",
            ),
            Self::Warn => (
                "scopepool warnings",
                "SELECT CASE WHEN pg_catalog.current_setting('client_min_messages') = 'error' \
                 THEN pg_catalog.set_config('client_min_messages', 'warning', $1) END",
            ),
        }
    }
}

/// One connection's reset, as statements that the server has prepared.
#[derive(Default)]
pub(super) struct Script {
    /// The reset in a transaction of its own. Otherwise it would share the next statement's, and
    /// be undone if that failed.
    pub(super) reset: BytesMut,
    pub(super) statements: usize,
}

impl Script {
    /// Writes two requests to `rehearsal`. They prepare the reset, try it, and roll it back.
    pub(super) fn new<'a>(
        reset: impl Iterator<Item = &'a str>,
        rehearsal: &mut BytesMut,
    ) -> io::Result<Self> {
        let mut script = Self::default();
        for own in [Own::Begin, Own::Isolate] {
            run(own, false, [], rehearsal)?;
            script.add(own.definition().0)?;
        }
        for (name, sql) in Own::ALL.map(Own::definition) {
            prepare(name, sql, rehearsal)?;
        }
        for sql in reset {
            let name = format!("scopepool {} {sql:.9}", script.statements);
            prepare(&name, sql, rehearsal)?;
            execute(&name, [], rehearsal)?;
            script.add(&name)?;
        }
        script.add(Own::End.definition().0)?;
        frontend::sync(rehearsal);
        frontend::query("ROLLBACK", rehearsal)?;
        Ok(script)
    }

    fn add(&mut self, name: &str) -> io::Result<()> {
        self.statements += 1;
        execute(name, [], &mut self.reset)
    }
}

/// Runs one of the wire's own statements, by its name if it `is_prepared`.
pub(super) fn run<const N: usize>(
    own: Own,
    is_prepared: bool,
    values: [&str; N],
    out: &mut BytesMut,
) -> io::Result<()> {
    let (name, sql) = own.definition();
    if !is_prepared {
        frontend::parse("", sql, [], out)?;
    }
    execute(if is_prepared { name } else { "" }, values, out)
}

/// Runs a step's statements.
pub(super) fn run_once(sql: &str, out: &mut BytesMut) -> io::Result<()> {
    sql.split("; ").try_for_each(|sql| run_one(sql, out))
}

/// Runs a statement with no name, so that it needs no session behind a pooler.
pub(super) fn run_one(sql: &str, out: &mut BytesMut) -> io::Result<()> {
    frontend::parse("", sql, [], out)?;
    execute("", [], out)
}

/// A whole request that ends the wire's own transaction. It rolls back one that has failed.
pub(super) fn commit(out: &mut BytesMut) -> io::Result<()> {
    run(Own::End, false, [], out)?;
    frontend::sync(out);
    Ok(())
}

/// Writes a message in the server's place.
pub(crate) fn reply(tag: u8, body: &[u8], out: &mut Vec<u8>) {
    out.push(tag);
    out.extend(((size_of::<u32>() + body.len()) as u32).to_be_bytes());
    out.extend(body);
}

/// The body of an ErrorResponse.
pub(super) fn error(sqlstate: &str, words: &str) -> String {
    format!("SERROR\0VERROR\0C{sqlstate}\0M{words}\0\0")
}

pub(super) fn setting_name(name: &str) -> String {
    Vec::from_iter(name.split('.').map(|part| format!("\"{}\"", part.replace('"', "\"\""))))
        .join(".")
}

/// The SET that does what `set_config` would.
pub(super) fn set_command(Change { name, value, is_local }: &Change) -> String {
    let value = match value {
        None => "DEFAULT".to_owned(),
        Some(list) if NAME_LISTS.contains(&name.as_str()) => {
            Vec::from_iter(names_in(list).iter().map(|name| literal(name))).join(", ")
        }
        Some(value) => literal(value),
    };
    format!("SET {}{} TO {value}", if *is_local { "LOCAL " } else { "" }, setting_name(name))
}

/// Splits a list of names as the server does.
fn names_in(list: &str) -> Vec<String> {
    let (mut names, mut name, mut is_quoted, mut previous) =
        (Vec::new(), String::new(), false, ' ');
    for c in list.chars() {
        match c {
            '"' if !is_quoted && previous == '"' => name.push(c),
            '"' => {}
            _ if is_quoted => name.push(c),
            ',' => names.push(std::mem::take(&mut name)),
            _ if c.is_ascii_whitespace() => {}
            _ => name.push(c.to_ascii_lowercase()),
        }
        is_quoted ^= c == '"';
        previous = c;
    }
    names.push(name);
    names
}

fn prepare(name: &str, sql: &str, out: &mut BytesMut) -> io::Result<()> {
    // A proxy may hand on a backend that has had another of our connections.
    frontend::close(b'S', name, out)?;
    frontend::parse(name, sql, [], out)
}

fn execute<const N: usize>(name: &str, values: [&str; N], out: &mut BytesMut) -> io::Result<()> {
    let write = |value: &str, out: &mut BytesMut| {
        out.extend_from_slice(value.as_bytes());
        Ok(IsNull::No)
    };
    frontend::bind("", name, [], values, write, [], out)
        .map_err(|_| io::Error::other("a statement cannot be encoded"))?;
    frontend::execute("", 0, out)
}
