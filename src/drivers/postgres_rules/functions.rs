//! Finding out whether a statement calls a function that may change the session.
//!
//! One may if it is volatile, not built in, and not written in C. The catalog is asked once for
//! each list of names, whichever schemas they are in.

use crate::driver::{Effect, Operation, SqlDriver};
use crate::drivers::sql::{Reading, called_functions};
use crate::{Error, ErrorKind};
use std::fmt::Write;
use std::time::{Duration, Instant};

/// Another client may have redefined a function.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
const MOST_VERDICTS: usize = 4096;
/// What the server is installed with has a lower one.
const FIRST_USER_OID: u32 = 16384;
/// No list of names has this key.
const CATALOG_IS_HIDDEN: u64 = 0;
const IS_HIDDEN: &str = "SELECT (NOT (pg_catalog.has_table_privilege('pg_catalog.pg_proc', 'SELECT') \
                         AND pg_catalog.has_table_privilege('pg_catalog.pg_language', 'SELECT')))::int::bigint";
const UNDEFINED_FUNCTION: &str = "42883";

/// One driver's verdicts, by [`Reading::calls`].
#[derive(Default)]
pub(in crate::drivers) struct Functions(scc::HashMap<u64, (bool, Instant)>);

impl Functions {
    /// A function that is missing now is about to be created.
    pub(in crate::drivers) fn note_error(&self, sqlstate: Option<&str>) {
        if sqlstate == Some(UNDEFINED_FUNCTION) {
            self.0.clear_sync();
        }
    }

    fn recall(&self, calls: u64) -> Option<bool> {
        let fresh = |_: &u64, &(verdict, at): &(bool, Instant)| {
            (at.elapsed() < TRUSTED_FOR).then_some(verdict)
        };
        self.0.read_sync(&calls, fresh)?
    }

    fn keep(&self, calls: u64, verdict: bool) {
        if self.0.len() >= MOST_VERDICTS {
            self.0.clear_sync();
        }
        self.0.upsert_sync(calls, (verdict, Instant::now()));
    }
}

pub(in crate::drivers) trait CallsFunctions: SqlDriver {
    /// `None` behind a transaction pooler, where there is no session to lose.
    fn functions(&self) -> Option<&Functions>;

    /// Whether the reset in front of a call failed, so that it should go to another connection.
    fn was_not_run(_: &Error) -> bool {
        false
    }
}

/// Tells the pool, before a statement's first step, if it calls such a function.
pub(in crate::drivers) async fn check_calls<D: CallsFunctions>(
    operation: &mut Operation<D>,
    sql: &str,
    reading: Reading,
) -> Result<(), Error> {
    let Some(functions) = operation.driver().functions() else { return Ok(()) };
    if reading.changes_functions {
        functions.0.clear_sync();
    }
    // Any greater effect says as much already.
    if reading.calls == 0 || reading.effect > Effect::Local {
        return Ok(());
    }
    // A batch may define the function that it calls. Or it may lock a table or choose an isolation
    // level, which must come before a transaction's first query.
    let cannot_ask = reading.is_batch && reading.effect == Effect::Local;
    let may_change = match functions.recall(reading.calls) {
        Some(verdict) => verdict,
        None => cannot_ask || Box::pin(look_up(operation, sql, reading.calls)).await?,
    };
    if may_change {
        operation.mark_hidden_state();
    }
    Ok(())
}

async fn look_up<D: CallsFunctions>(
    operation: &mut Operation<D>,
    sql: &str,
    calls: u64,
) -> Result<bool, Error> {
    let names = Vec::from_iter(called_functions(sql).iter().map(|name| literal(name))).join(", ");
    let query = format!(
        "SELECT pg_catalog.count(*) FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = p.prolang \
         WHERE p.proname = ANY (ARRAY[{names}]::pg_catalog.name[]) AND p.provolatile = 'v' \
         AND p.oid >= {FIRST_USER_OID} AND l.lanname NOT IN ('c', 'internal')"
    );
    // Asked apart, since a query that the role may not run would fail its transaction.
    let is_hidden = match operation.driver().functions().and_then(|it| it.recall(CATALOG_IS_HIDDEN))
    {
        Some(is_hidden) => is_hidden,
        None => ask(operation, CATALOG_IS_HIDDEN, IS_HIDDEN).await?,
    };
    Ok(is_hidden || ask(operation, calls, &query).await?)
}

/// Whether a query selects more than zero. The answer is kept under `key`.
async fn ask<D: CallsFunctions>(
    operation: &mut Operation<D>,
    key: u64,
    query: &str,
) -> Result<bool, Error> {
    loop {
        let query = query.to_owned();
        let step =
            operation.send(|raw| Box::pin(async move { D::query_integer(raw, &query).await }));
        let count = match step.await {
            Err(error) if D::was_not_run(&error) => continue,
            // The statement may work all the same, and else has its own error.
            Err(error) if error.kind() == ErrorKind::Statement && !operation.in_transaction() => {
                return Ok(true);
            }
            count => count?,
        };
        operation.driver().functions().inspect(|it| it.keep(key, count != Some(0)));
        return Ok(count != Some(0));
    }
}

/// A string that means the same under any settings. It has no quote or backslash of the text's.
pub(in crate::drivers) fn literal(text: &str) -> String {
    let mut literal = text.chars().fold("E'".to_owned(), |mut literal, c| {
        match c {
            '\'' | '\\' | '\0' => _ = write!(literal, "\\x{:02x}", u32::from(c)),
            _ => literal.push(c),
        }
        literal
    });
    literal.push('\'');
    literal
}
