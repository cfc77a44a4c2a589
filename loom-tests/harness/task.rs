//! A future that a model can poll by hand, cancel, or run to its end.

use crate::sync::assert_unlocked;
use loom::sync::Notify;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

pub(crate) struct Task<T: 'static> {
    future: Pin<Box<dyn Future<Output = T>>>,
    woken: Arc<Notify>,
    is_asleep: bool,
}

impl<T> Task<T> {
    pub(crate) fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self { future: Box::pin(future), woken: Arc::new(Notify::new()), is_asleep: false }
    }

    /// As if another task had taken the future over: earlier wakers no longer reach it.
    pub(crate) fn change_waker(&mut self) {
        self.woken = Arc::new(Notify::new());
        self.is_asleep = false;
    }

    pub(crate) fn poll(&mut self) -> Poll<T> {
        self.is_asleep = true;
        let waker = Waker::from(Arc::new(Alarm(self.woken.clone())));
        self.future.as_mut().poll(&mut Context::from_waker(&waker))
    }

    /// Polls once, in a state in which the future has to wait.
    #[track_caller]
    pub(crate) fn pending(mut self) -> Self {
        assert!(self.poll().is_pending(), "it should have had to wait");
        self
    }

    /// Polls once, in a state in which the future has no reason to wait.
    #[track_caller]
    pub(crate) fn now(mut self) -> T {
        let Poll::Ready(output) = self.poll() else { panic!("it should not have had to wait") };
        output
    }

    /// Sleeps between polls, so loom reports a lost wake-up as a deadlock.
    pub(crate) fn finish(mut self) -> T {
        loop {
            if self.is_asleep {
                self.woken.wait();
            }
            if let Poll::Ready(output) = self.poll() {
                return output;
            }
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        // Cancelling takes a lock. After a deadlock loom would panic at that, and abort every model.
        if std::thread::panicking() {
            std::mem::forget(std::mem::replace(&mut self.future, Box::pin(std::future::pending())));
        }
    }
}

/// The code under test is left with the only reference, so it is what runs the destructor.
struct Alarm(Arc<Notify>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        assert_unlocked("a waker was woken");
        self.0.notify();
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        assert_unlocked("a waker was dropped");
    }
}
