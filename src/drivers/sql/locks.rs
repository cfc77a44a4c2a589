//! The functions that take or end a lock which outlasts its transaction.

use super::lexer::Token;

#[rustfmt::skip]
pub(super) const PG_LOCKS: &[&str] = &[
    "pg_advisory_lock", "pg_advisory_lock_shared", "pg_try_advisory_lock", "pg_try_advisory_lock_shared",
];
pub(super) const PG_UNLOCKS: &[&str] =
    &["pg_advisory_unlock", "pg_advisory_unlock_shared", "pg_advisory_unlock_all"];
pub(super) const MYSQL_LOCKS: &[&str] = &["get_lock"];
pub(super) const MYSQL_UNLOCKS: &[&str] = &["release_lock", "release_all_locks"];

pub(super) fn takes_lock(name: Token<'_>) -> bool {
    name.spells(PG_LOCKS) || name.spells(MYSQL_LOCKS)
}

pub(super) fn ends_lock(name: Token<'_>) -> bool {
    name.spells(PG_UNLOCKS) || name.spells(MYSQL_UNLOCKS)
}
