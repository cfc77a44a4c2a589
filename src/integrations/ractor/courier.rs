//! Getting an errand to a handler, whose message has no room for it.
//!
//! All that ractor sends beside a message is the current `tracing` span, and it enters that around the
//! handler. So for the moment of the send a subscriber of ours is current, whose span names the errand.
//! The sender's real span goes along, and the handler runs in that.

use crate::errand::Errand;
use std::cell::Cell;
use std::num::NonZeroU64;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Level, Metadata, Span, Subscriber, dispatcher};
use tracing_core::callsite::DefaultCallsite;
use tracing_core::span::Current;
use tracing_core::{Interest, Kind};

static COURIER: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(Courier));
/// Senders and actors on all threads write here, hence a concurrent map.
static IN_THE_POST: LazyLock<scc::HashMap<u64, (Errand, Span)>> = LazyLock::new(scc::HashMap::new);
static NEXT: AtomicU64 = AtomicU64::new(1);
static CALLSITE: DefaultCallsite = DefaultCallsite::new(&METADATA);
static METADATA: Metadata<'static> = tracing_core::metadata! {
    name: "errand",
    target: "scopepool",
    level: Level::TRACE,
    fields: &[],
    callsite: &CALLSITE,
    kind: Kind::SPAN,
};

thread_local! {
    /// The errand that is being sent, until a span has been made of it. Zero for none.
    static SENDING: Cell<u64> = const { Cell::new(0) };
    /// The errand whose span ractor has entered.
    static ARRIVED: Cell<u64> = const { Cell::new(0) };
}

/// `send` must send one message, and run nothing of the user's.
pub(super) fn send_with<R>(errand: Errand, send: impl FnOnce() -> R) -> R {
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    drop(IN_THE_POST.insert_sync(number, (errand, Span::current())));
    SENDING.set(number);
    scopeguard::defer!(drop(IN_THE_POST.remove_sync(&SENDING.take())));
    dispatcher::with_default(&COURIER, send)
}

/// What has come with the message whose handler is polled for the first time.
pub(super) fn take() -> Option<(Errand, Span)> {
    let number = NonZeroU64::new(ARRIVED.take())?;
    IN_THE_POST.remove_sync(&number.get()).map(|(_, sent)| sent)
}

struct Courier;

impl Subscriber for Courier {
    fn current_span(&self) -> Current {
        let sending = NonZeroU64::new(SENDING.take()).map(Id::from_non_zero_u64);
        sending.map_or_else(Current::none, |id| Current::new(id, &METADATA))
    }

    fn enter(&self, span: &Id) {
        ARRIVED.set(span.into_u64());
    }

    fn exit(&self, _: &Id) {
        ARRIVED.set(0);
    }

    /// Its message has been handled, or dropped with its mailbox.
    fn try_close(&self, span: Id) -> bool {
        drop(IN_THE_POST.remove_sync(&span.into_u64()));
        true
    }

    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::never()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::OFF)
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        false
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_non_zero_u64(NonZeroU64::MAX)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, _: &Event<'_>) {}
}
