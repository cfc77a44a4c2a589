//! The `tracing` events.

use crate::support::*;
use scopepool::Error;
use std::io;
use std::sync::{Mutex, Once};

static OUTPUT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Capture;

impl io::Write for Capture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        OUTPUT.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The subscriber is global because tracing caches each call site's interest for all threads.
fn traced(name: &str) -> Builder<Fake> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        tracing_subscriber::fmt().without_time().with_ansi(false).with_writer(|| Capture).init()
    });
    builder(1).name(name)
}

fn events_of(pool: &str) -> Vec<String> {
    let (output, label) = (OUTPUT.lock().unwrap().clone(), format!("pool={pool:?}"));
    let output = String::from_utf8(output).unwrap();
    output.lines().filter(|line| line.contains(&label)).map(str::to_owned).collect()
}

#[tokio::test(start_paused = true)]
async fn a_healthy_pool_logs_nothing() {
    let db = traced("healthy").build().unwrap();
    futures::future::join_all((0..5).map(|_| scope(db.slow_query(millis(100))))).await;
    sleep(secs(3600)).await;
    assert_eq!(events_of("healthy"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn many_slow_waits_make_one_warning() {
    let db = traced("slow").build().unwrap();
    let _held = db.conn().await.unwrap();
    let (_waiters, site) = ([(); 50].map(|()| tokio::spawn(db.query())), here());
    sleep(millis(900)).await;
    assert!(events_of("slow").is_empty());
    sleep(secs(5)).await;
    let [event] = events_of("slow").try_into().unwrap();
    assert_says(&event, &["WARN scopepool: slow wait", &site, "50 waiting"]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_slow_connect_is_a_slow_wait() {
    let db = traced("dialling").build().unwrap();
    db.driver().script().connect_takes = secs(3);
    db.query().await.unwrap();
    let [event] = events_of("dialling").try_into().unwrap();
    assert_says(&event, &["slow wait", "waited 1.0s", "1 connecting"]);
}

#[tokio::test(start_paused = true)]
async fn a_long_hold_makes_one_warning() {
    let db = traced("holding").build().unwrap();
    let (_held, site) = (db.conn().await.unwrap(), here());
    sleep(secs(100)).await;
    let [event] = events_of("holding").try_into().unwrap();
    assert_says(&event, &["WARN", "kind=LongHold", &site]);
}

#[tokio::test(start_paused = true)]
async fn leaks_are_rate_limited_and_the_next_warning_counts_the_rest() {
    let (db, reports) = reporting(traced("leaky"));
    let (leak, site) = (async || scope(db.conn()).await.unwrap(), here());
    for _ in 0..100 {
        leak().await;
    }
    assert_eq!((events_of("leaky").len(), reports.take().len()), (10, 100));
    sleep(secs(10)).await;
    leak().await;
    assert_says(&events_of("leaky")[10], &["WARN", "kind=HandleLeaked", &site, "suppressed=90"]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_makes_two_warnings_with_its_cause() {
    let db = traced("refused").report_wait_after(None).build().unwrap();
    db.driver().script().connect_fails = Some(Failure::Refused);
    assert_fails(db.conn().await, ErrorKind::Unreachable);
    let [first, _] = events_of("refused").try_into().unwrap();
    assert_says(&first, &["WARN", "connect failed", "Refused"]);
}

#[tokio::test(start_paused = true)]
async fn failing_resets_make_two_warnings_with_their_cause() {
    let db = traced("dirty").reset_with(|_| Box::pin(async { Err(Failure::Syntax) }));
    let db = db.build().unwrap();
    for _ in 0..10 {
        db.query().await.unwrap();
    }
    let [first, _] = events_of("dirty").try_into().unwrap();
    assert_says(&first, &["WARN", "reset failed", "Syntax"]);
}

#[tokio::test(start_paused = true)]
async fn retries_are_all_counted_and_a_few_are_logged() {
    let db = traced("retrying").build().unwrap();
    let conflict = async || Err::<(), _>(Error::new(ErrorKind::Conflict, "a deadlock"));
    let (result, site) = (db.idempotent(conflict).await, here());
    assert_fails(result, ErrorKind::Conflict);
    let events = events_of("retrying");
    assert_eq!((events.len(), db.status().retries), (5, 24));
    assert_says(&events[0], &["INFO", &site, "a deadlock", "attempt=1"]);
}
