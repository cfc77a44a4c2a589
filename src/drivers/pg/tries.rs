//! Whether a statement that has failed is sent again.

use super::error::PostgresError;
use super::rules::IN_FAILED_TRANSACTION;
use super::{Client, Engine};
use crate::driver::Operation;
use crate::{Error, ErrorKind};

/// One statement's.
#[derive(Default)]
pub(super) struct Tries {
    /// The error of the last, if a stale cache was to blame.
    stale: Option<Error>,
}

impl Tries {
    /// `None` asks for another: the statement was not run, a cache was stale, or it is a read that
    /// has died with its server.
    pub(super) fn settle<C: Client, T>(
        &mut self,
        operation: &mut Operation<Engine<C>>,
        result: Result<T, Error>,
    ) -> Option<Result<T, Error>> {
        let Err(error) = result else { return Some(result) };
        if was_not_run::<C>(&error) {
            return None;
        }
        let is_stale =
            error.driver_error().map(C::cause).is_some_and(PostgresError::is_stale_statement);
        let error = match self.stale.take() {
            None if is_stale && !operation.in_transaction() => {
                self.stale = Some(error);
                return None;
            }
            // The first error has failed a raw transaction, and is the one that explains it.
            Some(first) if error.sqlstate() == Some(IN_FAILED_TRANSACTION) => first,
            _ => error,
        };
        // A replica's own driver has seen the error, but the catalog is the primary's.
        operation.driver().schema.note_error(error.sqlstate());
        (!operation.run_again(&error)).then_some(Err(error))
    }
}

/// Whether something in front of a call failed, such as the reset.
pub(super) fn was_not_run<C: Client>(error: &Error) -> bool {
    // These tell of an earlier failure, and would come again.
    let is_echo = matches!(error.kind(), ErrorKind::SessionLost | ErrorKind::RolledBack);
    error.driver_error().map(C::cause).is_some_and(|cause| {
        (cause.asks_to_send_again() && !is_echo)
            || (cause.is_not_reset() && error.kind() == ErrorKind::Disconnected)
    })
}
