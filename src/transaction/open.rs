//! Opening and ending one transaction or savepoint.

use super::Options;
use super::departure::Teller;
use super::hooks::{Bequest, Due};
use crate::base::{Error, ErrorKind, shielded};
use crate::contract::{Isolation, Step, Transactional};
use crate::exec::{Ask, Conn, Source, Work, acquire};
use crate::route::Servers;
use crate::rt::Mutex;
use crate::scope::loans::{self, Announced};
use crate::scope::{ambient, held};
use crate::server::{AfterRollback, Frame, Hooks, StepCalls, Turn, frame, statement};
use futures::channel::oneshot;
use std::sync::Arc;

const MAX_DEPTH: u8 = 64;

/// Dropping it rolls back.
pub(super) struct OpenFrame<D: Transactional> {
    /// For the calls inside it. It comes before `outer`, whose drop may end the checkout.
    pub(super) inner: Conn<D>,
    pub(super) outer: Conn<D>,
    pub(super) frame: Arc<Frame>,
    /// Its COMMIT has the declared session of its BEGIN.
    commit: Ask<D>,
    _announced: Option<Announced>,
}

impl<D: Transactional> OpenFrame<D> {
    pub(super) async fn begin(
        servers: &Servers<D>,
        options: Options,
        work: Work,
    ) -> Result<Self, Error> {
        let site = options.site;
        let mut ask = Ask::begin(site, work, !options.read_only);
        let options = nest(ambient::frame(servers.primary.family).as_deref(), options)?;
        let mut source = Source::Pool(servers.clone());
        let mut turn = acquire(&mut source, &mut ask, None).await?;
        let pool = turn.lease.pool.clone();
        let parent = ask.frame.take();
        let is_real = parent.is_none() && pool.sandbox.is_none();
        let depth = turn.depth() + 1;
        if is_real && pool.driver.in_transaction(&turn.link()?.connection) == Some(true) {
            return Err(Error::misuse(format!(
                "{site} begins a transaction while a raw one is open on the connection. End that one first"
            )));
        }
        let Some(conn) = source.into_conn() else { return Err(frame::dropped(site)) };
        let is_by_hand = matches!(work, Work::Begin { is_by_hand: true, .. });
        if is_by_hand {
            turn.reconsider_state();
        }
        let level = turn.push_level()?;
        let ticket = &conn.ticket;
        let is_apart = || is_by_hand || ticket.tie.is_some() || !held::is_scopes(&ticket.handle);
        let _announced =
            (depth == 1).then(|| loans::announce(&ticket.handle, site, is_apart)).flatten();
        pool.step_calls.get_or_init(StepCalls::new);
        turn.link()?.session.open_level(work.is_retry());

        let Options { isolation, read_only, read_write, deferrable, .. } = options;
        let frame = Arc::new(Frame {
            pool: pool.family,
            level,
            depth,
            parent,
            isolation,
            read_only,
            read_write: read_write && !read_only,
            deferrable,
            site,
            open: Mutex::new(Some((conn.ticket.handle.clone(), Hooks::default()))),
            poison: Mutex::new(None),
        });
        turn.frame = Some(frame.clone());
        ask.work = Work::Commit;
        let inner = Conn::new(conn.ticket.inside(frame.clone()), conn.route.clone(), None);
        let step = frame.opening_step();
        let open = Self { inner, outer: conn, frame, commit: ask, _announced };
        if turn.defer(step) {
            return Ok(open);
        }
        // Awaited before anything else is sent: if it failed, that would run in autocommit.
        let work = async move {
            let result = turn.run_step(step).await;
            (turn, result)
        };
        statement::run(open.outer.lease(), false, work).await.1?;
        Ok(open)
    }

    /// Calls `body`, and returns its future, as part of it.
    pub(super) fn inside<F: Future, B: FnOnce() -> F>(
        &self,
        body: B,
    ) -> impl Future<Output = F::Output> + use<D, F, B> {
        ambient::inside(&self.frame, &self.inner.ticket.tie, body)
    }

    /// Waits for the statements before it, and makes sure that the frame may commit.
    pub(super) async fn last_turn(&self) -> Result<Turn<D>, Error> {
        let turn = self.commit.take_turn(&self.outer, &Some(self.frame.clone()), None).await;
        match self.frame.failure() {
            Some(cause) if cause.kind() == ErrorKind::Conflict => Err(cause),
            Some(cause) => Err(frame::failed(&cause, "the transaction was rolled back")),
            None => turn,
        }
    }

