//! Resetting a session on a Galera node, in SQL.
//!
//! After `COM_RESET_CONNECTION`, MariaDB ignores `wsrep_sync_wait` for the rest of the session, and
//! reads go stale without a word (MDEV-41385). So the driver never sends it there. The server's
//! counts of the session's commands show what there is to undo, also for functions and triggers.

use super::commands::is_undoable;
use super::ending::Counts;
use super::error::{Cause, MySqlError};
use super::session::{column, quote};
use super::variables::literal;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use std::collections::BTreeMap;

/// The limits override a session's `sql_select_limit`.
const COUNTS: &str = "SELECT CONCAT(LEFT(variable_name, 1), LOWER(SUBSTR(variable_name, 2))), variable_value \
                      FROM information_schema.session_status WHERE variable_value <> '0' \
                      AND (LEFT(variable_name, 4) = 'COM_' OR variable_name = 'HANDLER_ROLLBACK') LIMIT 9999";
const USER_VARIABLES: &str = "SELECT CONCAT('@', variable_name), 'set' FROM information_schema.user_variables \
                              WHERE variable_value IS NOT NULL LIMIT 99999999";
/// Without those that change by themselves, or with the database.
const SETTINGS: &str = "SELECT variable_name, IFNULL(variable_value, '') FROM information_schema.session_variables \
                        WHERE variable_name NOT IN ('timestamp', 'last_gtid', 'warning_count', 'error_count', \
                        'rand_seed1', 'rand_seed2', 'character_set_database', 'collation_database') LIMIT 9999";
const END_WORK: &str =
    "ROLLBACK AND NO CHAIN NO RELEASE; DO RELEASE_ALL_LOCKS(), LAST_INSERT_ID(0)";

const SETTING_COMMANDS: [&str; 2] = ["Com_set_option", "Com_change_db"];

type Values = BTreeMap<String, String>;

/// What a session on a Galera node goes back to.
pub(super) struct Login {
    /// Sorted, so that a character set is put back before its collation.
    settings: Values,
    /// How many commands that change a setting had run when the session last had these.
    setting_commands: u64,
}

/// What a reset found.
pub(super) struct Undone {
    pub(super) counts: Counts,
    /// A statement that was prepared since the last reset may mean something else now.
    pub(super) changed_settings: bool,
}

impl Login {
    pub(super) async fn read(raw: &mut Conn) -> Result<Self, MySqlError> {
        let settings = values(raw, SETTINGS).await?;
        Ok(Self { settings, setting_commands: setting_commands(&values(raw, COUNTS).await?) })
    }

    pub(super) async fn restore(&mut self, raw: &mut Conn) -> Result<Undone, MySqlError> {
        let mut found = values(raw, &format!("{END_WORK}; {COUNTS}; {USER_VARIABLES}")).await?;
        let mut commands = found.keys().filter_map(|name| name.strip_prefix("Com_"));
        // This very query is counted, unless a setting has made its answer unreadable.
        if !found.contains_key("Com_select") || !commands.all(is_undoable) {
            return Err(Cause::CannotReset(ONLY_A_LOGIN).into());
        }
        let user_variables = found.keys().filter_map(|name| name.strip_prefix('@'));
        let mut undo =
            Vec::from_iter(user_variables.map(|name| format!("@{} = NULL", quote(name))));
        let changed_settings = setting_commands(&found) != self.setting_commands;
        if changed_settings {
            let now = values(raw, SETTINGS).await?;
            let changed = self.settings.iter().filter(|(name, old)| now.get(*name) != Some(old));
            undo.extend(changed.map(|(name, old)| format!("SESSION {name} = {}", literal(old))));
            undo.push("SESSION timestamp = DEFAULT".to_owned());
        }
        if !undo.is_empty() {
            found = values(raw, &format!("SET {}; {COUNTS}", undo.join(", "))).await?;
            self.setting_commands = setting_commands(&found);
        }
        let counts = found.keys().map(|name| (name.clone(), count(&found, name))).collect();
        Ok(Undone { counts, changed_settings })
    }
}

pub(super) const ONLY_A_LOGIN: &str =
    "on a Galera node, only a new login undoes what its last owner ran";

fn setting_commands(counts: &Values) -> u64 {
    SETTING_COMMANDS.iter().map(|name| count(counts, name)).fold(0, u64::saturating_add)
}

fn count(counts: &Values, name: &str) -> u64 {
    counts.get(name).and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// The names and values that any of the statements selects.
async fn values(raw: &mut Conn, sql: &str) -> Result<Values, MySqlError> {
    let (mut results, mut values) = (raw.query_iter(sql).await?, Values::new());
    while !results.is_empty() {
        for row in results.collect::<Row>().await? {
            let pair = column(&row, 0).zip(column(&row, 1));
            values.extend([pair.ok_or(Cause::CannotReset(ONLY_A_LOGIN))?]);
        }
    }
    results.drop_result().await?;
    Ok(values)
}
