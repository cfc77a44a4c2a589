//! The driver's settings from the environment.

use super::Diesel;
use crate::Error;
use crate::drivers::libpq;
use crate::postgres::Postgres;

impl Diesel {
    /// Reads `DATABASE_URL`, libpq's `PG*` variables and the password file, as
    /// [`Postgres::from_env`] does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the variable and without the password.
    pub fn from_env() -> Result<Self, Error> {
        let postgres = Postgres::from_env()?;
        if postgres.transaction_pooling {
            let words = "DATABASE_URL has `pgbouncer=true`, and Diesel needs a session. \
                         Connect to the server, or to PgBouncer in session mode";
            return Err(libpq::error(words.to_owned()));
        }
        Ok(Self { postgres })
    }
}
