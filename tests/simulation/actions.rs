//! The random workload: a tree of the things that an application can do with a pool.

use crate::actor::{Actor, Failure, Outcome};
use crate::chance::{self, millis, one_in};
use crate::server::SETTINGS;
use crate::settings::LARGEST_POOL;
use crate::verdict::trace;
use crate::{statements, transactions};
use futures::future::{BoxFuture, join_all, try_join_all};
use futures::{FutureExt, StreamExt, stream};
use scopepool::Session;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::task::Poll;
use std::time::Duration;
use tokio::time::timeout;

const DEEPEST: usize = 6;

type Action = fn(Actor) -> BoxFuture<'static, Outcome>;

/// Each with its weight and its name in a trace.
const ACTIONS: &[(u32, &str, Action)] = &[
    (24, "send", |actor| async move { Ok(statements::send(&actor).await?) }.boxed()),
    (14, "run", |actor| statements::run(actor).boxed()),
    (10, "lock", |actor| statements::lock(actor).boxed()),
    (5, "stream", |actor| statements::stream(actor).boxed()),
    (2, "idempotent", |actor| idempotent(actor).boxed()),
    (30, "transaction", |actor| transactions::transaction(actor).boxed()),
    (8, "scope", |actor| in_scope(actor).boxed()),
    (8, "elastic", |actor| in_elastic_scope(actor).boxed()),
    (14, "declare", |actor| declare(actor).boxed()),
    (6, "urgent", |actor| scopepool::urgent(act_in_turn(actor)).boxed()),
    (4, "isolate", |actor| isolate(actor, act_in_turn).boxed()),
    (8, "hold a handle", |actor| hold_handle(actor).boxed()),
    (2, "use a stray handle", |actor| use_stray_handle(actor).boxed()),
    (10, "join", |actor| join(actor).boxed()),
    (14, "flight", |actor| flight(actor).boxed()),
    (5, "buffered", |actor| buffered(actor).boxed()),
    (8, "spawn", |actor| spawn(actor).boxed()),
    (14, "interrupt", |actor| interrupt(actor).boxed()),
    (5, "time out", |actor| time_out(actor).boxed()),
    (6, "catch a panic", |actor| catch_panic(actor).boxed()),
    (4, "sleep", |_| chance::wait(millis(&[1, 20, 150, 900])).map(Ok).boxed()),
    (4, "release", |actor| async move { release(&actor) }.boxed()),
    (1, "detach", |actor| detach(actor).boxed()),
    (3, "administer", |actor| administer(actor).map(Ok).boxed()),
];

pub fn act(mut actor: Actor) -> BoxFuture<'static, Outcome> {
    actor.depth += 1;
    if actor.depth > DEEPEST || !actor.world.may_act() {
        return async { Ok(()) }.boxed();
    }
    let mut roll = fastrand::u32(..ACTIONS.iter().map(|(weight, ..)| weight).sum::<u32>());
    for (weight, name, action) in ACTIONS {
        if roll < *weight {
            trace!("{:indent$}{name}", "", indent = actor.depth * 2);
            return action(actor);
        }
        roll -= weight;
    }
    unreachable!("the roll is below the sum of the weights")
}

/// A few actions, whose errors are sometimes swallowed.
pub async fn act_in_turn(actor: Actor) -> Outcome {
    for _ in 0..fastrand::u32(1..4) {
        let outcome = act(actor.clone()).await;
        if one_in(3) {
            outcome?;
        }
    }
    Ok(())
}

pub async fn in_scope(mut actor: Actor) -> Outcome {
    scopepool::scope(async move {
        let _tenancy = actor.enter_scope();
        act_in_turn(actor).await
    })
    .await
}

pub async fn in_elastic_scope(mut actor: Actor) -> Outcome {
    scopepool::elastic(async move {
        let _tenancy = actor.enter_elastic_scope();
        act_in_turn(actor).await
    })
    .await
}

async fn declare(mut actor: Actor) -> Outcome {
    let mut session = Session::new();
    for (name, declared) in SETTINGS.iter().zip(&mut actor.declared).filter(|_| !one_in(3)) {
        session = session.set(*name, declared.insert(fastrand::u8(..3)).to_string());
    }
    actor.world.clone().pool.with_session(session, act_in_turn(actor)).await
}

pub async fn isolate<F>(mut actor: Actor, work: impl FnOnce(Actor) -> F) -> Outcome
where
    F: Future<Output = Outcome>,
{
    actor.tenancy = None;
    actor.block = None;
    scopepool::isolated(async move {
        let _tenancy = actor.enter_scope();
        work(actor).await
    })
    .await
}

async fn idempotent(actor: Actor) -> Outcome {
    Ok(actor.world.pool.idempotent(|| statements::send(&actor)).await?)
}

async fn hold_handle(mut actor: Actor) -> Outcome {
    let handle = statements::check_out(&actor).await?;
    if one_in(4) {
        actor.world.books().stray_handles.push(handle.clone());
    }
    actor.handle = Some(handle);
    act_in_turn(actor).await
}

