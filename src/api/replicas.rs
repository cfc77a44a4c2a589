//! Reading from replicas.

use super::{Builder, Pool};
use crate::base::{Error, ErrorKind, Site, Status};
use crate::contract::{Driver, Effect, Position, Progress, Replicated, Sessions, Writes};
use crate::exec::{Operation, Source};
use crate::route::{ReplicaDrivers, Servers};
use crate::scope::{Marked, ambient, layers};
use crate::server::Seen;
use std::sync::Arc;

impl<D: Replicated> Builder<D> {
    /// Adds a server for [`Pool::on_replica`]. Call it once for each, with a driver that names that
    /// one server.
    ///
    /// Each gets a pool of its own, with the same settings and hooks. One more connection to each
    /// server, the primary too, asks how far it has come. A [`sandboxed`](Self::sandboxed) pool
    /// leaves its replicas out, since they could not see its data.
    pub fn replica(mut self, driver: D) -> Self {
        let new = || {
            ReplicaDrivers::new(|pool| Box::pin(ask_progress(Servers::only(pool), Site::caller())))
        };
        self.replicas.get_or_insert_with(new).add(driver);
        self
    }
}

impl<D: Sessions> Pool<D> {
    /// Runs a future or a [`Stream`](futures::Stream) whose statements and read-only transactions
    /// on this pool go to the least busy [replica](crate::Builder::replica).
    ///
    /// The primary serves instead inside one of its transactions, when no replica has replayed the
    /// caller's own writes, when none is up, and when a statement needs it, as for an advisory lock.
    /// A read that dies with its server runs again on another. A write is a
    /// [`Misuse`](crate::ErrorKind::Misuse) error, also in a pool that has no replicas.
    ///
    /// [`lend`](crate::lend) takes it along, and [`spawn`](crate::spawn) does not.
    ///
    /// It opens no scope and holds no connection, so cancelling it only cancels `inner`.
    ///
    /// # Which server serves
    ///
    /// A transaction on a replica that meets a statement for the primary fails as a `Conflict`, and its third attempt runs
    /// there.
    ///
    /// A `Conn` of the primary's stays there. One of a replica's sends a statement elsewhere if its replica is behind or down,
    /// and then refuses `lock()`. What you send under `run` or `lock()` goes to that connection's server, as it is.
    /// There an advisory lock is refused.
    ///
    /// A standby has no serializable level, so where that
    /// is the login's default, a replica reads at repeatable read. Such a read differs only in that it may miss another
    /// client's write, as any on a replica may. `isolation(Serializable)` gets the primary.
    ///
    /// Behind a load balancer no read misses a write, but many go to the primary.
    ///
    /// # Writes
    ///
    /// A quiet primary keeps another session's uncommitted write from its replicas for up to 15 s, and they could not reach a
    /// sample from after it. The pool has it sent within about 0.3 s, which uses up one transaction id.
    ///
    /// The server says whether a query on the primary wrote, as through a view, in the same round trip. Any other statement
    /// counts as a write, and so do a batch, a flight of several, `run` and `lock()`.
    ///
    /// A write inside it fails its transaction, and retires nothing. An evident one is not sent. Any other
    /// statement runs read-only. On the primary that takes a savepoint inside a transaction, and otherwise a declared setting.
    /// Under a guard, the error is the server's own. A raw `BEGIN`
    /// keeps the mode that it was given.
    ///
    /// A replica's connections stay read-only if it is promoted. Behind a transaction pooler, that holds from its
    /// next probe.
    ///
    /// # State in a session
    ///
    /// One server's session has nothing of another's. So a scope that may have left state on a connection keeps its reads
    /// there, until `release()`: after `SET`, a temporary table, an advisory lock, a raw transaction, a function that may leave
    /// state, `run` or `lock()`.
    ///
    /// If that connection is a replica's, the scope's statements for the primary fail with `Misuse`, and so does a read that
    /// the replica is not ready for, as a `Conflict`. Put such work in `isolated`, or use a declared session,
    /// which goes to every server.
    ///
    /// # When a server fails
    ///
    /// - A replica that does not answer within `ping_timeout`, or is more than `max_replica_lag` behind, gets no reads until it
    ///   recovers. Lag is the time for which the primary has had something that the replica lacks. It stops growing while the
    ///   primary is down. If the primary lives and gives no position, all of that time counts as lag.
    /// - Nor does a server get reads that is not of the primary's cluster, or has started as a primary without a promotion.
    /// - `ready()` fails with the cause if a replica refuses the login or the question for its position, as a server does
    ///   that lacks PostgreSQL's replication functions. The primary then serves, and a warning says why.
    /// - A read that dies with its server, or meets a recovery conflict, runs again on another. A read-only transaction does so
    ///   under its `Retry`. A stream holds up to 1,000 rows or 1 MB back for this, within `statement_timeout`, and cannot run
    ///   again after those. Nor can `run`, a guard, or a transaction that runs once.
    /// - On a network that goes silent, a running read needs `statement_timeout` to end.
    /// - A position has its timeline, so a standby that is left behind by a promotion serves no later write. One that is promoted goes on
    ///   serving reads.
    /// - If the primary stops before a write has been sampled, that scope's reads wait for a primary.
    pub fn on_replica<T>(&self, inner: T) -> Marked<T> {
        self.primary().history.note(Seen::Declaration);
        let mut declared = layers::Declared::of(self.primary());
        declared.is_read = true;
        Marked::new(Arc::new([declared]), inner)
    }
}

