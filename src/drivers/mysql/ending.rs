//! Finding out how a transaction ended, when the pool did not end it.
//!
//! The server's status says only that none is open. Its counts of the session's commands can
//! show that nothing but a rollback could have ended it.

use super::commands::never_commits;
use super::error::MySqlError;
use super::session::show;
use mysql_async::Conn;

const COUNTS: &str = "SHOW SESSION STATUS WHERE Value <> '0' \
                      AND (LEFT(Variable_name, 4) = 'Com_' OR Variable_name = 'Handler_rollback')";
const ROLLBACKS: [&str; 2] = ["Com_rollback", "Handler_rollback"];

/// What the counts were after the last reset, plus the pool's own commands since.
#[derive(Clone, Copy, Default)]
pub(super) struct Sent {
    pub(super) begins: u64,
    pub(super) commits: u64,
    pub(super) prepares: u64,
    rollbacks: [u64; 2],
}

impl Sent {
    /// The driver prepares one statement for itself.
    pub(super) fn at_login() -> Self {
        Self { prepares: 1, ..Self::default() }
    }

    /// For a reset that leaves the counts as they are.
    pub(super) fn so_far(count: impl Fn(&str) -> u64) -> Self {
        Self {
            begins: count("Com_begin"),
            commits: count("Com_commit"),
            prepares: count("Com_stmt_prepare"),
            rollbacks: ROLLBACKS.map(count),
        }
    }
}

pub(super) async fn was_rolled_back(raw: &mut Conn, sent: Sent) -> Result<bool, MySqlError> {
    let counts = show(raw, COUNTS).await?;
    let is_accounted_for = |(name, count): (&String, &String)| match name.strip_prefix("Com_") {
        Some("begin") => count.parse() == Ok(sent.begins),
        Some("commit") => count.parse() == Ok(sent.commits),
        Some(command) => never_commits(command),
        None => true,
    };
    let has_rolled_back = (ROLLBACKS.iter().zip(sent.rollbacks))
        .any(|(name, before)| counts.get(*name).is_some_and(|count| count.parse() != Ok(before)));
    Ok(has_rolled_back && counts.iter().all(is_accounted_for))
}
