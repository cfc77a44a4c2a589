//! sqlx's connection, which a task keeps while its reset is deferred.
//!
//! sqlx waits for each answer before it sends more, so a reset can only be merged with the next
//! owner's BEGIN. Any other owner would wait for it. So it is deferred only for a moment, which is
//! enough on a busy pool.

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

/// The connection, and how its reset went if the task has sent that.
type Returned = (PgConnection, Option<Result<(), Error>>);

pub(super) struct Parkable {
    /// `None` while it is parked.
    pub(super) connection: Option<PgConnection>,
    parked: Option<Parked>,
    /// The one that has the socket.
    runtime: Handle,
}

struct Parked {
    recall: Option<oneshot::Sender<()>>,
    task: JoinHandle<Returned>,
    limit: Duration,
}

impl Parkable {
    pub(super) fn new(connection: PgConnection) -> Self {
        Self { connection: Some(connection), parked: None, runtime: Handle::current() }
    }

    pub(super) fn park(&mut self, reset: Arc<str>, limit: Duration) {
        let Some(mut connection) = self.connection.take() else { return };
        let (recall, recalled) = oneshot::channel();
        let task = self.runtime.spawn(async move {
            let reset = match timeout(MERGED_WITHIN, recalled).await {
                Ok(_) => None,
                Err(_) => Some(within(limit, connection.execute(AssertSqlSafe(reset))).await),
            };
            (connection, reset)
        });
        self.parked = Some(Parked { recall: Some(recall), task, limit });
    }

    /// Takes the connection back. `Some` is the time limit of a reset that has yet to be sent.
    pub(super) async fn recall(&mut self) -> Result<Option<Duration>, Error> {
        let Some(parked) = &mut self.parked else { return Ok(None) };
        parked.recall = None;
        let (returned, limit) = ((&mut parked.task).await, parked.limit);
        self.parked = None;
        let (connection, reset) = returned.map_err(io::Error::from)?;
        self.connection = Some(connection);
        reset.map_or(Ok(Some(limit)), |reset| reset.map(|()| None))
    }
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<(), Error> {
    timeout(limit, work).await.map_err(io::Error::from)?.map(drop)
}

impl From<Parkable> for PgConnection {
    fn from(parkable: Parkable) -> Self {
        parkable.connection.expect(RECALLED)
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
