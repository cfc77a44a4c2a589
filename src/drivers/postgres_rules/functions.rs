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
    // A batch may define the function that it calls.
    let known = functions.recall(reading.calls).or(reading.changes_functions.then_some(true));
    let may_change = match known {
        Some(verdict) => verdict,
        None => Box::pin(look_up(operation, sql, reading.calls)).await?,
    };
    if may_change {
        operation.may_leave_state();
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
         AND p.pronamespace <> 'pg_catalog'::pg_catalog.regnamespace AND l.lanname NOT IN ('c', 'internal')"
    );
    loop {
        let query = query.clone();
        let step =
            operation.send(|raw| Box::pin(async move { D::query_integer(raw, &query).await }));
        return match step.await {
            Ok(count) => {
                let verdict = count != Some(0);
                operation.driver().functions().inspect(|it| it.keep(calls, verdict));
                Ok(verdict)
            }
            Err(error) if D::was_not_run(&error) => continue,
            // The role may not read the catalog, and the statement may work all the same.
            Err(error) if error.kind() == ErrorKind::Statement && !operation.in_transaction() => {
                Ok(true)
            }
            Err(error) => Err(error),
        };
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
