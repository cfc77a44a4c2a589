//! Which settings can be declared, and what depends on them.

use super::ServerError;
use crate::Session;
use crate::driver::Effect;
use crate::drivers::declared::{self, Change, ROLE};
use crate::drivers::sql::{PARSE_SETTINGS, Reading};

/// Marks the read-only session that the pool itself declares for one statement behind a pooler.
const POOLS_OWN: &str = "scopepool.on_replica";

/// Behind a transaction pooler the statement's transaction has begun already, and no default applies.
pub(in crate::drivers) fn read_only_session(is_behind_pooler: bool) -> Session {
    match is_behind_pooler {
        true => Session::new().set("transaction_read_only", "on").set(POOLS_OWN, "on"),
        false => Session::new().set("default_transaction_read_only", "on"),
    }
}

/// The search path may name the role's own schema, and leaves out those that it may not use.
pub(in crate::drivers) fn gives_meaning(name: &str) -> bool {
    name == ROLE || PARSE_SETTINGS.contains(&name)
}

/// Whether it must be set before a transaction begins.
pub(in crate::drivers) fn shapes_transactions(name: &str) -> bool {
    name.starts_with("default_transaction_")
}

/// Why a session cannot be applied, if that is known without asking the server.
pub(in crate::drivers) fn refusal(session: &Session, is_behind_pooler: bool) -> Option<String> {
    session.settings().find_map(|(name, value)| {
        let why = match name {
            "transaction_read_only" if session.get(POOLS_OWN).is_some() => return None,
            "transaction_isolation" | "transaction_read_only" | "transaction_deferrable" => {
                "it would last for one transaction. Use the transaction's options"
            }
            "client_encoding" => "the driver needs UTF-8",
            "session_authorization" => "it would undo the role. Use role()",
            _ if is_behind_pooler && shapes_transactions(name) => {
                "behind a transaction pooler it would come after BEGIN. Use the transaction's options"
            }
            _ => declared::refusal(name, value)?,
        };
        Some(declared::explain(name, None, why))
    })
}

/// The words of a change's failure.
pub(in crate::drivers) fn explain(
    Change { name, value, .. }: &Change,
    error: &ServerError,
) -> String {
    // Errors of this class may show the value in any form, as in other units.
    let is_value = error.sqlstate.starts_with("22") && name != ROLE;
    let cause = if is_value { "the server does not accept its value" } else { &error.message };
    declared::explain(name, value.as_deref(), cause)
}

pub(in crate::drivers) const OUTLASTS_SESSION: &str = "not run, because it could end its transaction or savepoint halfway, and the declared session with that. \
    Send its statements one at a time, or inside transaction()";

/// Whether a text could go on after a COMMIT or a ROLLBACK of its own.
pub(in crate::drivers) fn may_outlast_transaction(reading: Reading, in_transaction: bool) -> bool {
    (reading.is_batch && (reading.effect == Effect::TransactionControl || reading.rolls_back))
        || (reading.runs_procedure && !in_transaction)
}
