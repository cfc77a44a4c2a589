//! What a new session is like, and how to make a used one like that again.

use super::error::{Cause, MySqlError};
use crate::driver::Usage;
use crate::drivers::rows::{Keep, Rows};
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::{FromValue, Queryable};
use mysql_async::{Conn, Opts, Row};
use std::time::Duration;

/// The user's `after_connect`, `init` and `setup`.
#[derive(Clone)]
pub(super) struct SetUp(Opts);

impl SetUp {
    pub(super) fn new(opts: Opts) -> Self {
        Self(opts)
    }

    fn is_empty(&self) -> bool {
        self.0.after_connect().is_none() && self.0.init().is_empty() && self.0.setup().is_empty()
    }

    async fn run(&self, raw: &mut Conn) -> mysql_async::Result<()> {
        if let Some(callback) = self.0.after_connect() {
            callback(raw).await?;
            // For a true status, whatever the callback did last.
            raw.ping().await?;
        }
        for command in self.0.init().iter().chain(self.0.setup()) {
            raw.query_drop(command.as_str()).await?;
        }
        // Without it, a statement outside a transaction would seem to work and never be committed.
        if status_has(raw, StatusFlags::SERVER_STATUS_AUTOCOMMIT) != Some(true) {
            raw.query_drop("SET autocommit = 1").await?;
        }
        Ok(())
    }
}

/// What a session was like when it was new.
pub(super) struct Baseline {
    pub(super) is_writable: bool,
    pub(super) wait_timeout: Option<Duration>,
    is_mariadb: bool,
    /// Puts back what the server's own reset leaves as it is.
    restore: String,
    /// After the set-up, which may have chosen one.
    database: Option<String>,
}

impl Baseline {
    /// Runs the set-up on a new connection.
    pub(super) async fn establish(raw: &mut Conn, set_up: &SetUp) -> Result<Self, MySqlError> {
        // Only MariaDB reads the comment.
        let login = select(raw, "SELECT @@version /*M!100005 , CURRENT_ROLE() */").await?;
        let is_mariadb = login.len() > 1;
        let mut restore = Vec::new();
        if is_mariadb {
            let role = column::<String>(&login, 1);
            restore.push(format!("SET ROLE {}", role.as_deref().map_or("NONE".to_owned(), quote)));
        } else {
            // MySQL's reset goes back to the server's character set, not to the handshake's.
            restore.push("SET NAMES utf8mb4 COLLATE utf8mb4_general_ci".to_owned());
            if raw.server_version() >= (8, 0, 0) {
                restore.push("SET ROLE DEFAULT".to_owned());
            }
        }
        restore.extend(named_database(raw).map(|name| format!("USE {}", quote(name))));

        set_up.run(raw).await?;
        let sql = "SELECT DATABASE(), @@wait_timeout, @@read_only, @@innodb_read_only";
        let settings = select(raw, sql).await?;
        let is_on =
            |index| column::<String>(&settings, index).is_some_and(|on| on != "0" && on != "OFF");
        let claimed = raw.opts().wait_timeout().map(|seconds| seconds as u64);
        let seconds = column(&settings, 1).into_iter().chain(claimed).filter(|&s| s > 0).min();
        Ok(Self {
            is_writable: !is_on(2) && !is_on(3),
            wait_timeout: seconds.map(Duration::from_secs),
            is_mariadb,
            restore: restore.join("; "),
            database: column(&settings, 0),
        })
    }

    /// Not by COM_CHANGE_USER, which logs in again with a password that may have been rotated.
    pub(super) async fn restore(
        &self,
        raw: &mut Conn,
        set_up: &SetUp,
        usage: Usage,
    ) -> Result<(), MySqlError> {
        if !raw.reset().await? {
            return Err(Cause::CannotReset("the server is too old to reset one").into());
        }
        // Reads and writes change neither the role nor the database.
        if !(self.is_mariadb && usage.is_plain() && set_up.is_empty()) {
            raw.query_drop(self.restore.as_str()).await?;
        }
        set_up.run(raw).await?;
        if !usage.is_plain()
            && named_database(raw).is_none()
            && column(&select(raw, "SELECT DATABASE()").await?, 0) != self.database
        {
            return Err(Cause::CannotReset("it ran USE, and the URL names no database").into());
        }
        Ok(())
    }
}

fn named_database(raw: &Conn) -> Option<&str> {
    raw.opts().db_name().filter(|name| !name.is_empty())
}

fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Runs a query for one row. The limit overrides a session's `sql_select_limit`.
pub(super) async fn select(raw: &mut Conn, sql: &str) -> Result<Row, MySqlError> {
    let mut rows = Rows::new(Keep::First);
    raw.query_first(format!("{sql} LIMIT 1")).await?.into_iter().for_each(|row| rows.push(row));
    Ok(rows.exactly_one().map_err(Cause::RowCount)?)
}

/// `None` if it is missing, NULL or of another type, where mysql_async's own `get` would panic.
pub(super) fn column<T: FromValue>(row: &Row, index: usize) -> Option<T> {
    row.get_opt(index)?.ok()
}

/// `None` after an error, which carries no status.
pub(super) fn status_has(raw: &Conn, flag: StatusFlags) -> Option<bool> {
    raw.last_ok_packet().map(|ok| ok.status_flags().contains(flag))
}
