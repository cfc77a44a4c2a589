//! The ways to run one statement, each of which notes in the journal what its caller was told.

use crate::actions::act;
use crate::actor::{Actor, Handle, Outcome, Tenancy};
use crate::chance::{self, one_in, pick};
use crate::driver::Faulty;
use crate::journal::{BlockId, Told, Write};
use crate::network::Connection;
use crate::server::{DbError, OwnerId, Reply, Request, Row, Statement, Verb};
use crate::verdict::{ensure, trace};
use scopepool::driver::{Effect, Operation, Role};
use scopepool::{Error, ErrorKind, Reset};
use std::time::Duration;
use tokio::time::Instant;

/// Timers round up to the next millisecond.
const TIMER_SLACK: Duration = Duration::from_millis(5);

#[derive(Clone)]
struct Planned {
    actor: Actor,
    verb: Verb,
    row: Row,
    block: Option<BlockId>,
    /// That of the handle, if it goes through one.
    owner: Option<OwnerId>,
    is_pinned: bool,
    is_lone: bool,
}

impl Planned {
    fn new(actor: &Actor, verb: Verb, handle: Option<&Handle>) -> Self {
        let block = actor.block.max(handle.and_then(|handle| handle.block));
        let writes = &mut actor.world.books().journal.writes;
        writes.push(Write { block, told: Told::Unknown, was_sent: false });
        let (row, owner) = (writes.len() - 1, handle.map(|handle| handle.owner));
        trace!("plans {verb:?} of row {row} in block {block:?}, by handle of {owner:?}");
        let has_state = |scope: &Tenancy| {
            actor.world.network.state().server.owners[scope.owner()].state_in.is_some()
        };
        // A transaction that began earlier has a connection of its own.
        let is_pinned =
            block.is_none() && (owner.is_some() || actor.tenancy.as_ref().is_some_and(has_state));
        Self { actor: actor.clone(), verb, row, block, owner, is_pinned, is_lone: owner.is_none() }
    }

    /// Its caller keeps the connection, and may ask again meanwhile.
    fn held_by_hand(self) -> Self {
        note_hold(&self.actor, self.owner.unwrap_or_else(|| self.actor.owner()));
        Self { is_lone: false, ..self }
    }

    async fn send(self, connection: &mut Connection) -> Reply {
        self.queue(connection, Role::Alone).await
    }

    fn queue(self, connection: &mut Connection, role: Role) -> impl Future<Output = Reply> + use<> {
        let transaction = {
            let journal = &mut self.actor.world.books().journal;
            journal.writes[self.row].was_sent = true;
            journal.outward(self.block).last()
        };
        let owner = self.owner.unwrap_or_else(|| self.actor.owner());
        let (Self { verb, row, is_pinned, is_lone, .. }, declared) =
            (self.clone(), self.actor.declared);
        let statement = Statement { verb, row, owner, transaction, declared, is_pinned, is_lone };
        connection.queue(Request::Statement(statement), role)
    }

    fn note<T>(&self, result: &Result<T, Error>) {
        trace!("row {}: {:?}", self.row, result.as_ref().map(drop));
        let told = match result.as_ref().map_err(Error::kind) {
            Ok(_) if self.verb == Verb::RawBegin => Told::NotDone,
            Ok(_) => Told::Done,
            Err(ErrorKind::OutcomeUnknown) if self.block.is_none() => Told::Unknown,
            Err(_) => Told::NotDone,
        };
        let is_unconfirmed =
            self.actor.world.network.state().server.unconfirmed.contains(&self.row);
        ensure!(told != Told::Done || !is_unconfirmed, "row {} is not on the standby", self.row);
        self.actor.world.books().journal.writes[self.row].told = told;
    }
}

pub fn note_hold(actor: &Actor, owner: OwnerId) {
    let owner = &mut actor.world.network.state().server.owners[owner];
    owner.may_ask_twice |= owner.state_in.is_none();
}

fn was_not_reset<T>(result: &Result<T, Error>) -> bool {
    result.as_ref().is_err_and(|error| {
        error.kind() == ErrorKind::Disconnected && error.driver_error() == Some(&DbError::NotReset)
    })
}

/// A statement that is dropped halfway must doom its block, unless that is already committing.
struct DoomIfDropped<'a>(&'a Planned);

impl Drop for DoomIfDropped<'_> {
    fn drop(&mut self) {
        let journal = &mut self.0.actor.world.books().journal;
        let write = &journal.writes[self.0.row];
        if let Some(block) = write.block.filter(|_| write.was_sent && write.told == Told::Unknown) {
            let block = &mut journal.blocks[block];
            block.has_dropped_statement |= block.told == Told::NotDone;
        }
    }
}

fn random_verb() -> Verb {
    match fastrand::u32(..12) {
        0 => Verb::InsertAndSet,
        1 => Verb::SelectNothing,
        _ => Verb::Insert,
    }
}