impl<D: Driver> Pool<D> {
    /// Runs a future or a [`Stream`](futures::Stream) whose reads inside
    /// [`on_replica`](Self::on_replica) see all that was committed before `position`. `None` asks
    /// for nothing.
    ///
    /// Cancelling it only cancels `inner`.
    pub fn with_position<T>(&self, position: impl Into<Option<Position>>, inner: T) -> Marked<T> {
        let mut declared = layers::Declared::of(self.primary());
        declared.position = position.into();
        Marked::new(Arc::new([declared]), inner)
    }

    /// The position that the caller has been given.
    #[cfg(any(feature = "actix-web", feature = "tower"))]
    pub(crate) fn given_position(&self) -> Option<Position> {
        layers::read(self.primary(), |declared| declared.position)?
    }

    /// Each replica's counts, state and lag, in the order in which they were added.
    pub fn replica_status(&self) -> Vec<Status> {
        self.servers().replica_status()
    }
}

impl<D: Replicated> Pool<D> {
    /// What a later request must pass to [`with_position`](Self::with_position), to see this
    /// scope's writes and those whose position it was given. It costs at most one round trip.
    ///
    /// In a scope that has done neither, it is `None` and costs nothing. Outside a scope, or in a
    /// pool with no replicas, it is the primary's position now. Cancelling it changes nothing.
    ///
    /// # Errors
    ///
    /// [`Misuse`](crate::ErrorKind::Misuse) inside a transaction. Otherwise those of a statement.
    #[track_caller]
    pub fn position(
        &self,
    ) -> impl Future<Output = Result<Option<Position>, Error>> + Send + use<D> {
        let servers = self.servers().clone();
        let site = Site::caller();
        async move {
            let primary = &servers.primary;
            if ambient::is_open(primary.family) {
                return Err(Error::misuse(format!(
                    "{site} asks for a position inside a transaction, whose writes have none until it commits. Ask after it"
                )));
            }
            let given = layers::read(primary, |declared| declared.position).flatten();
            if let Some(own) = servers.known_position() {
                return Ok(given.max(own));
            }
            let answer = ask_progress(servers.clone(), site).await?;
            if answer.is_standby {
                let name = &primary.config.name;
                let words = format!(
                    "pool {name:?} leads to a standby, whose position may be behind the writes"
                );
                return Err(Error::new(ErrorKind::ReadOnly, words));
            }
            Ok(given.max(Some(answer.position)))
        }
    }
}

/// Asks the primary, on the current scope's connection if there is one.
async fn ask_progress<D: Replicated>(servers: Servers<D>, site: Site) -> Result<Progress, Error> {
    let driver = servers.primary.driver.clone();
    let mut operation = Operation::new(Source::Pool(servers), Effect::Plain, site).internal();
    operation.mark_writes(Writes::No);
    let step = operation.send(|raw| Box::pin(async move { driver.progress(raw).await }));
    step.await?.ok_or_else(|| Error::new(ErrorKind::Statement, "the server gave no position"))
}
