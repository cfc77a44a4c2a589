//! The pool's background tasks. Each runs on the thread that spawns or wakes it, where any other
//! thread can preempt it, so the tasks need none of loom's few threads.

use super::assert_unlocked;
use super::time::timeout;
use crate::contract::BoxFuture;
use std::cell::{Cell, RefCell};
use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use tokio::task::Id;

thread_local! {
    /// Only tokio can make an id.
    static IDS: Vec<Id> = {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        (0..256).map(|_| runtime.spawn(async {}).id()).collect()
    };
    static IDS_USED: Cell<usize> = const { Cell::new(0) };
    static LIVE_TASKS: Cell<usize> = const { Cell::new(0) };
    /// While a runtime that will stall is current: the tasks that have been spawned on it.
    static STALLED: RefCell<Option<Vec<Arc<Background>>>> = const { RefCell::new(None) };
}

super::local! {
    static TASK: Cell<Option<Id>> = const { Cell::new(None) };
}

pub(super) fn reset() {
    IDS_USED.set(0);
    LIVE_TASKS.set(0);
    std::mem::forget(STALLED.take());
}

pub(crate) fn new_task_id() -> Id {
    IDS.with(|ids| ids[IDS_USED.replace(IDS_USED.get() + 1)])
}

pub(crate) fn task_id() -> Option<Id> {
    TASK.with(Cell::get)
}

pub(crate) fn as_task<R>(id: Id, run: impl FnOnce() -> R) -> R {
    let outer = TASK.with(|task| task.replace(Some(id)));
    let result = run();
    TASK.with(|task| task.set(outer));
    result
}

pub(crate) fn live_tasks() -> usize {
    LIVE_TASKS.get()
}

/// Runs `work` as on a runtime that nobody drives afterwards. The tasks that it has spawned run only
/// once the closure that comes back is called.
pub(crate) fn on_stalling_runtime(work: &dyn Fn()) -> impl FnOnce() + use<> {
    STALLED.set(Some(Vec::new()));
    work();
    let tasks = STALLED.take().unwrap();
    || tasks.into_iter().for_each(Wake::wake)
}

#[allow(dead_code, reason = "the builder has methods for them, which no model calls")]
#[derive(Clone)]
pub(crate) enum Home {
    Caller,
    Runtime(tokio::runtime::Handle),
    OwnThread,
}

impl Home {
    pub(crate) fn keeps_real_time(&self) -> bool {
        false
    }
}

pub(crate) struct Executor;

impl Executor {
    pub(crate) fn new(_: Home) -> Self {
        Self
    }

    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if std::thread::panicking() {
            return std::mem::forget(work);
        }
        LIVE_TASKS.set(LIVE_TASKS.get() + 1);
        let work = Mutex::new(Some(Box::pin(work) as _));
        let is_woken = AtomicBool::new(false);
        let task = Arc::new(Background { id: new_task_id(), work, is_woken });
        if STALLED.with_borrow_mut(|it| it.as_mut().map(|it| it.push(task.clone()))).is_none() {
            task.wake();
        }
    }

    pub(crate) fn spawn_upkeep(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn(work);
    }

    pub(crate) fn meet_caller(&self) {}

    pub(crate) fn may_stall(&self) -> bool {
        false
    }

    pub(crate) fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        let timer = timeout(duration, pending::<()>());
        async { _ = timer.await }
    }

    pub(crate) async fn timeout<F: Future>(&self, limit: Duration, work: F) -> Option<F::Output> {
        timeout(limit, work).await.ok()
    }

    pub(crate) fn block_on<F: Future>(&self, future: F) -> F::Output {
        loom::future::block_on(future)
    }

    pub(crate) fn move_on(&self, _: bool) {}
}

struct Background {
    id: Id,
    /// `None` while some thread polls it, and once it has finished.
    work: Mutex<Option<BoxFuture<'static, ()>>>,
    is_woken: AtomicBool,
}

impl Wake for Background {
    fn wake(self: Arc<Self>) {
        assert_unlocked("a task was started or woken");
        self.is_woken.store(true, Ordering::Relaxed);
        let work = self.work.lock().unwrap().take_if(|_| !std::thread::panicking());
        let Some(mut work) = work else { return };
        let waker = Waker::from(self.clone());
        while self.is_woken.swap(false, Ordering::Relaxed) {
            if as_task(self.id, || work.as_mut().poll(&mut Context::from_waker(&waker))).is_ready()
            {
                return LIVE_TASKS.set(LIVE_TASKS.get() - 1);
            }
        }
        *self.work.lock().unwrap() = Some(work);
    }
}
