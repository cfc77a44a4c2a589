//! Where a piece of the workload believes that it runs: which scope, and which transaction.

use crate::driver::Faulty;
use crate::journal::BlockId;
use crate::network::Network;
use crate::server::{Declared, OwnerId};
use crate::world::World;
use scopepool::{Conn, Error};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Debug)]
pub enum Failure {
    Pool(Error),
    /// The application's own reason to give up.
    Own,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Pool(error)
    }
}

pub type Outcome = Result<(), Failure>;

#[derive(Clone)]
pub struct Handle {
    pub conn: Conn<Faulty>,
    pub owner: OwnerId,
    pub block: Option<BlockId>,
}

/// A scope. It counts as a new owner after each early release.
#[derive(Clone)]
pub struct Tenancy {
    network: Network,
    owner: Arc<AtomicUsize>,
}

impl Tenancy {
    pub fn owner(&self) -> OwnerId {
        self.owner.load(Ordering::Relaxed)
    }

    pub fn renew(&self) {
        self.end();
        let server = &mut self.network.state().server;
        let owner = server.new_owner(true);
        server.owners[owner].is_elastic = server.owners[self.owner()].is_elastic;
        self.owner.store(owner, Ordering::Relaxed);
    }

    fn end(&self) {
        self.network.state().server.owners[self.owner()].is_holding = false;
    }
}

/// Lives inside a scope's future, so it is dropped just before the scope ends.
pub struct EndOfTenancy(Tenancy);

impl Drop for EndOfTenancy {
    fn drop(&mut self) {
        self.0.end();
    }
}

#[derive(Clone)]
pub struct Actor {
    pub world: Arc<World>,
    /// `None` outside any scope.
    pub tenancy: Option<Tenancy>,
    pub block: Option<BlockId>,
    pub handle: Option<Handle>,
    pub declared: Declared,
    /// Its parent may stop polling it, and then no deadline holds.
    pub may_be_neglected: bool,
    /// It may have to wait for a transaction that its lender has begun since.
    pub is_borrower: bool,
    pub depth: usize,
}

impl Actor {
    pub fn new(world: &Arc<World>) -> Self {
        Self {
            world: world.clone(),
            tenancy: None,
            block: None,
            handle: None,
            declared: Declared::default(),
            may_be_neglected: false,
            is_borrower: false,
            depth: 0,
        }
    }

    /// Call it inside a scope, which is a new owner unless it joins one.
    pub fn enter_scope(&mut self) -> Option<EndOfTenancy> {
        if self.tenancy.is_some() {
            return None;
        }
        let network = self.world.network.clone();
        let owner = Arc::new(network.state().server.new_owner(true).into());
        Some(EndOfTenancy(self.tenancy.insert(Tenancy { network, owner }).clone()))
    }

    /// The same inside an elastic scope.
    pub fn enter_elastic_scope(&mut self) -> Option<EndOfTenancy> {
        let end = self.enter_scope()?;
        self.world.network.state().server.owners[end.0.owner()].is_elastic = true;
        Some(end)
    }

    /// Who owns what the pool hands out here and now.
    pub fn owner(&self) -> OwnerId {
        match &self.tenancy {
            Some(tenancy) => tenancy.owner(),
            None => self.world.network.state().server.new_owner(false),
        }
    }
}
