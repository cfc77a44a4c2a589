//! The peaks and totals in `Status`, and the times in a statement's span.

use crate::support::*;
use std::io::{self, Write};
use tracing_subscriber::fmt::format::FmtSpan;

#[tokio::test(start_paused = true)]
async fn peaks_and_totals_add_up_waits_that_are_shorter_than_a_tick() {
    let db = pool_of(2);
    tokio::try_join!(db.slow_query(millis(1)), db.slow_query(millis(1))).unwrap();
    sleep(millis(10)).await;
    let before = db.status();
    assert_eq!((before.checkouts, before.connects, before.waits), (2, 2, 2));

    // Two are served at once, two after 7 ms and one after 14. The last gives up after 3.
    let served = futures::future::try_join_all((0..5).map(|_| db.slow_query(millis(7))));
    let (served, impatient) = tokio::join!(served, tokio::time::timeout(millis(3), db.conn()));
    assert!(served.is_ok() && impatient.is_err());
    let after = db.status();
    assert_eq!((after.checkouts, after.connects, after.waits), (7, 2, 6));
    assert_eq!((after.peak_in_use, after.peak_waiting, after.peak_wait_time), (2, 4, millis(14)));
    assert_eq!(after.wait_time - before.wait_time, millis(7 + 7 + 14 + 3));

    let _held = db.conn().await.unwrap();
    db.reset_peaks();
    let reset = db.status();
    assert_eq!((reset.peak_in_use, reset.peak_waiting, reset.peak_wait_time), (1, 0, millis(0)));
    assert_eq!(reset.checkouts, 8);
}

impl Write for Log<u8> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for byte in bytes {
            self.push(*byte);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_span_tells_the_queue_from_the_server() {
    let output = Log::<u8>::default();
    let writer = output.clone();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_span_events(FmtSpan::CLOSE);
    let _guard =
        tracing::subscriber::set_default(subscriber.with_writer(move || writer.clone()).finish());
    let db = builder(1).trace_statements(true).build().unwrap();
    let work = |time| {
        db.run(async move |_| {
            sleep(time).await;
            Ok(())
        })
    };
    let impatient = tokio::time::timeout(millis(250), work(secs(9)));
    let _ = tokio::join!(work(millis(500)), work(secs(2)), impatient);

    let text = String::from_utf8(output.take()).unwrap();
    for (queue, server) in [(0.0, 0.5), (0.5, 2.0), (0.25, 0.0)] {
        let times = format!("scopepool.queue_time={queue:?} scopepool.server_time={server:?}");
        assert!(text.contains(&times), "{times} is not in {text}");
    }
}
