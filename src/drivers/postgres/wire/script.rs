//! The messages that the wire sends of its own accord.

use crate::drivers::declared::Change;
use crate::drivers::postgres_rules::FIND_PREPARED;
use bytes::BytesMut;
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;
use std::io;

/// Selects a setting's value, and then changes it.
const SET: &str =
    "SELECT pg_catalog.current_setting($1, true), pg_catalog.set_config($1, $2, $3) IS NULL";
const SET_NAME: &str = "scopepool session";

/// One connection's reset, as statements that the server has prepared.
#[derive(Default)]
pub(super) struct Script {
    /// The reset in a transaction of its own. Otherwise it would share the next statement's, and
    /// be undone if that failed.
    pub(super) reset: BytesMut,
    pub(super) statements: usize,
    /// The first of them alone.
    pub(super) begin: BytesMut,
    /// The first and the last, which commit what has run before them.
    pub(super) commit: BytesMut,
    /// A whole request, which has a row for each statement that an owner has prepared with SQL.
    pub(super) audit: BytesMut,
}

impl Script {
    /// Writes two requests to `rehearsal`. They prepare the reset, try it, and roll it back.
    pub(super) fn new<'a>(
        reset: impl Iterator<Item = &'a str>,
        rehearsal: &mut BytesMut,
    ) -> io::Result<Self> {
        let mut script = Self::default();
        execute(&script.add("BEGIN", rehearsal)?, rehearsal)?;
        script.begin = script.reset.clone();
        for sql in reset {
            execute(&script.add(sql, rehearsal)?, rehearsal)?;
        }
        script.commit = script.begin.clone();
        execute(&script.add("END", rehearsal)?, &mut script.commit)?;
        prepare(SET_NAME, SET, rehearsal)?;
        let name = "scopepool audit";
        prepare(name, FIND_PREPARED, rehearsal)?;
        execute(name, &mut script.audit)?;
        frontend::sync(&mut script.audit);
        frontend::sync(rehearsal);
        frontend::query("ROLLBACK", rehearsal)?;
        Ok(script)
    }

    /// Returns the statement's name, which tells a reader of the server's log what it is.
    fn add(&mut self, sql: &str, rehearsal: &mut BytesMut) -> io::Result<String> {
        let name = format!("scopepool {} {sql:.9}", self.statements);
        prepare(&name, sql, rehearsal)?;
        execute(&name, &mut self.reset)?;
        self.statements += 1;
        Ok(name)
    }
}

/// Runs a step's statements with no name, so that they need no session behind a pooler.
pub(super) fn run_once(sql: &str, out: &mut BytesMut) -> io::Result<()> {
    sql.split("; ").try_for_each(|sql| {
        frontend::parse("", sql, [], out)?;
        execute("", out)
    })
}

/// Changes settings, with one statement for each. `is_prepared` says that the script may be used.
pub(super) fn set(changes: &[Change], is_prepared: bool, out: &mut BytesMut) -> io::Result<()> {
    let statement = if is_prepared { SET_NAME } else { "" };
    if !is_prepared {
        frontend::parse(statement, SET, [], out)?;
    }
    changes.iter().try_for_each(|Change { name, value, is_local }| {
        let values =
            [Some(name.as_str()), value.as_deref(), Some(if *is_local { "t" } else { "f" })];
        execute_with(statement, values, out)
    })
}

/// Commits an implicit transaction that a simple query has left open, and does nothing to any other.
/// Without the Parse, PostgreSQL 18 would think that the Sync had nothing to finish.
pub(super) fn end_implicit(out: &mut BytesMut) -> io::Result<()> {
    frontend::parse("", "", [], out)?;
    frontend::sync(out);
    Ok(())
}

fn prepare(name: &str, sql: &str, out: &mut BytesMut) -> io::Result<()> {
    // A proxy may hand on a backend that has had another of our connections.
    frontend::close(b'S', name, out)?;
    frontend::parse(name, sql, [], out)
}

fn execute(name: &str, out: &mut BytesMut) -> io::Result<()> {
    execute_with(name, [], out)
}

fn execute_with<const N: usize>(
    name: &str,
    values: [Option<&str>; N],
    out: &mut BytesMut,
) -> io::Result<()> {
    let write = |value: Option<&str>, out: &mut BytesMut| {
        out.extend_from_slice(value.unwrap_or_default().as_bytes());
        Ok(if value.is_some() { IsNull::No } else { IsNull::Yes })
    };
    frontend::bind("", name, [], values, write, [], out)
        .map_err(|_| io::Error::other("a statement cannot be encoded"))?;
    frontend::execute("", 0, out)
}
