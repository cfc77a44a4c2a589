//! Telling the reads that wait when another server might serve them, and at no other time.

use super::Replicas;
use crate::base::ReplicaState;
use crate::contract::{Driver, Position};
use crate::rt::Mutex;
use crate::scope::Written;
use futures::future::{OptionFuture, select};
use std::future::pending;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

pub(super) struct News {
    /// A server has come, gone or fallen behind, or the watch has ended. It is for all.
    pub(super) on_change: Notify,
    on_progress: Notify,
    on_vacancy: Notify,
    listeners: AtomicUsize,
    told: Mutex<Told>,
}

/// What they were last told.
#[derive(Default)]
struct Told {
    is_primary_down: bool,
    states: Vec<ReplicaState>,
    reaches: Vec<(Option<Position>, u64)>,
}

/// What else could change a read's choice.
#[derive(Clone, Copy)]
pub(super) enum Interest {
    Nothing,
    /// No replica has yet what it must see.
    Progress,
    /// Some have, and one of them may get a connection free.
    Vacancy,
}

/// Hears all news from when it is made.
pub(super) struct Listening<'a> {
    news: &'a News,
    change: Notified<'a>,
    progress: Notified<'a>,
    checkout: Option<Notified<'a>>,
}

impl News {
    pub(super) fn new() -> Self {
        let (on_change, on_progress, on_vacancy, listeners) = Default::default();
        Self { on_change, on_progress, on_vacancy, listeners, told: Mutex::new(Told::default()) }
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.listeners.load(SeqCst) > 0
    }

    /// Counts a read as waiting, until the value is dropped.
    pub(super) fn count_listener(&self) -> impl Drop {
        self.listeners.fetch_add(1, SeqCst);
        scopeguard::guard((), |()| _ = self.listeners.fetch_sub(1, SeqCst))
    }

    pub(super) fn listen<'a>(&'a self, scope: Option<&'a Written>) -> Listening<'a> {
        Listening {
            news: self,
            change: self.on_change.notified(),
            progress: self.on_progress.notified(),
            checkout: scope.map(|scope| scope.on_checkout.notified()),
        }
    }
}

impl Listening<'_> {
    pub(super) async fn wait(self, interest: Interest, deadline: Option<impl Future>) {
        let Self { news, change, progress, checkout } = self;
        let special = match interest {
            Interest::Nothing => None,
            Interest::Progress => Some(progress),
            Interest::Vacancy => Some(news.on_vacancy.notified()),
        };
        let [special, checkout] = [special, checkout].map(if_any);
        select(select(pin!(change), pin!(special)), select(pin!(checkout), pin!(if_any(deadline))))
            .await;
    }
}

async fn if_any(event: Option<impl Future>) {
    if OptionFuture::from(event).await.is_none() {
        pending().await
    }
}

impl<D: Driver> Replicas<D> {
    /// Call it when the tracker has heard something.
    pub(super) fn announce(&self) {
        let (all, now) = (0..self.all.len(), self.now());
        let tracker = self.tracker.lock();
        let new = Told {
            is_primary_down: tracker.is_primary_down(),
            states: all.clone().map(|it| tracker.state(it, now).0).collect(),
            reaches: all.map(|it| tracker.reach(it)).collect(),
        };
        drop(tracker);
        let mut told = self.news.told.lock();
        let has_changed =
            (told.is_primary_down, &told.states) != (new.is_primary_down, &new.states);
        let has_progressed = told.reaches != new.reaches;
        *told = new;
        drop(told);
        if has_changed {
            self.news.on_change.notify_waiters();
        } else if has_progressed {
            self.news.on_progress.notify_waiters();
        }
    }

    /// Wakes as many reads as a replica could serve at once.
    pub(super) fn announce_vacancies(&self, index: usize) {
        let now = self.now();
        if self.tracker.lock().state(index, now).0 == ReplicaState::Serving {
            let (busy, capacity) = self.all[index].pool.load(false);
            let listeners = self.news.listeners.load(SeqCst);
            for _ in 0..capacity.saturating_sub(busy).min(listeners) {
                self.news.on_vacancy.notify_one();
            }
        }
    }
}
