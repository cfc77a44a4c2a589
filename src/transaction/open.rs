//! Opening and ending one transaction, savepoint or sandbox.

use super::Options;
use super::hooks::pass_on;
use crate::conn::{Conn, Taker};
use crate::driver::{Isolation, Step, Transactional};
use crate::error::{Error, ErrorKind};
use crate::handoff::gate::Shut;
use crate::lease::Purpose;
use crate::lease::flight::fly;
use crate::lease::frame::{self, Frame, Hooks, Kind, Open};
use crate::lease::turn::Turn;
use crate::machine::turns::Level;
use crate::report::Line;
use crate::runtime::link::Control;
use crate::runtime::shared::Shared;
use crate::scope::checkout;
use crate::sync::Mutex;
use std::sync::Arc;

const MAX_DEPTH: u8 = 64;

/// Dropping it rolls back.
pub(super) struct OpenFrame<D: Transactional> {
    pub(super) conn: Conn<D>,
    pub(super) frame: Arc<Frame>,
}

impl<D: Transactional> OpenFrame<D> {
    /// Must be called inside a scope.
    pub(super) async fn begin(
        shared: &Arc<Shared<D>>,
        options: Options,
        is_sandbox: bool,
    ) -> Result<Self, Error> {
        let site = options.site;
        if !options.read_only {
            checkout::wait_to_write(shared).await?;
        }
        let conn = Conn::check_out(shared, site, Taker::Library).await?;
        let parent = conn.frame(site)?;
        let (kind, options) = nest(parent.as_deref(), options, is_sandbox)?;
        let mut turn = conn.take_turn(parent.clone(), site, Purpose::Transaction).await?;
        let (lease, hold) = (&conn.loan.lease, turn.hold);
        let depth = hold.depth + 1;

        let link = turn.link()?;
        if depth == 1 && shared.driver.in_transaction(&link.connection) == Some(true) {
            let message = format!(
                "{} begins a transaction while a raw one is open on the connection. End that one first",
                Line(site)
            );
            return Err(Error::new(ErrorKind::Misuse, message));
        }
        let outer = parent.as_ref().map_or(Level::BASE, |parent| parent.level);
        let level = lease
            .gate
            .apply(|turns| turns.push_level(outer, hold))
            .ok_or_else(|| lease.shut_error(Shut::LevelEnded, site))?;
        link.control.get_or_insert_with(Control::new);
        link.session.open_level();

        let Options { isolation, read_only, .. } = options;
        let frame = Arc::new(Frame {
            pool: shared.id,
            lease: Arc::as_ptr(lease).addr(),
            level,
            depth,
            parent,
            kind,
            isolation,
            read_only,
            site,
            open: Mutex::new(Some(Open { loan: conn.loan.clone(), hooks: Hooks::default() })),
            poison: Mutex::new(None),
        });
        turn.frame = Some(frame.clone());
        let open = Self { conn, frame };
        let step = if depth == 1 {
            Step::Begin { isolation, read_only }
        } else {
            Step::Savepoint { depth: depth.into(), read_only }
        };
        // Awaited before anything else is sent: if it failed, that would run in autocommit.
        let work = |mut turn: Turn<D>| async move {
            let result = turn.step(step).await;
            (turn, result)
        };
        fly(turn, work).await.1.map(|()| open)
    }

    /// Waits for the statements before it, and makes sure that the frame may commit.
    pub(super) async fn last_turn(&self) -> Result<Turn<D>, Error> {
        let turn = self
            .conn
            .take_turn(Some(self.frame.clone()), self.frame.site, Purpose::Transaction)
            .await;
        match self.frame.failure() {
            Some(cause) if cause.kind() == ErrorKind::Conflict => Err(cause),
            Some(cause) => Err(frame::failed(&cause, "the transaction was rolled back")),
            None => turn,
        }
    }

