//! Running a lone statement again.

use crate::operation::failures;
use crate::report::Site;
use crate::scope::ambient;
use crate::{Driver, Error, Pool, Retry};
use futures::FutureExt;

impl<D: Driver> Pool<D> {
    /// Marks a statement as safe to repeat: `pool.idempotent(|| pool.query(..))`.
    ///
    /// It is run again, under the default [`Retry`], if its connection is lost or it meets a
    /// conflict. The error is that of the last run, so an earlier one may have taken effect. Inside
    /// a transaction it runs once, and the transaction decides.
    /// For an error type other than the pool's, use [`idempotent_any`](Self::idempotent_any).
    ///
    /// Cancelling it cancels the statement.
    #[track_caller]
    pub fn idempotent<T, F, Fut>(&self, mut statement: F) -> impl Future<Output = Result<T, Error>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, Error>>,
    {
        self.repeat(Site::caller(), move || {
            statement().map(|result| {
                let cause = result.as_ref().err().cloned();
                (result, cause)
            })
        })
    }

    /// [`idempotent`](Self::idempotent) for any error type, such as sqlx's, Diesel's or your own:
    /// `pool.idempotent_any(|| sqlx::query(..).fetch_all(&pool))`.
    ///
    /// After an `Err` it goes by the latest failure that this pool saw while `statement` was polled.
    ///
    /// Cancelling it cancels the statement.
    #[track_caller]
    pub fn idempotent_any<T, E, F, Fut>(
        &self,
        mut statement: F,
    ) -> impl Future<Output = Result<T, E>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
    {
        self.repeat(Site::caller(), move || failures::watch(self.shared().family, statement()))
    }

    /// `attempt` gives a result, and the cause if that is a failure.
    async fn repeat<T, E, Fut>(&self, site: Site, mut attempt: impl FnMut() -> Fut) -> Result<T, E>
    where
        Fut: Future<Output = (Result<T, E>, Option<Error>)>,
    {
        let is_alone = ambient::frame(self.shared().family).is_none();
        let retry = if is_alone { Retry::default() } else { Retry::never() };
        let mut number = 1;
        loop {
            let (result, cause) = attempt().await;
            let cause = match (result, cause.map(Error::for_repeatable)) {
                (Err(_), Some(cause)) if retry.allows(number, &cause) => cause,
                (result, _) => return result,
            };
            retry.back_off(self.shared(), site, number, &cause).await;
            number += 1;
        }
    }
}
