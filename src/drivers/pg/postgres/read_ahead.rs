//! A query's rows, of which the first have been read already.

use crate::drivers::pg::rules::Amount;
use futures::stream::Fuse;
use futures::{StreamExt, TryStreamExt};
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio_postgres::{Error, Row, RowStream};

pub(super) struct ReadAhead {
    first: std::vec::IntoIter<Row>,
    rest: Fuse<Pin<Box<RowStream>>>,
}

impl ReadAhead {
    pub(super) async fn new(rows: RowStream, limit: Amount) -> Result<Self, Error> {
        let mut rest = Box::pin(rows).fuse();
        let (mut first, mut read) = (Vec::new(), Amount::default());
        while read.is_below(limit)
            && let Some(row) = rest.try_next().await?
        {
            read.add_row(row.raw_size_bytes());
            first.push(row);
        }
        Ok(Self { first: first.into_iter(), rest })
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Row>, Error>> {
        match self.first.next() {
            Some(row) => Poll::Ready(Ok(Some(row))),
            None => self.rest.poll_next_unpin(cx).map(Option::transpose),
        }
    }
}
