//! Telling those above a lease how a turn has ended, whatever has become of its caller.

use super::{Lease, Turn};
use crate::contract::Driver;
use crate::server::Link;

/// Follows one turn. It is called with no lock held.
pub(crate) trait Witness<D: Driver>: Send {
    /// The caller goes on before the server has said how its call ended, and may have seen rows.
    fn call_dropped(&mut self);
    /// There is no `link` if the connection was lost in the turn.
    fn turn_ended(&mut self, driver: &D, link: Option<&mut Link<D>>);
}

impl<D: Driver> Lease<D> {
    // Only the turn's holder touches the list, so it can be out of the state meanwhile.
    fn take_witnesses(&self) -> Vec<Box<dyn Witness<D>>> {
        match self.pool.duty.is_shared() {
            true => std::mem::take(&mut self.state.lock().witnesses),
            false => Vec::new(),
        }
    }

    pub(super) fn tell_witnesses(&self, mut link: Option<&mut Link<D>>) {
        for mut witness in self.take_witnesses() {
            witness.turn_ended(&self.pool.driver, link.as_deref_mut());
        }
    }

    pub(super) fn tell_of_dropped_call(&self) {
        for mut witness in self.take_witnesses() {
            witness.call_dropped();
            self.state.lock().witnesses.push(witness);
        }
    }
}

impl<D: Driver> Turn<D> {
    /// Only a pool that shares its work with others has any.
    pub(crate) fn add_witness(&self, witness: Box<dyn Witness<D>>) {
        if self.lease.pool.duty.is_shared() {
            self.lease.state.lock().witnesses.push(witness);
        }
    }
}
