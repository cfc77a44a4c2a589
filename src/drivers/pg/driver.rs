//! The engine as the pool sees it.

use super::declare::NOTHING;
use super::outside::Watched;
use super::{Client, Engine, calls, client, replica, rules};
use crate::driver::{
    Effect, Fault, Occasion, Opened, Progress, Replicated, Return, Server, Sessions, SqlDriver,
    Step, Transactional, Usage,
};
use crate::{Config, Driver, Session};
use std::sync::Arc;

impl<C: Client> Driver for Engine<C> {
    type Connection = C;
    type Error = C::Error;

    async fn connect(&self) -> Result<C, C::Error> {
        let mut client = C::open(self).await.map_err(C::wrap)?;
        // There the wire must know, from the first `run` on, which functions to refuse.
        if client.io().is_behind_pooler() {
            calls::refresh(&mut client).await.map_err(C::wrap)?;
            client.io_mut().end_reset();
        }
        Ok(client)
    }

    fn configure(&self, config: &mut Config) {
        self.target.hints.limits.apply(config);
    }

    fn ping(&self, client: &mut C) -> Option<impl Future<Output = Result<(), C::Error>> + Send> {
        Some(async {
            client.catch_up().await.map_err(C::wrap)?;
            // An empty query is answered even in a failed transaction.
            client.batch("").await.map_err(C::wrap)?;
            client.io().forget_warning();
            Ok(())
        })
    }

    fn reset(
        &self,
        client: &mut C,
        usage: Usage,
    ) -> Option<impl Future<Output = Result<(), C::Error>> + Send> {
        // This is built at each return and seldom run, so its large parts are boxed.
        (self.has_sessions() || !usage.is_plain()).then_some(async move {
            Box::pin(client::reset(client, usage)).await.map_err(C::wrap)?;
            if client.io().wants_catalog() {
                Box::pin(calls::refresh(client)).await.map_err(C::wrap)?;
            }
            client.io_mut().end_reset();
            Ok(())
        })
    }

    fn prepare(
        &self,
        client: &mut C,
        occasion: Occasion,
    ) -> Option<impl Future<Output = Result<(), C::Error>> + Send> {
        (occasion == Occasion::Lock).then_some(async {
            calls::settle_doubts(client).await.map_err(C::wrap)?;
            client.io_mut().seen.note_opening();
            client.prepare_for_lock().await.map_err(C::wrap)
        })
    }

    fn opened(&self, client: &C) -> Opened {
        let (target, credentials) = (self.target.clone(), self.credentials.clone());
        let remote = Watched { outside: client.io().outside(), target, credentials };
        Opened { remote: Some(Arc::new(remote)), idle_limit: None }
    }

    fn on_return(&self, client: &mut C, returned: &mut Return) {
        returned.retire_within(client.io_mut().on_return());
        returned.defer_reset(client.io().may_have_state(), |usage, timeout| {
            let is_deferred = client.io_mut().defer_reset(usage, timeout);
            if is_deferred {
                client::forget_owner(client);
            }
            is_deferred
        });
    }

    async fn close(&self, client: C) {
        client.into_io().close().await;
    }

    fn is_closed(&self, client: &C) -> bool {
        client.io().heard.is_ended()
    }

    fn close_reason(&self, client: &C) -> Option<C::Error> {
        client.io().close_reason().map(C::wrap)
    }

    fn review(
        &self,
        client: &mut C,
        error: Option<&C::Error>,
        was_cancelled: bool,
    ) -> Option<C::Error> {
        let error = error.map(C::cause);
        self.schema.note_error(error.and_then(|error| error.sqlstate()));
        let doubt = client.io_mut().doubt(was_cancelled);
        let has_succeeded = || error.is_none_or(|it| it.fault(self.is_writer()) == Fault::Harmless);
        let verdict = client.io().ended_unseen().or(doubt.filter(|_| has_succeeded()));
        verdict.or_else(|| client.review(error?)).map(C::wrap)
    }

    fn may_have_state(&self, client: &C) -> bool {
        client.io().owner_may_miss_state()
    }

    fn state_changes(&self, client: &C) -> Option<u64> {
        Some(client.io().wire.lock().state_changes)
    }

    fn server(&self) -> Server {
        self.target.server()
    }

    fn classify(&self, error: &C::Error) -> Fault {
        C::cause(error).fault(self.is_writer())
    }

    fn sqlstate(&self, error: &C::Error) -> Option<String> {
        C::cause(error).sqlstate().map(str::to_owned)
    }
}

impl<C: Client> Sessions for Engine<C> {
    async fn apply_session(
        &self,
        client: &mut C,
        session: &Session,
        _: Effect,
    ) -> Result<(), C::Error> {
        client::settle(client).await.map_err(C::wrap)?;
        if client.io().must_begin_first(session) {
            client.batch(NOTHING).await.map_err(C::wrap)?;
        }
        client.io_mut().declare(session).map_err(C::wrap)
    }

    fn defer_session(&self, client: &mut C, session: &Session, _: Effect) -> bool {
        client.io_mut().defer_session(session)
    }

    fn read_only_session(&self) -> Option<Session> {
        Some(rules::settings::read_only_session())
    }
}

impl<C: Client> Replicated for Engine<C> {
    async fn progress(&self, client: &mut C) -> Result<Option<Progress>, C::Error> {
        replica::progress(client).await.map_err(C::wrap)
    }

    fn make_replica(&mut self) {
        self.is_replica = true;
    }

    fn watch_for_writes(&self, client: &mut C) {
        client.io().watch_for_writes();
    }

    fn has_written(&self, client: &mut C) -> bool {
        client.io().has_written()
    }
}

impl<C: Client> Transactional for Engine<C> {
    async fn step(&self, client: &mut C, step: Step) -> Result<(), C::Error> {
        client::step(client, step).await.map_err(C::wrap)
    }

    fn defer_step(&self, client: &mut C, step: Step) -> bool {
        client::defer_step(client, step)
    }

    /// The server's last word may be out of date, so this knows only the end of the pool's.
    fn in_transaction(&self, client: &C) -> Option<bool> {
        (!client.io().in_transaction).then_some(false)
    }
}

impl<C: Client> SqlDriver for Engine<C> {
    const UNIX_TIME: &'static str = "extract(epoch FROM clock_timestamp())::bigint";

    async fn run_sql(client: &mut C, sql: &str) -> Result<(), C::Error> {
        client.io().expose();
        client.batch(sql).await.map_err(C::wrap)
    }

    async fn query_integer(client: &mut C, sql: &str) -> Result<Option<i64>, C::Error> {
        client.io().expose();
        client.integer(sql).await.map_err(C::wrap)
    }
}
