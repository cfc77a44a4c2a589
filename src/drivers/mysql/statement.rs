//! Running one statement through mysql_async's cache.

use super::connection::MySqlConnection;
use super::error::{Cause, MySqlError};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Params, Row, Statement, Value};
use mysql_common::named_params::ParsedNamedParams;

/// Which rows the caller keeps. The rest are read and dropped, so that a late error is seen.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    All,
    First,
    None,
}

/// Of a statement with several results, the rows are those of the first.
pub(super) struct Answer {
    pub(super) rows: Vec<Row>,
    found: u64,
    pub(super) affected: u64,
    pub(super) last_insert_id: Option<u64>,
}

impl Answer {
    pub(super) fn exactly_one(mut self) -> Result<Row, MySqlError> {
        let row = self.rows.pop().filter(|_| self.found == 1);
        row.ok_or(Cause::RowCount { expected: "one row", found: self.found }.into())
    }

    pub(super) fn at_most_one(mut self) -> Result<Option<Row>, MySqlError> {
        match self.found {
            0 | 1 => Ok(self.rows.pop()),
            found => Err(Cause::RowCount { expected: "at most one row", found }.into()),
        }
    }
}

pub(super) async fn fetch(
    connection: &mut MySqlConnection,
    sql: &str,
    params: Params,
    keep: Keep,
) -> Result<Answer, MySqlError> {
    let (mut text, values) = bind(sql, params)?;
    connection.reclaim().await?;
    // A statement stays bound to the database that it was prepared in, and the cache cannot be
    // cleared, so the text is made to miss it.
    if connection.name_changes > 0 {
        text.splice(..0, format!("/* {} */ ", connection.name_changes).bytes());
    }
    let requests = async |raw: &mut Conn| {
        let statement = raw.prep(text).await?;
        let answer = execute(raw, &statement, values, keep).await;
        if raw.opts().stmt_cache_size() == 0 && !raw.is_disconnected() {
            raw.close(statement).await?;
        }
        answer
    };
    connection.exchange(requests).await
}

/// Resolves named parameters here, because mysql_async closes the connection over a wrong name.
fn bind(sql: &str, params: Params) -> mysql_async::Result<(Vec<u8>, Vec<Value>)> {
    let parsed = ParsedNamedParams::parse(sql.as_bytes())?;
    let names: Vec<_> = parsed.params().iter().map(|name| name.to_vec()).collect();
    let values = params.into_values(Some(names.as_slice()).filter(|names| !names.is_empty()))?;
    Ok((parsed.query().to_vec(), values))
}

async fn execute(
    raw: &mut Conn,
    statement: &Statement,
    values: Vec<Value>,
    keep: Keep,
) -> mysql_async::Result<Answer> {
    // It would close the connection over this too.
    let (required, supplied) = (statement.num_params(), values.len());
    if usize::from(required) != supplied {
        return Err(DriverError::StmtParamsMismatch { required, supplied }.into());
    }
    let mut result = raw.exec_iter(statement, values).await?;
    let (mut rows, mut found) = (Vec::new(), 0);
    let take = |row| {
        if keep == Keep::All || (keep == Keep::First && found == 0) {
            rows.push(row);
        }
        found += 1;
    };
    result.for_each(take).await?;
    result.drop_result().await?;
    Ok(Answer { rows, found, affected: raw.affected_rows(), last_insert_id: raw.last_insert_id() })
}
