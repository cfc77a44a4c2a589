//! Cancelling a statement by hand, with no risk to the connection's next owner.

use super::dial::CancelRequest;
use crate::{Error, ErrorKind};
use parking_lot::Mutex;
use std::fmt;
use std::sync::Arc;

/// Stops what one connection is running, until its owner gives it back.
///
/// Use it in place of the client's `cancel_token`, which does not know the server's address.
#[derive(Clone)]
pub struct Canceller(Arc<(CancelRequest, Mutex<State>)>);

#[derive(Default)]
struct State {
    is_revoked: bool,
    /// Cancels that were begun and never acknowledged.
    unconfirmed: usize,
}

impl Canceller {
    pub(super) fn new(request: CancelRequest) -> Self {
        Self(Arc::new((request, Mutex::default())))
    }

    /// Asks the server to stop the running statement, if there is one, and waits until it has heard.
    ///
    /// If this fails or is cancelled, the request may still hit a later statement of the same owner.
    /// The connection is then closed when it is given back.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Revoked`] once the connection has been given back, and
    /// [`ErrorKind::Unreachable`] if the request cannot be delivered.
    pub async fn cancel(&self) -> Result<(), Error> {
        let (request, state) = &*self.0;
        {
            let mut state = state.lock();
            if state.is_revoked {
                let words = "nothing was cancelled: the connection has gone back to its pool";
                return Err(Error::new(ErrorKind::Revoked, words));
            }
            state.unconfirmed += 1;
        }
        request.send().await.map_err(|cause| {
            Error::new(ErrorKind::Unreachable, format!("the cancel was not delivered: {cause}"))
        })?;
        state.lock().unconfirmed -= 1;
        Ok(())
    }

    /// Says whether a cancel may still be on its way.
    pub(super) fn revoke(self) -> bool {
        let mut state = self.0.1.lock();
        state.is_revoked = true;
        state.unconfirmed > 0
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}
