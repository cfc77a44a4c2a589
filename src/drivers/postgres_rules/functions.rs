//! Finding out whether a statement calls a function that may write, or change the session.
//!
//! One may write if it is volatile and not built in. Unless it is written in C, it may also change
//! the session. The catalog is asked once for each list of names, whichever schemas they are in.

use crate::driver::{Effect, Operation, SqlDriver, Writes};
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
                         AND pg_catalog.has_table_privilege('pg_catalog.pg_language', 'SELECT')))::int::bigint * 2";
const UNDEFINED_FUNCTION: &str = "42883";

/// The worst that any of a list of functions may do.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Reads,
    Writes,
    ChangesSession,
}

/// One driver's verdicts, by [`Reading::calls`].
#[derive(Default)]
pub(in crate::drivers) struct Functions(scc::HashMap<u64, (Verdict, Instant)>);

impl Functions {
    /// A function that is missing now is about to be created.
    pub(in crate::drivers) fn note_error(&self, sqlstate: Option<&str>) {
        if sqlstate == Some(UNDEFINED_FUNCTION) {
            self.0.clear_sync();
        }
    }

    fn recall(&self, calls: u64) -> Option<Verdict> {
        let fresh = |_: &u64, &(verdict, at): &(Verdict, Instant)| {
            (at.elapsed() < TRUSTED_FOR).then_some(verdict)
        };
        self.0.read_sync(&calls, fresh)?
    }

    fn keep(&self, calls: u64, verdict: Verdict) {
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
    let functions = operation.driver().functions();
    functions.filter(|_| reading.changes_functions).inspect(|it| it.0.clear_sync());
    if reading.calls == 0 {
        return Ok(());
    }
    let may_write = reading.access.max(Writes::Perhaps);
    // Any greater effect says already that it changes the session.
    let Some(functions) = functions.filter(|_| reading.effect <= Effect::Local) else {
        operation.mark_writes(may_write);
        return Ok(());
    };
    // A replica may not have a new function yet, so its verdict must not stand for the primary's.
    let key = reading.calls ^ u64::from(operation.may_use_replica());
    // A batch may define the function that it calls. Or it may lock a table or choose an isolation
    // level, which must come before a transaction's first query.
    let cannot_ask = reading.is_batch && reading.effect == Effect::Local;
    let verdict = match functions.recall(key) {
        Some(verdict) => verdict,
        None if cannot_ask => Verdict::ChangesSession,
        None => Box::pin(look_up(operation, sql, key)).await?,
    };
    if verdict != Verdict::Reads {
        operation.mark_writes(may_write);
    }
    if verdict == Verdict::ChangesSession {
        operation.mark_hidden_state();
    }
    Ok(())
}

/// Whether a read has died with its server, and goes to another.
pub(in crate::drivers) fn runs_again<D: CallsFunctions>(
    operation: &mut Operation<D>,
    error: &Error,
) -> bool {
    // A replica's own driver has seen the error, but the verdicts are the primary's.
    operation.driver().functions().inspect(|it| it.note_error(error.sqlstate()));
    operation.run_again(error)
}

async fn look_up<D: CallsFunctions>(
    operation: &mut Operation<D>,
    sql: &str,
    calls: u64,
) -> Result<Verdict, Error> {
    let names = Vec::from_iter(called_functions(sql).iter().map(|name| literal(name))).join(", ");
    let query = format!(
        "SELECT coalesce(pg_catalog.max(CASE WHEN l.lanname IN ('c', 'internal') THEN 1 ELSE 2 END), 0)::bigint \
         FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = p.prolang \
         WHERE p.proname = ANY (ARRAY[{names}]::pg_catalog.name[]) AND p.provolatile = 'v' \
         AND p.oid >= {FIRST_USER_OID}"
    );
    // Asked apart, since a query that the role may not run would fail its transaction.
    let of_catalog =
        match operation.driver().functions().and_then(|it| it.recall(CATALOG_IS_HIDDEN)) {
            Some(verdict) => verdict,
            None => ask(operation, CATALOG_IS_HIDDEN, IS_HIDDEN).await?,
        };
    if of_catalog == Verdict::Reads { ask(operation, calls, &query).await } else { Ok(of_catalog) }
}

/// Runs a query that selects the number of a verdict. The answer is kept under `key`.
async fn ask<D: CallsFunctions>(
    operation: &mut Operation<D>,
    key: u64,
    query: &str,
) -> Result<Verdict, Error> {
    loop {
        let query = query.to_owned();
        let step =
            operation.send(|raw| Box::pin(async move { D::query_integer(raw, &query).await }));
        let verdict = match step.await {
            Err(error) if D::was_not_run(&error) || operation.run_again(&error) => continue,
            // The statement may work all the same, and else has its own error.
            Err(error) if error.kind() == ErrorKind::Statement && !operation.in_transaction() => {
                return Ok(Verdict::ChangesSession);
            }
            Ok(Some(0)) => Verdict::Reads,
            Ok(Some(1)) => Verdict::Writes,
            other => other.map(|_| Verdict::ChangesSession)?,
        };
        operation.driver().functions().inspect(|it| it.keep(key, verdict));
        return Ok(verdict);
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
