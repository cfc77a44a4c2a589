//! What Redis's errors mean to the pool, and the pool's as Redis's.

use crate::driver::Fault;
use crate::{Error, ErrorKind};
use redis::{ErrorKind as Kind, RedisError};
use std::error::Error as StdError;
use std::io;
use std::sync::Arc;

pub(super) fn fault(error: &RedisError) -> Fault {
    match (error.kind(), error.code()) {
        (Kind::Io | Kind::Parse, _) => Fault::Disconnected,
        (Kind::AuthenticationFailed | Kind::InvalidClientConfig | Kind::RESP3NotSupported, _)
        | (_, Some("NOAUTH" | "WRONGPASS" | "NOPERM")) => Fault::Rejected,
        (_, Some("READONLY")) => Fault::ReadOnly,
        // This has no code of its own.
        _ if error.detail().is_some_and(|words| words.contains("DB index")) => Fault::Rejected,
        _ => Fault::Other,
    }
}

/// A failed command becomes the error that the `redis` crate raised. Any other becomes an I/O
/// error, in which [`pool_error`] finds it.
impl From<Error> for RedisError {
    fn from(error: Error) -> Self {
        use ErrorKind::{Disconnected, ReadOnly, Statement};
        match (error.kind(), error.driver_error::<Self>()) {
            (Statement | ReadOnly | Disconnected, Some(original)) => original.clone(),
            _ => io::Error::other(error).into(),
        }
    }
}

/// The pool's own error inside one of the `redis` crate's, such as a lost session.
pub fn pool_error(error: &RedisError) -> Option<&Error> {
    let source = error.source()?;
    let shared = source.downcast_ref::<Arc<dyn StdError + Send + Sync>>();
    let source = shared.map_or(source, |shared| &**shared);
    source.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref()
}
