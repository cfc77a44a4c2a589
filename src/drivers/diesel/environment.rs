//! The driver's settings from the environment.

use super::Diesel;
use crate::Error;
use crate::postgres::Postgres;

impl Diesel {
    /// Reads `DATABASE_URL`, libpq's `PG*` variables and the password file, as
    /// [`Postgres::from_env`] does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the variable and without the password.
    pub fn from_env() -> Result<Self, Error> {
        Ok(Self { postgres: Postgres::from_env()? })
    }
}