    /// `is_last` says that the connection goes back to the pool straight afterwards.
    ///
    /// A savepoint passes its `hooks` on as it is released, whether or not its caller is still there.
    pub(super) async fn commit(
        &self,
        mut turn: Turn<D>,
        hooks: &mut Hooks,
        is_last: bool,
    ) -> Result<(), Error> {
        let (lease, depth) = (&self.conn.loan.lease, usize::from(self.frame.depth));
        let link = turn.link()?;
        if !lease.gate.apply(|turns| turns.pop_level(self.frame.level)) {
            return Err(lease.shut_error(Shut::LevelEnded, self.frame.site));
        }
        if depth == 1 {
            link.session.keep_transaction_state();
            if is_last {
                lease.shared.announce_last_use(link);
            }
        }
        let outer = self.frame.parent.clone().filter(|_| self.frame.kind == Kind::Savepoint);
        let bequest = outer.map(|outer| (std::mem::take(hooks), outer));
        let work = |mut turn: Turn<D>| async move {
            let result =
                turn.step(if depth == 1 { Step::Commit } else { Step::Release { depth } }).await;
            let result =
                result.and_then(|()| turn.link()).map(|link| link.session.depth = depth - 1);
            if let Some((hooks, outer)) = bequest.filter(|_| result.is_ok()) {
                pass_on(hooks, &outer);
            }
            turn.unwind(depth - 1).await;
            (turn, result)
        };
        fly(turn, work).await.1
    }

    /// Returns once it is rolled back, unless something inside it still has the turn.
    ///
    /// Fails if some of its work may have been committed behind the pool's back.
    pub(super) async fn roll_back(&self) -> Result<(), Error> {
        let failure = self.frame.failure();
        let mut checked = Ok(());
        if let Some((turn, depth)) = self.conn.loan.lease.abandon(&self.frame) {
            let work = |mut turn: Turn<D>| async move {
                let checked = turn.check_uncommitted().await;
                turn.unwind(depth).await;
                (turn, Ok(checked))
            };
            checked = fly(turn, work).await.1.unwrap_or(Ok(()));
        }
        let mut causes = failure.into_iter().chain(checked.err());
        causes.find(|cause| cause.kind() == ErrorKind::OutcomeUnknown).map_or(Ok(()), Err)
    }

    /// Revokes the frame's handles, and returns its hooks.
    pub(super) fn close(&self) -> Hooks {
        let open = self.frame.open.lock().take();
        open.map(|open| open.hooks).unwrap_or_default()
    }
}

impl<D: Transactional> Drop for OpenFrame<D> {
    fn drop(&mut self) {
        if let Some((turn, depth)) = self.conn.loan.lease.abandon(&self.frame) {
            turn.unwind_later(depth);
        }
        self.close();
    }
}

/// What kind of frame this is, and the options that it really runs under.
fn nest(
    parent: Option<&Frame>,
    asked: Options,
    is_sandbox: bool,
) -> Result<(Kind, Options), Error> {
    let refuse = |why: String| {
        Err(Error::new(ErrorKind::Misuse, format!("the transaction at {} {why}", Line(asked.site))))
    };
    if parent.is_some_and(|parent| parent.depth >= MAX_DEPTH) {
        return refuse(format!("is nested too deeply: the limit is {MAX_DEPTH} levels"));
    }
    let Some(outer) = parent.filter(|parent| parent.kind != Kind::Sandbox) else {
        return Ok((if is_sandbox { Kind::Sandbox } else { Kind::Transaction }, asked));
    };
    // The server's default is not known here, so only the weakest level is sure to be met.
    if let Some(wanted) = asked
        .isolation
        .filter(|wanted| *wanted > outer.isolation.unwrap_or(Isolation::ReadCommitted))
    {
        return refuse(format!(
            "asks for {wanted}, which is more than the one around it, begun at {}, has. Ask for it there",
            Line(outer.site)
        ));
    }
    let options = Options {
        isolation: outer.isolation,
        read_only: asked.read_only || outer.read_only,
        ..asked
    };
    Ok((if is_sandbox { Kind::Sandbox } else { Kind::Savepoint }, options))
}
