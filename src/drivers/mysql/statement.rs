//! Running one statement through mysql_async's cache.

use super::catalog::Reach;
use super::connection::MySqlConnection;
use super::error::MySqlError;
use crate::drivers::rows::{Keep, Rows};
use crate::drivers::sql::Reading;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Params, Row, Statement, Value};
use mysql_common::named_params::ParsedNamedParams;

/// Of a statement with several results, the rows are those of the first.
pub(super) struct Answer {
    pub(super) rows: Rows<Row>,
    pub(super) affected: u64,
    pub(super) last_insert_id: Option<u64>,
}

pub(super) async fn fetch(
    connection: &mut MySqlConnection,
    sql: &str,
    known: (Reading, Reach),
    params: Params,
    keep: Keep,
) -> Result<Answer, MySqlError> {
    let key = connection.declared.cache_key(sql);
    let (mut text, values) = bind(key.as_deref().unwrap_or(sql), params)?;
    connection.owner.has_called = true;
    connection.reclaim().await?;
    // A statement stays bound to the database that it was prepared in, and the cache cannot be
    // cleared, so the text is made to miss it.
    if connection.name_changes > 0 {
        text.splice(..0, format!("/* {} */ ", connection.name_changes).bytes());
    }
    let mut largest = text.len().max(values.iter().map(size).sum());
    connection.note_request(sql, largest);
    let mut id = 0;
    let requests = async |raw: &mut Conn| {
        let statement = raw.prep(text).await?;
        id = statement.id();
        let answer = execute(raw, &statement, values, keep, &mut largest).await;
        if raw.opts().stmt_cache_size() == 0 && !raw.is_disconnected() {
            raw.close(statement).await?;
        }
        answer
    };
    let answer = connection.statement(known, requests).await;
    connection.count_prepared(id);
    connection.largest_message = connection.largest_message.max(largest);
    answer
}

fn size(value: &Value) -> usize {
    if let Value::Bytes(bytes) = value { bytes.len() } else { 0 }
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
    largest_row: &mut usize,
) -> mysql_async::Result<Answer> {
    // It would close the connection over this too.
    let (required, supplied) = (statement.num_params(), values.len());
    if usize::from(required) != supplied {
        return Err(DriverError::StmtParamsMismatch { required, supplied }.into());
    }
    let mut result = raw.exec_iter(statement, values).await?;
    let mut rows = Rows::new(keep);
    let take = |row: Row| {
        let values = (0..row.len()).filter_map(|index| row.as_ref(index));
        *largest_row = values.map(size).sum::<usize>().max(*largest_row);
        rows.push(row);
    };
    result.for_each(take).await?;
    result.drop_result().await?;
    Ok(Answer { rows, affected: raw.affected_rows(), last_insert_id: raw.last_insert_id() })
}
