//! What the suite asks of a driver's author.

use crate::{BoxError, Conn, Driver};

/// How to do and see a few things on a driver's server. Any item that is added will have a default.
///
/// Use the driver's statement methods where it has them. The suite may drop any of these futures.
pub trait Probes {
    /// The driver under test.
    type Driver: Driver;

    /// A driver for a new pool. All must reach the same server.
    fn driver(&self) -> Self::Driver;

    /// Names the session, as a backend's pid does. No two open sessions may have the same name.
    fn session(&self, conn: &Conn<Self::Driver>) -> impl Future<Output = Result<String, BoxError>>;

    /// Leaves something in the session that a reset must remove, such as a setting.
    fn leave_state(&self, conn: &Conn<Self::Driver>) -> impl Future<Output = Result<(), BoxError>>;

    /// Whether the session has any of what [`leave_state`](Self::leave_state) leaves.
    fn has_state(&self, conn: &Conn<Self::Driver>) -> impl Future<Output = Result<bool, BoxError>>;

    /// Runs a statement that takes at least a minute.
    fn run_slowly(&self, conn: &Conn<Self::Driver>) -> impl Future<Output = Result<(), BoxError>>;

    /// Whether `session` is in the statement of [`run_slowly`](Self::run_slowly). `observer` belongs
    /// to another pool.
    fn is_running(
        &self,
        observer: &Conn<Self::Driver>,
        session: &str,
    ) -> impl Future<Output = Result<bool, BoxError>>;

    /// Ends `session` from the server's side, and returns `true` once it is gone.
    ///
    /// The default returns `false`, for a driver without a server. Checks that need it are skipped.
    fn kill(
        &self,
        observer: &Conn<Self::Driver>,
        session: &str,
    ) -> impl Future<Output = Result<bool, BoxError>> {
        let _ = (observer, session);
        async { Ok(false) }
    }
}

/// A store of unique keys, such as a table with a primary key. Any item that is added will have a
/// default.
pub trait TransactionProbes: Probes {
    /// Stores a key. It must fail if the key is there already.
    fn insert(
        &self,
        conn: &Conn<Self::Driver>,
        key: i64,
    ) -> impl Future<Output = Result<(), BoxError>>;

    /// Whether the key is stored, as far as this session can see.
    fn contains(
        &self,
        conn: &Conn<Self::Driver>,
        key: i64,
    ) -> impl Future<Output = Result<bool, BoxError>>;
}