    /// A savepoint's `bequest` is passed on as it is released, whether or not its caller is still
    /// there. If that fails, the hooks that undo its work come back in `hooks`. The `teller` is
    /// likewise used whatever the caller does.
    pub(super) async fn commit(
        &self,
        mut turn: Turn<D>,
        bequest: Option<Bequest<D>>,
        hooks: &mut Hooks,
        teller: Option<Teller>,
    ) -> Result<(), Error> {
        let depth = usize::from(self.frame.depth);
        turn.pop_level(self.frame.level)?;
        if depth == 1 {
            let link = turn.link()?;
            let driver = &self.outer.lease().pool.driver;
            if link.session.has_run_raw_code()
                && shielded(|| driver.may_have_state(&link.connection)) != Some(false)
            {
                link.session.record_hidden_state();
            }
            link.session.begin_commit();
            if let Some(route) = &self.outer.route {
                route.note_commit(&mut turn)?;
            }
        }
        if teller.is_some() {
            turn.need_answer();
        }
        let work = async move {
            let result =
                turn.step(if depth == 1 { Step::Commit } else { Step::Release { depth } }).await;
            let result = result.and_then(|()| turn.link()).map(|link| {
                link.session.close_levels(depth - 1);
                if depth == 1 {
                    link.session.record_commit();
                }
            });
            let undo = bequest.and_then(|bequest| bequest.settle(&result));
            turn.unwind(depth - 1).await;
            if let Some(teller) = teller {
                drop(teller.send(result.clone()));
            }
            (turn, Ok((result, undo)))
        };
        let (result, undo) = statement::run(self.outer.lease(), false, work).await.1?;
        hooks
            .after_undo
            .extend(undo.filter(|_| result.is_err()).into_iter().flat_map(Due::put_off));
        result
    }

    /// Returns once it is rolled back, unless something inside it still has the turn.
    ///
    /// Fails if some of its work may have been committed behind the pool's back.
    pub(super) async fn roll_back(&self) -> Result<(), Error> {
        let lease = self.outer.lease();
        let (done, unwound) = oneshot::channel::<()>();
        let has_hooks = self.frame.open.lock().as_ref().is_some_and(|(_, it)| !it.is_empty());
        match lease.abandon(&self.frame, has_hooks.then(|| Box::new(done) as _)) {
            Some((mut turn, depth)) => {
                let work = async move {
                    turn.roll_back_abandoned(depth).await;
                    (turn, Ok(()))
                };
                drop(statement::run(lease, false, work).await);
            }
            // The call that is being stopped may have committed what the hooks would undo.
            None if lease.is_cleaning_up() => drop(unwound.await),
            None => {}
        }
        self.frame.unknown_outcome().map_or(Ok(()), Err)
    }

    /// Rolls back in the background.
    pub(super) fn abandon(&self, then: Option<AfterRollback>) {
        if let Some((turn, depth)) = self.outer.lease().abandon(&self.frame, then) {
            turn.clean_up(Some(depth));
        }
    }

    /// Revokes the frame's handles, and returns its hooks.
    pub(super) fn close(&self) -> Hooks {
        let open = self.frame.open.lock().take();
        open.map(|(_, hooks)| hooks).unwrap_or_default()
    }
}

impl<D: Transactional> Drop for OpenFrame<D> {
    fn drop(&mut self) {
        self.abandon(None);
        self.close();
    }
}

/// The options that a transaction really runs under.
fn nest(parent: Option<&Frame>, asked: Options) -> Result<Options, Error> {
    let Some(outer) = parent else { return Ok(asked) };
    let refuse = |why| Err(Error::misuse(format!("the transaction at {} {why}", asked.site)));
    if outer.depth >= MAX_DEPTH {
        return refuse(format!("is nested too deeply: the limit is {MAX_DEPTH} levels"));
    }
    // The server's default is not known here, so only the weakest level is sure to be met.
    let Frame { isolation, site, .. } = *outer;
    let promised = isolation.unwrap_or(Isolation::ReadCommitted);
    if let Some(wanted) = asked.isolation.filter(|wanted| *wanted > promised) {
        return refuse(format!(
            "asks for {wanted}, which is more than the one around it, begun at {site}, has. Ask for it there"
        ));
    }
    Ok(Options { isolation, read_only: asked.read_only || outer.read_only, ..asked })
}
