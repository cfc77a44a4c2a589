//! A TCP proxy between two loopback ports that breaks the network on request.
//!
//! It runs on threads of its own, so it is indifferent to a test's runtime and its paused clock.

mod link;
mod listener;
mod network;
mod trap;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use listener::Listener;
use network::Network;
pub use trap::{Fault, Moment, Trap};

use crate::port::Port;

pub struct Proxy {
    network: Arc<Network>,
    listener: Mutex<Option<Listener>>,
    port: Port,
}

impl Proxy {
    pub fn start(upstream_port: u16) -> Self {
        let proxy = Self {
            network: Arc::new(Network::new(upstream_port)),
            listener: Mutex::new(None),
            port: Port::reserve(),
        };
        proxy.accept_new();
        proxy
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Connections accepted so far, including those that found the upstream down.
    pub fn accepted(&self) -> usize {
        self.network.state().accepted
    }

    /// How often a client has sent something after it heard from the server, or as its first word.
    pub fn round_trips(&self) -> usize {
        self.network.state().round_trips
    }

    /// Closes every connection, toward both ends.
    pub fn cut_all(&self) {
        let links = std::mem::take(&mut self.network.state().links);
        links.iter().for_each(|link| link.suffer(Fault::Cut));
    }

    /// Stops listening, so that a connect gets "connection refused". Open connections go on.
    pub fn refuse_new(&self) {
        *self.listener.lock().unwrap() = None;
    }

    /// Undoes [`refuse_new`](Self::refuse_new).
    pub fn accept_new(&self) {
        let open = || Listener::open(self.port(), Arc::clone(&self.network));
        self.listener.lock().unwrap().get_or_insert_with(open);
    }

    /// Swallows all bytes and closes, on open connections and on new ones.
    pub fn go_silent(&self) {
        self.network.state().silent = true;
    }

    /// Undoes [`go_silent`](Self::go_silent). A connection that was opened or lost anything
    /// meanwhile stays silent until it is cut, because its stream has a gap.
    pub fn come_back(&self) {
        self.network.state().silent = false;
    }

    /// Sends new connections to another port. Open ones stay where they are.
    pub fn set_upstream(&self, port: u16) {
        self.network.state().upstream_port = port;
    }

    /// Delays each direction, so a round trip takes twice this longer. Pipelined messages overlap.
    pub fn set_delay(&self, one_way: Duration) {
        self.network.state().delay = one_way;
    }

    /// Holds each close back by this much more than the bytes before it.
    pub fn delay_closes(&self, delay: Duration) {
        self.network.state().close_delay = delay;
    }

    /// Brings `fault` on the next connection whose client sends `needle`, once.
    pub fn trap(&self, needle: impl AsRef<[u8]>, moment: Moment, fault: Fault) -> Arc<Trap> {
        let trap = Arc::new(Trap::new(needle.as_ref(), moment, fault));
        self.network.state().traps.push(Arc::clone(&trap));
        trap
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.refuse_new();
        self.cut_all();
    }
}
