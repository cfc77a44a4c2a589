//! The connections that the current scope has already: looking at them, and giving them back early.

use super::context::Context;
use super::holdings::Claim;
use super::{ambient, context};
use crate::lease::{Handle, Kind, Standing};
use crate::pool::Shared;
use crate::report::Site;
use crate::{Driver, Error, rt};
use std::sync::Arc;

/// Holds a writer back for as long as the driver says, unless it has its connection already.
pub(crate) async fn wait_to_write<D: Driver>(pool: &Arc<Shared<D>>) -> Result<(), Error> {
    let is_held = |context: &mut Context| context.holdings(|it| it.held(pool.id).is_some());
    let is_open = pool.sandbox.is_some() || ambient::frame(pool.family).is_some();
    if is_open || context::with(rt::task_id(), is_held) == Some(true) {
        return Ok(());
    }
    pool.hold_back().await
}

/// Whether the current scope has a connection of a pool or of its replicas.
pub(crate) fn has_connection<D: Driver>(pool: &Arc<Shared<D>>) -> bool {
    let is_held = |context: &mut Context| {
        context.holdings(|holdings| pool.servers().any(|server| holdings.held(server.id).is_some()))
    };
    context::with(rt::task_id(), is_held) == Some(true)
}

/// Gives back the current scope's connection, if it has one that no caller of its has used.
pub(crate) fn release<D: Driver>(pool: &Shared<D>, site: Site) -> Result<bool, Error> {
    let refuse =
        |why| Err(Error::misuse(format!("the connection cannot be given back at {site}: {why}")));
    if let Some(frame) = ambient::frame(pool.family) {
        let why =
            format!("the transaction begun at {} is open. Call release() after it", frame.site);
        return if frame.kind == Kind::Sandbox { Ok(false) } else { refuse(why) };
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

/// The connections that the current scope has of a primary and its replicas, by the replica's index.
///
/// It lets go of a replica's that is lost and that nobody would miss, so that the scope can go back there.
pub(crate) fn servers<D: Driver>(primary: &Arc<Shared<D>>) -> Vec<(Option<usize>, Standing)> {
    let own = |context: &mut Context| {
        context.holdings(|holdings| {
            let held = primary.servers().filter_map(|server| holdings.held(server.id));
            Vec::from_iter(held.map(|(handle, _)| handle.clone()))
        })
    };
    let handles = context::with(rt::task_id(), own).into_iter().flatten();
    let handles = handles.filter_map(Handle::<D>::downcast).filter_map(|handle| {
        let (index, standing) = (handle.lease.pool.replica_index(), handle.lease.standing());
        let is_missed = index.is_none() || standing.has_state || Arc::strong_count(&handle) > 2;
        if standing.is_lost && !is_missed && handle.release() {
            forget(&handle);
            return None;
        }
        Some((index, standing))
    });
    handles.collect()
}

/// Lets the current scope check out again, if this ended lease is the one it has.
pub(crate) fn forget<D: Driver>(handle: &Arc<Handle<D>>) {
    // The caller's reference keeps the handle from being dropped in here.
    context::with(rt::task_id(), |context| {
        context.holdings(|holdings| {
            let entry = holdings.entry(handle.lease.pool.id);
            if entry.handle().is_some_and(|own| handle.is(own)) {
                entry.claim = Claim::Vacant;
                holdings.elastic.iter_mut().for_each(|it| it.unpin(handle.lease.pool.id));
            }
        });
    });
}
