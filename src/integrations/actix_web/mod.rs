//! Middleware for actix-web 4 that makes each request a scope, and declares its session.
//!
//! Build one pool outside `HttpServer::new`, and give each worker a clone.
//!
//! ```no_run
//! use actix_web::{App, HttpServer, web};
//! use scopepool::{Pool, actix_web::ScopeMiddleware, postgres::Postgres};
//!
//! # async fn orders() -> &'static str { "" }
//! # async fn serve(db: Pool<Postgres>) -> std::io::Result<()> {
//! let app = move || {
//!     let scopes = ScopeMiddleware::new().elastic().named();
//!     App::new().app_data(web::Data::new(db.clone())).route("/orders", web::get().to(orders)).wrap(scopes)
//! };
//! HttpServer::new(app).bind("127.0.0.1:8080")?.run().await
//! # }
//! ```

mod session;

pub use super::request::KeepScope;
pub use ::actix_web;
pub use session::{SessionBody, SessionFuture, SessionMiddleware, SessionService};

use super::in_scope::InScope;
use super::request::Scopes;
use ::actix_web::body::{BodySize, MessageBody};
use ::actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use ::actix_web::http::StatusCode;
use ::actix_web::web::Bytes;
use ::actix_web::{HttpResponse, ResponseError};
use pin_project::pin_project;
use std::fmt;
use std::future::{Ready, ready};
use std::pin::Pin;
use std::task::{self, Context, Poll};

/// Makes each request a scope, shared by its extractors, its handler and the middleware that was added
/// before this.
///
/// The scope is [`isolated`](crate::isolated): it never joins one that the server is polled in. It
/// ends when the response's head is ready, unless the response's extensions have [`KeepScope`].
#[derive(Clone, Copy, Debug)]
pub struct ScopeMiddleware(Scopes);

impl Default for ScopeMiddleware {
    #[track_caller]
    fn default() -> Self {
        Self::new()
    }
}

impl ScopeMiddleware {
    /// Makes the middleware. It serves every pool.
    #[track_caller]
    pub fn new() -> Self {
        Self(Scopes::new())
    }

    /// Makes the scopes [`elastic`](crate::elastic), so that a request holds a connection only
    /// while it needs one.
    #[must_use]
    pub fn elastic(mut self) -> Self {
        self.0.is_elastic = true;
        self
    }

    /// Has timeouts, reports and snapshots show each request's method and path, as in
    /// `GET /orders/7`. The query is left out, and a path is cut at 200 characters.
    #[must_use]
    pub fn named(mut self) -> Self {
        self.0.is_named = true;
        self
    }
}

impl<S, B> Transform<S, ServiceRequest> for ScopeMiddleware
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>>,
{
    type Response = ServiceResponse<ResponseBody<B>>;
    type Error = S::Error;
    type Transform = ScopeService<S>;
    type InitError = ();
    type Future = Ready<Result<ScopeService<S>, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        ready(Ok(ScopeService { inner, scopes: self.0 }))
    }
}

/// The service that [`ScopeMiddleware`] makes.
#[derive(Debug)]
pub struct ScopeService<S> {
    inner: S,
    scopes: Scopes,
}

impl<S, B> Service<ServiceRequest> for ScopeService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>>,
{
    type Response = ServiceResponse<ResponseBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    forward_ready!(inner);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let mut scope = self.scopes.open(request.method().as_str(), request.path());
        let future = scope.enter(|| self.inner.call(request));
        ResponseFuture(InScope::new(Some(scope), future))
    }
}

/// The future of [`ScopeService`]. Cancelling it rolls back an open transaction and gives the connection back.
#[pin_project]
#[must_use = "a scope does nothing unless it is polled"]
pub struct ResponseFuture<F>(#[pin] InScope<F>);

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<ServiceResponse<B>, E>>,
{
    type Output = Result<ServiceResponse<ResponseBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (response, scope) = task::ready!(self.project().0.poll_to_end(|it| it.poll(cx)));
        let mut response = response?;
        // Removed, so that a second middleware further out does not keep its scope as well.
        let scope = response.response_mut().extensions_mut().remove::<KeepScope>().and(scope);
        Poll::Ready(Ok(response.map_body(|_, body| ResponseBody(InScope::new(scope, body)))))
    }
}

/// The body of a response from [`ScopeService`]. With [`KeepScope`], it owns the request's scope.
///
/// Dropping it then rolls back an open transaction and gives the connection back.
#[pin_project]
pub struct ResponseBody<B>(#[pin] InScope<B>);

impl<B: MessageBody> MessageBody for ResponseBody<B> {
    type Error = B::Error;

    fn size(&self) -> BodySize {
        self.0.get().map_or(BodySize::Sized(0), B::size)
    }

    fn poll_next(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, B::Error>>> {
        let mut body = self.project().0;
        let polled = body.as_mut().enter(|body| body.poll_next(cx));
        let chunk = task::ready!(polled.unwrap_or(Poll::Ready(None)));
        if !matches!(chunk, Some(Ok(_))) {
            body.finish();
        }
        Poll::Ready(chunk)
    }
}

/// 503 if the pool [is unavailable](crate::Error::is_unavailable), and otherwise 500. The body is empty, since
/// the error names source files and may quote data.
impl ResponseError for crate::Error {
    fn status_code(&self) -> StatusCode {
        match self.is_unavailable() {
            true => StatusCode::SERVICE_UNAVAILABLE,
            false => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn error_response(&self) -> HttpResponse {
        HttpResponse::new(self.status_code())
    }
}

impl<F> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
