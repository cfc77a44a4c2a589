//! What a new connection logs in with.

use super::{Credentials, Sqlx};
use crate::BoxError;
use crate::drivers::credentials;
use sqlx_core::Error;
use sqlx_postgres::PgConnectOptions;
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

impl Sqlx {
    /// Asks `fetch` for the login of each new connection, as for a token that rotates. Its error
    /// counts as a passing failure.
    #[must_use]
    pub fn credentials<F, Fut>(self, fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Credentials, BoxError>> + Send + 'static,
    {
        Self { credentials: Some(Arc::new(AssertUnwindSafe(credentials::hook(fetch)))), ..self }
    }

    pub(super) async fn login(&self) -> Result<PgConnectOptions, Error> {
        let options = PgConnectOptions::clone(&self.options);
        let Some(fetch) = &self.credentials else { return Ok(options) };
        let failed = |cause| io::Error::other(format!("the credentials hook failed: {cause}"));
        let Credentials { user, password } = (fetch.0)().await.map_err(failed)?;
        Ok(user.iter().fold(options.password(&password), |options, user| options.username(user)))
    }
}
