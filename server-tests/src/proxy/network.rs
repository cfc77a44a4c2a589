//! What the proxy's controls and its threads share.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::link::Link;
use super::trap::Trap;

pub(super) struct Network(Mutex<State>);

#[derive(Default)]
pub(super) struct State {
    pub(super) upstream_port: u16,
    pub(super) delay: Duration,
    pub(super) close_delay: Duration,
    pub(super) silent: bool,
    pub(super) traps: Vec<Arc<Trap>>,
    pub(super) accepted: usize,
    pub(super) round_trips: usize,
    /// Also what keeps a silent connection's sockets open.
    pub(super) links: Vec<Arc<Link>>,
}

impl Network {
    pub(super) fn new(upstream_port: u16) -> Self {
        Self(Mutex::new(State { upstream_port, ..State::default() }))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}
