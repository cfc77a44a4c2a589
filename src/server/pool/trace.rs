//! Spans for statements and transactions, with OpenTelemetry's database attributes.
//!
//! An error's words are left out, since a server may quote a parameter's value in them.

use super::ServerPool;
use crate::base::{Error, Site, Time, shielded};
use crate::contract::{Driver, Server};
use std::sync::Arc;
use tracing::Span;
use tracing::field::Empty;

pub(super) const TARGET: &str = "scopepool::statement";

macro_rules! database_span {
    ($name:literal, $pool:expr, $operation:expr, $site:expr, $($more:tt)*) => {{
        let Server { system, namespace, address, port } = &$pool.server;
        let title = [$operation, namespace.as_deref()];
        let title = Vec::from_iter(title.into_iter().flatten()).join(" ");
        tracing::info_span!(
            target: TARGET,
            $name,
            otel.name = if title.is_empty() { *system } else { title.as_str() },
            otel.kind = "client",
            otel.status_code = Empty,
            db.system.name = *system,
            db.namespace = namespace.as_deref(),
            db.operation.name = $operation,
            db.response.status_code = Empty,
            db.client.connection.pool.name = $pool.config.name.as_str(),
            server.address = address.as_deref(),
            server.port = port.map(i64::from),
            code.file.path = $site.0.file(),
            code.line.number = i64::from($site.0.line()),
            error.type = Empty,
            $($more)*
        )
    }};
}

/// Follows one statement, from its first step until it is dropped.
pub(crate) struct StatementTrace<D: Driver> {
    pool: Arc<ServerPool<D>>,
    text: String,
    /// `None` before the first step.
    opened: Option<(Span, Site)>,
    /// When it first had the connection.
    started: Option<Time>,
    /// How its latest step ended. `None` during one.
    result: Option<Result<(), Error>>,
}

impl<D: Driver> StatementTrace<D> {
    /// `None` if the pool's settings ask for nothing.
    pub(crate) fn new(
        pool: &Arc<ServerPool<D>>,
        text: impl FnOnce() -> String,
    ) -> Option<Box<Self>> {
        let is_wanted =
            pool.config.trace_statements || pool.config.report_statement_after.is_some();
        is_wanted.then(|| {
            let pool = pool.clone();
            let text = text();
            Box::new(Self { pool, text, opened: None, started: None, result: None })
        })
    }

    /// The span opens at the first step, so that its parent is whichever span polls the statement.
    pub(crate) fn begin_step(&mut self, site: Site) {
        self.result = None;
        if self.opened.is_none() {
            let span = self.pool.config.trace_statements.then(|| shielded(|| self.span(site)));
            self.opened = Some((span.flatten().unwrap_or_else(Span::none), site));
        }
    }

    fn span(&self, site: Site) -> Span {
        let mut words = self.text.split(|c: char| !c.is_ascii_alphabetic());
        let operation = words.find(|word| !word.is_empty()).map(str::to_ascii_uppercase);
        let operation = operation.as_deref();
        database_span!("statement", self.pool, operation, site, db.query.text = self.text())
    }

    fn text(&self) -> Option<&str> {
        Some(self.text.as_str()).filter(|text| !text.is_empty())
    }

    /// A read has found its server, which may not be the one that the span began with.
    pub(crate) fn runs_on(&mut self, pool: &Arc<ServerPool<D>>) {
        if let Some((span, _)) = self.opened.as_ref().filter(|_| !Arc::ptr_eq(pool, &self.pool)) {
            pool.record_server(span);
            self.pool = pool.clone();
        }
    }

    pub(crate) fn has_turn(&mut self) {
        self.started.get_or_insert_with(|| self.pool.clock.now());
    }

    pub(crate) fn end_step(&mut self, error: Option<&Error>) {
        self.result = Some(error.cloned().map_or(Ok(()), Err));
    }

    /// A stream is open, so the statement has yet to end.
    pub(crate) fn go_on(&mut self) {
        self.result = None;
    }
}

impl<D: Driver> Drop for StatementTrace<D> {
    fn drop(&mut self) {
        let Some((span, site)) = self.opened.take() else { return };
        let took = self.started.map(|started| self.pool.clock.now().since(started));
        let slow = took.zip(self.pool.config.report_statement_after);
        shielded(move || {
            match &self.result {
                Some(Ok(())) => {}
                Some(Err(error)) => record_error(&span, error),
                None => record_failure(&span, "Cancelled"),
            }
            if let Some((took, _)) = slow.filter(|(took, limit)| took >= limit) {
                let pool = self.pool.config.name.as_str();
                let text = self.text();
                let _inside = span.enter();
                tracing::warn!(target: TARGET, pool, db.query.text = text, seconds = took.as_secs_f64(), "slow statement: {site} took {took:.1?}");
            }
        });
    }
}

impl<D: Driver> ServerPool<D> {
    pub(crate) fn record_server(&self, span: &Span) {
        shielded(|| {
            span.record("db.client.connection.pool.name", self.config.name.as_str())
                .record("server.address", self.server.address.as_deref())
                .record("server.port", self.server.port.map(i64::from));
        });
    }

    /// The span of one attempt. Whoever sees it end records its `outcome`.
    pub(crate) fn transaction_span(&self, is_outermost: bool, attempt: u32, site: Site) -> Span {
        let operation = Some(if is_outermost { "TRANSACTION" } else { "SAVEPOINT" });
        let open =
            || database_span!("transaction", self, operation, site, attempt, outcome = Empty);
        self.config.trace_statements.then(|| shielded(open)).flatten().unwrap_or_else(Span::none)
    }
}

pub(crate) fn record_error(span: &Span, error: &Error) {
    if span.is_none() {
        return;
    }
    span.record("db.response.status_code", error.sqlstate());
    match error.sqlstate() {
        Some(code) => record_failure(span, code),
        None => record_failure(span, &format!("{:?}", error.kind())),
    }
}

fn record_failure(span: &Span, kind: &str) {
    span.record("otel.status_code", "ERROR").record("error.type", kind);
}
