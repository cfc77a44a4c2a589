//! What each command can do, by the name under which the server counts it, without `Com_`.
//!
//! The lists give how the names begin. Whatever a command runs in turn is counted too.

/// These never commit, and leave nothing that SQL cannot undo.
const ORDINARY: &[&str] = &[
    "select",
    "insert",
    "update",
    "delete",
    "replace",
    "do",
    "show",
    "stmt",
    "call",
    "compound",
    "signal",
    "resignal",
    "get_diagnostics",
    "set_option",
    "change_db",
    "admin_commands",
    "savepoint",
    "release_savepoint",
    "rollback",
    "empty_query",
    "multi",
];

pub(super) fn never_commits(command: &str) -> bool {
    is_ordinary_or(
        command,
        &["prepare_sql", "execute", "dealloc", "set_role", "create_temporary", "drop_temporary"],
    )
}

/// Whether the reset on a Galera node undoes all that it leaves in the session.
pub(super) fn is_undoable(command: &str) -> bool {
    is_ordinary_or(command, &["execute_immediate", "begin", "commit"])
}

pub(super) fn writes(command: &str) -> bool {
    let starts = ["insert", "update", "delete", "replace", "load"];
    starts.iter().any(|start| command.starts_with(start))
}

fn is_ordinary_or(command: &str, others: &[&str]) -> bool {
    ORDINARY.iter().chain(others).any(|start| command.starts_with(start))
}
