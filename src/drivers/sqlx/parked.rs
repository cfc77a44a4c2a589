//! sqlx's connection, which a task keeps while its reset is deferred.
//!
//! sqlx waits for each answer before it sends more, so a reset can only be merged with the next
//! owner's BEGIN. Any other owner would wait for it. So it is deferred only for a moment, which is
//! enough on a busy pool.

use super::lendable::Lendable;
use futures::channel::oneshot;
use sqlx_core::Error;
use sqlx_core::executor::Executor;
use sqlx_core::sql_str::AssertSqlSafe;
use sqlx_postgres::PgConnection;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::timeout;

const MERGED_WITHIN: Duration = Duration::from_millis(2);
const RECALLED: &str = "the pool flushes a deferred reset before anyone uses the connection";

/// The connection, and whether the task has reset it. One whose reset failed is closed at once.
type Returned = Result<(Lendable, bool), Error>;

pub(super) struct Parkable {
    /// `None` while it is parked or lent, and if it has not come back from there.
    pub(super) connection: Option<Lendable>,
    parked: Option<Parked>,
    /// The one that has the socket.
    pub(super) runtime: Handle,
}

struct Parked {
    recall: Option<oneshot::Sender<()>>,
    task: JoinHandle<Returned>,
    time: Duration,
}

impl Parkable {
    pub(super) fn new(connection: Lendable) -> Self {
        Self { connection: Some(connection), parked: None, runtime: Handle::current() }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.connection.is_none() && self.parked.is_none()
    }

    pub(super) fn take(&mut self) -> Result<Lendable, Error> {
        self.connection.take().ok_or_else(lost)
    }

    pub(super) fn park(&mut self, reset: Arc<str>, time: Duration) {
        let Some(mut connection) = self.connection.take() else { return };
        let (recall, recalled) = oneshot::channel();
        let limit = Limit { runtime: self.runtime.clone(), time };
        let task = self.runtime.spawn(async move {
            let is_unclaimed = timeout(MERGED_WITHIN, recalled).await.is_err();
            if is_unclaimed {
                limit.on(connection.execute(AssertSqlSafe(reset))).await?;
            }
            Ok((connection, is_unclaimed))
        });
        self.parked = Some(Parked { recall: Some(recall), task, time });
    }

    /// Takes the connection back. `Some` if its reset has yet to be sent.
    pub(super) async fn recall(&mut self) -> Result<Option<Limit>, Error> {
        let Some(parked) = &mut self.parked else { return Ok(None) };
        parked.recall = None;
        let (returned, time) = ((&mut parked.task).await, parked.time);
        self.parked = None;
        let (connection, is_reset) = returned.map_err(io::Error::from)??;
        self.connection = Some(connection);
        Ok((!is_reset).then(|| Limit { runtime: self.runtime.clone(), time }))
    }
}

pub(super) fn lost() -> Error {
    io::Error::from(io::ErrorKind::NotConnected).into()
}

/// How long a reset may take, by the pool's clock. The caller's may be paused, or missing.
pub(super) struct Limit {
    runtime: Handle,
    time: Duration,
}

impl Limit {
    pub(super) async fn on<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<(), Error> {
        let limited = {
            let _context = self.runtime.enter();
            timeout(self.time, work)
        };
        limited.await.map_err(io::Error::from)?.map(drop)
    }
}

impl From<Parkable> for PgConnection {
    fn from(parkable: Parkable) -> Self {
        parkable.connection.expect(RECALLED).into()
    }
}

impl Deref for Parkable {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.connection.as_ref().expect(RECALLED)
    }
}

impl DerefMut for Parkable {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.connection.as_mut().expect(RECALLED)
    }
}
