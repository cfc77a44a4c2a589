//! Many pools under one cap.

use super::builder::Membership;
use super::directory::Directory;
use super::{Builder, Pool};
use crate::base::{Error, ErrorKind, GroupStatus};
use crate::contract::Driver;
use crate::server::{Group, Host};
use futures::FutureExt;
use futures::future::join_all;
use std::fmt;
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

/// A pool for each key, such as a tenant, with one cap on all their connections. Clones are cheap
/// and share it.
///
/// ```
/// use scopepool::{Error, Pool, PoolGroup, sqlite::Sqlite};
///
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let folder = folder.path().to_owned();
/// let tenants = PoolGroup::new(20, move |id: &u32| {
///     Ok(Pool::builder(Sqlite::file(folder.join(format!("{id}.db")))).max_size(4))
/// })?;
/// tenants.pool(&7)?.batch_execute("CREATE TABLE notes (text)").await?;
/// # Ok(()) }
/// ```
///
/// Dropping the last clone, and the last of its pools, closes them all.
///
/// # The rules
///
/// - A connection counts from the start of its connect to the end of its close.
/// - When the group is full, the longest-idle connection of another pool is closed to make room.
/// - Waiters are served in order across pools, urgent ones first. A connection
///   that comes back is closed if another pool's waiter has come earlier.
/// - A new connection has a *tenure*, in which it serves its own pool's waiters ahead of other pools' earlier ones, unless
///   those are urgent. That lasts ten times as long as its login took, and at most 250 ms.
/// - A pool opens one connection at a time at first, and then as many as it has. After a failed connect it goes to the
///   back of the line. So an unreachable tenant ties up one place.
/// - A connect gives its place up if it has taken half of `checkout_timeout`, and at least 1 s, while the line stands still.
/// - A pool is forgotten when it has no connection and nothing refers to it, unless it is paused. Its totals and any
///   `resize` go with it.
/// - A pool that has been closed is replaced, which is the way to move a tenant. Work that is under way keeps its declared
///   session, its transaction and its scope's connection, also in a helper that asks the group again.
/// - Once any of the pools has had a tenant's session, they all require one.
/// - `min_idle` uses free room while a pool is in use, and keeps nothing past `idle_timeout`.
/// - The group has one task for all its pools' timers, hosted where the first pool asks to be.
/// - A reserve keeps room only from its own pool's ordinary work.
/// - With far more busy tenants than waiting requests, each request costs a login. A loop over `buffer_unordered` across tenants,
///   whose body also queries, can stall for a second in each round while the group is full.
/// - Under overload the pools share what they have seen, and each counts on an equal part of what the group serves. So a
///   busy tenant is refused before a quiet one.
///
/// # What counts
///
/// Listeners, leaders' locks, and the brief connection from which `mysql` cancels a statement do not count. Leave
/// room for them under the server's limit.
///
/// The PostgreSQL drivers wait up to 0.5 s for a backend to exit, so the server never sees more than the cap.
/// The others cannot wait for that. A server whose limit is the cap itself may then refuse a login, which is tried again.
///
/// The cap counts connections, not file descriptors. A SQLite reset opens the file again before it closes the old handle,
/// which spares a checkpoint, so that connection has two handles for a moment. In WAL mode, allow four descriptors for each.
pub struct PoolGroup<K, D: Driver>(Arc<Inner<K, D>>);

type Factory<K, D> = Box<dyn Fn(&K) -> Result<Builder<D>, Error> + Send + Sync>;

