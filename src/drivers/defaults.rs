//! What a network connection gets unless its settings say otherwise.

#[cfg(any(feature = "postgres", feature = "redis"))]
use socket2::TcpKeepalive;
use std::time::Duration;

/// With the next two, a peer that has vanished is noticed after 75 s.
pub(super) const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
#[cfg(any(feature = "postgres", feature = "redis"))]
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
#[cfg(any(feature = "postgres", feature = "redis"))]
const KEEPALIVE_RETRIES: u32 = 3;
/// It also ends a write that a live server does not read for so long, so it is no shorter.
#[cfg(any(feature = "postgres", feature = "redis"))]
pub(super) const USER_TIMEOUT: Duration = Duration::from_secs(75);

#[cfg(any(feature = "postgres", feature = "redis"))]
pub(super) fn keepalive(
    idle: Option<Duration>,
    interval: Option<Duration>,
    retries: Option<u32>,
) -> TcpKeepalive {
    let keepalive = TcpKeepalive::new().with_time(idle.unwrap_or(KEEPALIVE_IDLE));
    #[cfg(any(
        target_os = "linux",
        target_os = "android",
        target_os = "macos",
        target_os = "freebsd",
        target_os = "netbsd",
        windows
    ))]
    let keepalive = keepalive
        .with_interval(interval.unwrap_or(KEEPALIVE_INTERVAL))
        .with_retries(retries.unwrap_or(KEEPALIVE_RETRIES));
    keepalive
}

/// How the server lists the program's sessions.
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub(super) fn application_name() -> String {
    let program = std::env::current_exe().ok();
    let name = program.as_deref().and_then(|path| path.file_stem()?.to_str());
    // PostgreSQL keeps 63 bytes, and would send a notice about the rest.
    let name = name.unwrap_or_default().chars().filter(char::is_ascii_graphic).take(50);
    format!("scopepool {}", String::from_iter(name)).trim_end().to_owned()
}
