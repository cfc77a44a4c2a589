//! The wire between a pipelining client and a model of the server, with bytes split at random.

use super::receive::LONGEST_KEPT;
use super::*;
use crate::driver::Step;
use crate::drivers::pg::rules::reset_statements;
use bytes::Buf;
use fastrand::Rng;
use std::collections::HashMap;
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const TIMEOUT: Duration = Duration::from_secs(5);
const BEGIN: Step = Step::BEGIN;
const READ_ONLY: Step = Step::Savepoint { depth: 2, read_only: true };

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
}

fn simple(sql: &str) -> Vec<u8> {
    message(b'Q', format!("{sql}\0").as_bytes())
}

fn extended(sql: &str) -> Vec<u8> {
    let mut request = BytesMut::new();
    script::run_once(sql, &mut request).unwrap();
    [&request[..], &message(b'S', b"")].concat()
}

/// Answers as PostgreSQL does. The client's statements start with `client`.
#[derive(Default)]
struct Server {
    random: Rng,
    input: BytesMut,
    output: VecDeque<u8>,
    prepared: HashMap<String, String>,
    portal: String,
    is_skipping: bool,
    is_copying: bool,
    /// The ReadyForQuery after an error waits until the next request comes.
    is_late: bool,
    /// The first statement that starts with this fails.
    refuses: Option<&'static str>,
    ran: Vec<String>,
    /// All that the client should get.
    for_client: Vec<u8>,
    /// How many of the wire's own requests are still to end.
    own_requests: usize,
}

impl Server {
    fn say(&mut self, is_for_client: bool, tag: u8, body: &[u8]) {
        // One that follows an error of the front would overtake it, which does no harm.
        if self.random.u8(..4) == 0 && !self.is_skipping {
            let (tag, body) =
                [(b'N', &b"SNOTICE\0\0"[..]), (b'S', b"TimeZone\0UTC\0")][self.random.usize(..2)];
            self.say(true, tag, body);
        }
        self.output.extend(message(tag, body));
        self.for_client.extend(message(tag, body).into_iter().filter(|_| is_for_client));
    }

    fn take(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
        while let Some(&[tag, a, b, c, d]) = self.input.first_chunk()
            && let length = u32::from_be_bytes([a, b, c, d]) as usize + 1
            && length <= self.input.len()
        {
            let body = self.input.split_to(length).split_off(5);
            let mut texts = body[..].split(|&byte| byte == 0).map(String::from_utf8_lossy);
            let [first, second] = [(); 2].map(|()| texts.next().unwrap_or_default().into_owned());
            self.answer(tag, first, second);
        }
    }

    fn answer(&mut self, tag: u8, first: String, second: String) {
        let is_clients = self.own_requests == 0;
        if self.is_skipping && tag != b'S' && std::mem::take(&mut self.is_late) {
            self.ready();
        }
        match tag {
            b'S' if self.is_copying || self.is_late => {}
            b'S' => self.ready(),
            _ if self.is_skipping => {}
            b'P' => {
                self.say(second.starts_with("client"), b'1', b"");
                self.prepared.insert(first, second);
            }
            b'B' => {
                self.portal = self.prepared[&second].clone();
                self.say(self.portal.starts_with("client"), b'2', b"");
            }
            b'E' => self.is_skipping = !self.run(self.portal.clone()),
            b'Q' => {
                self.run(first);
                self.ready();
            }
            b'C' => self.say(is_clients, b'3', b""),
            b'c' if std::mem::take(&mut self.is_copying) => self.say(true, b'C', b"COPY 1\0"),
            _ => {}
        }
    }

    fn ready(&mut self) {
        self.say(self.own_requests == 0, b'Z', b"I");
        self.is_skipping = false;
        self.own_requests = self.own_requests.saturating_sub(1);
    }

    fn run(&mut self, sql: String) -> bool {
        let is_clients = sql.starts_with("client");
        if self.refuses.take_if(|start| sql.starts_with(*start)).is_some() {
            let words = [b"VERROR\0C57014\0M", &[b'x'; 2 * LONGEST_KEPT][..], b"\0\0"].concat();
            self.say(self.own_requests == 0, b'E', &words);
            return false;
        }
        if sql.starts_with("client copy") {
            self.is_copying = true;
            self.say(true, b'G', b"\0\0\0");
        } else {
            // A row may hold what looks like other messages.
            let repeats = if sql.len() > 1000 { 9000 } else { 1 };
            let row = [message(b'C', b"COMMIT\0"), message(b'Z', b"T")].concat().repeat(repeats);
            if is_clients || sql.starts_with("SELECT pg_catalog") {
                self.say(is_clients, b'D', &row);
            }
            self.say(is_clients, b'C', if sql == "END" { b"COMMIT\0" } else { b"DONE\0" });
        }
        self.ran.push(sql.chars().take(18).collect());
        true
    }

