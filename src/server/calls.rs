//! A driver's optional traits, for code that knows it only as a [`Driver`].
//!
//! The first call that needs such a trait has its bound, and leaves these with the pool.

use crate::base::Session;
use crate::contract::{BoxFuture, Driver, Effect, Sessions, Step, Transactional};

type Call<'a, D> = BoxFuture<'a, Result<(), <D as Driver>::Error>>;
type Connection<D> = <D as Driver>::Connection;

/// The methods of [`Transactional`].
pub(crate) struct StepCalls<D: Driver> {
    pub(super) step: for<'a> fn(&'a D, &'a mut Connection<D>, Step) -> Call<'a, D>,
    pub(super) defer_step: fn(&D, &mut Connection<D>, Step) -> bool,
    pub(super) in_transaction: fn(&D, &Connection<D>) -> Option<bool>,
}

impl<D: Transactional> StepCalls<D> {
    pub(crate) fn new() -> Self {
        Self {
            step: |driver, connection, step| Box::pin(driver.step(connection, step)),
            defer_step: D::defer_step,
            in_transaction: D::in_transaction,
        }
    }
}

/// The methods of [`Sessions`].
pub(crate) struct SessionCalls<D: Driver> {
    pub(super) apply: for<'a> fn(&'a D, &'a mut Connection<D>, &'a Session, Effect) -> Call<'a, D>,
    pub(super) defer: fn(&D, &mut Connection<D>, &Session, Effect) -> bool,
    pub(crate) read_only_session: fn(&D) -> Option<Session>,
}

impl<D: Sessions> SessionCalls<D> {
    pub(super) fn new() -> Self {
        Self {
            apply: |driver, connection, session, next| {
                Box::pin(driver.apply_session(connection, session, next))
            },
            defer: D::defer_session,
            read_only_session: D::read_only_session,
        }
    }
}
