//! A manager's error, in the shape that the pool needs.

use crate::BoxError;
use std::fmt;
use std::marker::PhantomData;

/// Turns a manager's error into one that can be shown and shared.
pub(crate) type Convert<E> = Box<dyn Fn(E) -> BoxError + Send + Sync>;

/// What calls and hooks fail with, on a pool whose manager's error is `E`. `?` makes one of an `E`.
///
/// [`Error::driver_error`](crate::Error::driver_error) finds the error inside it. Its `Debug` shows
/// that error's `Display`, since a derived `Debug` may hold a password.
pub struct ManagerError<E> {
    cause: BoxError,
    manager: PhantomData<fn(E)>,
}

impl<E> ManagerError<E> {
    /// Wraps an error of any other type, or a message.
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), manager: PhantomData }
    }
}

impl<E: Into<BoxError>> From<E> for ManagerError<E> {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

impl<E> fmt::Display for ManagerError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.cause, f)
    }
}

impl<E> fmt::Debug for ManagerError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.cause, f)
    }
}

impl<E> std::error::Error for ManagerError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.cause)
    }
}
