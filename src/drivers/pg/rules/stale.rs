//! The one rule for a statement that a migration has made stale.
//!
//! The connection forgets every statement and type that it has cached. Outside a transaction the
//! statement is then sent once more. Inside one it counts as a conflict, so the whole runs again.

use super::ServerError;

pub(crate) const IN_FAILED_TRANSACTION: &str = "25P02";

/// What a statement took from the connection's caches.
#[derive(Clone, Copy)]
pub(crate) struct Cached {
    /// Its prepared form.
    pub(crate) statement: bool,
    /// The types of its parameters.
    pub(crate) types: bool,
}

impl Cached {
    /// For code that the driver cannot see: only errors that nothing but a cache explains.
    pub(crate) const UNSEEN: Self = Self { statement: true, types: false };

    pub(crate) fn explains(self, error: &ServerError) -> bool {
        // Any context but a parameter's is inside a function, where the server keeps its own plans.
        let is_parameter = |context: &str| context.contains("portal") && !context.contains('\n');
        if !error.context.as_deref().is_none_or(is_parameter) {
            return false;
        }
        let is_cached = self.statement || self.types;
        match error.sqlstate.as_str() {
            // The result has changed shape.
            "0A000" => self.statement && error.routine.as_deref() == Some("RevalidateCachedQuery"),
            // The statement has been deallocated.
            "26000" => self.statement && names_clients_statement(&error.message),
            // A type has been dropped.
            "XX000" => is_cached && error.message.contains("lookup failed for type"),
            "42704" => is_cached && error.message.contains("OID"),
            // A parameter's type no longer fits its column, function or operator, or its own fields.
            "42804" | "42883" | "42846" | "42725" | "22P03" => self.types,
            _ => false,
        }
    }
}

/// tokio-postgres calls its statements `s1`, and sqlx `sqlx_s_1`. Any other is the user's own.
fn names_clients_statement(message: &str) -> bool {
    let mut words = message.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.any(|word| {
        let number = word.strip_prefix("sqlx_s_").or_else(|| word.strip_prefix('s'));
        number.is_some_and(|number| number.parse::<u64>().is_ok())
    })
}
