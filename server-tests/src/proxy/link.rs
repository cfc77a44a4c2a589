//! Carries one connection's bytes in both directions.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Instant;

use super::network::Network;
use super::trap::{Fault, Moment, Scanner, Trap};
use crate::port::loopback;

/// Bounded, so that a receiver that stops reading does in the end stop the sender.
const READS_IN_FLIGHT: usize = 1024;
const READ_SIZE: usize = 16 * 1024;

pub(super) struct Link {
    client: TcpStream,
    /// `None` for a connection that was opened into silence.
    server: Option<TcpStream>,
    silenced: AtomicBool,
    trap_on_reply: Mutex<Option<Arc<Trap>>>,
    /// The client has heard from the server since it last sent anything.
    is_answered: AtomicBool,
}

impl Link {
    pub(super) fn open(client: TcpStream, network: &Arc<Network>) {
        let mut state = network.state();
        state.accepted += 1;
        let upstream = (!state.silent).then(|| loopback(state.upstream_port));
        // With the upstream down, dropping the client's socket is all that is left to do.
        let Ok(server) = upstream.map(TcpStream::connect).transpose() else {
            return;
        };
        let link = Arc::new(Self {
            client,
            silenced: AtomicBool::new(server.is_none()),
            server,
            trap_on_reply: Mutex::new(None),
            is_answered: AtomicBool::new(true),
        });
        state.links.push(Arc::clone(&link));
        let network = Arc::clone(network);
        thread::spawn(move || {
            link.carry(&network);
            if !link.silenced.load(Ordering::SeqCst) {
                (network.state().links).retain(|other| !Arc::ptr_eq(other, &link));
            }
        });
    }

    pub(super) fn suffer(&self, fault: Fault) {
        match fault {
            Fault::Silence => self.silenced.store(true, Ordering::SeqCst),
            Fault::Cut => {
                for socket in self.server.iter().chain([&self.client]) {
                    // This fails only if the socket is closed already.
                    let _ = socket.shutdown(Shutdown::Both);
                }
            }
        }
    }

    fn carry(&self, network: &Network) {
        let Some(server) = &self.server else {
            return relay(&self.client, network, |_swallowed| {});
        };
        let mut scanner = Scanner::default();
        thread::scope(|threads| {
            threads.spawn(|| relay(server, network, |bytes| self.pass_reply(bytes, network)));
            relay(&self.client, network, |bytes| {
                if self.is_audible(network) {
                    self.pass_request(bytes, server, &mut scanner, network);
                }
            });
        });
    }

    fn pass_request(
        &self,
        bytes: &[u8],
        server: &TcpStream,
        scanner: &mut Scanner,
        network: &Network,
    ) {
        if self.is_answered.swap(false, Ordering::SeqCst) && !bytes.is_empty() {
            network.state().round_trips += 1;
        }
        let trap = scanner.scan(bytes, &mut network.state().traps);
        match trap {
            None => self.deliver(bytes, server),
            Some(trap) if matches!(trap.moment, Moment::BeforeRequest | Moment::InRequest(_)) => {
                self.spring(&trap, bytes, server);
            }
            Some(trap) => {
                // Locked across the write, so that no reply is judged before the request is out.
                let mut trap_on_reply = self.trap_on_reply.lock().unwrap();
                self.deliver(bytes, server);
                *trap_on_reply = Some(trap);
            }
        }
    }

    fn pass_reply(&self, bytes: &[u8], network: &Network) {
        self.is_answered.store(true, Ordering::SeqCst);
        let trap = self.trap_on_reply.lock().unwrap().take();
        match trap {
            Some(trap) => self.spring(&trap, bytes, &self.client),
            None if self.is_audible(network) => self.deliver(bytes, &self.client),
            None => {}
        }
    }

    fn spring(&self, trap: &Trap, bytes: &[u8], to: &TcpStream) {
        let spared = trap.spare(bytes);
        if !spared.is_empty() {
            self.deliver(spared, to);
        }
        self.suffer(trap.fault);
    }

    /// Whatever meets a silent network silences its connection for good.
    fn is_audible(&self, network: &Network) -> bool {
        if network.state().silent {
            self.suffer(Fault::Silence);
        }
        !self.silenced.load(Ordering::SeqCst)
    }

    fn deliver(&self, bytes: &[u8], mut to: &TcpStream) {
        let delivered = match bytes {
            [] => to.shutdown(Shutdown::Write),
            _ => to.write_all(bytes),
        };
        if delivered.is_err() {
            self.suffer(Fault::Cut);
        }
    }
}

/// Hands `pass` each read from `source` once its delay is over, and no bytes for the close.
///
/// One thread reads while another sleeps, so that the delays of successive reads overlap.
fn relay(mut source: &TcpStream, network: &Network, mut pass: impl FnMut(&[u8])) {
    // This fails only on a closed socket, which the first read reports.
    let _ = source.set_nodelay(true);
    let (sender, in_flight) = mpsc::sync_channel(READS_IN_FLIGHT);
    thread::scope(|threads| {
        threads.spawn(move || {
            let mut buffer = [0; READ_SIZE];
            loop {
                let length = source.read(&mut buffer).unwrap_or(0);
                let state = network.state();
                let due = Instant::now()
                    + if length == 0 { state.delay + state.close_delay } else { state.delay };
                drop(state);
                if sender.send((due, buffer[..length].to_vec())).is_err() || length == 0 {
                    break;
                }
            }
        });
        for (due, bytes) in in_flight {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            pass(&bytes);
        }
    });
}
