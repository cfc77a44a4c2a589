//! Results and COPY, in pieces. Each keeps its connection until it ends or is dropped.

use super::params::Params;
use super::read_ahead::ReadAhead;
use super::statement::Request;
use super::{Postgres, PostgresConnection};
use crate::driver::{BoxFuture, Operation, Writes};
use crate::drivers::pg::client::settle;
use crate::drivers::pg::error::{Cause, PostgresError};
use crate::drivers::pg::rules::{Amount, HELD_BACK};
use crate::drivers::pg::tries::{Tries, was_not_run};
use crate::{Error, ErrorKind};
use bytes::Bytes;
use futures::{FutureExt, Sink, SinkExt, Stream};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};
use tokio_postgres::{Client, CopyInSink, CopyOutStream, Row};

type ClientResult<T> = Result<T, tokio_postgres::Error>;

/// A client's stream or sink, and the operation that keeps others off the connection meanwhile.
#[expect(clippy::large_enum_variant, reason = "it is running for nearly all of its life")]
pub(super) enum Open<T> {
    /// The stream is dropped first, since its unread messages would block the clean-up's.
    Running {
        inner: Pin<Box<T>>,
        operation: Operation<Postgres>,
        errors_before: usize,
    },
    /// A COPY waits for its commit. The lock only keeps the type `Sync`.
    Ending(parking_lot::Mutex<BoxFuture<'static, Result<u64, Error>>>),
    Ended,
}

fn over() -> Error {
    Error::new(ErrorKind::Misuse, "the COPY has already ended")
}

impl<T: Send + 'static> Open<T> {
    fn new(
        (inner, errors_before): (T, usize),
        mut operation: Operation<Postgres>,
    ) -> Result<Self, Error> {
        operation.keep_streaming()?;
        Ok(Self::Running { inner: Box::pin(inner), operation, errors_before })
    }

    /// Polls the inner value. An error, or an answer that `is_last`, ends the operation.
    pub(super) fn poll_with<R>(
        &mut self,
        poll: impl FnOnce(Pin<&mut T>) -> Poll<ClientResult<R>>,
        is_last: impl FnOnce(&R) -> bool,
    ) -> Poll<Result<R, Error>> {
        let Self::Running { inner, .. } = self else { return Poll::Ready(Err(over())) };
        let result = match ready!(poll(inner.as_mut())) {
            Ok(answer) if !is_last(&answer) => return Poll::Ready(Ok(answer)),
            result => result,
        };
        let Self::Running { inner, operation, .. } = mem::replace(self, Self::Ended) else {
            return Poll::Ready(Err(over()));
        };
        drop(inner);
        Poll::Ready(operation.finish(result.map_err(Into::into)))
    }

    /// Ends a COPY. The client calls it done before the server has committed it, which may yet fail.
    fn poll_end(
        &mut self,
        cx: &mut Context<'_>,
        end: fn(Pin<Box<T>>) -> BoxFuture<'static, ClientResult<u64>>,
    ) -> Poll<Result<u64, Error>> {
        let mut ending = match mem::replace(self, Self::Ended) {
            Self::Running { inner, mut operation, errors_before } => Box::pin(async move {
                let step = operation.send(move |connection| {
                    Box::pin(async move {
                        let rows = end(inner).await?;
                        connection.confirm(errors_before).await.map(|()| rows)
                    })
                });
                step.await
            }),
            Self::Ending(ending) => ending.into_inner(),
            Self::Ended => return Poll::Ready(Err(over())),
        };
        let poll = ending.poll_unpin(cx);
        if poll.is_pending() {
            *self = Self::Ending(ending.into());
        }
        poll
    }

    /// Ends a COPY whose data has all been read, unless it has ended already.
    pub(super) fn poll_confirmed(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if matches!(self, Self::Ended) {
            return Poll::Ready(Ok(()));
        }
        let end = |data| {
            drop(data);
            async { Ok(0) }.boxed()
        };
        self.poll_end(cx, end).map_ok(drop)
    }
}

impl<T> fmt::Debug for Open<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::Ended) { "ended" } else { "open" })
    }
}

/// The rows of `query_stream`.
///
/// Dropping it early stops the query, and fails the transaction or savepoint that it is in.
#[derive(Debug)]
#[must_use = "dropping a stream stops its query"]
pub struct RowStream(Open<ReadAhead>);

impl Stream for RowStream {
    type Item = Result<Row, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if matches!(self.0, Open::Ended) {
            return Poll::Ready(None);
        }
        let next = |rows: Pin<&mut ReadAhead>| rows.get_mut().poll_next(cx);
        self.0.poll_with(next, Option::is_none).map(Result::transpose)
    }
}

