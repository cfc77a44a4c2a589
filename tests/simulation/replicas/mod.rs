//! One seed of a pool with replicas, over a cluster that lags, restarts and fails over.
//!
//! No read may miss a write that it was promised, no write may get through `on_replica`, and no
//! scope may go on without its state. Once the cluster is well, the replicas must serve again.

mod actions;
mod cluster;
mod driver;

use crate::chance::{self, millis, one_in, pick};
use crate::verdict::{self, ensure, trace};
use actions::{Caller, World};
use cluster::Cluster;
use driver::Address;
use futures::FutureExt;
use scopepool::{Config, Pool, PoolGroup, ReplicaState};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

const STANDBYS: usize = 2;
const HANG: Duration = Duration::from_secs(900);
const SETTLE: Duration = Duration::from_secs(4);

pub fn simulate(seed: u64, is_traced: bool) -> Result<(), String> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        verdict::begin(is_traced);
        fastrand::seed(seed);
        chance::set_faults_per_thousand(pick(&[0, 5, 20]));
        let cluster = Cluster::new(STANDBYS);
        let open = Arc::new(());
        let (pool, _group) = random_pool(&cluster, &open);
        let world = World::new(pool);
        let unconnected = Arc::strong_count(&open);
        tokio::spawn(replay(cluster.clone()));
        let trouble = tokio::spawn(make_trouble(cluster.clone()));
        ensure!(timeout(HANG, work(&world)).await.is_ok(), "a task hangs");

        trace!("the faults end");
        trouble.abort();
        chance::set_faults_per_thousand(0);
        cluster.nodes().heal();
        sleep(SETTLE).await;
        check_recovery(&world, &cluster).await;

        ensure!(timeout(HANG, world.pool.close()).await.is_ok(), "close() hangs");
        ensure!(Arc::strong_count(&open) == unconnected, "a connection outlives the pool");
    });
    verdict::end()
}

fn random_pool(
    cluster: &Cluster,
    open: &Arc<()>,
) -> (Pool<Address>, Option<PoolGroup<u8, Address>>) {
    let mut config = Config::default();
    config.max_size = fastrand::usize(1..=3);
    config.checkout_timeout = millis(&[300, 2000]);
    config.lock_timeout = millis(&[400]);
    config.replica_fallback = !one_in(4);
    config.replica_check_every = millis(&[40, 100]);
    config.max_replica_lag = one_in(2).then(|| millis(&[150, 1000]));
    trace!("{config:?}");
    let address = Address {
        cluster: cluster.clone(),
        node: None,
        refuses_writes: false,
        _open: open.clone(),
    };
    let builder = move || {
        let builder = Pool::builder(address.clone()).config(config.clone());
        (1..=STANDBYS)
            .fold(builder, |it, id| it.replica(Address { node: Some(id), ..address.clone() }))
    };
    if one_in(4) {
        let group = PoolGroup::new(9, move |_: &u8| Ok(builder())).unwrap();
        return (group.pool(&0).unwrap(), Some(group));
    }
    (builder().build().unwrap(), None)
}

async fn replay(cluster: Cluster) {
    loop {
        sleep(millis(&[5, 30, 120])).await;
        cluster.nodes().replay(fastrand::usize(..=STANDBYS), pick(&[1, usize::MAX]));
    }
}

async fn make_trouble(cluster: Cluster) {
    loop {
        sleep(millis(&[10, 80, 400])).await;
        let mut nodes = cluster.nodes();
        let id = fastrand::usize(..=STANDBYS);
        match fastrand::u32(..8) {
            0 => nodes.stop(id),
            1 | 2 => {
                nodes.stop(id);
                nodes.start(id);
            }
            3 => nodes.all[id].is_stalled = true,
            4 | 5
                if id != nodes.primary && nodes.all[id].instance.is_some() && nodes.follows(id) =>
            {
                nodes.promote(id)
            }
            _ => nodes.heal(),
        }
    }
}

async fn work(world: &Arc<World>) {
    for _ in 0..fastrand::u32(2..5) {
        let caller = Caller::new(world);
        let task = scopepool::spawn(async move {
            for _ in 0..3 {
                chance::wait(millis(&[1, 50, 200])).await;
                let caller = caller.clone();
                _ = match one_in(3) {
                    true => actions::act_in_turn(caller).await,
                    false => actions::in_scope(caller).await,
                };
            }
        });
        world.tasks.lock().unwrap().push(task);
    }
    let next_task = || world.tasks.lock().unwrap().pop();
    while let Some(task) = next_task() {
        task.map(drop).await;
    }
}

async fn check_recovery(world: &Arc<World>, cluster: &Cluster) {
    // In a group, only a use starts the watch again.
    _ = world.pool.ready().await;
    sleep(Duration::from_secs(1)).await;
    let replicas = world.pool.replica_status();
    for status in replicas.iter().chain([&world.pool.status()]) {
        ensure!(status.in_use + status.waiting == 0, "all tasks have ended, yet {status:?}");
    }
    let are_serving = replicas.iter().all(|it| it.replica == Some(ReplicaState::Serving));
    ensure!(are_serving, "the cluster is well, yet {replicas:?}");
    // The replicas take turns, and one of them may have become the primary.
    let before = cluster.nodes().standby_reads;
    for _ in 0..2 * STANDBYS {
        let read = scopepool::scope(actions::read(Caller::new(world))).await;
        ensure!(read.is_ok(), "the cluster is well, yet {read:?}");
    }
    ensure!(cluster.nodes().standby_reads > before, "no read goes to a standby");
}
