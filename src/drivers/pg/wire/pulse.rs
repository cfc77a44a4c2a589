//! What the wire tells the watchdog and a snapshot.

use super::{Status, Wire};
use crate::driver::{Activity, Traffic};
use crate::drivers::sql::{Dialect, latest};
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Pulse {
    /// As the server itself has told it, which a proxy's cancel key does not.
    pub(crate) backend: Option<u64>,
    /// Stands for the time at which the server started.
    pub(crate) server: Option<u64>,
    /// Counts the pieces that have been sent and received.
    moves: u64,
    /// The bytes that have been sent since the server last had nothing to answer.
    sent: u64,
    /// The socket has nothing to read. If it does, the server may be waiting for the client.
    pub(super) is_starved: bool,
    /// The start of the owner's latest text.
    pub(super) latest: Option<Arc<str>>,
}

impl Wire {
    #[inline]
    pub(super) fn note_sent(&mut self, bytes: usize) {
        let is_new = self.awaited.is_empty() && self.outgoing.is_between_messages();
        let earlier = if is_new { 0 } else { self.pulse.sent };
        self.pulse.sent = earlier + bytes as u64;
        self.pulse.moves += 1;
    }

    #[inline]
    pub(super) fn note_received(&mut self) {
        self.pulse.is_starved = false;
        self.pulse.moves += 1;
    }

    pub(crate) fn activity(&self) -> Activity {
        let Pulse { backend, server, moves, sent, is_starved, .. } = self.pulse;
        let is_servers_move =
            is_starved && !self.is_mid_request && !self.is_blocked && !self.is_copying_in();
        let traffic = match (self.awaited.is_empty(), is_servers_move) {
            _ if self.heard.is_ended() => Traffic::Quiet,
            (true, _) if !self.is_guest_copying() => Traffic::Quiet,
            (false, true) => Traffic::Awaiting,
            _ => Traffic::Busy,
        };
        Activity {
            traffic,
            progress: Some(moves),
            in_flight: sent,
            in_transaction: Some(self.heard.status() != Status::Idle || self.steps.has_begin()),
            // Behind a pooler the next transaction may have any other.
            backend: backend.filter(|_| self.pooler.is_none() && server.is_some()),
            server: server.unwrap_or_default(),
        }
    }

    pub(crate) fn statement(&self) -> Option<String> {
        latest::shown(self.pulse.latest.as_deref()?, Dialect::Postgres)
    }
}
