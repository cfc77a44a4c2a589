//! Reading from replicas.
//!
//! Each replica is a pool of its own, which the primary's pool owns. A task watches how far every
//! server has come (`watch`, `tracker`). A caller notes when it has written (`written`, `callers`),
//! and each read goes to a server that has those writes (`route`).

mod callers;
mod family;
mod route;
mod tracker;
mod watch;
mod written;

pub(crate) use family::{Replicas, Role};
pub(crate) use route::Read;
pub(crate) use tracker::Need;
pub(crate) use written::{Records, Writing, Written};

use crate::driver::BoxFuture;
use crate::pool::Shared;
use crate::report::Site;
use crate::scope::layers::{self, Declared};
use crate::scope::{Marked, Taker, checkout};
use crate::{Conn, Driver, Error, ErrorKind, Pool, Position, Status};
use std::sync::Arc;

pub(crate) const NO_WRITES: &str =
    "a write is not allowed inside on_replica, or on a replica's connection. Move it outside";

/// Whether an error on a replica may say only that it is one: "not supported", as for an unlogged
/// table, or "not in the right state", as for a function that recovery rules out.
pub(crate) fn is_beyond_standby(sqlstate: Option<&str>) -> bool {
    matches!(sqlstate, Some("0A000" | "55000"))
}

/// Whether the caller is inside `on_replica`, or `pool` is a replica's.
pub(crate) fn is_read<D: Driver>(pool: &Shared<D>) -> bool {
    pool.replica_index().is_some() || layers::read(pool, |it| it.on_replica) == Some(true)
}

/// `Pool::conn` for a pool that has replicas.
pub(crate) fn conn<D: Driver>(
    pool: Arc<Shared<D>>,
    site: Site,
) -> BoxFuture<'static, Result<Conn<D>, Error>> {
    Box::pin(async move {
        let conn = match is_read(&pool) {
            true => Read::new(&pool).conn(site, Taker::User, false).await?,
            false => checkout::conn(&pool, site, Taker::User).routed().await?,
        };
        // A clone may write in a task that has no scope.
        Written::current(&pool).inspect(|written| conn.lease().set_owner(written));
        Ok(conn)
    })
}

fn on_standby<D: Driver>(pool: &Shared<D>) -> Error {
    let name = &pool.config.name;
    Error::new(
        ErrorKind::ReadOnly,
        format!("pool {name:?} leads to a standby, whose position may be behind the writes"),
    )
}

impl<D: Driver> Pool<D> {
    /// Runs a future or a [`Stream`](futures::Stream) whose statements and read-only transactions
    /// on this pool go to the least busy [replica](crate::Builder::replica).
    ///
    /// The primary serves instead inside one of its transactions, when no replica has replayed the
    /// caller's own writes, when none is up, and when a statement needs it, as for an advisory lock.
    /// A read that dies with its server runs again on another. A write is a
    /// [`Misuse`](crate::ErrorKind::Misuse) error, also in a pool that has no replicas.
    ///
    /// It opens no scope and holds no connection, so cancelling it only cancels `inner`.
    pub fn on_replica<T>(&self, inner: T) -> Marked<T> {
        self.shared().expect_declarations();
        let mut declared = Declared::of(self.shared());
        declared.on_replica = true;
        Marked::new(Arc::new([declared]), inner)
    }

    /// Runs a future or a [`Stream`](futures::Stream) whose reads inside
    /// [`on_replica`](Self::on_replica) see all that was committed before `position`. `None` asks
    /// for nothing.
    ///
    /// Cancelling it only cancels `inner`.
    pub fn with_position<T>(&self, position: impl Into<Option<Position>>, inner: T) -> Marked<T> {
        let mut declared = Declared::of(self.shared());
        declared.position = position.into();
        Marked::new(Arc::new([declared]), inner)
    }

    /// What a later request must pass to [`with_position`](Self::with_position), to see this
    /// scope's writes and those whose position it was given. It costs at most one round trip.
    ///
    /// In a scope that has done neither, it is `None` and costs nothing. Outside a scope, or in a
    /// pool with no replicas, it is the primary's position now. Cancelling it changes nothing.
    ///
    /// # Errors
    ///
    /// [`Misuse`](crate::ErrorKind::Misuse) inside a transaction, or if the driver has no
    /// positions. Otherwise those of a statement.
    #[track_caller]
    pub fn position(
        &self,
    ) -> impl Future<Output = Result<Option<Position>, Error>> + Send + use<D> {
        let (pool, site) = (self.shared().clone(), Site::caller());
        async move {
            if !pool.driver.has_progress() {
                let driver = std::any::type_name::<D>();
                return Err(Error::misuse(format!("the driver {driver} cannot give a position")));
            } else if crate::transaction::is_open(&pool) {
                return Err(Error::misuse(format!(
                    "{site} asks for a position inside a transaction, whose writes have none until it commits. Ask after it"
                )));
            }
            let given = layers::read(&pool, |declared| declared.position).flatten();
            let sampled = match (Written::current(&pool).map(|it| it.need()), pool.replicas()) {
                (Some(Need { sample: 0, .. }), _) => return Ok(given),
                (Some(need), Some(it)) => it.tracker.lock().position_after(need.sample),
                _ => None,
            };
            let own = match sampled {
                Some(position) => position,
                None => match watch::ask(&pool, site).await? {
                    answer if answer.is_standby => return Err(on_standby(&pool)),
                    answer => answer.position,
                },
            };
            Ok(given.max(Some(own)))
        }
    }

    /// Each replica's counts, state and lag, in the order in which they were added.
    pub fn replica_status(&self) -> Vec<Status> {
        self.shared().servers().skip(1).map(|replica| replica.full_status()).collect()
    }
}
