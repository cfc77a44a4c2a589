//! Applying a declared session, in one round trip.
//!
//! A name that begins with `@`, or has a dot in it, is a user variable. Any other is a system variable.

use super::connection::MySqlConnection;
use super::error::{Cause, MySqlError};
use super::session::{column, quote};
use super::variables::text_literal;
use crate::Session;
use crate::driver::Effect;
use crate::drivers::declared::{self, Change, ROLE};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

/// Each change selects the setting, sets it and selects it again.
const STATEMENTS_PER_CHANGE: usize = 3;

impl MySqlConnection {
    /// Takes the session of the next use, and says whether it must be sent before that.
    pub(super) fn declare(&mut self, session: &Session) -> Result<bool, MySqlError> {
        for (name, value) in session.settings() {
            let is_the_drivers =
                matches!(name, "autocommit" | "character_set_client" | "character_set_results");
            let why = is_the_drivers.then_some("the driver depends on it");
            if let Some(why) = why.or(declared::refusal(name, value)) {
                return Err(Cause::Session(declared::explain(name, None, why), None).into());
            }
        }
        // Many system variables are fixed in a statement as it is prepared.
        self.declared.declare(session, |name| name != ROLE && user_variable(name).is_none());
        Ok(self.declared.is_due())
    }

    pub(super) async fn apply_session(
        &mut self,
        session: &Session,
        next: Effect,
    ) -> Result<(), MySqlError> {
        if self.declare(session)? {
            self.send_changes(session).await?;
        }
        self.declared.expect(next);
        Ok(())
    }

    async fn send_changes(&mut self, session: &Session) -> Result<(), MySqlError> {
        let changes = self.declared.changes(false);
        let sql = Vec::from_iter(changes.iter().map(|change| self.statements(change))).join("; ");
        let mut results = Vec::new();
        let outcome = self.exchange(async |raw| gather(raw, sql, &mut results).await).await;
        self.owner.has_lost_diagnostics = true;
        let (applied, mut changed) = (std::mem::take(&mut self.owner.applied), None);
        for (change, results) in changes.iter().zip(results.chunks(STATEMENTS_PER_CHANGE)) {
            let value = |at: usize| {
                results.get(at)?.as_ref().and_then(|row: &Row| column::<String>(row, 0))
            };
            // The server's own spelling of the value, since it may differ from the one declared.
            let is_sent_again =
                applied.get(&change.name).is_some_and(|it| session.get(&change.name) == Some(it));
            if is_sent_again && value(0) != value(2) {
                changed = Some(change.name.clone());
            }
            self.declared.note_earlier(change, value(0));
        }
        let Err(error) = outcome else {
            self.declared.note_applied(false);
            self.owner.applied = session.clone();
            return changed.map_or(Ok(()), |name| Err(Cause::ChangedDeclared(name).into()));
        };
        let cause = error.server_error().filter(|_| error.is_refusal());
        let Some((cause, Change { name, value, .. })) =
            cause.zip(changes.get(results.len() / STATEMENTS_PER_CHANGE))
        else {
            return Err(error);
        };
        let words = declared::explain(name, value.as_deref(), &cause.message);
        Err(Cause::Session(words, Some(cause.state.clone())).into())
    }

    fn statements(&self, Change { name, value, .. }: &Change) -> String {
        let value = value.as_deref();
        if name == ROLE {
            // MySQL lists the roles that it had quoted, and MariaDB does not.
            let is_declared = value.is_some() && value == self.declared.value(ROLE);
            let role = match value {
                Some(role) if is_declared || self.baseline.is_mariadb => quote(role),
                listed => listed.unwrap_or("NONE").to_owned(),
            };
            return format!(
                "SELECT CURRENT_ROLE() LIMIT 1; SET ROLE {role}; SELECT CURRENT_ROLE() LIMIT 1"
            );
        }
        let user_variable = user_variable(name);
        let variable = match user_variable {
            Some(name) => format!("@{}", quote(name)),
            None => format!("@@SESSION.{}", quote(name)),
        };
        let value = match value {
            None => "NULL".to_owned(),
            Some(value) if user_variable.is_none() && is_number(value) => value.to_owned(),
            Some(value) => text_literal(value),
        };
        format!("SELECT {variable} LIMIT 1; SET {variable} = {value}; SELECT {variable} LIMIT 1")
    }
}

fn user_variable(name: &str) -> Option<&str> {
    name.strip_prefix('@').or(name.contains('.').then_some(name))
}

/// A numeric system variable takes no string.
fn is_number(value: &str) -> bool {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    value.strip_prefix('-').unwrap_or(value).splitn(2, '.').all(is_digits)
}

/// Adds each statement's first row, up to the first that fails.
async fn gather(
    raw: &mut Conn,
    sql: String,
    results: &mut Vec<Option<Row>>,
) -> mysql_async::Result<()> {
    let mut sets = raw.query_iter(sql).await?;
    while !sets.is_empty() {
        results.push(sets.collect::<Row>().await?.into_iter().next());
    }
    sets.drop_result().await
}
