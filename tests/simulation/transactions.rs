//! Transactions, savepoints and hooks, each noted in the journal.

use crate::actions::{act_in_turn, isolate};
use crate::actor::{Actor, Failure, Outcome};
use crate::chance::{self, STALL, one_in};
use crate::journal::{BlockId, Hook, Told};
use crate::statements;
use crate::verdict::{ensure, trace};
use scopepool::{ErrorKind, Retry};
use std::sync::Mutex;

pub async fn transaction(actor: Actor) -> Outcome {
    let latest_attempt = Mutex::new(None);
    let body = || attempt(actor.clone(), &latest_attempt);
    let retry = Retry::attempts(fastrand::u32(1..5));
    let mut builder = actor.world.pool.transaction_with().retry(retry);
    if one_in(3) {
        builder = builder.exactly_once();
    }
    let runs_once = one_in(3);
    let result = if runs_once { builder.run_once(body()).await } else { builder.run(body).await };

    let latest_attempt = *latest_attempt.lock().unwrap();
    trace!("block {latest_attempt:?}: {result:?}");
    let Some(block) = latest_attempt else {
        ensure!(result.is_err(), "a transaction succeeded without running its body");
        return result;
    };
    let unconfirmed = actor.world.network.state().server.unconfirmed.clone();
    let journal = &mut actor.world.books().journal;
    let is_in_block =
        |row: &usize| journal.outward(journal.writes[*row].block).any(|it| it == block);
    let is_confirmed = actor.block.is_some() || !unconfirmed.iter().any(is_in_block);
    ensure!(result.is_err() || is_confirmed, "block {block} is not on the standby");
    let is_outermost = actor.block.is_none();
    let block = &mut journal.blocks[block];
    match &result {
        Ok(()) => {
            ensure!(block.told == Told::Unknown, "a transaction succeeded though its body failed");
            block.told = Told::Done;
        }
        Err(Failure::Pool(error)) if error.kind() == ErrorKind::OutcomeUnknown => {}
        // After a retry, the last attempt may have failed before its body began.
        Err(_) => {
            (block.told, block.owes_undo_hooks) = (Told::NotDone, runs_once && is_outermost);
        }
    }
    result
}

async fn attempt(mut actor: Actor, latest: &Mutex<Option<BlockId>>) -> Outcome {
    let _tenancy = actor.enter_scope();
    let world = actor.world.clone();
    let block = world.books().journal.open_block(actor.block);
    trace!("block {block} begins in {:?}", actor.block);
    if let Some(earlier) = latest.lock().unwrap().replace(block) {
        world.books().journal.blocks[earlier].told = Told::NotDone;
    }
    actor.block = Some(block);
    ensure!(world.pool.in_transaction(), "block {block} is not in a transaction");
    ensure!(world.pool.release().is_err(), "block {block} could give its connection back");
    while one_in(2) {
        add_hook(&actor, block)?;
    }
    if !one_in(4) {
        statements::send(&actor).await?;
    }
    act_in_turn(actor).await?;
    if one_in(8) {
        return Err(Failure::Own);
    }
    world.books().journal.blocks[block].told = Told::Unknown;
    Ok(())
}

fn add_hook(actor: &Actor, block: BlockId) -> Outcome {
    let (world, is_after_commit) = (actor.world.clone(), fastrand::bool());
    let uses_pool = one_in(4);
    let declared = actor.declared;
    let index = world.books().journal.hooks.len();
    let hook = async move {
        trace!("hook {index} of block {block} runs");
        world.books().journal.hooks[index].has_run = true;
        chance::wait(if chance::is_faulty() { STALL } else { chance::latency() }).await;
        if chance::is_faulty() {
            chance::plant_panic("a hook");
        }
        if uses_pool {
            let actor = Actor { may_be_neglected: true, declared, ..Actor::new(&world) };
            _ = isolate(actor, statements::run).await;
        }
    };
    let pool = &actor.world.pool;
    if is_after_commit { pool.after_commit(hook) } else { pool.after_undo(hook) }?;
    actor.world.books().journal.hooks.push(Hook { block, is_after_commit, has_run: false });
    Ok(())
}
