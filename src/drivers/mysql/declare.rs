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

/// They decide what a statement's text means, which is fixed when it is prepared.
const PARSE_SETTINGS: &[&str] = &["sql_mode", "collation_connection", "character_set_connection"];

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
        self.declared.declare(session, |name| PARSE_SETTINGS.contains(&name));
        Ok(self.declared.is_due())
    }

    pub(super) async fn apply_session(
        &mut self,
        session: &Session,
        next: Effect,
    ) -> Result<(), MySqlError> {
        if self.declare(session)? {
            self.send_changes().await?;
        }
        self.declared.expect(next);
        Ok(())
    }

    async fn send_changes(&mut self) -> Result<(), MySqlError> {
        let changes = self.declared.changes(false);
        let sql = Vec::from_iter(changes.iter().map(|change| self.statements(change))).join("; ");
        let mut results = Vec::new();
        let outcome = self.exchange(async |raw| gather(raw, sql, &mut results).await).await;
        for (change, result) in changes.iter().zip(results.iter().step_by(2)) {
            self.declared.note_earlier(change, result.as_ref().and_then(|row| column(row, 0)));
        }
        let Err(error) = outcome else {
            self.declared.note_applied(false);
            return Ok(());
        };
        let cause = error.server_error().filter(|_| error.is_refusal());
        let Some((cause, Change { name, value, .. })) = cause.zip(changes.get(results.len() / 2))
        else {
            return Err(error);
        };
        let words = declared::explain(name, value.as_deref(), &cause.message);
        Err(Cause::Session(words, Some(cause.state.clone())).into())
    }

    /// Two statements, which select a setting's value and then change it.
    fn statements(&self, Change { name, value, .. }: &Change) -> String {
        let value = value.as_deref();
        if name == ROLE {
            // MySQL lists the roles that it had quoted, and MariaDB does not.
            let is_declared = value.is_some() && value == self.declared.value(ROLE);
            let role = match value {
                Some(role) if is_declared || self.baseline.is_mariadb => quote(role),
                listed => listed.unwrap_or("NONE").to_owned(),
            };
            return format!("SELECT CURRENT_ROLE() LIMIT 1; SET ROLE {role}");
        }
        let user_variable = name.strip_prefix('@').or(name.contains('.').then_some(name));
        let variable = match user_variable {
            Some(name) => format!("@{}", quote(name)),
            None => format!("@@SESSION.{}", quote(name)),
        };
        let value = match value {
            None => "NULL".to_owned(),
            Some(value) if user_variable.is_none() && is_number(value) => value.to_owned(),
            Some(value) => text_literal(value),
        };
        format!("SELECT {variable} LIMIT 1; SET {variable} = {value}")
    }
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