async fn use_stray_handle(mut actor: Actor) -> Outcome {
    actor.handle = fastrand::choice(&actor.world.books().stray_handles).cloned();
    act_in_turn(actor).await
}

async fn join(actor: Actor) -> Outcome {
    let (first, second) = (act_in_turn(actor.clone()), act(actor.clone()));
    if one_in(3) {
        return tokio::try_join!(first, second).map(drop);
    }
    let (first, second, third) = tokio::join!(first, second, act(actor));
    first.or(second).or(third)
}

/// Statements that are awaited together, of which some are dropped on the way.
async fn flight(actor: Actor) -> Outcome {
    let statement = |_| async {
        let patience = if one_in(4) { millis(&[0, 1, 3, 9, 30]) } else { Duration::MAX };
        timeout(patience, statements::send(&actor)).await.map_or(Err(Failure::Own), |it| Ok(it?))
    };
    let all = (0..fastrand::u32(2..7)).map(statement);
    match one_in(4) {
        true => try_join_all(all).await.map(drop),
        false => join_all(all).await.into_iter().collect(),
    }
}

/// Nobody polls the buffered branches while the loop's body runs.
async fn buffered(actor: Actor) -> Outcome {
    let branch = Actor { may_be_neglected: true, ..actor.clone() };
    let mut outcomes = stream::iter(vec![branch; 3]).map(act).buffered(2).boxed();
    while outcomes.next().await.is_some() {
        act(actor.clone()).await?;
    }
    Ok(())
}

async fn spawn(actor: Actor) -> Outcome {
    let world = actor.world.clone();
    let child = Actor { may_be_neglected: false, ..actor };
    let task = if one_in(3) {
        world.spawn_with(|has_session| {
            let declared = if has_session { child.declared } else { Default::default() };
            let child = Actor { tenancy: None, block: None, declared, ..child };
            act_in_turn(child).map(drop)
        })
    } else {
        world.spawn(
            scopepool::lend().run(act_in_turn(Actor { is_borrower: true, ..child }).map(drop)),
        )
    };
    chance::wait(chance::latency()).await;
    if one_in(3) {
        trace!("aborts task {}", task.id());
        task.abort();
    }
    Ok(())
}

/// Drops or leaks an action after some polls, along with whatever guards and scopes are in it.
async fn interrupt(actor: Actor) -> Outcome {
    let (mut action, mut polls_left) = (act(actor.clone()), fastrand::u32(1..10));
    let waits_for_wake = fastrand::bool();
    let outcome = poll_fn(|cx| {
        if polls_left == 0 {
            return Poll::Ready(None);
        }
        polls_left -= 1;
        match action.as_mut().poll(cx) {
            Poll::Pending if polls_left == 0 && !waits_for_wake => Poll::Ready(None),
            poll => poll.map(Some),
        }
    });
    if let Some(outcome) = outcome.await {
        return outcome;
    }
    let is_leaked = one_in(4);
    trace!("{} its action", if is_leaked { "leaks" } else { "drops" });
    if is_leaked {
        actor.world.leak(action);
    }
    Ok(())
}

async fn time_out(actor: Actor) -> Outcome {
    timeout(millis(&[1, 3, 9, 30, 120, 500]), act(actor)).await.unwrap_or(Err(Failure::Own))
}

async fn catch_panic(actor: Actor) -> Outcome {
    AssertUnwindSafe(act_in_turn(actor)).catch_unwind().await.unwrap_or(Err(Failure::Own))
}

fn release(actor: &Actor) -> Outcome {
    if actor.world.pool.release()? {
        actor.tenancy.as_ref().expect("only a scope has a connection to release").renew();
    }
    Ok(())
}

async fn detach(actor: Actor) -> Outcome {
    let handle = statements::check_out(&actor).await?;
    statements::note_hold(&actor, handle.owner);
    let connection = handle.conn.detach().await?;
    let mut state = actor.world.network.state();
    state.wires[connection.id].counts = false;
    state.server.owners[handle.owner].has_detached = true;
    Ok(())
}

async fn administer(actor: Actor) {
    let world = actor.world;
    let downtime = millis(&[1, 50, 400]);
    match fastrand::u32(..6) {
        0 | 1 => world.resize(fastrand::usize(1..=LARGEST_POOL)),
        2 => world.pool.retire_all(),
        3 => _ = world.pool.ready().await,
        // In tasks of their own, which nothing interrupts before they have undone it.
        4 => drop(world.clone().spawn(async move {
            _ = timeout(downtime, world.pool.pause()).await;
            world.pool.resume();
        })),
        _ => drop(world.clone().spawn(async move {
            let sessions = world.network.state().wires.len();
            for id in 0..sessions {
                world.network.kill(id);
                world.network.state().wires[id].is_known_dead |= fastrand::bool();
            }
            world.network.state().is_down = true;
            chance::wait(downtime).await;
            world.network.state().is_down = false;
        })),
    }
}
