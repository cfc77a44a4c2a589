//! The connections that the current scope has already: looking at them, and giving them back early.

use super::context::Context;
use super::holdings::Claim;
use super::{ambient, context};
use crate::base::{Error, Site};
use crate::contract::Driver;
use crate::rt;
use crate::server::{Handle, ServerPool};
use std::sync::Arc;

/// The current scope's handle to a connection of a pool.
pub(crate) fn handle<D: Driver>(pool: &ServerPool<D>) -> Option<Arc<Handle<D>>> {
    let find = |context: &mut Context| context.holdings(|it| Some(it.held(pool.id)?.0.clone()));
    Handle::downcast(context::with(rt::task_id(), find)??)
}

pub(crate) fn has_connection<D: Driver>(pool: &ServerPool<D>) -> bool {
    let is_held = |context: &mut Context| context.holdings(|it| it.held(pool.id).is_some());
    context::with(rt::task_id(), is_held) == Some(true)
}

/// Whether this is the connection that the current scope's calls share.
pub(crate) fn is_scopes<D: Driver>(handle: &Handle<D>) -> bool {
    let pool = handle.lease.pool.id;
    let is_it = |context: &mut Context| {
        context.holdings(|it| it.held(pool).is_some_and(|it| handle.is(it.0)))
    };
    context::with(rt::task_id(), is_it) == Some(true)
}

/// Tells an elastic scope of a stream on a checkout that is not the scope's.
pub(crate) fn note_stream<D: Driver>(handle: &Arc<Handle<D>>) {
    context::with(rt::task_id(), |context| {
        context.holdings(|holdings| {
            if let Some(elastic) = &mut holdings.elastic {
                elastic.streams.retain(|(_, stream)| stream.strong_count() > 0);
                elastic.streams.push((handle.lease.pool.id, Arc::<Handle<D>>::downgrade(handle)));
            }
        });
    });
}

/// Gives back the current scope's connection, if it has one that no caller of its has used.
pub(crate) fn release<D: Driver>(pool: &ServerPool<D>, site: Site) -> Result<bool, Error> {
    let refuse =
        |why| Err(Error::misuse(format!("the connection cannot be given back at {site}: {why}")));
    if let Some(frame) = ambient::frame(pool.family) {
        let site = frame.site;
        return refuse(format!("the transaction begun at {site} is open. Call release() after it"));
    }
    let own = context::with(rt::task_id(), |context| {
        let not_own = context.not_own;
        context.holdings(|holdings| {
            let (handle, bit) = holdings.held(pool.id)?;
            (not_own & bit == 0).then(|| handle.clone())
        })
    });
    let Some(handle) = own.flatten().and_then(Handle::<D>::downcast) else { return Ok(false) };
    if !handle.release() {
        let users = "a guard, a statement or a transaction";
        return refuse(format!("{users} of this scope is using it. Let that end first"));
    }
    forget(&handle);
    Ok(true)
}

/// Lets the current scope check out again, if this ended lease is the one it has.
pub(crate) fn forget<D: Driver>(handle: &Arc<Handle<D>>) {
    // The caller's reference keeps the handle from being dropped in here.
    context::with(rt::task_id(), |context| {
        context.holdings(|holdings| {
            let entry = holdings.entry(handle.lease.pool.id);
            if entry.handle().is_some_and(|own| handle.is(own)) {
                entry.claim = Claim::Vacant;
                if let Some(it) = &mut holdings.elastic {
                    it.unpin(handle.lease.pool.id);
                }
            }
        });
    });
}

/// Tells the current scope's pools that it is being cancelled.
pub(super) fn note_giving_up() {
    let handles = context::with(rt::task_id(), |context| context.holdings(|it| it.handles()));
    handles.iter().flatten().for_each(|handle| handle.note_giving_up());
}
