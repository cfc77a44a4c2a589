//! What a new session is like, and how to make a used one like that again.

use super::ending::Counts;
use super::error::{Cause, MySqlError};
use super::galera::{Login, Undone};
use super::variables::Variables;
use crate::driver::{Effect, Usage};
use crate::drivers::rows::{Keep, Rows};
use crate::drivers::sql::{Dialect, inspect};
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::{FromValue, Queryable};
use mysql_async::{Conn, Opts, Row};
use std::collections::HashMap;
use std::time::Duration;

/// The user's `after_connect`, `init` and `setup`.
#[derive(Clone)]
pub(super) struct SetUp(Opts);

impl SetUp {
    pub(super) fn new(opts: Opts) -> Self {
        Self(opts)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.after_connect().is_none() && self.0.init().is_empty() && self.0.setup().is_empty()
    }

    pub(super) async fn run(&self, raw: &mut Conn) -> mysql_async::Result<()> {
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
    pub(super) is_mariadb: bool,
    pub(super) is_writable: bool,
    /// The server counts the session's commands. One that only speaks the protocol may not.
    pub(super) has_counts: bool,
    /// What the server ran at the login, if that leaves more than settings.
    pub(super) init_connect: Option<String>,
    pub(super) wait_timeout: Option<Duration>,
    /// How long the server lets a transaction lie idle.
    pub(super) transaction_timeout: Option<Duration>,
    /// Puts back the settings that the server's own reset loses. It may be empty.
    settings: String,
    /// Puts back the role and the database, which the server's own reset leaves as they are.
    identity: String,
    /// Whether the login chose a resource group, on a server that has them.
    has_own_group: Option<bool>,
    /// After the set-up, which may have chosen one.
    pub(super) database: Option<String>,
    /// Only on a Galera node.
    login: Option<Login>,
}

impl Baseline {
    /// Runs the set-up on a new connection.
    pub(super) async fn establish(
        raw: &mut Conn,
        set_up: &SetUp,
        at_login: &Counts,
    ) -> Result<Self, MySqlError> {
        // Only MariaDB reads the first comment, and only MySQL 8 the second.
        let sql = "SELECT 0 /*M!100005 + 1, CURRENT_ROLE() */ /*!80000 + 2, CURRENT_ROLE() */";
        let login = match select(raw, sql).await {
            // A server that only speaks the protocol may have no roles.
            Err(error) if error.is_refusal() => select(raw, "SELECT 0").await?,
            login => login?,
        };
        let (is_mariadb, role) = (column(&login, 0) == Some(1), column::<String>(&login, 1));
        let has_roles_and_groups = column(&login, 0) == Some(2);
        let mut identity = Vec::new();
        if is_mariadb {
            identity.push(format!("SET ROLE {}", role.as_deref().map_or("NONE".to_owned(), quote)));
        } else if let Some(roles) = role {
            // MySQL lists them quoted. They may be more than the default ones.
            identity.push(format!("SET ROLE {roles}"));
        }
        identity.extend(named_database(raw).map(|name| format!("USE {}", quote(name))));
        let has_own_group = match has_roles_and_groups {
            true => Some(has_set_group(raw).await?),
            false => None,
        };
        let variables = Variables::read(raw).await?;
        let init_connect = match has_run_init_connect(at_login) {
            true => column::<String>(&select(raw, "SELECT @@global.init_connect").await?, 0),
            false => None,
        };
        let init_connect = init_connect.filter(|sql| leaves_more_than_settings(sql));
        // `init_connect` may change the character set, which the reset alone would have kept.
        let restore = variables.keep_own(raw, is_mariadb && init_connect.is_none()).await?;
        let login = match is_mariadb && variables.is_on("wsrep_on") {
            true => Some(Login::read(raw).await?),
            false => None,
        };

        set_up.run(raw).await?;
        let sql = "SELECT DATABASE(), @@wait_timeout, @@read_only, @@innodb_read_only";
        let settings = select(raw, sql).await?;
        let is_on =
            |index| column::<String>(&settings, index).is_some_and(|on| on != "0" && on != "OFF");
        let claimed = raw.opts().wait_timeout().map(|seconds| seconds as u64);
        let seconds = column(&settings, 1).into_iter().chain(claimed).filter(|&s| s > 0).min();
        Ok(Self {
            is_mariadb,
            is_writable: !is_on(2) && !is_on(3),
            has_counts: at_login.commands_since(&Counts::default()).next().is_some(),
            init_connect,
            wait_timeout: seconds.map(Duration::from_secs),
            transaction_timeout: (seconds.into_iter())
                .chain(variables.seconds("idle_transaction_timeout"))
                .chain(variables.seconds("idle_write_transaction_timeout"))
                .min()
                .map(Duration::from_secs),
            settings: restore,
            identity: identity.join("; "),
            has_own_group,
            database: column(&settings, 0),
            login,
        })
    }

