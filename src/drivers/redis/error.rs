//! What Redis's errors mean to the pool, and the pool's as Redis's.

use crate::driver::Fault;
use crate::{Error, ErrorKind};
use redis::{ErrorKind as Kind, RedisError};
use std::error::Error as StdError;
use std::io;
use std::sync::Arc;

/// These have no code of their own, or lose it while the crate sets a connection up.
const REJECTIONS: &[&str] =
    &["DB index", "NOAUTH", "Authentication required", "WRONGPASS", "NOPERM", "no permissions"];

/// `is_writer` says that one of the driver's connections has reached a primary.
pub(super) fn fault(error: &RedisError, is_writer: bool) -> Fault {
    match (error.kind(), error.code()) {
        (Kind::Io, _) => Fault::Disconnected,
        // A reply that is not the type asked for. After one that cannot be read, the driver hangs up.
        (Kind::Parse | Kind::UnexpectedReturnType, _) => Fault::Harmless,
        (Kind::AuthenticationFailed | Kind::InvalidClientConfig | Kind::RESP3NotSupported, _)
        | (_, Some("NOAUTH" | "WRONGPASS" | "NOPERM")) => Fault::Rejected,
        _ if is_read_only(error) && is_writer => Fault::ReadOnly,
        _ if is_read_only(error) => Fault::Standby,
        _ if REJECTIONS.iter().any(|words| error.to_string().contains(words)) => Fault::Rejected,
        _ => Fault::Other,
    }
}

/// An atomic pipeline fails with the errors of the commands that were queued for it.
fn is_read_only(error: &RedisError) -> bool {
    let errors = error.clone().into_server_errors();
    errors.is_some_and(|errors| errors.iter().any(|(_, error)| error.code() == "READONLY"))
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
