//! COPY in the binary format, a row at a time.

use super::statement::Request;
use super::stream::{CopyIn, Open};
use crate::driver::Writes;
use crate::drivers::pg::tries::Tries;
use crate::drivers::sql::{Copied, copied};
use crate::{BoxError, Error, ErrorKind};
use bytes::{BufMut, Bytes, BytesMut};
use futures::{SinkExt, Stream};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio_postgres::binary_copy::{BinaryCopyOutRow, BinaryCopyOutStream};
use tokio_postgres::types::{Format, IsNull, Kind, ToSql, Type};
use tokio_postgres::{Client, SimpleQueryMessage};

/// The signature, no flags, and an extension of no length.
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
/// A row of -1 columns.
const TRAILER: &[u8] = b"\xff\xff";
/// In place of a value's length.
const NULL: i32 = -1;

/// Takes the rows of `copy_in_binary`.
///
/// Dropping it before [`finish`](Self::finish) aborts the COPY, and fails the transaction or
/// savepoint that it is in.
// tokio-postgres's own writer panics on a row of the wrong length, and keeps half of a bad one.
#[derive(Debug)]
#[must_use = "a COPY is aborted unless it is finished"]
pub struct BinaryCopyIn {
    data: CopyIn,
    types: Vec<Type>,
    buffer: BytesMut,
}

impl BinaryCopyIn {
    /// Sends a row. If this is cancelled, none of the row is sent.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Statement`] if the values do not fit the types, in number or in kind. None of that
    /// row is sent, and the COPY can go on. What the server refuses shows at [`finish`](Self::finish).
    pub async fn write(&mut self, row: &[&(dyn ToSql + Sync)]) -> Result<(), Error> {
        poll_fn(|cx| self.data.poll_ready_unpin(cx)).await?;
        self.buffer.clear();
        encode_row(row, &self.types, &mut self.buffer).map_err(|cause| {
            Error::new(ErrorKind::Statement, format!("cannot copy the row: {cause}"))
        })?;
        self.data.start_send_unpin(self.buffer.split().freeze())
    }

    /// Ends the data, and returns how many rows were copied. If this is cancelled outside a
    /// transaction, the rows may or may not have been stored.
    pub async fn finish(mut self) -> Result<u64, Error> {
        self.data.write(Bytes::from_static(TRAILER)).await?;
        self.data.finish().await
    }
}

fn encode_row(
    row: &[&(dyn ToSql + Sync)],
    types: &[Type],
    out: &mut BytesMut,
) -> Result<(), String> {
    if row.len() != types.len() {
        return Err(format!("it has {} values, and {} types were given", row.len(), types.len()));
    }
    out.put_i16(row.len().try_into().map_err(|_| "it has too many columns")?);
    for ((value, ty), number) in row.iter().zip(types).zip(1..) {
        encode_value(*value, ty, out).map_err(|cause| format!("column {number}: {cause}"))?;
    }
    Ok(())
}

