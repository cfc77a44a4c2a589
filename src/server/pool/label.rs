//! What says whose a checkout is, where its call site does not.

use super::{ServerPool, Stamp};
use crate::contract::Driver;
use std::sync::Arc;
use tracing::Metadata;

#[derive(Clone)]
pub(crate) struct Label {
    /// The name of the scope.
    name: Option<Arc<str>>,
    span: Option<&'static Metadata<'static>>,
    /// The call site is a driver's, and says nothing.
    pub(super) replaces_site: bool,
}

impl Label {
    /// Takes note of the current span. `None` if there is nothing to say.
    pub(crate) fn new(name: Option<Arc<str>>, replaces_site: bool) -> Option<Self> {
        let span = tracing::Span::current().metadata();
        let span = span.filter(|span| span.target() != super::trace::TARGET);
        (name.is_some() || span.is_some()).then_some(Self { name, span, replaces_site })
    }

    pub(super) fn text(&self) -> String {
        let span = self.span.map(|span| match span.file().zip(span.line()) {
            Some((file, line)) => format!("span `{}` at {file}:{line}", span.name()),
            None => format!("span `{}`", span.name()),
        });
        let name = self.name.as_deref().map(str::to_owned);
        Vec::from_iter(name.into_iter().chain(span)).join(", ")
    }
}

impl<D: Driver> ServerPool<D> {
    /// The first label of a checkout stays, as its call site does.
    pub(crate) fn label_holder(&self, stamp: Stamp, label: Label) {
        if let Some(slot) = self.lock().slots.find(stamp).filter(|slot| slot.label().is_none()) {
            slot.set_label(label);
        }
    }

    /// `key` must be that of a waiter which the caller is a member of.
    pub(crate) fn label_waiter(&self, key: u32, label: Label) {
        self.lock().waiters.at(key).set_label(label);
    }
}
