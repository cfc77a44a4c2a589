//! The statement methods, the same on a pool and on a handle.

use super::MySql;
use super::catalog::Reach;
use super::error::Cause;
use super::statement::{self, Answer};
use crate::driver::{Effect, Operation};
use crate::drivers::rows::{Keep, RowCount};
use crate::drivers::sql::{Dialect, Reading, inspect};
use crate::{Conn, Error, ErrorKind, Pool};
use mysql_async::{Params, Row};

macro_rules! statement_methods {
    ($(#[$doc:meta])* $owner:ty) => {
        $(#[$doc])*
        ///
        /// `params` is what mysql_async takes: `()`, a tuple or a `Vec` for `?`, or its `params!`
        /// for `:name`.
        ///
        /// Each joins the ambient transaction. Cancelling one stops it on the server, and fails the
        /// transaction or savepoint that it is in. Outside a transaction, it may have taken effect.
        impl $owner {
            /// Runs a statement and returns its rows. Of several results, it returns the first.
            #[track_caller]
            pub fn query<P: Into<Params>>(&self, sql: &str, params: P) -> impl Future<Output = Result<Vec<Row>, Error>> + Send + use<P> {
                self.request(sql).fetch(params.into(), Keep::All, |answer| Ok(answer.rows.kept))
            }

            /// Runs a statement that returns exactly one row.
            #[track_caller]
            pub fn query_one<P: Into<Params>>(&self, sql: &str, params: P) -> impl Future<Output = Result<Row, Error>> + Send + use<P> {
                self.request(sql).fetch(params.into(), Keep::First, |answer| answer.rows.exactly_one())
            }

            /// Runs a statement that returns at most one row.
            #[track_caller]
            pub fn query_opt<P: Into<Params>>(&self, sql: &str, params: P) -> impl Future<Output = Result<Option<Row>, Error>> + Send + use<P> {
                self.request(sql).fetch(params.into(), Keep::First, |answer| answer.rows.at_most_one())
            }

            /// Runs a statement and returns how many rows it changed.
            ///
            /// A row that already had the new values counts only with `client_found_rows`.
            #[track_caller]
            pub fn execute<P: Into<Params>>(&self, sql: &str, params: P) -> impl Future<Output = Result<u64, Error>> + Send + use<P> {
                self.request(sql).fetch(params.into(), Keep::None, |answer| Ok(answer.affected))
            }

            /// Runs an INSERT and returns its last insert id: the first `AUTO_INCREMENT` value that
            /// it made, if it made any.
            #[track_caller]
            pub fn insert<P: Into<Params>>(&self, sql: &str, params: P) -> impl Future<Output = Result<Option<u64>, Error>> + Send + use<P> {
                self.request(sql).fetch(params.into(), Keep::None, |answer| Ok(answer.last_insert_id))
            }

            /// Runs statements that are separated by semicolons and have no parameters.
            ///
            /// It stops at the first that fails. Outside a transaction, those before it stand.
            #[track_caller]
            pub fn batch_execute(&self, sql: &str) -> impl Future<Output = Result<(), Error>> + Send + use<> {
                self.request(sql).batch()
            }

            #[track_caller]
            fn request(&self, sql: &str) -> Request {
                let reading = inspect(sql, Dialect::MySql);
                Request { operation: reading.describe(self.operation(reading.effect), sql), sql: sql.to_owned(), reading }
            }
        }
    };
}

statement_methods! {
    /// Statements on the current scope's connection, or outside a scope on a checkout for each.
    Pool<MySql>
}

statement_methods! {
    /// Statements on this connection.
    Conn<MySql>
}

/// A statement's text, and the operation that will run it.
struct Request {
    operation: Operation<MySql>,
    sql: String,
    reading: Reading,
}

impl Request {
    async fn fetch<T: Send + 'static>(
        self,
        params: Params,
        keep: Keep,
        pick: fn(Answer) -> Result<T, RowCount>,
    ) -> Result<T, Error> {
        let Self { mut operation, sql, reading } = self;
        let known = (reading, reach(&mut operation, &sql, reading).await?);
        check_state(&mut operation, reading).await?;
        let step = operation.send(move |connection| {
            Box::pin(async move {
                let answer = statement::fetch(connection, &sql, known, params, keep).await;
                Ok(pick(answer?).map_err(Cause::RowCount)?)
            })
        });
        step.await
    }

    async fn batch(self) -> Result<(), Error> {
        let Self { mut operation, sql, reading } = self;
        let known = (reading, reach(&mut operation, &sql, reading).await?);
        check_state(&mut operation, reading).await?;
        let step = operation.send(move |raw| {
            raw.owner.has_called = true;
            Box::pin(async move { raw.batch(&sql, known).await })
        });
        step.await
    }
}

/// Tells the pool if the statement reaches a trigger or a function that may leave state.
async fn reach(
    operation: &mut Operation<MySql>,
    sql: &str,
    reading: Reading,
) -> Result<Reach, Error> {
    let mut reach = operation.driver().target.catalog.reach(sql, reading);
    // What one read finds may lead to another database.
    for _ in 0..2 {
        if !operation.driver().target.catalog.is_due() {
            break;
        }
        operation.send(|raw| Box::pin(raw.read_catalog_if_unused())).await?;
        reach = operation.driver().target.catalog.reach(sql, reading);
    }
    let reach = reach.unwrap_or(Reach::WORST);
    // Any greater effect says already that it changes the session.
    if reach.leaves_state && reading.effect <= Effect::Local {
        operation.mark_hidden_state();
    }
    Ok(reach)
}

/// Fails if the statement would read an id or a count that is not that of the owner's last.
async fn check_state(operation: &mut Operation<MySql>, reading: Reading) -> Result<(), Error> {
    if !reading.reads_id && !reading.reads_counts {
        return Ok(());
    }
    if operation.connection().await?.has_lost_diagnostics() && reading.reads_counts {
        let words = "the statement reads the row count or the warnings of the one before, but the driver \
                     has had to send a query of its own since. Put both in one batch, or in one run()";
        return Err(Error::new(ErrorKind::Misuse, words));
    }
    let Err(moved) = operation.check_same_connection() else { return Ok(()) };
    let lacks_state = operation.send(move |raw| Box::pin(raw.lacks_state(reading))).await?;
    if lacks_state { Err(moved) } else { Ok(()) }
}