fn start(actor: &Actor) -> (Planned, Operation<Faulty>) {
    let handle = actor.handle.as_ref().filter(|_| !one_in(3));
    let is_reset_next =
        handle.is_none() && actor.tenancy.is_none() && actor.world.config.reset != Reset::Never;
    let verb = if is_reset_next && one_in(8) { Verb::RawBegin } else { random_verb() };
    let effect = match verb {
        Verb::RawBegin => Effect::TransactionControl,
        Verb::InsertAndSet => Effect::Session,
        _ => pick(&[Effect::Plain, Effect::Plain, Effect::Plain, Effect::Local, Effect::Unknown]),
    };
    let operation = match handle {
        Some(handle) => handle.conn.operation(effect),
        None => actor.world.pool.operation(effect),
    };
    (Planned::new(actor, verb, handle), operation)
}

async fn run_step(planned: &Planned, operation: &mut Operation<Faulty>) -> Result<(), Error> {
    let (_doom, statement) = (DoomIfDropped(planned), planned.clone());
    let result = operation.run(async move |raw: &mut Connection| statement.send(raw).await).await;
    planned.note(&result);
    result.map(drop)
}

pub async fn run(actor: Actor) -> Outcome {
    let (planned, mut operation) = start(&actor);
    Ok(run_step(&planned, &mut operation).await?)
}

pub async fn send(actor: &Actor) -> Result<(), Error> {
    let (planned, mut operation) = start(actor);
    // Where an error may end a transaction, those behind it would run outside.
    let is_pipelined = actor.world.network.state().server.rules.errors_abort && !one_in(8);
    if is_pipelined {
        operation = operation.pipelined();
    }
    if one_in(4) {
        operation.connection().await?;
    }
    let _doom = DoomIfDropped(&planned);
    loop {
        let statement = planned.clone();
        let result = match is_pipelined {
            true => pipeline(statement, &mut operation).await,
            false => Some(operation.send(move |raw| Box::pin(statement.send(raw))).await),
        };
        let Some(result) = result else { continue };
        if !was_not_reset(&result) || one_in(4) {
            planned.note(&result);
            return result.map(drop);
        }
        trace!("row {} goes to another connection", planned.row);
    }
}

async fn pipeline(
    planned: Planned,
    operation: &mut Operation<Faulty>,
) -> Option<Result<Option<i64>, Error>> {
    let (row, size) = (planned.row, pick(&[0, 0, 0, 30_000, 100_000]));
    // As a server does, it warns of the very commit that has missed its standby.
    let finish = move |raw: &mut Connection, reply: Reply| {
        chance::maybe_panic("finish");
        let is_unconfirmed = raw.network.state().server.unconfirmed.contains(&row);
        if is_unconfirmed { Err(DbError::Unconfirmed) } else { reply }
    };
    operation.pipeline(size, |raw, role| planned.queue(raw, role), finish).await
}

pub async fn stream(actor: Actor) -> Outcome {
    let (planned, mut operation) = start(&actor);
    run_step(&planned.held_by_hand(), &mut operation).await?;
    operation.keep_streaming()?;
    if one_in(3) {
        act(actor.clone()).await?;
    }
    chance::wait(chance::latency()).await;
    match fastrand::u32(..10) {
        0 => actor.world.leak(operation),
        1 | 2 => drop(operation),
        3 => operation.finish(Err(DbError::Failed))?,
        _ => operation.finish(Ok(()))?,
    }
    Ok(())
}

pub async fn check_out(actor: &Actor) -> Result<Handle, Error> {
    let (asked, asker) = (Instant::now(), actor.owner());
    let conn = actor.world.pool.conn().await;
    let (waited, limit) = (asked.elapsed(), actor.world.config.checkout_timeout);
    // If a sibling was served and gave the connection up, this became a second checkout.
    let began_again = actor.tenancy.as_ref().is_some_and(|scope| scope.owner() != asker)
        || actor.world.network.state().server.owners[asker].has_detached;
    // Beside a guard it goes on waiting for that connection, and a borrower for its lender's transaction.
    let waits_for_scope = {
        let owner = &actor.world.network.state().server.owners[asker];
        owner.may_ask_twice || (owner.is_elastic && actor.is_borrower)
    };
    ensure!(
        actor.may_be_neglected || began_again || waits_for_scope || waited <= limit + TIMER_SLACK,
        "a checkout waited {waited:?}, past its {limit:?}"
    );
    Ok(Handle { conn: conn?, owner: actor.owner(), block: actor.block })
}

pub async fn lock(actor: Actor) -> Outcome {
    let handle = match &actor.handle {
        Some(handle) => handle.clone(),
        None => check_out(&actor).await?,
    };
    note_hold(&actor, handle.owner);
    let mut guard = handle.conn.lock().await?;
    let planned = Planned::new(&actor, random_verb(), Some(&handle));
    let result = planned.clone().send(&mut guard).await.map_err(|error| match error {
        DbError::Lost => Error::new(ErrorKind::OutcomeUnknown, "lost under a guard"),
        error => Error::new(ErrorKind::Statement, error.to_string()),
    });
    planned.note(&result);
    if one_in(4) {
        act(actor).await?;
    }
    Ok(result.map(drop)?)
}
