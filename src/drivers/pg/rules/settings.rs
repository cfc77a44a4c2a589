//! Which settings can be declared, and what depends on them.

use super::ServerError;
use crate::Session;
use crate::driver::Effect;
use crate::drivers::declared::{self, Change, ROLE};
use crate::drivers::sql::Reading;

pub(crate) const READ_ONLY: &str = "default_transaction_read_only";
/// The server cuts a longer name short in a command, and not in a function's argument.
const LONGEST_NAME: usize = 63;

pub(crate) const UNKNOWN_PROXY: &str = "There is a proxy in front of the server, which may give each transaction \
    another backend. If it keeps one for the whole session, say so with `pgbouncer=false` in the URL";
pub(crate) const TOO_LATE: &str =
    "behind a transaction pooler it would come after BEGIN. Use the transaction's options";

pub(crate) fn read_only_session() -> Session {
    Session::new().set(READ_ONLY, "on")
}

/// Whether it has transactions begin read-only.
pub(crate) fn is_read_only(session: &Session) -> bool {
    let is_off =
        |value: &str| ["off", "false", "no", "0", "f", "n"].contains(&&*value.to_lowercase());
    session.get(READ_ONLY).is_some_and(|value| !is_off(value))
}

/// Whether it must be set before a transaction begins.
pub(crate) fn shapes_transactions(name: &str) -> bool {
    name.starts_with("default_transaction_")
}

/// Why a session cannot be applied, if that is known without asking the server. `is_too_late` tells
/// the defaults of transactions that could be set only after BEGIN.
pub(crate) fn refusal(session: &Session, is_too_late: impl Fn(&str) -> bool) -> Option<String> {
    session.settings().find_map(|(name, value)| {
        let why = match name {
            "transaction_isolation" | "transaction_read_only" | "transaction_deferrable" => {
                "it would last for one transaction. Use the transaction's options"
            }
            "client_encoding" => "the driver needs UTF-8",
            "session_authorization" => "it would undo the role. Use role()",
            _ if shapes_transactions(name) && is_too_late(name) => TOO_LATE,
            _ if name.contains('\0') => "its name has a NUL character",
            _ if name.split('.').any(|part| part.len() > LONGEST_NAME) => {
                "a part of its name is longer than 63 bytes"
            }
            _ => declared::refusal(name, value)?,
        };
        Some(declared::explain(name, None, why))
    })
}

/// The words of a change's failure.
pub(crate) fn explain(Change { name, value, .. }: &Change, error: &ServerError) -> String {
    // Errors of this class may show the value in any form, as in other units.
    let is_value = error.sqlstate.starts_with("22") && name != ROLE;
    let cause = if is_value { "the server does not accept its value" } else { &error.message };
    declared::explain(name, value.as_deref(), cause)
}

pub(crate) const OUTLASTS_SESSION: &str = "it could end its transaction or savepoint halfway, and the declared session with that. \
    Send its statements one at a time, or inside transaction()";

pub(crate) fn changed_by_hand(name: &str) -> String {
    format!("it would change {name:?}, which the declared session sets. Nest with_session instead")
}

pub(crate) fn changed_unseen(name: &str) -> String {
    format!(
        "an earlier statement has changed {name:?}, which the declared session sets. Nest with_session instead"
    )
}

/// Whether a text could go on after a COMMIT or a ROLLBACK of its own.
pub(crate) fn may_outlast_transaction(reading: Reading) -> bool {
    reading.is_batch && (reading.effect == Effect::TransactionControl || reading.rolls_back)
}
