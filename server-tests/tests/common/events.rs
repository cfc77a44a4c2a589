//! What is logged on this thread.

use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use tracing::Dispatch;
use tracing::subscriber::{DefaultGuard, NoSubscriber};
use tracing_subscriber::fmt::format::FmtSpan;

#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<Vec<u8>>>);

impl Events {
    pub fn capture() -> (Self, DefaultGuard) {
        Self::start(FmtSpan::NONE)
    }

    /// Also has a line for each span as it closes.
    #[allow(dead_code, reason = "not every suite looks at spans")]
    pub fn capture_spans() -> (Self, DefaultGuard) {
        Self::start(FmtSpan::CLOSE)
    }

    fn start(spans: FmtSpan) -> (Self, DefaultGuard) {
        // With only one subscriber, tracing lets the first thread that meets an event decide for all.
        static SECOND: OnceLock<Dispatch> = OnceLock::new();
        SECOND.get_or_init(|| Dispatch::new(NoSubscriber::new()));
        let events = Self::default();
        let writer = events.clone();
        let subscriber =
            tracing_subscriber::fmt().with_ansi(false).with_writer(move || writer.clone());
        let subscriber =
            subscriber.with_span_events(spans).with_max_level(tracing::Level::INFO).finish();
        (events, tracing::subscriber::set_default(subscriber))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }
}

impl io::Write for Events {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
