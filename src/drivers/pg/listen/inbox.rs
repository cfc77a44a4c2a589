//! The bounded buffer between a listener's task and its reader.

use super::{Channels, Event, Notification, Outage};
use crate::drivers::pg::dedicated::Hear;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll};

#[derive(Default)]
pub(super) struct Inbox {
    state: Mutex<State>,
    reader: AtomicWaker,
}

#[derive(Default)]
struct State {
    events: VecDeque<Event>,
    /// It follows the events, and is kept apart so that a full buffer cannot hide it.
    outage: Option<Outage>,
    has_ended: bool,
}

/// The task's end. Dropping it ends the stream.
pub(super) struct Feed {
    inbox: Arc<Inbox>,
    capacity: usize,
    heard: AtomicU64,
    is_deaf: AtomicBool,
}

pub(super) fn new(capacity: usize) -> (Arc<Inbox>, Arc<Feed>) {
    let inbox = Arc::<Inbox>::default();
    (inbox.clone(), Arc::new(Feed { inbox, capacity, heard: 0.into(), is_deaf: false.into() }))
}

impl Inbox {
    pub(super) fn poll_next(&self, cx: &Context<'_>) -> Poll<Option<Event>> {
        self.reader.register(cx.waker());
        let mut state = self.state.lock();
        match state.events.pop_front().or_else(|| state.outage.take().map(Event::Outage)) {
            None if !state.has_ended => Poll::Pending,
            event => Poll::Ready(event),
        }
    }
}

impl Feed {
    /// Takes a connection's notifications. Each can then ask `listener` for its position.
    pub(super) fn hearing(self: &Arc<Self>, listener: Channels) -> Hear {
        let feed = self.clone();
        Arc::new(move |it| {
            if feed.is_deaf.load(Ordering::Relaxed) {
                return;
            }
            feed.push(Event::Notification(Notification {
                channel: it.channel().to_owned(),
                payload: it.payload().to_owned(),
                number: feed.heard.fetch_add(1, Ordering::Relaxed),
                listener: listener.clone(),
            }));
        })
    }

    /// Drops notifications meanwhile, so a `Missed` must follow.
    pub(super) fn set_deaf(&self, is_deaf: bool) {
        self.is_deaf.store(is_deaf, Ordering::Relaxed);
    }

    /// How many notifications have come.
    pub(super) fn heard(&self) -> u64 {
        self.heard.load(Ordering::Relaxed)
    }

    /// It never waits for the reader, since the server's queue is shared and would fill instead.
    pub(super) fn push(&self, event: Event) {
        let mut state = self.inbox.state.lock();
        state.outage = None;
        let event = if state.events.len() < self.capacity { event } else { Event::Missed };
        // One that is still unread covers this loss too.
        if event != Event::Missed || state.events.back() != Some(&Event::Missed) {
            state.events.push_back(event);
        }
        drop(state);
        self.inbox.reader.wake();
    }

    /// The reader gets it unless the listener is back by then.
    pub(super) fn tell_of(&self, outage: Outage) {
        self.inbox.state.lock().outage = Some(outage);
        self.inbox.reader.wake();
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.inbox.state.lock().has_ended = true;
        self.inbox.reader.wake();
    }
}