/// The data of `copy_out`. Dropping it early does what dropping a [`RowStream`] does.
#[derive(Debug)]
#[must_use = "dropping a stream stops its query"]
pub struct CopyOut(Open<CopyOutStream>);

impl Stream for CopyOut {
    type Item = Result<Bytes, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if matches!(self.0, Open::Running { .. }) {
            let next = |data: Pin<&mut CopyOutStream>| data.poll_next(cx).map(Option::transpose);
            if let Some(piece) = ready!(self.0.poll_with(next, |_| false)).transpose() {
                return Poll::Ready(Some(piece));
            }
        }
        self.0.poll_confirmed(cx).map(|result| result.err().map(Err))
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
        poll_fn(|cx| self.poll_finish(cx)).await
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<u64, Error>> {
        self.0.poll_end(cx, |mut sink| Box::pin(async move { sink.as_mut().finish().await }))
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
        self.poll_finish(cx).map_ok(drop)
    }
}

impl PostgresConnection {
    /// The client, for a request whose answer is read after its step has ended.
    pub(super) fn opening(&mut self) -> &Client {
        self.io.seen.note_opening();
        self.update_caches();
        &self.client
    }

    /// Waits for the end of the request before, and fails if an error came that the client dropped.
    async fn confirm(&mut self, errors_before: usize) -> Result<(), PostgresError> {
        settle(self).await?;
        let heard = &self.io.heard;
        match heard.last_error().filter(|_| heard.errors() != errors_before) {
            Some(error) => Err(Cause::Server(Box::new(error), None).into()),
            None => Ok(()),
        }
    }
}

impl Request<'_> {
    pub(super) async fn stream(mut self, params: Params<'_>) -> Result<RowStream, Error> {
        let reading = self.reading;
        let mut tries = Tries::default();
        self.check_calls().await?;
        let ahead = if self.operation.may_use_replica() { HELD_BACK } else { Amount::default() };
        let rows = loop {
            let opened = match self.bind(params).await {
                Ok(bound) => {
                    let open = self.operation.run(async move |connection| {
                        connection.note(reading);
                        let rows = bound.open(connection.opening()).await;
                        let rows = async { ReadAhead::new(rows?, ahead).await }.await;
                        rows.map_err(|error| connection.explain_for(bound.is_fresh, error))
                    });
                    open.await
                }
                Err(error) => Err(error),
            };
            if let Some(opened) = tries.settle(&mut self.operation, opened) {
                break opened?;
            }
        };
        Open::new((rows, 0), self.operation).map(RowStream)
    }

    pub(super) async fn copy_out(self) -> Result<CopyOut, Error> {
        self.open_copy_out(|data| data).await.map(CopyOut)
    }

    pub(super) async fn open_copy_out<T: Send + 'static>(
        mut self,
        reader: impl FnOnce(CopyOutStream) -> T,
    ) -> Result<Open<T>, Error> {
        self.check_calls().await?;
        let (data, errors_before) = loop {
            let sql = self.sql.to_owned();
            let open = self.operation.run(async move |connection| {
                let statement = connection.opening().prepare(&sql).await?;
                let errors_before = connection.io.heard.errors();
                Ok((connection.client.copy_out(&statement).await?, errors_before))
            });
            let opened = open.await;
            if let Some(opened) = Tries::default().settle(&mut self.operation, opened) {
                break opened?;
            }
        };
        Open::new((reader(data), errors_before), self.operation)
    }

    pub(super) async fn copy_in(mut self) -> Result<CopyIn, Error> {
        // Inside `on_replica` that refuses it before any look at the catalog.
        self.reading.access = Writes::Yes;
        self.operation.mark_writes(Writes::Yes);
        self.check_calls().await?;
        let opened = loop {
            let sql = self.sql.to_owned();
            let open = self.operation.run(async move |connection| {
                let statement = connection.opening().prepare(&sql).await?;
                let (errors_before, wire) = (connection.io.heard.errors(), &connection.io.wire);
                // The request is queued at its first poll, so a drop cannot come between the two.
                wire.lock().is_copy_next = true;
                let sink = connection.client.copy_in(&statement).await;
                wire.lock().is_copy_next = false;
                Ok((sink?, errors_before))
            });
            let opened = open.await;
            if !opened.as_ref().is_err_and(was_not_run::<PostgresConnection>) {
                break opened?;
            }
        };
        Open::new(opened, self.operation).map(CopyIn)
    }
}
