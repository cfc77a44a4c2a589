//! Declaring a request's session, for its handler and for its body.

use crate::driver::Sessions;
use crate::integrations::request::Declared;
use crate::{Pool, Session};
use http::Response;
use http_body::{Body, Frame, SizeHint};
use pin_project::pin_project;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tower_layer::Layer;
use tower_service::Service;

/// Runs each request in a [declared session](Pool::with_session), until its body has ended.
///
/// A server polls a streamed body after every middleware has returned, so a `with_session` around
/// the handler does not cover it. This layer does, with the settings of any `with_session` around it,
/// and any `with_position`. If its session names no tenant, and one is declared further in, the body gets none.
///
/// ```
/// use axum::{Router, extract::Request};
/// use scopepool::{Pool, Session, postgres::Postgres, tower::SessionLayer};
///
/// /// What the middleware that authenticates has put in the request.
/// #[derive(Clone)]
/// struct User { tenant: String }
///
/// # fn example(db: Pool<Postgres>, app: Router) -> Router {
/// app.layer(SessionLayer::new(db, |request: &Request| {
///     let user = request.extensions().get::<User>()?;
///     Some(Session::new().set("app.tenant", &user.tenant).role("tenant_user"))
/// }))
/// # }
/// ```
pub struct SessionLayer<D: Sessions, F> {
    pool: Pool<D>,
    declare: F,
}

impl<D: Sessions, F> SessionLayer<D, F> {
    /// `declare` makes a request's session. With `None` the layer adds none, and the request cannot
    /// use the pool. Give one that is for no tenant an empty [`Session`].
    ///
    /// From this call on, the pool [refuses](crate::Builder::require_session) any use outside a session.
    pub fn new<Request>(pool: Pool<D>, declare: F) -> Self
    where
        F: Fn(&Request) -> Option<Session>,
    {
        pool.expect_sessions();
        Self { pool, declare }
    }
}

impl<D: Sessions, F: Clone> Clone for SessionLayer<D, F> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), declare: self.declare.clone() }
    }
}

impl<D: Sessions, F: Clone, S> Layer<S> for SessionLayer<D, F> {
    type Service = SessionService<D, F, S>;

    fn layer(&self, inner: S) -> Self::Service {
        SessionService { layer: self.clone(), inner }
    }
}

/// The service that [`SessionLayer`] makes.
pub struct SessionService<D: Sessions, F, S> {
    layer: SessionLayer<D, F>,
    inner: S,
}

impl<D: Sessions, F: Clone, S: Clone> Clone for SessionService<D, F, S> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<D, F, S, Request, B> Service<Request> for SessionService<D, F, S>
where
    D: Sessions,
    F: Fn(&Request) -> Option<Session>,
    S: Service<Request, Response = Response<B>>,
{
    type Response = Response<SessionBody<D, B>>;
    type Error = S::Error;
    type Future = SessionFuture<D, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let SessionLayer { pool, declare } = &self.layer;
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
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<SessionBody<D, B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (response, declared) = ready!(this.declared.poll_handler(|| this.future.poll(cx)));
        Poll::Ready(Ok(response?.map(|body| SessionBody { body, declared: Some(declared) })))
    }
}

/// The body of a response from [`SessionService`], which is polled in the request's session.
#[pin_project]
pub struct SessionBody<D: Sessions, B> {
    #[pin]
    body: B,
    declared: Option<Declared<D>>,
}

impl<D: Sessions, B: Body> Body for SessionBody<D, B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        match this.declared {
            Some(declared) => declared.enter(|| this.body.poll_frame(cx)),
            None => this.body.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Middleware that answers by itself, as for CORS, needs an empty body of the inner type.
impl<D: Sessions, B: Default> Default for SessionBody<D, B> {
    fn default() -> Self {
        Self { body: B::default(), declared: None }
    }
}

impl<D: Sessions, F> fmt::Debug for SessionLayer<D, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionLayer").field("pool", &self.pool).finish_non_exhaustive()
    }
}

impl<D: Sessions, F, S: fmt::Debug> fmt::Debug for SessionService<D, F, S> {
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
