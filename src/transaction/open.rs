//! Opening and ending one transaction, savepoint or sandbox.

use super::departure::Teller;
use super::hooks::{Bequest, Due};
use super::{Options, Place};
use crate::driver::{Effect, Step, Transactional};
use crate::lease::{
    Access, AfterRollback, Frame, Hooks, Kind, Needs, Purpose, Turn, frame, statement,
};
use crate::pool::{Control, Shared};
use crate::replica::{Need, Read, Written};
use crate::rt::Mutex;
use crate::scope::{Taker, checkout, held, sessions};
use crate::shield::shielded;
use crate::{Conn, Error, ErrorKind, Isolation, Session};
use futures::channel::oneshot;
use std::sync::Arc;

const MAX_DEPTH: u8 = 64;

/// Dropping it rolls back.
pub(super) struct OpenFrame<D: Transactional> {
    pub(super) conn: Conn<D>,
    pub(super) frame: Arc<Frame>,
    /// The declared session of its BEGIN and its COMMIT.
    session: Option<Session>,
    access: Access,
}

/// What opens a frame.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Opening {
    FirstAttempt,
    Retry,
    Sandbox,
}

impl<D: Transactional> OpenFrame<D> {
    /// Must be called inside a scope.
    pub(super) async fn begin(
        shared: &Arc<Shared<D>>,
        options: Options,
        opening: Opening,
    ) -> Result<Self, Error> {
        let (site, is_retry) = (options.site, opening == Opening::Retry);
        let is_sandbox = opening == Opening::Sandbox;
        let has_session = shared.prepares_each_turn() && !is_sandbox;
        let session = if has_session { sessions::for_use(shared, site)? } else { None };
        if !options.read_only {
            held::wait_to_write(shared).await?;
        }
        let (conn, read) = match options.place {
            Place::Primary => (checkout::conn(shared, site, Taker::Transaction).await?, None),
            _ => Box::pin(check_out_for_read(shared, options)).await?,
        };
        // An owned transaction may be committed in a task that has no scope.
        Written::current(shared).inspect(|written| conn.lease().set_owner(written));
        let (shared, access) = (conn.lease().pool.clone(), Access { read, ..Access::default() });
        let parent = conn.frame(site)?;
        let (kind, options) = nest(parent.as_deref(), options, is_sandbox)?;
        let is_real = parent.is_none() && shared.sandbox.is_none();
        let next = is_real.then_some(Effect::Plain);
        let needs = Needs { next, session: session.clone(), is_retry, access };
        let mut turn = conn.lease().take_turn(&parent, site, Purpose::Transaction, needs).await?;
        let depth = turn.depth() + 1;
        if is_real && shared.driver.in_transaction(&turn.link()?.connection) == Some(true) {
            return Err(Error::misuse(format!(
                "{site} begins a transaction while a raw one is open on the connection. End that one first"
            )));
        }
        let level = turn.push_level()?;
        shared.control.get_or_init(Control::new);
        turn.link()?.session.open_level(is_retry);

        let Options { isolation, read_only, read_write, deferrable, .. } = options;
        let frame = Arc::new(Frame {
            pool: shared.family,
            level,
            depth,
            parent,
            kind,
            isolation,
            read_only,
            read_write: read_write && !read_only,
            deferrable,
            site,
            tie: conn.tie.as_ref().map(|tie| tie.inside()),
            open: Mutex::new(Some((conn.handle.clone(), Hooks::default()))),
            poison: Mutex::new(None),
        });
        turn.frame = Some(frame.clone());
        let (step, open) = (frame.opening_step(), Self { conn, frame, session, access });
        if turn.defer(step) {
            return Ok(open);
        }
        // Awaited before anything else is sent: if it failed, that would run in autocommit.
        let work = async move {
            let result = turn.run_step(step).await;
            (turn, result)
        };
        statement::run(open.conn.lease(), false, work).await.1?;
        Ok(open)
    }

    /// Waits for the statements before it, and makes sure that the frame may commit.
    pub(super) async fn last_turn(&self) -> Result<Turn<D>, Error> {
        let frame = Some(self.frame.clone());
        // Deferred triggers run at the COMMIT.
        let next = (self.frame.depth == 1).then_some(Effect::Plain);
        let (lease, session) = (self.conn.lease(), self.session.clone());
        let needs = Needs { next, session, is_retry: false, access: self.access };
        let turn = lease.take_turn(&frame, self.frame.site, Purpose::Transaction, needs).await;
        match self.frame.failure() {
            Some(cause) if cause.kind() == ErrorKind::Conflict => Err(cause),
            Some(cause) => Err(frame::failed(&cause, "the transaction was rolled back")),
            None => turn,
        }
    }

