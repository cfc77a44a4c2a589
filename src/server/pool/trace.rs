//! Spans for statements and transactions, with OpenTelemetry's database attributes.
//!
//! An error's words are left out, since a server may quote a parameter's value in them.

use super::ServerPool;
use crate::base::{Error, Site, shielded};
use crate::contract::{Driver, Server};
use std::error::Error as StdError;
use std::iter::successors;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use tracing::Span;
use tracing::field::Empty;

pub(super) const TARGET: &str = "scopepool::statement";

macro_rules! database_span {
    ($name:literal, $pool:expr, $operation:expr, $site:expr, $($more:tt)*) => {{
        let Server { system, namespace, address, port } = &$pool.server;
        // Redis's namespace is a number, which the conventions keep out of the name.
        let title = [$operation, namespace.as_deref().filter(|_| *system != "redis")];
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

/// The longest that an operation's name may be, since it comes from the user's text.
const LONGEST_NAME: usize = 32;

/// How a statement or a transaction has failed, in the conventions' terms.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Failure {
    /// `error.type`.
    pub(super) kind: String,
    /// The kind is the server's own code, and so is `db.response.status_code` too.
    pub(super) is_status_code: bool,
}

impl Failure {
    fn record(&self, span: &Span) {
        span.record("otel.status_code", "ERROR")
            .record("db.response.status_code", self.is_status_code.then_some(self.kind.as_str()))
            .record("error.type", self.kind.as_str());
    }
}

/// Follows one statement, from its first step until it is dropped.
pub(crate) struct StatementTrace<D: Driver> {
    pool: Arc<ServerPool<D>>,
    text: String,
    /// `db.operation.name`, or empty.
    pub(crate) operation: String,
    /// `None` before the first step.
    opened: Option<(Span, Site, Instant)>,
    /// Since when it waits for a connection, or for its turn on one.
    waiting: Option<Instant>,
    /// How long its earlier waits took.
    queued: Duration,
    /// How its latest step ended. `None` during one.
    result: Option<Result<(), Error>>,
}

impl<D: Driver> StatementTrace<D> {
    /// `None` if nothing would come of it.
    pub(crate) fn new(
        pool: &Arc<ServerPool<D>>,
        text: impl FnOnce() -> String,
    ) -> Option<Box<Self>> {
        let is_wanted = pool.config.trace_statements
            || pool.config.report_statement_after.is_some()
            || pool.events.meter.is_on();
        is_wanted.then(|| {
            let text = text();
            Box::new(Self {
                pool: pool.clone(),
                operation: first_word(&text),
                text,
                opened: None,
                waiting: None,
                queued: Duration::ZERO,
                result: None,
            })
        })
    }

    /// The span opens at the first step, so that its parent is whichever span polls the statement.
    pub(crate) fn begin_step(&mut self, site: Site) {
        self.result = None;
        if self.opened.is_none() {
            let span = self.pool.config.trace_statements.then(|| shielded(|| self.span(site)));
            self.opened = Some((span.flatten().unwrap_or_else(Span::none), site, Instant::now()));
        }
    }

    fn span(&self, site: Site) -> Span {
        database_span!(
            "statement",
            self.pool,
            unless_empty(&self.operation),
            site,
            db.query.text = unless_empty(&self.text),
            scopepool.queue_time = Empty,
            scopepool.server_time = Empty,
        )
    }

    /// A read has found its server, which may not be the one that the span began with.
    pub(crate) fn runs_on(&mut self, pool: &Arc<ServerPool<D>>) {
        if let Some((span, ..)) = self.opened.as_ref().filter(|_| !Arc::ptr_eq(pool, &self.pool)) {
            pool.record_server(span);
            self.pool = pool.clone();
        }
    }

    pub(crate) fn begin_wait(&mut self) {
        self.waiting.get_or_insert_with(Instant::now);
    }

    pub(crate) fn end_wait(&mut self) {
        self.queued += self.waiting.take().map_or(Duration::ZERO, |since| since.elapsed());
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
        let Some((span, site, opened)) = self.opened.take() else { return };
        self.end_wait();
        let whole = opened.elapsed();
        let took = whole.saturating_sub(self.queued);
        shielded(move || {
            let failure = match &self.result {
                Some(Ok(())) => None,
                Some(Err(error)) => Some(self.pool.failure(error)),
                None => Some(Failure { kind: "Cancelled".to_owned(), is_status_code: false }),
            };
            span.record("scopepool.queue_time", self.queued.as_secs_f64())
                .record("scopepool.server_time", took.as_secs_f64());
            if let Some(failure) = &failure {
                failure.record(&span);
            }
            if self.pool.config.report_statement_after.is_some_and(|limit| took >= limit) {
                let pool = self.pool.config.name.as_str();
                let text = unless_empty(&self.text);
                let _inside = span.enter();
                tracing::warn!(target: TARGET, pool, db.query.text = text, seconds = took.as_secs_f64(), "slow statement: {site} took {took:.1?}");
            }
            let operation = std::mem::take(&mut self.operation);
            self.pool.events.meter.time_operation(&self.pool.server, (operation, failure), whole);
        });
    }
}

fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// Redis has commands such as `JSON.GET` and `EVAL_RO`.
fn first_word(text: &str) -> String {
    let word = text.chars().skip_while(|c| !c.is_ascii_alphabetic());
    let word = word.take_while(|c| c.is_ascii_alphabetic() || "._".contains(*c));
    word.take(LONGEST_NAME).map(|c| c.to_ascii_uppercase()).collect()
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

    pub(crate) fn record_error(&self, span: &Span, error: &Error) {
        if !span.is_none() {
            self.failure(error).record(span);
        }
    }

    fn failure(&self, error: &Error) -> Failure {
        let cause = successors(error.source(), |&it| it.source()).find_map(|it| it.downcast_ref());
        match cause.and_then(|cause| shielded(|| self.driver.status_code(cause))?) {
            Some(kind) => Failure { kind, is_status_code: true },
            None => Failure { kind: format!("{:?}", error.kind()), is_status_code: false },
        }
    }
}
