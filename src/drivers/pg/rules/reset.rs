//! The statements that give a session back the state that its login had.

/// `DISCARD ALL` piece by piece, less `DEALLOCATE ALL`, which would break cached statements and the
/// client's own. `RESET ALL` is first so that the rest does not run under the owner's settings.
const RESET: [&str; 8] = [
    "RESET ALL",
    RESET_USER,
    RESET_ROLE,
    "CLOSE ALL",
    "UNLISTEN *",
    UNLOCK,
    "DISCARD TEMP",
    "DISCARD SEQUENCES",
];

/// Goes first in each of the pool's own transactions. Under a default of serializable, read-only and
/// deferrable, their first query would wait for other sessions' writers.
pub(crate) const ISOLATE: &str = "SET transaction_isolation = 'read committed'";

const RESET_USER: &str = "SET SESSION AUTHORIZATION DEFAULT";
const RESET_ROLE: &str = "RESET ROLE";
/// Naming the user fails once the login's role has been dropped, even if another has its name now.
const UNLOCK: &str = "SELECT pg_catalog.pg_advisory_unlock_all(), SESSION_USER";

/// Selects a statement for each setting of a new session that the reset would undo. PgBouncer
/// applies start-up parameters with SET, so they are not the session's defaults.
pub(crate) const LOGIN_SETTINGS: &str = "\
    SELECT pg_catalog.format('SELECT pg_catalog.set_config(%L, %L, false)', name, pg_catalog.current_setting(name)) \
    FROM (SELECT name FROM pg_catalog.pg_settings WHERE source = 'session' \
          AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable') \
          UNION ALL SELECT 'role' WHERE pg_catalog.current_setting('role') <> 'none') AS settings";

/// Selects a `DEALLOCATE` for each statement that the owner made with `PREPARE`, and an empty text if
/// the wire's own statements are still there.
pub(crate) const FIND_PREPARED: &str = "/* scopepool */ \
    SELECT CASE WHEN from_sql THEN 'DEALLOCATE ' || pg_catalog.quote_ident(name) || ';' ELSE '' END \
    FROM pg_catalog.pg_prepared_statements WHERE from_sql OR name = 'scopepool begin'";

/// One connection's reset, given what [`LOGIN_SETTINGS`] selected on it.
pub(crate) fn reset_statements<'a>(login_settings: impl Iterator<Item = &'a str>) -> Vec<String> {
    RESET.into_iter().chain(login_settings).map(str::to_owned).collect()
}

/// A reset in fewer statements, since even a prepared one costs the server microseconds. It leaves
/// the session's user alone if the caller `sees_user` change.
pub(crate) fn shorten(reset: &[String], sees_user: bool) -> impl Iterator<Item = &str> {
    // A role that the login had is among the settings that follow.
    const UNLOCK_AND_UNSET_ROLE: &str = "SELECT pg_catalog.pg_advisory_unlock_all(), SESSION_USER, \
        CASE WHEN pg_catalog.current_setting('role') OPERATOR(pg_catalog.<>) 'none' \
        THEN pg_catalog.set_config('role', 'none', false) END";
    reset.iter().filter_map(move |sql| match sql.as_str() {
        RESET_USER if sees_user => None,
        RESET_ROLE => None,
        UNLOCK => Some(UNLOCK_AND_UNSET_ROLE),
        sql => Some(sql),
    })
}