    /// `is_last` says that the connection goes back to the pool straight afterwards.
    ///
    /// A savepoint's `bequest` is passed on as it is released, whether or not its caller is still
    /// there. If that fails, the hooks that undo its work come back in `hooks`. The `teller` is
    /// likewise used whatever the caller does.
    pub(super) async fn commit(
        &self,
        mut turn: Turn<D>,
        bequest: Option<Bequest<D>>,
        hooks: &mut Hooks,
        teller: Option<Teller>,
        is_last: bool,
    ) -> Result<(), Error> {
        let depth = usize::from(self.frame.depth);
        turn.pop_level(self.frame.level)?;
        if depth == 1 {
            let (link, driver) = (turn.link()?, &self.conn.lease().pool.driver);
            if link.session.opaque
                && shielded(|| driver.may_have_state(&link.connection)) != Some(false)
            {
                link.session.record_hidden_state();
            }
            link.session.begin_commit();
            turn.note_commit()?;
            if is_last {
                turn.announce_last_use();
            }
        }
        if teller.is_some() {
            turn.need_answer();
        }
        let work = async move {
            let result =
                turn.step(if depth == 1 { Step::Commit } else { Step::Release { depth } }).await;
            let result = result.and_then(|()| turn.link()).map(|link| {
                link.session.depth = depth - 1;
                if depth == 1 {
                    link.session.keep_transaction_state();
                }
            });
            let undo = bequest.and_then(|bequest| bequest.settle(&result));
            turn.unwind(depth - 1).await;
            if let Some(teller) = teller {
                drop(teller.send(result.clone()));
            }
            (turn, Ok((result, undo)))
        };
        let (result, undo) = statement::run(self.conn.lease(), false, work).await.1?;
        hooks
            .after_undo
            .extend(undo.filter(|_| result.is_err()).into_iter().flat_map(Due::put_off));
        result
    }

    /// Returns once it is rolled back, unless something inside it still has the turn.
    ///
    /// Fails if some of its work may have been committed behind the pool's back.
    pub(super) async fn roll_back(&self) -> Result<(), Error> {
        let (lease, (done, unwound)) = (self.conn.lease(), oneshot::channel::<()>());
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
        if let Some((turn, depth)) = self.conn.lease().abandon(&self.frame, then) {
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

async fn check_out_for_read<D: Transactional>(
    shared: &Arc<Shared<D>>,
    Options { site, place, .. }: Options,
) -> Result<(Conn<D>, Option<Need>), Error> {
    let mut read = Read::new(shared);
    if place == Place::PrimaryIfUp {
        read.avoid_every_replica();
    }
    let conn = match place {
        Place::PrimaryOnly => checkout::conn(shared, site, Taker::Transaction).await?,
        _ => read.conn(site, Taker::Transaction, false).await?,
    };
    Ok((conn, Some(read.need)))
}

/// What kind of frame this is, and the options that it really runs under.
fn nest(
    parent: Option<&Frame>,
    asked: Options,
    is_sandbox: bool,
) -> Result<(Kind, Options), Error> {
    let refuse = |why| Err(Error::misuse(format!("the transaction at {} {why}", asked.site)));
    if parent.is_some_and(|parent| parent.depth >= MAX_DEPTH) {
        return refuse(format!("is nested too deeply: the limit is {MAX_DEPTH} levels"));
    }
    let Some(outer) = parent.filter(|parent| parent.kind != Kind::Sandbox) else {
        return Ok((if is_sandbox { Kind::Sandbox } else { Kind::Transaction }, asked));
    };
    // The server's default is not known here, so only the weakest level is sure to be met.
    let Frame { isolation, site, .. } = *outer;
    let promised = isolation.unwrap_or(Isolation::ReadCommitted);
    if let Some(wanted) = asked.isolation.filter(|wanted| *wanted > promised) {
        return refuse(format!(
            "asks for {wanted}, which is more than the one around it, begun at {site}, has. Ask for it there"
        ));
    }
    let options = Options { isolation, read_only: asked.read_only || outer.read_only, ..asked };
    Ok((if is_sandbox { Kind::Sandbox } else { Kind::Savepoint }, options))
}