struct Inner<K, D: Driver> {
    group: Arc<Group<D>>,
    directory: Directory<K, D>,
    factory: Factory<K, D>,
    /// Where the first pool asked to be hosted. A thread for each would defeat the cap.
    host: OnceLock<Host>,
    is_closed: AtomicBool,
    /// The group and each of its pools that a user has share it. The last drop closes every pool.
    users: Arc<dyn Send + Sync>,
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, D: Driver> PoolGroup<K, D> {
    /// Makes a group whose pools together never have more than `max_total` connections, counting
    /// each from the start of its connect to the end of its close. It does no I/O.
    ///
    /// `factory` sets a key's pool up when that is first asked for, and again if it was forgotten.
    /// The first pool's [`runtime`](Builder::runtime) or [`own_thread`](Builder::own_thread) holds
    /// for all.
    ///
    /// # Errors
    ///
    /// [`Config`](ErrorKind::Config) if `max_total` is zero.
    pub fn new(
        max_total: usize,
        factory: impl Fn(&K) -> Result<Builder<D>, Error> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        if max_total == 0 {
            return Err(Error::new(ErrorKind::Config, "max_total must be at least 1"));
        }
        let directory = Directory::new();
        let close_all = |all: Directory<K, D>| {
            for pool in all.pools() {
                pool.close(true);
            }
        };
        Ok(Self(Arc::new(Inner {
            group: Arc::new(Group::new(max_total)),
            users: Arc::new(scopeguard::guard(directory.share(), close_all)),
            directory,
            factory: Box::new(factory),
            host: OnceLock::new(),
            is_closed: AtomicBool::new(false),
        })))
    }

    /// The pool of a key. It does no I/O, and is cheap enough to call for each request.
    ///
    /// A pool that has no connection and that nothing refers to is forgotten, unless it is paused.
    ///
    /// One that has been closed is replaced. The new one has its declared sessions and joins its
    /// open transactions, and a scope that has a connection of the old one still gets that.
    ///
    /// # Errors
    ///
    /// The factory's own error. [`Config`](ErrorKind::Config) for a setting that is wrong, or for a
    /// [`sandboxed`](Builder::sandboxed) pool. [`Closed`](ErrorKind::Closed) after
    /// [`close`](Self::close).
    pub fn pool(&self, key: &K) -> Result<Pool<D>, Error> {
        let Inner { group, directory, factory, host, is_closed, users } = &*self.0;
        let servers = directory.get(key, |listing, family| {
            // Under the key's lock, so that `close` either finds the new pool or prevents it.
            if is_closed.load(Ordering::SeqCst) {
                return Err(Error::new(ErrorKind::Closed, "the group of pools is closed"));
            }
            let builder = factory(key)?;
            builder.config.validate()?;
            if builder.config.reserve >= group.max_total {
                let reserve = builder.config.reserve;
                let max_total = group.max_total;
                let words =
                    format!("reserve ({reserve}) must be less than max_total ({max_total})");
                return Err(Error::new(ErrorKind::Config, words));
            } else if builder.sandbox.is_some() {
                let words = "a sandboxed pool cannot be in a group, which may close its connection";
                return Err(Error::new(ErrorKind::Config, words));
            }
            let host = host.get_or_init(|| Host::new(builder.home.clone())).clone();
            Ok(builder
                .into_servers(host, Some(Membership { group: group.clone(), listing, family })))
        })?;
        Ok(Pool::new(servers, Some(users.clone())))
    }

    /// The group's counts.
    pub fn status(&self) -> GroupStatus {
        self.0.group.status(self.0.directory.len())
    }

    /// Closes every pool, as [`Pool::close`] does, and makes no more.
    ///
    /// They close at the call. The future resolves when the last connection has closed, and
    /// cancelling it only stops the wait.
    pub fn close(&self) -> impl Future<Output = ()> + Send + use<K, D> {
        self.0.is_closed.store(true, Ordering::SeqCst);
        let pools = self.0.directory.pools().into_iter().map(|servers| {
            let pool = Pool::new(servers, Some(self.0.users.clone()));
            drop(pool.close());
            async move { pool.close().await }
        });
        join_all(Vec::from_iter(pools)).map(drop)
    }
}

impl<K, D: Driver> Clone for PoolGroup<K, D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, D: Driver> fmt::Debug for PoolGroup<K, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let max_total = self.0.group.max_total;
        f.debug_struct("PoolGroup").field("max_total", &max_total).finish_non_exhaustive()
    }
}
