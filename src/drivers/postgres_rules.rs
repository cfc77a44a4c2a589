//! What every PostgreSQL driver does alike: the reset, and the meaning of each SQLSTATE.

use crate::driver::Fault;

/// `DISCARD ALL` piece by piece, less `DEALLOCATE ALL`, which would break cached statements and the
/// client's own. `RESET ALL` is first so that the rest does not run under the owner's settings.
pub(super) const RESET: &str = "RESET ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; CLOSE ALL; UNLISTEN *; \
                                SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES";

/// Sent as two messages, with the first one's error ignored, these end any transaction. A bare
/// ROLLBACK would write a warning to the server's log whenever there is none.
pub(super) const END_ANY_TRANSACTION: [&str; 2] = ["BEGIN", "ROLLBACK"];

/// Selects a `DEALLOCATE` for each statement that the owner made with `PREPARE`.
///
/// Prepare it once, at connect. It then fails if the owner has run `DEALLOCATE ALL` or
/// `DISCARD ALL`, which also drops statements that the client hides, so the connection is closed.
pub(super) const FIND_PREPARED: &str = "SELECT 'DEALLOCATE ' || pg_catalog.quote_ident(name) FROM pg_catalog.pg_prepared_statements WHERE from_sql";

/// Among much else, the code of a prepared statement that no longer fits the schema.
pub(super) const FEATURE_NOT_SUPPORTED: &str = "0A000";

pub(super) const UNIX_TIME: &str = "extract(epoch FROM clock_timestamp())::bigint";

/// `is_fatal` is the error's severity. `expects_writes` says that this server has taken writes
/// before, and that the caller did not ask for a read-only transaction.
pub(super) fn fault(sqlstate: &str, is_fatal: bool, expects_writes: bool) -> Fault {
    match sqlstate {
        "40003" | "08007" => Fault::OutcomeUnknown,
        _ if is_fatal => Fault::Disconnected,
        "40001" | "40P01" => Fault::Conflict,
        "25006" if expects_writes => Fault::ReadOnly,
        "57P01" | "57P02" | "57P03" => Fault::Disconnected,
        // The server also sends 08P01 for a malformed value, and stays connected.
        _ if sqlstate.starts_with("08") && sqlstate != "08P01" => Fault::Disconnected,
        _ => Fault::Other,
    }
}

/// Whether an error at login will come again until somebody changes a setting.
pub(super) fn rejects_login(sqlstate: &str) -> bool {
    // Class 28 is about credentials, and 3D000 an unknown database. Class 42 is a missing CONNECT
    // privilege or an unknown setting in `options`, and 22023 a bad value there.
    ["28", "42", "3D000", "22023"].iter().any(|prefix| sqlstate.starts_with(prefix))
}

/// Whether the server refused a prepared statement because its result has changed shape.
pub(super) fn is_stale_plan(sqlstate: &str, routine: Option<&str>) -> bool {
    sqlstate == FEATURE_NOT_SUPPORTED && routine == Some("RevalidateCachedQuery")
}
