//! The messages that the wire sends of its own accord.

use crate::drivers::postgres_rules::FIND_PREPARED;
use bytes::BytesMut;
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;
use std::io;

/// One connection's reset, as statements that the server has prepared.
#[derive(Default)]
pub(super) struct Script {
    /// The reset in a transaction of its own. Otherwise it would share the next statement's, and
    /// be undone if that failed.
    pub(super) reset: BytesMut,
    pub(super) statements: usize,
    /// The first of them alone.
    pub(super) begin: BytesMut,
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
        script.add("END", rehearsal)?;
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

fn prepare(name: &str, sql: &str, out: &mut BytesMut) -> io::Result<()> {
    // A proxy may hand on a backend that has had another of our connections.
    frontend::close(b'S', name, out)?;
    frontend::parse(name, sql, [], out)
}

fn execute(name: &str, out: &mut BytesMut) -> io::Result<()> {
    frontend::bind("", name, [], [], |(), _| Ok(IsNull::Yes), [], out)
        .map_err(|_| io::Error::other("a statement's name cannot be encoded"))?;
    frontend::execute("", 0, out)
}