fn encode_value(value: &dyn ToSql, ty: &Type, out: &mut BytesMut) -> Result<(), BoxError> {
    let start = out.len();
    out.put_i32(NULL);
    let data = out.len();
    if let IsNull::Yes = value.to_sql_checked(ty, out)? {
        out.truncate(data);
        return Ok(());
    } else if let Format::Text = value.encode_format(ty) {
        return Err("the value has no binary form".into());
    }
    let length = out.len().checked_sub(data).ok_or("the value erased its buffer")?;
    let length = i32::try_from(length).map_err(|_| "the value is too large")?;
    out[start..data].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

/// The rows of `copy_out_binary`.
///
/// Dropping it early stops the COPY, and fails the transaction or savepoint that it is in. So does
/// a row that has another number of columns than there are types.
#[derive(Debug)]
#[must_use = "dropping a stream stops its query"]
pub struct BinaryCopyOut {
    rows: Open<BinaryCopyOutStream>,
    /// The data ended without the format's last mark.
    is_cut_short: bool,
}

impl Stream for BinaryCopyOut {
    type Item = Result<BinaryCopyOutRow, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if matches!(self.rows, Open::Running { .. }) {
            // Only the server's errors end the statement. After any other it may still be running.
            let next = |rows: Pin<&mut BinaryCopyOutStream>| {
                rows.poll_next(cx).map(|row| match row {
                    Some(Err(error)) if error.as_db_error().is_some() => Err(error),
                    row => Ok(row),
                })
            };
            match ready!(self.rows.poll_with(next, |_| false))? {
                Some(Ok(row)) => return Poll::Ready(Some(Ok(row))),
                // The client says this of an empty COPY in another format too. Its end will tell.
                Some(Err(error)) if error.is_closed() => self.is_cut_short = true,
                Some(Err(error)) => {
                    self.rows = Open::Ended;
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    return Poll::Ready(Some(Err(unreadable(cause))));
                }
                None => {}
            }
        }
        ready!(self.rows.poll_confirmed(cx))?;
        let is_cut_short = std::mem::take(&mut self.is_cut_short);
        Poll::Ready(is_cut_short.then(|| Err(unreadable("the data has no header"))))
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    let words = format!(
        "cannot read the COPY: {cause}. It needs `(FORMAT binary)`, and one type for each column"
    );
    Error::new(ErrorKind::Statement, words)
}

impl Request<'_> {
    pub(super) async fn copy_in_binary(mut self, types: &[Type]) -> Result<BinaryCopyIn, Error> {
        self.operation.mark_writes(Writes::Yes);
        self.check_types(types).await?;
        let mut data = self.copy_in().await?;
        data.write(Bytes::from_static(HEADER)).await?;
        Ok(BinaryCopyIn { data, types: types.to_vec(), buffer: BytesMut::new() })
    }

    pub(super) async fn copy_out_binary(mut self, types: &[Type]) -> Result<BinaryCopyOut, Error> {
        self.check_types(types).await?;
        let rows = self.open_copy_out(|data| BinaryCopyOutStream::new(data, types)).await?;
        Ok(BinaryCopyOut { rows, is_cut_short: false })
    }

    /// The format carries no types, so bytes of the wrong one would pass for another value.
    async fn check_types(&mut self, types: &[Type]) -> Result<(), Error> {
        let misuse = |words| Error::new(ErrorKind::Misuse, words);
        let count = types.len();
        let columns = loop {
            let copied =
                copied(self.sql).ok_or_else(|| misuse("the statement is not a COPY".into()))?;
            let step = self.operation.send(move |connection| {
                Box::pin(async move { Ok(columns(connection.opening(), copied, count).await?) })
            });
            let columns = step.await;
            if let Some(columns) = Tries::default().settle(&mut self.operation, columns) {
                break columns?;
            }
        };
        match columns.iter().zip(types).find(|((_, actual), given)| !is_same_form(actual, given)) {
            Some(((name, actual), given)) => Err(misuse(format!(
                "the COPY was not run: its column {name:?} is of type {actual}, and {given} was given for it"
            ))),
            None => Ok(()),
        }
    }
}

/// Their names and types. A table that has just `expected` columns need not be asked which are generated.
async fn columns(
    client: &Client,
    Copied { query, is_whole_table }: Copied,
    expected: usize,
) -> Result<Vec<(String, Type)>, tokio_postgres::Error> {
    let statement = client.prepare(&query).await?;
    let mut columns = Vec::from_iter(statement.columns());
    let table = columns.first().and_then(|column| column.table_oid());
    if let Some(table) = table.filter(|_| is_whole_table && columns.len() != expected) {
        let generated = format!(
            "SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = {table} AND attgenerated <> ''"
        );
        for message in client.simple_query(&generated).await? {
            if let SimpleQueryMessage::Row(row) = message {
                let name = row.try_get(0)?;
                columns.retain(|column| Some(column.name()) != name);
            }
        }
    }
    Ok(columns.iter().map(|it| (it.name().to_owned(), it.type_().clone())).collect())
}

fn is_same_form(one: &Type, other: &Type) -> bool {
    let is_text = |ty: &Type| {
        [Type::TEXT, Type::VARCHAR, Type::BPCHAR, Type::NAME, Type::JSON, Type::XML].contains(ty)
            || matches!(ty.kind(), Kind::Enum(_))
            || ty.name() == "citext"
    };
    match (one.kind(), other.kind()) {
        (Kind::Domain(base), _) => is_same_form(base, other),
        (_, Kind::Domain(base)) => is_same_form(one, base),
        (Kind::Array(one), Kind::Array(other)) => is_same_form(one, other),
        _ => one.oid() == other.oid() || (is_text(one) && is_text(other)),
    }
}
