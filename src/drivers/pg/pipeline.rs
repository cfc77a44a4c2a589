//! Sending one of the driver's statements, in a flight if it can be.

use super::io::Io;
use super::{Client, Engine};
use crate::Error;
use crate::driver::{Operation, Role};
use crate::drivers::sql::Reading;
use futures::FutureExt;
use futures::future::{Either, ready};
use std::sync::Arc;
use tokio::task::coop::unconstrained;

/// A statement that is prepared, so that it takes one request.
pub(super) struct Flying {
    pub(super) reading: Reading,
    /// Of its parameters.
    pub(super) size: usize,
    /// As [`Io::may_share`] has said of its connection.
    pub(super) may_share: bool,
}

impl Flying {
    /// The future from `ask` must queue its request at its first poll. `None` if it must be sent again.
    pub(super) async fn send<C: Client, T, R, A>(
        self,
        operation: &mut Operation<Engine<C>>,
        ask: impl FnOnce(&mut C) -> A + Send + 'static,
        finish: impl FnOnce(&mut C, R) -> Result<T, C::Error> + Send + 'static,
    ) -> Option<Result<T, Error>>
    where
        T: Send + 'static,
        R: Send + 'static,
        A: Future<Output = R> + Send + 'static,
    {
        let Self { reading, size, may_share } = self;
        if !may_share {
            let alone = operation.send(move |client| {
                client.io_mut().expect_statement(reading);
                let answer = ask(client);
                Box::pin(answer.map(|answer| finish(client, answer)))
            });
            return Some(alone.await);
        }
        let start = move |client: &mut C, role| {
            client.io_mut().expect_statement(reading);
            client.io().wire.lock().flight.expect(role);
            let mut answer = Box::pin(ask(client));
            if role == Role::Alone {
                return Either::Left(answer);
            }
            // The order of the requests must not depend on the task's budget.
            match unconstrained(&mut answer).now_or_never() {
                Some(answer) => Either::Right(ready(answer)),
                None => Either::Left(answer),
            }
        };
        let finish = move |client: &mut C, answer| {
            client.io_mut().seen.note_end(reading);
            client.io().wire.lock().flight.note_end();
            finish(client, answer)
        };
        operation.pipeline(size, start, finish).await
    }
}

impl Io {
    /// Whether the wire can tell a flight's requests from all others, and keep them behind its front.
    pub(super) fn may_share(&self) -> bool {
        let wire = self.wire.lock();
        // Code under a guard may have left a request in the client's queue.
        wire.has_script() && !wire.is_exposed
    }
}

/// A client, for a caller that has the turn to itself.
pub(super) fn exclusive<T>(client: &mut Arc<T>) -> &mut T {
    Arc::get_mut(client).expect("a flight has dropped its statements before its turn ends")
}
