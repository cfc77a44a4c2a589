//! The settings that a login gives a session, and the server's reset takes away.

use super::error::MySqlError;
use super::session::{column, select, show};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use std::collections::HashMap;

/// What mysql_async asks for in its handshake.
const HANDSHAKE_COLLATION: &str = "utf8mb4_general_ci";

pub(super) struct Variables {
    session: HashMap<String, String>,
    global: HashMap<String, String>,
}

impl Variables {
    pub(super) async fn read(raw: &mut Conn) -> Result<Self, MySqlError> {
        let session = show(raw, "SHOW SESSION VARIABLES").await?;
        Ok(Self { session, global: show(raw, "SHOW GLOBAL VARIABLES").await? })
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        self.session.get(name).is_some_and(|value| value == "ON")
    }

    /// `None` for a limit that is missing or off.
    pub(super) fn seconds(&self, name: &str) -> Option<u64> {
        self.session.get(name)?.parse().ok().filter(|&seconds| seconds > 0)
    }

    /// Gives a new session the settings that every owner starts with. Returns the SQL that does so
    /// again after a reset, which goes back to the global ones.
    pub(super) async fn keep_own(
        &self,
        raw: &mut Conn,
        may_keep_names: bool,
    ) -> Result<String, MySqlError> {
        // As the `mysql` client does, so that a variable can be compared with a column.
        let names = "SET NAMES utf8mb4, autocommit = 1";
        raw.query_drop(names).await?;
        let collation = column::<String>(&select(raw, "SELECT @@collation_connection").await?, 0);
        // MariaDB's reset goes back to the handshake's, and its status tells truly of autocommit.
        let is_kept = may_keep_names && collation.as_deref() == Some(HANDSHAKE_COLLATION);
        let mut statements = Vec::from_iter((!is_kept).then(|| names.to_owned()));
        for (name, value) in self.session.iter().filter(|(name, value)| self.is_own(name, value)) {
            let statement = format!("SET SESSION {name} = {}", literal(value));
            match raw.query_drop(&statement).await.map_err(MySqlError::from) {
                Ok(()) => statements.push(statement),
                // It is read-only, so the reset does not change it either.
                Err(error) if error.is_refusal() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(statements.join("; "))
    }

    /// Gives each setting of the session's own the global value, except those of the driver.
    pub(super) async fn go_back_to_global(&self, raw: &mut Conn) -> Result<(), MySqlError> {
        for (name, _) in self.session.iter().filter(|(name, value)| self.is_own(name, value)) {
            match raw
                .query_drop(format!("SET SESSION {name} = DEFAULT"))
                .await
                .map_err(MySqlError::from)
            {
                // It is read-only, or cannot change in a transaction.
                Err(error) if error.is_refusal() => {}
                result => result?,
            }
        }
        Ok(())
    }

    /// Whether it came from `init_connect` or from the account, as MariaDB's `MAX_STATEMENT_TIME` does.
    fn is_own(&self, name: &str, value: &str) -> bool {
        let is_the_drivers = match name {
            "collation_connection" => value == HANDSHAKE_COLLATION || !value.starts_with("utf8mb4"),
            "autocommit" | "collation_database" | "character_set_database" => true,
            "character_set_client" | "character_set_connection" | "character_set_results" => true,
            _ => !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
        };
        !is_the_drivers && self.global.get(name).is_some_and(|global| global != value)
    }
}

/// A number as it is, since a numeric variable takes no string, and anything else as text.
pub(super) fn literal(value: &str) -> String {
    if !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return value.to_owned();
    }
    text_literal(value)
}

/// Text goes in hex, which means the same in every `sql_mode`.
pub(super) fn text_literal(value: &str) -> String {
    format!("_utf8mb4 X'{}'", hex::encode(value))
}
