//! Naming each request's scope after the request.

use super::{ResponseBody, ResponseFuture, ScopeLayer, ScopeService};
use http::{Request, Response};
use std::task::{Context, Poll};
use tower_layer::Layer;
use tower_service::Service;

/// A [`ScopeLayer`] whose scopes have their requests' names, from [`ScopeLayer::named`].
#[derive(Clone, Copy, Debug)]
pub struct NamedScopeLayer(ScopeLayer);

impl ScopeLayer {
    /// Has timeouts, reports and snapshots show each request's method and path, as in
    /// `GET /orders/7`. The query is left out, and a path is cut at 200 characters.
    ///
    /// The service must then take an [`http::Request`].
    pub fn named(self) -> NamedScopeLayer {
        NamedScopeLayer(self)
    }
}

impl NamedScopeLayer {
    /// The same as [`ScopeLayer::elastic`].
    #[must_use]
    pub fn elastic(self) -> Self {
        Self(self.0.elastic())
    }
}

impl<S> Layer<S> for NamedScopeLayer {
    type Service = NamedScopeService<S>;

    fn layer(&self, inner: S) -> NamedScopeService<S> {
        NamedScopeService(self.0.layer(inner))
    }
}

/// The service that [`NamedScopeLayer`] makes. It works as a [`ScopeService`] does.
#[derive(Clone, Debug)]
pub struct NamedScopeService<S>(ScopeService<S>);

impl<S, In, Out> Service<Request<In>> for NamedScopeService<S>
where
    S: Service<Request<In>, Response = Response<Out>>,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let name = format!("{:.20} {:.200}", request.method().as_str(), request.uri().path());
        self.0.call_in(self.0.layer.scope().named(name), request)
    }
}
