//! Results and COPY, in pieces. Each keeps its connection until it ends or is dropped.

use super::Postgres;
use super::params::Params;
use super::statement::Request;
use crate::Error;
use crate::ErrorKind;
use crate::driver::Operation;
use bytes::Bytes;
use futures::{Sink, SinkExt, Stream, StreamExt};
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio_postgres::{CopyInSink, CopyOutStream, Row};

/// A client's stream or sink, and the operation that keeps others off the connection meanwhile.
/// The stream is dropped first, since its unread messages would block the clean-up's.
struct Open<T>(Option<(Pin<Box<T>>, Operation<Postgres>)>);

impl<T> Open<T> {
    fn new(inner: T, mut operation: Operation<Postgres>) -> Result<Self, Error> {
        operation.keep_streaming()?;
        Ok(Self(Some((Box::pin(inner), operation))))
    }

    /// Polls the inner value. An error, or an answer that `is_last`, ends the operation.
    fn poll_with<R>(
        &mut self,
        poll: impl FnOnce(Pin<&mut T>) -> Poll<Result<R, tokio_postgres::Error>>,
        is_last: impl FnOnce(&R) -> bool,
    ) -> Poll<Result<R, Error>> {
        let over = || Error::new(ErrorKind::Misuse, "the COPY has already ended");
        let result = match ready!(poll(self.0.as_mut().ok_or_else(over)?.0.as_mut())) {
            Ok(answer) if !is_last(&answer) => return Poll::Ready(Ok(answer)),
            result => result,
        };
        let (inner, operation) = self.0.take().ok_or_else(over)?;
        drop(inner);
        Poll::Ready(operation.finish(result.map_err(Into::into)))
    }

    fn poll_item<I>(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<I, Error>>>
    where
        T: Stream<Item = Result<I, tokio_postgres::Error>>,
    {
        if self.0.is_none() {
            return Poll::Ready(None);
        }
        self.poll_with(
            |mut stream| stream.poll_next_unpin(cx).map(Option::transpose),
            Option::is_none,
        )
        .map(Result::transpose)
    }
}

impl<T> fmt::Debug for Open<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "open" } else { "ended" })
    }
}

/// The rows of `query_stream`.
///
/// Dropping it early stops the query, and fails the transaction or savepoint that it is in.
#[derive(Debug)]
#[must_use = "dropping a stream stops its query"]
pub struct RowStream(Open<tokio_postgres::RowStream>);

impl Stream for RowStream {
    type Item = Result<Row, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_item(cx)
    }
}

/// The data of `copy_out`. Dropping it early does what dropping a [`RowStream`] does.
#[derive(Debug)]
#[must_use = "dropping a stream stops its query"]
pub struct CopyOut(Open<CopyOutStream>);

impl Stream for CopyOut {
    type Item = Result<Bytes, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_item(cx)
    }
}

/// Takes the data of `copy_in`, as a [`Sink`] or through [`write`](Self::write).
///
/// Dropping it before [`finish`](Self::finish) aborts the COPY, and fails the transaction or
/// savepoint that it is in.
#[derive(Debug)]
#[must_use = "a COPY is aborted unless it is finished"]
pub struct CopyIn(Open<CopyInSink<Bytes>>);

impl CopyIn {
    /// Sends a piece of the data. If this is cancelled, the piece may or may not have been sent.
    pub async fn write(&mut self, data: impl Into<Bytes>) -> Result<(), Error> {
        self.feed(data.into()).await
    }

    /// Ends the data, and returns how many rows were copied. If this is cancelled outside a
    /// transaction, the rows may or may not have been stored.
    pub async fn finish(mut self) -> Result<u64, Error> {
        poll_fn(|cx| self.0.poll_with(|sink| sink.poll_finish(cx), |_| true)).await
    }
}

impl Sink<Bytes> for CopyIn {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_with(|sink| sink.poll_ready(cx), |()| false)
    }

    fn start_send(mut self: Pin<&mut Self>, data: Bytes) -> Result<(), Error> {
        match self.0.poll_with(|sink| Poll::Ready(sink.start_send(data)), |()| false) {
            Poll::Ready(Err(error)) => Err(error),
            _ => Ok(()),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_with(|sink| sink.poll_flush(cx), |()| false)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_with(|sink| sink.poll_close(cx), |()| true)
    }
}

impl Request<'_> {
    pub(super) async fn stream(mut self, params: Params<'_>) -> Result<RowStream, Error> {
        let reading = self.reading;
        let mut may_be_stale = true;
        let rows = loop {
            let bound = self.bind(params).await?;
            let open = self.operation.run(async move |connection| {
                connection.cancel_early_reset();
                connection.note(reading);
                let rows = bound.open(connection).await;
                rows.map_err(|error| connection.explain_for(&bound, error))
            });
            match open.await {
                Err(error) if std::mem::take(&mut may_be_stale) && self.may_repeat(&error) => {}
                result => break result?,
            }
        };
        Open::new(rows, self.operation).map(RowStream)
    }

    pub(super) async fn copy_out(mut self) -> Result<CopyOut, Error> {
        let sql = self.sql.to_owned();
        let data = self
            .operation
            .run(async move |connection| Ok(connection.copy_out(sql.as_str()).await?))
            .await?;
        Open::new(data, self.operation).map(CopyOut)
    }

    pub(super) async fn copy_in(mut self) -> Result<CopyIn, Error> {
        let sql = self.sql.to_owned();
        let sink = self
            .operation
            .run(async move |connection| Ok(connection.copy_in(sql.as_str()).await?))
            .await?;
        Open::new(sink, self.operation).map(CopyIn)
    }
}
