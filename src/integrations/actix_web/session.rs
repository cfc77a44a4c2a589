//! Declaring a request's session, for its handler and for its body.

use crate::driver::Sessions;
use crate::integrations::request::Declared;
use crate::{Pool, Session};
use actix_web::body::{BodySize, MessageBody};
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use actix_web::web::Bytes;
use pin_project::pin_project;
use std::fmt;
use std::future::{Ready, ready};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Context, Poll};

type Declare = dyn Fn(&ServiceRequest) -> Option<Session> + Send + Sync;

/// Runs each request in a [declared session](Pool::with_session), until its body has ended.
///
/// A server polls a streamed body after every middleware has returned, so a `with_session` around
/// the handler does not cover it. This middleware does, with the settings of any `with_session` around it,
/// and any `with_position`. If its session names no tenant, and one is declared further in, the body gets none.
///
/// actix-web runs the middleware first that was added last, so add the one that authenticates after this.
///
/// ```
/// use actix_web::{App, HttpMessage};
/// use scopepool::{Pool, Session, actix_web::SessionMiddleware, postgres::Postgres};
///
/// /// What the middleware that authenticates has put in the request.
/// struct User { tenant: String }
///
/// # fn example(db: Pool<Postgres>) {
/// App::new().wrap(SessionMiddleware::new(db, |request| {
///     let tenant = request.extensions().get::<User>()?.tenant.clone();
///     Some(Session::new().set("app.tenant", tenant).role("tenant_user"))
/// }));
/// # }
/// ```
pub struct SessionMiddleware<D: Sessions> {
    pool: Pool<D>,
    declare: Arc<Declare>,
}

impl<D: Sessions> SessionMiddleware<D> {
    /// `declare` makes a request's session. With `None` the middleware adds none, and the request cannot
    /// use the pool. Give one that is for no tenant an empty [`Session`].
    ///
    /// From this call on, the pool [refuses](crate::Builder::require_session) any use outside a session.
    pub fn new(
        pool: Pool<D>,
        declare: impl Fn(&ServiceRequest) -> Option<Session> + Send + Sync + 'static,
    ) -> Self {
        pool.expect_sessions();
        Self { pool, declare: Arc::new(declare) }
    }
}

impl<D: Sessions> Clone for SessionMiddleware<D> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), declare: self.declare.clone() }
    }
}

impl<D: Sessions, S, B> Transform<S, ServiceRequest> for SessionMiddleware<D>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>>,
{
    type Response = ServiceResponse<SessionBody<D, B>>;
    type Error = S::Error;
    type Transform = SessionService<D, S>;
    type InitError = ();
    type Future = Ready<Result<SessionService<D, S>, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        ready(Ok(SessionService { middleware: self.clone(), inner }))
    }
}

/// The service that [`SessionMiddleware`] makes.
pub struct SessionService<D: Sessions, S> {
    middleware: SessionMiddleware<D>,
    inner: S,
}

impl<D: Sessions, S, B> Service<ServiceRequest> for SessionService<D, S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>>,
{
    type Response = ServiceResponse<SessionBody<D, B>>;
    type Error = S::Error;
    type Future = SessionFuture<D, S::Future>;

    forward_ready!(inner);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let SessionMiddleware { pool, declare } = &self.middleware;
        let declared = Declared::for_handler(pool, declare(&request));
        let future = declared.enter(|| self.inner.call(request));
        SessionFuture { future, declared }
    }
}

/// The future of [`SessionService`]. Cancelling it only cancels the inner one.
#[pin_project]
#[must_use = "a session does nothing unless it is polled"]
pub struct SessionFuture<D: Sessions, F> {
    #[pin]
    future: F,
    declared: Declared<D>,
}

impl<D: Sessions, F, B, E> Future for SessionFuture<D, F>
where
    F: Future<Output = Result<ServiceResponse<B>, E>>,
{
    type Output = Result<ServiceResponse<SessionBody<D, B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (response, declared) =
            task::ready!(this.declared.poll_handler(|| this.future.poll(cx)));
        Poll::Ready(Ok(response?.map_body(|_, body| SessionBody { body, declared })))
    }
}

/// The body of a response from [`SessionService`], which is polled in the request's session.
#[pin_project]
pub struct SessionBody<D: Sessions, B> {
    #[pin]
    body: B,
    declared: Declared<D>,
}

impl<D: Sessions, B: MessageBody> MessageBody for SessionBody<D, B> {
    type Error = B::Error;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, B::Error>>> {
        let this = self.project();
        this.declared.enter(|| this.body.poll_next(cx))
    }

    fn try_into_bytes(self) -> Result<Bytes, Self> {
        let Self { body, declared } = self;
        body.try_into_bytes().map_err(|body| Self { body, declared })
    }
}

impl<D: Sessions> fmt::Debug for SessionMiddleware<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionMiddleware").field("pool", &self.pool).finish_non_exhaustive()
    }
}

impl<D: Sessions, S: fmt::Debug> fmt::Debug for SessionService<D, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionService").field("inner", &self.inner).finish_non_exhaustive()
    }
}

impl<D: Sessions, F> fmt::Debug for SessionFuture<D, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionFuture").finish_non_exhaustive()
    }
}

impl<D: Sessions, B> fmt::Debug for SessionBody<D, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionBody").finish_non_exhaustive()
    }
}
