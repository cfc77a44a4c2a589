//! A future that a model can poll by hand, cancel, or run to its end.

use crate::rt::{as_task, assert_unlocked, new_task_id};
use loom::thread::{self, Thread};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use tokio::task::Id;

pub(crate) struct Task<T: 'static> {
    future: Option<Pin<Box<dyn Future<Output = T>>>>,
    id: Id,
    signal: Arc<Mutex<Signal>>,
}

struct Signal {
    is_woken: bool,
    sleeper: Option<Thread>,
}

impl<T> Task<T> {
    pub(crate) fn new(future: impl Future<Output = T> + 'static) -> Self {
        let signal = Arc::new(Mutex::new(Signal { is_woken: true, sleeper: None }));
        Self { future: Some(Box::pin(future)), id: new_task_id(), signal }
    }

    /// Makes it another branch of the same task.
    pub(crate) fn beside<U>(mut self, sibling: &Task<U>) -> Self {
        self.id = sibling.id;
        self
    }

    /// As if it had been moved to another future's set: earlier wakers no longer reach it.
    pub(crate) fn change_waker(&mut self) {
        self.signal = Arc::new(Mutex::new(Signal { is_woken: true, sleeper: None }));
    }

    pub(crate) fn poll(&mut self) -> Poll<T> {
        self.signal.lock().unwrap().is_woken = false;
        let waker = Waker::from(Arc::new(Alarm(self.signal.clone())));
        let future = self.future.as_mut().unwrap();
        as_task(self.id, || future.as_mut().poll(&mut Context::from_waker(&waker)))
    }

    /// Polls once, in a state in which the future has to wait.
    #[track_caller]
    pub(crate) fn pending(mut self) -> Self {
        assert!(self.poll().is_pending(), "it should have had to wait");
        self
    }

    /// Sleeps between polls, so loom reports a lost wake-up as a deadlock.
    pub(crate) fn finish(mut self) -> T {
        loop {
            let mut signal = self.signal.lock().unwrap();
            if !signal.is_woken {
                signal.sleeper = Some(thread::current());
                drop(signal);
                thread::park();
            } else if let ((), Poll::Ready(output)) = (drop(signal), self.poll()) {
                return output;
            }
        }
    }

    /// For another task to poll.
    pub(crate) fn into_future(mut self) -> Pin<Box<dyn Future<Output = T>>> {
        self.future.take().unwrap()
    }

    /// Finishes it on another thread.
    pub(crate) fn spawn(self) -> super::Thread<T> {
        super::spawn(move || self.finish())
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        as_task(self.id, || self.future = None);
    }
}

/// The code under test is left with the only reference, so it is what runs the destructor.
struct Alarm(Arc<Mutex<Signal>>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        assert_unlocked("a waker was woken");
        let mut signal = self.0.lock().unwrap();
        signal.is_woken = true;
        if let Some(sleeper) = signal.sleeper.take().filter(|_| !std::thread::panicking()) {
            sleeper.unpark();
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        assert_unlocked("a waker was dropped");
    }
}
