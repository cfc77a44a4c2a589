//! Where a caller's connection comes from.

use super::Conn;
use crate::contract::Driver;
use crate::route::{Route, Servers};
use crate::server::ServerPool;
use std::sync::Arc;

pub(crate) enum Source<D: Driver> {
    /// It has none yet.
    Pool(Servers<D>),
    Conn(Conn<D>),
    /// A checkout that exists for this caller alone.
    Own(Conn<D>),
}

impl<D: Driver> Source<D> {
    #[inline]
    pub(super) fn of(conn: Conn<D>) -> Self {
        if conn.ticket.is_alone() { Self::Own(conn) } else { Self::Conn(conn) }
    }

    pub(super) fn conn(&self) -> Option<&Conn<D>> {
        match self {
            Self::Pool(_) => None,
            Self::Conn(conn) | Self::Own(conn) => Some(conn),
        }
    }

    pub(crate) fn into_conn(self) -> Option<Conn<D>> {
        match self {
            Self::Pool(_) => None,
            Self::Conn(conn) | Self::Own(conn) => Some(conn),
        }
    }

    /// The pool of its connection, or else the primary's.
    pub(super) fn pool(&self) -> &Arc<ServerPool<D>> {
        match self {
            Self::Pool(servers) => &servers.primary,
            Self::Conn(conn) | Self::Own(conn) => &conn.lease().pool,
        }
    }

    pub(super) fn servers(&self) -> Servers<D> {
        match self {
            Self::Pool(servers) => servers.clone(),
            Self::Conn(conn) | Self::Own(conn) => match &conn.route {
                Some(route) => route.servers(),
                None => Servers::only(conn.lease().pool.clone()),
            },
        }
    }

    pub(super) fn route(&self) -> Option<&Route<D>> {
        self.conn()?.route.as_deref()
    }

    /// Lets go of its connection, to ask the pool again.
    pub(super) fn start_over(&mut self) {
        *self = Self::Pool(self.servers());
    }
}