    /// The SQL that puts back the login's settings, role and database. It may be empty.
    pub(super) fn statements(&self) -> String {
        join([&self.settings, &self.identity])
    }

    /// Not by COM_CHANGE_USER, which logs in again with a password that may have been rotated.
    ///
    /// `None` means that the server's own reset ran, which zeroes the counts and empties the cache.
    pub(super) async fn restore(
        &mut self,
        raw: &mut Conn,
        set_up: &SetUp,
        usage: Usage,
        has_declared_role: bool,
    ) -> Result<Option<Undone>, MySqlError> {
        if let Some(has_own_group) = self.has_own_group.filter(|_| !usage.is_plain()) {
            leave_group(raw, has_own_group).await?;
        }
        let (undone, settings) = match &mut self.login {
            Some(login) => (Some(login.restore(raw).await?), ""),
            None if raw.reset().await? => (None, self.settings.as_str()),
            None => return Err(Cause::CannotReset("the server is too old to reset one").into()),
        };
        // Reads and writes change neither the role nor the database.
        let is_itself = (usage.is_plain() && set_up.is_empty())
            || undone.as_ref().is_some_and(|undone| !undone.changed_settings);
        let identity = if is_itself && !has_declared_role { "" } else { &self.identity };
        let statements = match &self.init_connect {
            // It runs with the login's rights, and the driver's settings overrule its own.
            Some(init_connect) => {
                [identity, init_connect, &self.settings].map(str::to_owned).into()
            }
            None => vec![join([settings, identity])],
        };
        for sql in statements.into_iter().filter(|sql| !sql.is_empty()) {
            raw.query_drop(sql).await?;
        }
        set_up.run(raw).await?;
        if !usage.is_plain()
            && named_database(raw).is_none()
            && column(&select(raw, "SELECT DATABASE()").await?, 0) != self.database
        {
            return Err(Cause::CannotReset("it ran USE, and the URL names no database").into());
        }
        Ok(undone)
    }
}

/// The server does not run it for an administrator. mysql_async itself sends one query.
fn has_run_init_connect(at_login: &Counts) -> bool {
    let is_foreign = |command: &str| !matches!(command, "select" | "show_status");
    at_login.get("Com_select") > 1 || at_login.commands_since(&Counts::default()).any(is_foreign)
}

/// Settings come back without it. And a mere write, as to a table of logins, is not to be repeated.
fn leaves_more_than_settings(sql: &str) -> bool {
    let is_setting = |part: &str| {
        let part = part.trim().to_ascii_lowercase();
        part.is_empty()
            || (part.starts_with("set ") && !part.replace("@@", "").contains(['@', '(']))
    };
    inspect(sql, Dialect::MySql).effect != Effect::Plain && !sql.split(';').all(is_setting)
}

fn join(parts: [&str; 2]) -> String {
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("; ")
}

/// Before the reset, which zeroes the count and may take the privilege away.
async fn leave_group(raw: &mut Conn, has_own_group: bool) -> Result<(), MySqlError> {
    match (has_set_group(raw).await?, has_own_group) {
        (false, _) => Ok(()),
        (true, false) => Ok(raw.query_drop("SET RESOURCE GROUP USR_default").await?),
        (true, true) => {
            Err(Cause::CannotReset("the resource group of its login is not known").into())
        }
    }
}

async fn has_set_group(raw: &mut Conn) -> Result<bool, MySqlError> {
    let counts = show(raw, "SHOW SESSION STATUS LIKE 'Com_set_resource_group'").await?;
    Ok(counts.values().any(|count| count != "0"))
}

/// Runs a SHOW of names and values. A server that only speaks the protocol may have none.
pub(super) async fn show(raw: &mut Conn, sql: &str) -> Result<HashMap<String, String>, MySqlError> {
    let rows: Vec<Row> = match raw.query(sql).await.map_err(MySqlError::from) {
        Err(error) if error.is_refusal() => Vec::new(),
        rows => rows?,
    };
    Ok(rows.iter().filter_map(|row| column(row, 0).zip(column(row, 1))).collect())
}

fn named_database(raw: &Conn) -> Option<&str> {
    raw.opts().db_name().filter(|name| !name.is_empty())
}

pub(super) fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Runs a query for one row. The limit overrides a session's `sql_select_limit`.
pub(super) async fn select(raw: &mut Conn, sql: &str) -> Result<Row, MySqlError> {
    let mut rows = Rows::new(Keep::First);
    if let Some(row) = raw.query_first(format!("{sql} LIMIT 1")).await? {
        rows.push(row);
    }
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
