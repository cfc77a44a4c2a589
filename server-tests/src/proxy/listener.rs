//! The proxy's listening socket, open for as long as its value lives.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use super::link::Link;
use super::network::Network;
use crate::port::loopback;
use crate::wait::eventually;

pub(super) struct Listener {
    port: u16,
    closing: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Listener {
    pub(super) fn open(port: u16, network: Arc<Network>) -> Self {
        // A child process that another test is just starting holds a copy of every socket for a
        // moment, including the one that last had this port.
        let mut socket = None;
        let bound = eventually(|| socket.insert(TcpListener::bind(loopback(port))).is_ok());
        assert!(bound, "cannot listen on port {port}: {socket:?}");
        let socket = socket.and_then(Result::ok).expect("it was just bound");

        let closing = Arc::new(AtomicBool::new(false));
        let told_to_close = Arc::clone(&closing);
        let thread = thread::spawn(move || {
            (socket.incoming())
                .take_while(|_| !told_to_close.load(Ordering::SeqCst))
                .flatten()
                .for_each(|client| Link::open(client, &network));
        });
        Self { port, closing, thread }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::SeqCst);
        // Connecting is also what wakes the thread from `accept`.
        let is_refused = || TcpStream::connect(loopback(self.port)).is_err();
        if !eventually(|| is_refused() && self.thread.is_finished()) {
            eprintln!("the proxy still listens on port {}", self.port);
        }
    }
}
