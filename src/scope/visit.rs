//! Making a scope current for one poll, or joining the one that is.

use super::ambient::Ambient;
use super::context::{Context, Current, Role, swap_current, with};
use super::pins::Nest;
use crate::rt;
use std::sync::{Arc, Weak};
use tokio::task;

/// Keeps a scope current until it is dropped.
pub(super) struct Visit<'a> {
    /// The scope's place, which meanwhile holds the context that was current before.
    place: &'a mut Option<Box<Context>>,
    /// `None` for an owner, which only has to be swapped back.
    other: Option<Other>,
}

#[derive(Clone, Copy)]
enum Other {
    Guest,
    /// It has only joined the current scope, and keeps that one's own `not_own`.
    Joined(u64),
    /// It found no scope to join.
    Bystander,
}

impl<'a> Visit<'a> {
    #[inline]
    pub(super) fn new(place: &'a mut Option<Box<Context>>) -> Option<Self> {
        let context = place.as_deref_mut()?;
        let task = rt::task_id();
        match context.role {
            Role::Owner if context.task == task => {}
            Role::Joining if Current::take().get().is_none() => context.begin(task),
            _ => return Self::in_any_role(place, task),
        }
        swap_current(place);
        Some(Self { place, other: None })
    }

    fn in_any_role(place: &'a mut Option<Box<Context>>, task: Option<task::Id>) -> Option<Self> {
        let context = place.as_deref_mut()?;
        let mut other = None;
        let role = context.role;
        match role {
            Role::Owner => context.move_to(task),
            Role::Guest => {
                context.move_to(task);
                other = Some(Other::Guest);
            }
            Role::Isolated | Role::IsolatedElastic => {
                context.ambient = with(task, Ambient::isolated_from);
                context.own.written = with(task, Context::records);
                context.begin_as(role, task);
            }
            Role::Joining | Role::Elastic | Role::Transaction | Role::Bystander => {
                match with(task, |outer| join(context, outer)) {
                    Some(not_own) => other = Some(Other::Joined(not_own)),
                    None if role == Role::Bystander => other = Some(Other::Bystander),
                    None => context.begin_as(role, task),
                }
            }
        }
        if role == Role::Bystander
            && let Some(loan) = context.rare.as_ref().and_then(|rare| rare.loan.as_ref())
        {
            loan.note_run();
        }
        if let Some(layer) = context.lent_layer() {
            layer.enter();
        }
        if matches!(other, None | Some(Other::Guest)) {
            swap_current(place);
        }
        Some(Self { place, other })
    }
}

fn join(inner: &mut Context, outer: &mut Context) -> u64 {
    let is_elastic = outer.holdings(|holdings| {
        holdings.mark_used_since(inner.uses_seen, &mut inner.not_own);
        holdings.elastic.is_some()
    });
    let is_outermost =
        is_elastic && inner.role == Role::Joining && outer.nest().strong_count() == 0;
    if let Some(holdings) = outer.lent.as_ref().filter(|_| is_outermost) {
        let nest = &mut inner.rare.get_or_insert_default().nest;
        nest.take_if(|nest| !nest.is_in(holdings));
        let nest = nest.get_or_insert_with(|| Nest::new(holdings));
        outer.rare.get_or_insert_default().nested_in = Arc::downgrade(nest);
    }
    std::mem::swap(&mut inner.site, &mut outer.site);
    let not_own = outer.not_own | inner.not_own;
    std::mem::replace(&mut outer.not_own, not_own)
}

impl Drop for Visit<'_> {
    #[inline]
    fn drop(&mut self) {
        match self.other {
            None => swap_current(self.place),
            Some(other) => leave(self.place, other),
        }
    }
}

fn leave(place: &mut Option<Box<Context>>, other: Other) {
    match other {
        Other::Guest => swap_current(place),
        Other::Joined(not_own) => part(place, not_own),
        Other::Bystander => {}
    }
    if let Some(layer) = place.as_deref_mut().and_then(Context::lent_layer) {
        layer.leave();
    }
}

fn part(inner: &mut Option<Box<Context>>, not_own: u64) {
    if let Some((outer, inner)) = Current::take().get().zip(inner.as_deref_mut()) {
        outer.not_own = not_own;
        if let (Some(nest), Some(outer)) =
            (inner.rare.as_ref().and_then(|it| it.nest.as_ref()), &mut outer.rare)
            && outer.nested_in.as_ptr() == Arc::as_ptr(nest)
        {
            outer.nested_in = Weak::new();
        }
        std::mem::swap(&mut inner.site, &mut outer.site);
        inner.uses_seen = outer.holdings(|holdings| holdings.uses);
    }
}
