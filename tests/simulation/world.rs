//! What the tasks of one seed share, and the invariants that hold after every poll.

use crate::actor::Handle;
use crate::chance::one_in;
use crate::driver::Faulty;
use crate::journal::Journal;
use crate::network::Network;
use crate::settings::LARGEST_POOL;
use crate::verdict::{self, ensure};
use scopepool::{Config, Pool};
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use tokio::task::{AbortHandle, JoinHandle};

const ACTIONS_PER_SEED: usize = 120;
/// Paused time stands still while a task spins, so no timeout would catch it.
const MOST_POLLS_OF_A_TASK: u32 = 100_000;

pub struct World {
    pub pool: Pool<Faulty>,
    /// Another pool of its group, if it is in one.
    pub rival: Option<Pool<Faulty>>,
    pub config: Config,
    pub network: Network,
    books: Mutex<Books>,
}

#[derive(Default)]
pub struct Books {
    pub journal: Journal,
    pub tasks: Vec<JoinHandle<()>>,
    /// Leaked handles, which any task may pick up.
    pub stray_handles: Vec<Handle>,
    /// Kept in place of `mem::forget`, so that a long run does not fill the memory.
    pub leaked: Vec<Box<dyn Send>>,
    actions: usize,
    /// `max_size`, or more while the pool is still shrinking to it.
    allowed_size: usize,
}

impl World {
    pub fn new((pool, rival): (Pool<Faulty>, Option<Pool<Faulty>>), config: Config) -> Arc<Self> {
        let network = pool.driver().network.clone();
        Arc::new(Self { pool, rival, config, network, books: Mutex::default() })
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap()
    }

    pub fn may_act(&self) -> bool {
        let mut books = self.books();
        books.actions += 1;
        books.actions <= ACTIONS_PER_SEED
    }

    pub fn leak(&self, value: impl Send + 'static) {
        self.books().leaked.push(Box::new(value));
    }

    pub fn resize(&self, max_size: usize) {
        self.check();
        let is_valid = max_size >= self.config.min_idle && max_size > self.config.reserve;
        ensure!(self.pool.resize(max_size).is_ok() == is_valid, "resize({max_size}) is misjudged");
        self.check();
    }

    pub fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.spawn_with(|_| work)
    }

    /// `work` learns whether the task has its caller's declared session.
    pub fn spawn_with<F>(self: &Arc<Self>, work: impl FnOnce(bool) -> F) -> AbortHandle
    where
        F: Future<Output = ()> + Send + 'static,
    {
        // Only max_hold reclaims all that an unwatched task can leak.
        let is_watched = self.config.max_hold.is_none() || one_in(2);
        let (world, mut work, mut polls) = (self.clone(), Box::pin(work(is_watched)), 0);
        let checked = poll_fn(move |cx| {
            polls += 1;
            if polls > MOST_POLLS_OF_A_TASK {
                verdict::violate("a task spins".to_owned());
                return Poll::Ready(());
            }
            let poll = work.as_mut().poll(cx);
            world.check();
            poll
        });
        let task = if is_watched { scopepool::spawn(checked) } else { tokio::spawn(checked) };
        let abort = task.abort_handle();
        self.books().tasks.push(task);
        abort
    }

    pub fn check(&self) {
        let status = self.pool.status();
        let busy = status.connecting + status.checking + status.resetting + status.closing;
        ensure!(status.size == status.idle + status.in_use + busy, "{status:?} does not add up");

        let live = self.network.live_connections();
        ensure!(live <= status.size + status.written_off, "{live} are live, against {status:?}");
        ensure!(status.idle <= live, "only {live} are live, against {status:?}");

        if let Some(rival) = self.rival.as_ref().map(Pool::status) {
            ensure!(
                status.size + rival.size <= LARGEST_POOL,
                "{status:?} and {rival:?} pass the cap"
            );
        }

        let allowed = &mut self.books().allowed_size;
        *allowed = status.max_size.max(status.size.min(*allowed));
        ensure!(status.size <= *allowed, "{status:?} is above {allowed}");
    }
}
