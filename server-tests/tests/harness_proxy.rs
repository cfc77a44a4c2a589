//! The proxy breaks the network in just the way it was asked to.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use server_tests::port::loopback;
use server_tests::proxy::{Fault, Moment, Proxy};

/// The test plays both ends.
struct Rig {
    upstream: TcpListener,
    proxy: Proxy,
}

impl Rig {
    fn new() -> Self {
        let upstream = TcpListener::bind(loopback(0)).unwrap();
        let proxy = Proxy::start(upstream.local_addr().unwrap().port());
        Self { upstream, proxy }
    }

    fn dial(&self) -> TcpStream {
        let client = TcpStream::connect(loopback(self.proxy.port())).unwrap();
        client.set_nodelay(true).unwrap();
        client
    }

    fn connect(&self) -> (TcpStream, TcpStream) {
        (self.dial(), self.upstream.accept().unwrap().0)
    }
}

fn send(mut from: &TcpStream, text: &str) {
    from.write_all(text.as_bytes()).unwrap();
}

fn read_byte(mut socket: &TcpStream, patience_ms: u64) -> Result<usize, ErrorKind> {
    let patience = Duration::from_millis(patience_ms);
    socket.set_read_timeout(Some(patience)).unwrap();
    socket.read(&mut [0]).map_err(|error| error.kind())
}

#[track_caller]
fn assert_receives(mut socket: &TcpStream, text: &str) {
    let patience = Duration::from_secs(10);
    socket.set_read_timeout(Some(patience)).unwrap();
    let mut received = vec![0; text.len()];
    socket.read_exact(&mut received).unwrap();
    assert_eq!(received, text.as_bytes());
}

#[track_caller]
fn assert_carries(from: &TcpStream, to: &TcpStream, text: &str) {
    send(from, text);
    assert_receives(to, text);
}

#[track_caller]
fn assert_suffers(socket: &TcpStream, fault: Fault) {
    match fault {
        Fault::Cut => assert_eq!(read_byte(socket, 10_000), Ok(0)),
        Fault::Silence => assert_eq!(read_byte(socket, 200), Err(ErrorKind::WouldBlock)),
    }
}

#[test]
fn bytes_and_closes_pass_through() {
    let rig = Rig::new();
    let (client, server) = rig.connect();
    assert_carries(&client, &server, "ping");
    assert_carries(&server, &client, "pong");
    drop(client);
    assert_suffers(&server, Fault::Cut);
    assert_eq!(rig.proxy.accepted(), 1);
}

#[test]
fn a_cut_reaches_both_ends() {
    let rig = Rig::new();
    let (client, server) = rig.connect();
    rig.proxy.cut_all();
    assert_suffers(&client, Fault::Cut);
    assert_suffers(&server, Fault::Cut);
}

#[test]
fn refusing_spares_open_connections_and_can_be_undone() {
    let rig = Rig::new();
    let (client, server) = rig.connect();
    rig.proxy.refuse_new();
    let refusal = TcpStream::connect(loopback(rig.proxy.port())).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    assert_carries(&client, &server, "still here");
    rig.proxy.accept_new();
    let (client, server) = rig.connect();
    assert_carries(&client, &server, "back");
    assert_eq!(rig.proxy.accepted(), 2);
}

#[test]
fn silence_swallows_bytes_and_closes() {
    let rig = Rig::new();
    let ((client, server), (idle_client, idle_server)) = (rig.connect(), rig.connect());
    rig.proxy.go_silent();
    let newcomer = rig.dial();
    send(&newcomer, "hello");
    assert_suffers(&newcomer, Fault::Silence);
    send(&server, "lost");
    assert_suffers(&client, Fault::Silence);
    drop(client);
    assert_suffers(&server, Fault::Silence);

    rig.proxy.come_back();
    assert_suffers(&server, Fault::Silence);
    assert_carries(&idle_client, &idle_server, "lost nothing");
    let (client, server) = rig.connect();
    assert_carries(&client, &server, "new");
}

#[test]
fn only_new_connections_follow_a_new_upstream() {
    let rig = Rig::new();
    let (old_client, old_server) = rig.connect();
    let other = TcpListener::bind(loopback(0)).unwrap();
    rig.proxy.set_upstream(other.local_addr().unwrap().port());
    assert_carries(&rig.dial(), &other.accept().unwrap().0, "new");
    assert_carries(&old_client, &old_server, "old");
}

#[test]
fn the_delays_of_pipelined_messages_overlap() {
    let rig = Rig::new();
    let (client, server) = rig.connect();
    let delay = Duration::from_millis(400);
    rig.proxy.set_delay(delay);
    for _ in 0..5 {
        sleep(Duration::from_millis(10));
        send(&client, "x");
    }
    let last_sent = Instant::now();
    assert_receives(&server, "xxxxx");
    let waited = last_sent.elapsed();
    assert!(delay / 2 < waited && waited < delay * 3 / 2, "{waited:?}");

    let start = Instant::now();
    assert_carries(&server, &client, "reply");
    assert!(start.elapsed() >= delay);
}

#[test]
fn a_trap_can_stop_a_request_that_arrives_in_pieces_and_springs_once() {
    for fault in [Fault::Cut, Fault::Silence] {
        let rig = Rig::new();
        let trap = rig.proxy.trap("COMMIT", Moment::BeforeRequest, fault);
        let (client, server) = rig.connect();
        assert_carries(&client, &server, "BEGIN; COM");
        assert!(!trap.has_sprung());
        send(&client, "MIT");
        assert_suffers(&server, fault);
        assert_suffers(&client, fault);
        assert!(trap.has_sprung());

        let (client, server) = rig.connect();
        assert_carries(&client, &server, "COMMIT");
    }
}

#[test]
fn a_trap_can_pass_the_request_and_drop_its_reply() {
    for fault in [Fault::Cut, Fault::Silence] {
        let rig = Rig::new();
        rig.proxy.trap("COMMIT", Moment::BeforeReply, fault);
        let (client, server) = rig.connect();
        assert_carries(&client, &server, "COMMIT");
        send(&server, "done");
        assert_suffers(&client, fault);
        assert_suffers(&server, fault);
    }
}
