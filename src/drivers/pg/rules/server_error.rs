//! An error from the server or from PgBouncer, and what it means to the pool.

use crate::driver::Fault;
use std::fmt;

pub(crate) const COMMITTED_UNSEEN: &str = "the transaction was ended under lock() or run(), or by the server itself, and what ran in it until then may be committed";

/// PgBouncer gives this code to nearly every error of its own, so only its words tell them apart.
const PROTOCOL_VIOLATION: &str = "08P01";
const POOLER_LIMITS: &[&str] =
    &["query timeout", "query_timeout", "transaction timeout", "transaction_timeout"];
/// Where dblink and postgres_fdw pass on another server's error, with its code.
const RELAYS: &[&str] = &["dblink_res_error", "pgfdw_report_error", "pgfdw_report_internal"];
const POOLER_REJECTIONS: &[&str] = &[
    "authentication failed",
    "no such database",
    "no such user",
    "does not exist",
    "unsupported startup parameter",
    "SSL required",
    "login rejected",
    "bouncer config error",
];

#[derive(Clone, Debug, Default)]
pub(crate) struct ServerError {
    pub(crate) sqlstate: String,
    pub(crate) message: String,
    /// The session ends after it.
    pub(crate) is_fatal: bool,
    /// The server's function that raised it.
    pub(crate) routine: Option<String>,
    pub(crate) context: Option<String>,
}

impl ServerError {
    /// `is_writer` says that one of the driver's connections has been writable.
    pub(crate) fn fault(&self, is_writer: bool, asked_read_only: bool) -> Fault {
        match (self.sqlstate.as_str(), self.message.as_str()) {
            _ if super::refusal::found_in(self).is_some() => Fault::Misuse,
            _ if super::refusal::asks_to_send_again(self) => Fault::Harmless,
            ("40003", _) => Fault::OutcomeUnknown,
            ("40001" | "40P01", _) if !self.is_fatal => Fault::Conflict,
            _ if self.is_about_another_session() => Fault::Other,
            ("08007", _) => Fault::OutcomeUnknown,
            ("25P03", _) | (PROTOCOL_VIOLATION, "idle transaction timeout") => Fault::IdleTooLong,
            ("25P04", _) => Fault::OverLimit,
            (PROTOCOL_VIOLATION, words) if POOLER_LIMITS.contains(&words) => Fault::OverLimit,
            _ if self.is_fatal => Fault::Disconnected,
            ("25006", _) if asked_read_only => Fault::Other,
            ("25006", _) if is_writer => Fault::ReadOnly,
            ("25006", _) => Fault::Standby,
            ("57P01" | "57P02" | "57P03", _) => Fault::Disconnected,
            // The server sends it for a malformed value, and stays connected.
            (PROTOCOL_VIOLATION, _) => Fault::Other,
            (sqlstate, _) if sqlstate.starts_with("08") => Fault::Disconnected,
            _ => Fault::Other,
        }
    }

    /// Whether its code tells of a session other than this one. A server ends its own only with a
    /// fatal error. A proxy may not, but it names no routine.
    fn is_about_another_session(&self) -> bool {
        let tells_of_end =
            ["08", "57P", "25P03", "25P04"].iter().any(|it| self.sqlstate.starts_with(it));
        !self.is_fatal
            && self.routine.as_deref().is_some_and(|it| tells_of_end || RELAYS.contains(&it))
    }

    /// Whether, at login, it will come again until somebody changes a setting.
    pub(crate) fn rejects_login(&self) -> bool {
        if self.sqlstate == PROTOCOL_VIOLATION {
            return POOLER_REJECTIONS.iter().any(|words| self.message.contains(words));
        }
        // Class 28 is about credentials, and 3D000 an unknown database. Class 42 is a missing CONNECT
        // privilege or an unknown setting in `options`, 22023 a bad value there, and 55P02 a setting
        // that no session may change.
        let codes = ["28", "42", "3D000", "22023", "55P02"];
        codes.iter().any(|prefix| self.sqlstate.starts_with(prefix))
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", if self.is_fatal { "FATAL" } else { "ERROR" }, self.message)
    }
}
