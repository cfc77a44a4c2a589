//! What the catalog says of effects that neither a statement's text nor its answer shows.

use super::error::{Cause, MySqlError};
use super::session::{Baseline, column, select, show};
use crate::driver::Usage;
use crate::drivers::sql::sets_session;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use parking_lot::Mutex;
use std::time::{Duration, Instant};

/// Another client may have made a table.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
const SEES_TRIGGERS: &str = "SELECT count(*) > 0 FROM (SELECT grantee, privilege_type FROM information_schema.user_privileges \
    UNION ALL SELECT grantee, privilege_type FROM information_schema.schema_privileges WHERE DATABASE() LIKE table_schema) AS granted \
    WHERE privilege_type = 'TRIGGER' AND CAST(REPLACE(grantee, LEFT(grantee, 1), '') AS BINARY) = CAST(CURRENT_USER() AS BINARY)";

/// Whether the database has a table whose writes no rollback undoes, such as one of MyISAM's.
///
/// A lost connection cannot be asked what it wrote, so this must be known before.
#[derive(Default)]
pub(super) struct Tables(Mutex<Known>);

#[derive(Default)]
struct Known {
    all_roll_back: bool,
    as_of: Option<Instant>,
}

impl Tables {
    pub(super) fn all_roll_back(&self) -> bool {
        self.0.lock().all_roll_back
    }

    pub(super) fn note_change(&self) {
        *self.0.lock() = Known::default();
    }

    /// Asks the server, unless the answer is recent or another connection is asking.
    pub(super) async fn refresh(
        &self,
        raw: &mut Conn,
        baseline: &Baseline,
    ) -> Result<(), MySqlError> {
        let now = Instant::now();
        if !self.claim(now) {
            return Ok(());
        }
        let sql = format!(
            "SELECT count(*) FROM information_schema.tables WHERE table_schema {} AND engine NOT IN \
             (SELECT engine FROM information_schema.engines WHERE transactions = 'YES')",
            schemas(baseline)
        );
        let answer = select(raw, &sql).await;
        let mut known = self.0.lock();
        match answer {
            // Otherwise a table has been changed meanwhile.
            Ok(row) if known.as_of == Some(now) => known.all_roll_back = column(&row, 0) == Some(0),
            Err(error) if !error.is_refusal() => {
                known.as_of = None;
                return Err(error);
            }
            _ => {}
        }
        Ok(())
    }

    fn claim(&self, now: Instant) -> bool {
        let mut known = self.0.lock();
        let is_due = known.as_of.is_none_or(|at| now.duration_since(at) >= TRUSTED_FOR);
        if is_due {
            known.as_of = Some(now);
        }
        is_due
    }
}

/// Fails if a stored function or a trigger may have left state in a session that was used this way.
pub(super) async fn check_programs(
    raw: &mut Conn,
    schemas: &str,
    usage: Usage,
) -> Result<(), MySqlError> {
    let functions = format!(
        "SELECT routine_name, routine_definition FROM information_schema.routines \
         WHERE routine_schema {schemas} AND routine_type = 'FUNCTION' LIMIT 99999999"
    );
    let mut programs: Vec<Row> = raw.query(functions).await?;
    // A function may write too.
    if !usage.only_reads() || !programs.is_empty() {
        if column(&select(raw, SEES_TRIGGERS).await?, 0) != Some(1) {
            let why = "a trigger may have set something in it: without the TRIGGER privilege, the account cannot see them";
            return Err(Cause::HiddenState(why.to_owned()).into());
        }
        let triggers = format!(
            "SELECT trigger_name, action_statement FROM information_schema.triggers \
             WHERE event_object_schema {schemas} LIMIT 99999999"
        );
        programs.extend(raw.query::<Row, _>(triggers).await?);
    }
    if programs.is_empty() {
        return Ok(());
    }
    let settings = show(raw, "SHOW SESSION VARIABLES").await?;
    let may_set = |program: &&Row| {
        let body = column::<String>(program, 1).filter(|body| !body.is_empty());
        body.is_none_or(|body| sets_session(&body, |name| settings.contains_key(name)))
    };
    let Some(program) = programs.iter().find(may_set) else { return Ok(()) };
    let name = column::<String>(program, 0).unwrap_or_default();
    Err(Cause::HiddenState(format!(
        "the function or trigger {name:?} may have set something in it"
    ))
    .into())
}

/// The condition on a schema's name: the session's database, or any user's if it has none.
pub(super) fn schemas(baseline: &Baseline) -> &'static str {
    match baseline.database {
        Some(_) => "= DATABASE()",
        None => "NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')",
    }
}
