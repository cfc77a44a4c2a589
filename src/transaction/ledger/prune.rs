//! Deleting old tokens, a few at a time.
//!
//! The table has no index on the time, and InnoDB locks every row that a DELETE looks at. So each
//! DELETE is held to a short range of the primary key.

use super::{Ledger, TABLE, send};
use crate::base::{Error, Site};
use crate::contract::Driver;
use crate::route::Servers;
use std::time::Duration;

/// Far longer than `RESOLVE_WITHIN`, so that no token is pruned while someone may ask for it.
const KEEP_FOR: Duration = Duration::from_secs(60 * 60);
/// The most rows that one DELETE looks at.
const BATCH: i64 = 1000;

impl<D: Driver> Ledger<D> {
    /// Halves the range of tokens until each part holds no more than a batch.
    pub(super) async fn prune(self, servers: Servers<D>, site: Site) -> Result<(), Error> {
        let mut ranges = vec![(u128::MIN, u128::MAX)];
        while let Some((first, last)) = ranges.pop() {
            let range = condition(first, last);
            let count = format!(
                "SELECT count(*) FROM (SELECT 1 AS one FROM {TABLE} WHERE {range} LIMIT {}) AS part",
                BATCH + 1
            );
            match send(&servers, site, self.query, count).await? {
                Some(0) => {}
                Some(rows) if rows > BATCH && first < last => {
                    let middle = first.midpoint(last);
                    ranges.extend([(middle + 1, last), (first, middle)]);
                }
                _ => {
                    let old = format!("written_at < {} - {}", self.unix_time, KEEP_FOR.as_secs());
                    let delete = format!("DELETE FROM {TABLE} WHERE {range} AND {old}");
                    send(&servers, site, self.execute, delete).await?;
                }
            }
        }
        Ok(())
    }
}

/// Neighbouring ranges share a bound and the outer ones are open, so no text falls between them.
fn condition(first: u128, last: u128) -> String {
    let from = if first == 0 { String::new() } else { format!("{first:032x}") };
    let until = last.checked_add(1).map(|next| format!(" AND token < '{next:032x}'"));
    format!("token >= '{from}'{}", until.unwrap_or_default())
}
