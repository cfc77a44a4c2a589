//! One suite that every driver should pass, for authors of drivers.
//!
//! Implement [`Probes`] against a real server, and call [`check`] from a test on a tokio runtime
//! with real time. A [`Transactional`] driver also implements
//! [`TransactionProbes`] and calls [`check_transactions`]. Later versions may add checks.
//!
//! ```rust
//! use scopepool::conformance::{TransactionProbes, check, check_transactions};
//! use scopepool::driver::Transactional;
//!
//! async fn assert_conforms(probes: &impl TransactionProbes<Driver: Transactional>) {
//!     check(probes).await.assert_passed();
//!     check_transactions(probes).await.assert_passed();
//! }
//! ```
//!
//! | Function | What it checks |
//! |---|---|
//! | `check` | A scope has one connection and shares it with no other scope. A connection is reused, and clean. An abandoned statement stops and harms no later one. One that times out fails, and is not called stopped while it runs. A killed connection is replaced, and a lost session is not silent. A leaked handle is revoked, and a leaked guard reclaimed. |
//! | `check_transactions` | A lone write commits, and a refused one keeps its session. `Ok` commits and `Err` rolls back. A transaction that is killed before its COMMIT reports what the store shows. A savepoint rolls back alone. A swallowed error or a dropped statement commits nothing. A cancelled transaction does not reach the next owner. |
//!
//! A driver with no server leaves `kill` out, and `Findings::skipped` then names two checks.

mod findings;
mod probes;
mod sessions;
mod stage;
mod transactions;

pub use findings::Findings;
pub use probes::{Probes, TransactionProbes};

use crate::driver::Transactional;

/// Runs each check in turn, on pools of its own. A check is named for its function.
macro_rules! run {
    ($probes:expr, $module:ident: $($check:ident),* $(,)?) => {{
        let mut findings = Findings::new();
        $(findings.record(stringify!($check), stage::play($probes, $module::$check).await);)*
        findings
    }};
}

/// Checks ownership, the reset, abandoned and timed-out statements, killed connections and leaks.
///
/// It opens a handful of connections at a time. A check that hangs fails after 30 s. Cancelling
/// drops its pools.
pub async fn check<P: Probes>(probes: &P) -> Findings {
    run!(probes, sessions:
        a_scope_has_one_connection,
        scopes_do_not_share,
        a_connection_is_reused,
        the_next_owner_gets_a_clean_session,
        an_abandoned_statement_stops,
        a_timed_out_statement_fails_and_stops,
        a_killed_connection_is_replaced,
        a_lost_session_is_not_silent,
        a_leaked_handle_is_revoked,
        a_leaked_guard_is_reclaimed,
    )
}

/// Checks commits, rollbacks, savepoints, and failed and cancelled transactions.
///
/// The store must start empty. Otherwise it is like [`check`], also when cancelled.
pub async fn check_transactions<P>(probes: &P) -> Findings
where
    P: TransactionProbes<Driver: Transactional>,
{
    run!(probes, transactions:
        a_lone_write_commits,
        a_refused_write_keeps_its_session,
        ok_commits,
        a_killed_transaction_tells_the_truth,
        err_rolls_back,
        a_savepoint_rolls_back_alone,
        a_swallowed_error_commits_nothing,
        a_dropped_statement_commits_nothing,
        a_cancelled_transaction_does_not_reach_the_next_owner,
    )
}
