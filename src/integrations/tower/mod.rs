//! Tower layers that make each HTTP request a scope, and declare its session.
//!
//! ```
//! use axum::{Router, routing::get};
//! use scopepool::tower::ScopeLayer;
//!
//! # async fn orders() {}
//! let app: Router = Router::new().route("/orders", get(orders)).layer(ScopeLayer::new().elastic().named());
//! ```

mod session;

pub use super::request::KeepScope;
pub use session::{SessionBody, SessionFuture, SessionLayer, SessionService};
pub use {http, http_body, tower_layer, tower_service};

use super::in_scope::InScope;
use super::request::Scopes;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use pin_project::pin_project;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tower_layer::Layer;
use tower_service::Service;

/// Makes each request a scope, shared by the handler and all middleware inside this layer.
///
/// The scope is [`isolated`](crate::isolated): it never joins one that the server is polled in. It
/// ends when the response's head is ready, unless the response carries [`KeepScope`]:
///
/// ```
/// use axum::{Extension, body::Body, response::IntoResponse};
/// use scopepool::tower::KeepScope;
///
/// # fn rows() -> futures::stream::Empty<Result<String, scopepool::Error>> { futures::stream::empty() }
/// async fn export() -> impl IntoResponse {
///     (Extension(KeepScope), Body::from_stream(rows()))
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ScopeLayer(Scopes);

impl Default for ScopeLayer {
    #[track_caller]
    fn default() -> Self {
        Self::new()
    }
}

impl ScopeLayer {
    /// Makes the layer. It serves every pool.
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

impl<S> Layer<S> for ScopeLayer {
    type Service = ScopeService<S>;

    fn layer(&self, inner: S) -> ScopeService<S> {
        ScopeService { inner, layer: *self }
    }
}

/// The service that [`ScopeLayer`] makes.
///
/// The scope covers the inner service's `call` and its future, but not `poll_ready`.
#[derive(Clone, Debug)]
pub struct ScopeService<S> {
    inner: S,
    layer: ScopeLayer,
}

impl<S, In, B> Service<Request<In>> for ScopeService<S>
where
    S: Service<Request<In>, Response = Response<B>>,
{
    type Response = Response<ResponseBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut scope = self.layer.0.open(request.method().as_str(), request.uri().path());
        let future = scope.enter(|| self.inner.call(request));
        ResponseFuture(InScope::new(Some(scope), future))
    }
}

/// The future of [`ScopeService`].
///
/// Cancelling it, as a server does when the client hangs up, rolls back an open transaction and
/// gives the connection back.
#[pin_project]
#[must_use = "a scope does nothing unless it is polled"]
pub struct ResponseFuture<F>(#[pin] InScope<F>);

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<ResponseBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (response, scope) = ready!(self.project().0.poll_to_end(|future| future.poll(cx)));
        let mut response = response?;
        // Removed, so that a second layer further out does not keep its scope as well.
        let scope = response.extensions_mut().remove::<KeepScope>().and(scope);
        Poll::Ready(Ok(response.map(|body| ResponseBody(InScope::new(scope, body)))))
    }
}

/// The body of a response from [`ScopeService`]. With [`KeepScope`], it owns the request's scope.
///
/// Dropping it then rolls back an open transaction and gives the connection back.
#[pin_project]
pub struct ResponseBody<B>(#[pin] InScope<B>);

impl<B: Body> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut body = self.project().0;
        let polled = body.as_mut().enter(|body| body.poll_frame(cx));
        let frame = ready!(polled.unwrap_or(Poll::Ready(None)));
        // A server need not poll again after the last frame, and may be slow to drop the body.
        let has_more = matches!(&frame, Some(Ok(frame)) if frame.is_data())
            && body.get().is_some_and(|body| !body.is_end_stream());
        if !has_more {
            body.finish();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.get().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.get().map_or_else(|| SizeHint::with_exact(0), B::size_hint)
    }
}

/// Middleware that answers by itself, as for CORS, needs an empty body of the inner type.
impl<B: Default> Default for ResponseBody<B> {
    fn default() -> Self {
        Self(InScope::new(None, B::default()))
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
