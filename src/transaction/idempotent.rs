//! Running a lone statement again.

use super::Retry;
use crate::api::Pool;
use crate::base::{Error, Site};
use crate::contract::Driver;
use crate::exec::failures;
use crate::scope::ambient;
use std::any::Any;

impl<D: Driver> Pool<D> {
    /// Marks a statement as safe to repeat: `pool.idempotent(|| pool.query(..))`.
    ///
    /// It is run again, under the default [`Retry`], if its connection is lost or it meets a
    /// conflict. The error is that of the last run, so an earlier one may have taken effect. Inside
    /// a transaction it runs once, and the transaction decides.
    ///
    /// Its error may be of any type, such as sqlx's, Diesel's or your own. Unless that is the pool's,
    /// the pool goes by the latest failure that it saw while `statement` was polled.
    ///
    /// Cancelling it cancels the statement.
    #[track_caller]
    pub fn idempotent<T, E, F, Fut>(&self, mut statement: F) -> impl Future<Output = Result<T, E>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: 'static,
    {
        let pool = self.primary();
        let site = Site::caller();
        async move {
            let is_alone = ambient::frame(pool.family).is_none();
            let retry = if is_alone { Retry::default() } else { Retry::never() };
            let mut number = 1;
            loop {
                let cause = {
                    let (result, seen) = failures::watch(pool.family, statement()).await;
                    let Err(error) = &result else { return result };
                    let cause = (error as &dyn Any).downcast_ref().cloned().or(seen);
                    match cause.map(Error::for_repeatable) {
                        Some(cause) if retry.allows(number, &cause) => cause,
                        _ => return result,
                    }
                };
                retry.back_off(pool, site, number, &cause).await;
                number += 1;
            }
        }
    }
}
