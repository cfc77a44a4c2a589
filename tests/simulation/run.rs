//! One seed from start to finish: the workload, the recovery, the close and the audit.

use crate::actions::{act_in_turn, in_elastic_scope, in_scope};
use crate::actor::Actor;
use crate::chance::{self, one_in};
use crate::settings::{random_config, random_pool};
use crate::verdict::{self, ensure, trace};
use crate::world::World;
use futures::future::join_all;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Barrier;
use tokio::time::{sleep, timeout};

/// Longer than any chain of timeouts, stalls and retries that one seed has room for.
const HANG: Duration = Duration::from_secs(900);
/// Long enough for the reaper and all background work.
const SETTLE: Duration = Duration::from_secs(15);

pub fn simulate(seed: u64, is_traced: bool) -> Result<(), String> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        verdict::begin(is_traced);
        fastrand::seed(seed);
        let config = random_config();
        let world = World::new(random_pool(&config), config);
        ensure!(timeout(HANG, work(&world)).await.is_ok(), "a task hangs");

        trace!("the faults end");
        chance::set_faults_per_thousand(0);
        sleep(SETTLE).await;
        let status = world.pool.status();
        ensure!(status.in_use + status.waiting == 0, "all tasks have ended, yet {status:?}");
        ensure!(regains_capacity(&world).await, "capacity is lost: {:?}", world.pool.status());

        close(&world).await;
        let rows = world.network.state().server.rows.clone();
        world.books().journal.audit(&rows);
    });
    verdict::end()
}

async fn work(world: &Arc<World>) {
    for _ in 0..fastrand::u32(2..7) {
        let actor = Actor::new(world);
        let task = world.spawn(async move {
            for _ in 0..2 {
                chance::wait(chance::latency()).await;
                let actor = actor.clone();
                _ = match fastrand::u32(..4) {
                    0 => act_in_turn(actor).await,
                    1 => in_elastic_scope(actor).await,
                    _ => in_scope(actor).await,
                };
            }
        });
        if one_in(5) {
            world.spawn(async move {
                sleep(Duration::from_millis(fastrand::u64(..150))).await;
                trace!("aborts task {}", task.id());
                task.abort();
            });
        }
    }
    for rival in vec![world.rival.clone(); 3].into_iter().flatten() {
        world.spawn(scopepool::scope(async move {
            for _ in 0..4 {
                chance::wait(chance::millis(&[1, 20, 150])).await;
                _ = rival.conn().await;
                chance::wait(chance::latency()).await;
                _ = rival.release();
            }
        }));
    }
    let next_task = || world.books().tasks.pop();
    while let Some(task) = next_task() {
        // An error is an abort or a panic, and the panic hook has judged the latter.
        _ = task.await;
    }
}

/// A short `checkout_timeout` may need several tries to outlast the backoff and the connects.
async fn regains_capacity(world: &World) -> bool {
    let max_size = world.pool.status().max_size;
    for _ in 0..50 {
        let everyone = Barrier::new(max_size);
        let hold = || async {
            let conn = world.pool.conn().await;
            everyone.wait().await;
            world.check();
            conn.is_ok()
        };
        // Only urgent work can have all of a pool that keeps room.
        let holders = (0..max_size).map(|_| scopepool::urgent(scopepool::isolated(hold())));
        if !join_all(holders).await.contains(&false) {
            return true;
        }
        sleep(Duration::from_millis(30)).await;
    }
    false
}

/// What was leaked is dropped at last, before or after the close, and must do no harm.
async fn close(world: &World) {
    let drop_leaks = || {
        let mut books = world.books();
        let leaks = (std::mem::take(&mut books.leaked), std::mem::take(&mut books.stray_handles));
        drop(books);
        trace!("the leaks are dropped");
        drop(leaks);
    };
    if fastrand::bool() {
        drop_leaks();
    }
    let closed = timeout(SETTLE, world.pool.close()).await;
    ensure!(closed.is_ok(), "close() hangs: {:?}", world.pool.status());
    world.check();
    drop_leaks();
    sleep(SETTLE).await;
    let (live, status) = (world.network.live_connections(), world.pool.status());
    ensure!(live + status.size + status.written_off == 0, "{live} outlive the pool: {status:?}");
}
