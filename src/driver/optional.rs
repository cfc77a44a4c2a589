//! Telling whether a driver has implemented an optional method.

use super::{Driver, Usage};
use std::cell::Cell;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

crate::rt::local! {
    /// Set by each poll of a [`Nothing`], which a wrapper's own future would otherwise hide.
    static DID_NOTHING: Cell<bool> = const { Cell::new(false) };
}

/// The future of a method that a driver left out. Its odd alignment lets the pool recognise it
/// through `impl Future`, and skip the job at compile time.
#[repr(align(64))]
pub(super) struct Nothing<E>(PhantomData<fn() -> E>);

impl<E> Nothing<E> {
    pub(super) fn new() -> Self {
        Self(PhantomData)
    }
}

impl<E> Future for Nothing<E> {
    type Output = Result<(), E>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        DID_NOTHING.with(|it| it.set(true));
        Poll::Ready(Ok(()))
    }
}

/// `false` proves nothing, since the method may only forward to one that was left out.
pub(super) fn is_left_out<'a, D: Driver + ?Sized, F>(
    _method: impl FnOnce(&'a D, &'a mut D::Connection) -> F,
) -> bool {
    size_of::<F>() == 0 && align_of::<F>() == align_of::<Nothing<()>>()
}

pub(crate) fn has_reset<D: Driver>() -> bool {
    !is_left_out(|driver: &D, connection| driver.reset(connection, Usage::default()))
}

pub(crate) fn checks_replacements<D: Driver>() -> bool {
    !is_left_out(|driver: &D, connection| driver.check_replacement(connection, Usage::default()))
}

pub(crate) fn prepares_for_lock<D: Driver>() -> bool {
    !is_left_out(D::prepare_for_lock)
}

/// Pings, and says whether the server was really asked.
pub(crate) async fn ping<D: Driver>(
    driver: &D,
    connection: &mut D::Connection,
) -> Result<bool, D::Error> {
    is_real(driver.ping(connection)).await
}

/// Runs an optional method, and says whether the driver has it.
pub(crate) async fn is_real<E>(call: impl Future<Output = Result<(), E>>) -> Result<bool, E> {
    let (mut call, mut is_real) = (pin!(call), true);
    poll_fn(|cx| {
        DID_NOTHING.with(|it| it.set(false));
        let poll = call.as_mut().poll(cx);
        is_real &= !DID_NOTHING.with(Cell::get);
        poll.map_ok(|()| is_real)
    })
    .await
}