    fn some(&mut self, most: usize) -> usize {
        let limit = [2, 7, 300, 100_000][self.random.usize(..4)];
        self.random.usize(..=limit).min(most)
    }
}

impl AsyncRead for Server {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let most = self.output.chunk().len().min(buffer.remaining());
        let length = self.some(most);
        buffer.put_slice(&self.output.chunk()[..length]);
        self.output.advance(length);
        if length == 0 { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for Server {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let length = self.some(bytes.len());
        self.take(&bytes[..length]);
        if length == 0 { Poll::Pending } else { Poll::Ready(Ok(length)) }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

struct Rig {
    tap: Tap<Server>,
    wire: SharedWire,
    received: Vec<u8>,
}

impl Rig {
    /// A connection whose owner has just gone, and whose reset is deferred.
    fn new(seed: u64) -> Self {
        let server = Server { random: Rng::with_seed(seed), ..Server::default() };
        let wire = SharedWire::default();
        let mut rig = Self { tap: Tap::new(server, wire.clone()), wire, received: Vec::new() };
        rig.wire.lock().schema = Arc::new(Schema::of_empty_database());
        rig.server().say(true, b'S', b"session_authorization\0ann\0");
        rig.server().say(true, b'S', b"TimeZone\0UTC\0");
        rig.server().ready();
        rig.exchange(b"").unwrap();
        rig.server().own_requests = 2;
        rig.wire.lock().rehearse(&reset_statements([].into_iter())).unwrap();
        rig.wire.lock().mark_clean();
        rig.exchange(&simple("client earlier")).unwrap();
        assert!(rig.wire.lock().defer_reset(TIMEOUT));
        rig.server().ran.clear();
        rig
    }

    fn server(&mut self) -> &mut Server {
        &mut self.tap.stream
    }

    /// Writes and reads in pieces until nothing more moves, and checks what the client has got.
    fn exchange(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let (cx, mut room) = (&mut Context::from_waker(Waker::noop()), vec![0; 10_000]);
        for _ in 0..100_000 {
            let length = self.server().some(bytes.len());
            let mut tap = Pin::new(&mut self.tap);
            if let Poll::Ready(written) = tap.as_mut().poll_write(cx, &bytes[..length])? {
                bytes = &bytes[written..];
            }
            let is_flushed = tap.poll_flush(cx)?.is_ready();
            let length = self.server().some(room.len()).max(1);
            let mut buffer = ReadBuf::new(&mut room[..length]);
            let is_quiet = self.server().output.is_empty()
                & Pin::new(&mut self.tap).poll_read(cx, &mut buffer)?.is_pending();
            self.received.extend(buffer.filled());
            if bytes.is_empty() && is_flushed && is_quiet {
                assert!(self.received == self.tap.stream.for_client, "the client got other bytes");
                return Ok(());
            }
        }
        panic!("the wire holds a request back for ever");
    }
}

const RESET: [&str; 9] = [
    "BEGIN",
    "SET transaction_is",
    "RESET ALL",
    "CLOSE ALL",
    "UNLISTEN *",
    "SELECT pg_catalog.",
    "DISCARD TEMP",
    "DISCARD SEQUENCES",
    "END",
];
const STEPS: [&str; 3] = ["BEGIN", "SAVEPOINT scopepoo", "SET TRANSACTION RE"];

/// Two requests of either kind and any size, behind some that run nothing.
fn pipeline(seed: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(seed);
    let mut request = |name| {
        let sql = format!("{name:18}{}", " ".repeat([0, 0, 0, 200_000][random.usize(..4)]));
        if random.bool() { simple(&sql) } else { extended(&sql) }
    };
    let close = [message(b'C', b"Ss1\0"), message(b'S', b"")].concat();
    [close.clone(), request("client, the first."), close, request("client, the second")].concat()
}

#[test]
fn the_front_goes_before_the_first_request_that_runs_anything_and_the_client_hears_none_of_it() {
    for seed in 0..200 {
        let mut rig = Rig::new(seed);
        rig.wire.lock().steps.0.extend([BEGIN, READ_ONLY]);
        rig.exchange(&pipeline(seed)).unwrap();
        let expected = [&RESET[..], &STEPS, &["client, the first.", "client, the second"]].concat();
        assert_eq!(rig.server().ran, expected, "seed {seed}");
        let wire = rig.wire.lock();
        assert!(wire.awaited.is_empty() && wire.steps.0.is_empty());
        assert_eq!(wire.heard.status(), Status::Idle);
    }
}

#[test]
fn a_request_in_the_wires_own_transaction_has_one_ready_for_query_for_the_client() {
    for seed in 0..100 {
        let mut rig = Rig::new(seed);
        rig.wire.lock().pooler = Some(Pooler::Transaction);
        rig.wire.lock().declared.declare(&crate::Session::new().set("app.x", "1"), |_| false);
        rig.server().own_requests = 1;
        let sql = format!("client{}", " ".repeat([0, 200_000][seed as usize % 2]));
        rig.exchange(&simple(&sql)).unwrap();
        rig.server().own_requests = 1;
        rig.exchange(&extended("client, the second")).unwrap();
        let last = ["END", "BEGIN", "SELECT pg_catalog.", "client, the second", "END"];
        assert!(rig.server().ran.ends_with(&last.map(Into::into)), "seed {seed}");
        assert!(rig.wire.lock().awaited.is_empty(), "seed {seed}");
    }
}

#[test]
fn nothing_runs_behind_a_reset_that_failed() {
    for seed in 0..200 {
        let (mut rig, place) = (Rig::new(seed), seed as usize % RESET.len());
        rig.server().refuses = Some(RESET[place]);
        rig.exchange(&pipeline(seed)).unwrap_err();
        assert_eq!(rig.server().ran, RESET[..place], "seed {seed}");
        let wire = rig.wire.lock();
        assert!(wire.heard.is_ended());
        assert_eq!(wire.reset_failure().flatten().unwrap().sqlstate, "57014");
    }
}

#[test]
fn a_step_that_failed_fails_its_request_and_goes_before_the_next_again() {
    for seed in 0..200 {
        let mut rig = Rig::new(seed);
        rig.wire.lock().steps.0.extend([BEGIN, READ_ONLY]);
        rig.server().refuses = Some("SET TRANSACTION");
        rig.exchange(&pipeline(seed)).unwrap();
        let expected = [&RESET[..], &STEPS[..2], &STEPS[1..], &["client, the second"]].concat();
        assert_eq!(rig.server().ran, expected, "seed {seed}");
        assert_eq!(rig.wire.lock().refusal.as_ref().unwrap().sqlstate, "57014");
    }
}

#[test]
fn the_next_owners_front_may_be_sent_before_the_last_request_has_ended() {
    for seed in 0..100 {
        let mut rig = Rig::new(seed);
        rig.server().refuses = Some("client");
        rig.server().is_late = true;
        rig.exchange(&extended("client that fails")).unwrap();
        assert!(rig.wire.lock().unanswered() == 1 && rig.wire.lock().defer_reset(TIMEOUT));
        rig.exchange(&extended("client")).unwrap();
        assert_eq!(rig.server().ran, [&RESET[..], &RESET, &["client"]].concat(), "seed {seed}");
    }
}

#[test]
fn an_error_with_no_ready_for_query_does_not_show_that_nothing_ran() {
    for severity in ["ERROR", "FATAL"] {
        let (rig, mut inbox) = (Rig::new(0), Vec::new());
        let (mut wire, words) =
            (rig.wire.lock(), format!("S{severity}\0C08P01\0Mquery timeout\0\0"));
        wire.send(&extended("client")).unwrap();
        wire.receive(&message(b'E', words.as_bytes()), &mut inbox).unwrap();
        assert_eq!(inbox.is_empty(), severity == "ERROR");
        wire.receive(b"", &mut inbox).unwrap();
        assert_eq!(inbox, message(b'E', words.as_bytes()));
        assert!(wire.reset_failure().is_none());
    }
}

#[test]
fn a_reset_that_nothing_carries_is_sent_alone_and_holds_the_next_request_back() {
    for seed in 0..100 {
        let mut rig = Rig::new(seed);
        rig.wire.lock().tick(CARRIED_WITHIN / 2);
        // An owner that runs nothing does not put it off.
        assert!(rig.wire.lock().defer_reset(TIMEOUT));
        rig.server().say(false, b'A', b"\0\0\0\0old\0\0");
        rig.exchange(&message(b'S', b"")).unwrap();
        assert!(rig.server().ran.is_empty());

        rig.wire.lock().tick(CARRIED_WITHIN / 2);
        rig.wire.lock().steps.0.extend([BEGIN]);
        rig.server().own_requests = 1;
        rig.exchange(&extended("client")).unwrap();
        assert_eq!(rig.server().ran, [&RESET[..], &["BEGIN", "client"]].concat(), "seed {seed}");
        rig.server().say(true, b'A', b"\0\0\0\0new\0\0");
        rig.exchange(b"").unwrap();
    }
    assert!(CARRIED_WITHIN < Duration::from_millis(100));
}

#[test]
fn a_copy_counts_as_one_request_with_either_kind_of_start() {
    for seed in 0..100 {
        let (mut rig, is_drivers) = (Rig::new(seed), seed % 2 == 0);
        rig.wire.lock().is_copy_next = is_drivers;
        rig.exchange(&extended("client copy")).unwrap();
        assert!(rig.wire.lock().is_copying_in() && !rig.wire.lock().defer_reset(TIMEOUT));
        let data = message(b'd', &simple("client, in the data").repeat(9000));
        rig.exchange(&[data, message(b'c', b""), message(b'S', b"")].concat()).unwrap();
        assert!(rig.wire.lock().awaited.is_empty(), "seed {seed}");
        assert!(rig.wire.lock().heard.largest_message() > 200_000);
    }
}

#[test]
fn the_drivers_copy_has_one_answer_even_if_it_fails_early() {
    for seed in 0..50 {
        let mut rig = Rig::new(seed);
        rig.exchange(&simple("client")).unwrap();
        rig.wire.lock().is_copy_next = true;
        rig.server().refuses = Some("client copy");
        rig.exchange(&extended("client copy")).unwrap();
        assert_eq!(rig.wire.lock().unanswered(), 1, "the first Sync became a Flush");
        rig.exchange(&[message(b'f', b"\0"), message(b'S', b"")].concat()).unwrap();
        let wire = rig.wire.lock();
        assert!(wire.awaited.is_empty() && !wire.is_spent);
    }
}

#[test]
fn what_the_server_says_is_heard_however_the_bytes_are_split() {
    for seed in 0..100 {
        let mut rig = Rig::new(seed);
        let row = [message(b'C', b"COMMIT\0"), message(b'Z', b"I")].concat().repeat(9000);
        let fatal = [b"SFATAL\0C08P01\0M", &[b'x'; 2 * LONGEST_KEPT][..], b"\0\0"].concat();
        rig.server().say(true, b'N', b"SWARNING\0RSyncRepWaitForLSN\0\0");
        rig.server().say(true, b'Z', b"T");
        rig.server().say(true, b'D', &row);
        rig.server().say(true, b'E', &fatal);
        rig.exchange(b"").unwrap();
        let heard = rig.wire.lock().heard.clone();
        assert_eq!((heard.status(), heard.largest_message()), (Status::InTransaction, row.len()));
        assert!(heard.take_unconfirmed() && heard.is_ended());
        assert_eq!(heard.last_error().unwrap().sqlstate, "08P01");
    }
}

#[test]
fn a_length_too_short_to_be_one_counts_as_an_empty_body() {
    let bytes = [&[b'E', 0, 0, 0, 0, b'Z', 0, 0, 0, 3][..], &message(b'Z', b"E")].concat();
    let mut wire = Wire::default();
    wire.receive(&bytes, &mut Vec::new()).unwrap();
    assert_eq!(wire.heard.status(), Status::Failed);
}

#[test]
fn replies_in_any_order_never_pass_for_a_reset() {
    for seed in 0..2000 {
        let (mut random, mut wire) = (Rng::with_seed(seed), Wire::default());
        wire.is_logged_in = true;
        wire.is_used = true;
        wire.rehearse(&reset_statements([].into_iter())).unwrap();
        wire.awaited.clear();
        assert!(wire.defer_reset(TIMEOUT));
        wire.send(&[simple("client"), simple("client again")].concat()).unwrap();
        let mut completed = 0;
        while !matches!(wire.reset, Reset::Done) {
            let tag = random.choice(*b"CCCCCCCCCCCC12DEZNASG?").unwrap();
            let body: Vec<_> = (0..random.u8(..9)).map(|_| random.u8(..)).collect();
            completed += usize::from(tag == b'C');
            if wire.receive(&message(tag, &body), &mut Vec::new()).is_err() {
                break;
            }
            assert_eq!(!wire.is_held(), completed > RESET.len(), "seed {seed}");
        }
    }
}

#[test]
fn a_text_that_is_written_in_pieces_is_in_flight_as_a_whole() {
    let (rig, request) = (Rig::new(0), simple(&format!("client {}", "x".repeat(100_000))));
    let mut wire = rig.wire.lock();
    for piece in request.chunks(10_000) {
        assert_eq!(wire.send(piece).unwrap(), piece.len());
    }
    assert_eq!(wire.activity().in_flight, request.len() as u64);
}
