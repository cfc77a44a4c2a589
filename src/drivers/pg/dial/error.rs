//! Why a dial failed, and whether another could do better.

use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

use tokio_postgres::error::SqlState;

use super::tls;
use crate::drivers::pg::error::server_error;

/// In each variant, `server` is a host and port, or a socket's path.
#[derive(Debug)]
pub(crate) enum DialError {
    /// The settings are not valid.
    Invalid(String),
    /// The name did not resolve, or the socket failed.
    Socket { server: String, source: io::Error },
    /// The TLS handshake failed.
    Tls { server: String, source: io::Error },
    /// TLS is required, and the server does not offer it.
    TlsRefused { server: String },
    /// The login failed, or the first query.
    Startup { server: String, source: tokio_postgres::Error },
    /// The session is not what `target_session_attrs` asks for.
    Unsuitable { server: String, found: &'static str },
    /// The host used up its time.
    TimedOut { server: String, limit: Duration },
    /// Each of several tries failed, in this order.
    Several(Vec<DialError>),
}

impl DialError {
    pub(super) fn from_all(failures: Vec<Self>) -> Self {
        match <[Self; 1]>::try_from(failures) {
            Ok([only]) => only,
            Err(failures) => Self::Several(failures),
        }
    }

    /// Whether trying again is useless until somebody changes a setting.
    pub(crate) fn is_permanent(&self) -> bool {
        match self {
            Self::Socket { .. } | Self::Unsuitable { .. } | Self::TimedOut { .. } => false,
            Self::Tls { source, .. } => tls::is_rejection(source),
            Self::TlsRefused { .. } | Self::Invalid(_) => true,
            Self::Startup { source, .. } => is_rejection(source),
            Self::Several(failures) => failures.iter().all(Self::is_permanent),
        }
    }

    /// Whether a server let the login in, and was only of another kind than the one wanted.
    pub(super) fn has_met_server(&self) -> bool {
        match self {
            Self::Several(failures) => failures.iter().any(Self::has_met_server),
            _ => matches!(self, Self::Unsuitable { .. }),
        }
    }

    /// The server's SQLSTATE, if it sent one.
    pub(crate) fn code(&self) -> Option<&SqlState> {
        match self {
            Self::Startup { source, .. } => source.code(),
            Self::Several(failures) => self.most_telling(failures)?.code(),
            _ => None,
        }
    }

    /// One of the failures that decide `is_permanent`, with a code if any has one.
    fn most_telling<'a>(&self, failures: &'a [Self]) -> Option<&'a Self> {
        let permanent = self.is_permanent();
        failures
            .iter()
            .filter(|failure| failure.is_permanent() == permanent)
            .max_by_key(|failure| failure.code().is_some())
    }
}

fn is_rejection(error: &tokio_postgres::Error) -> bool {
    if let Some(error) = server_error(error) {
        return error.rejects_login();
    }
    error.source().is_some_and(|cause| match cause.downcast_ref() {
        // In TLS 1.3, a client certificate is refused after the handshake.
        Some(io_error) => tls::is_rejection(io_error),
        // The client gave up: it has no password, or no method in common.
        None => true,
    })
}

/// PgBouncer refuses `options`, or a setting in it, though the URL may have spelt that otherwise.
fn hint(error: &tokio_postgres::Error) -> &'static str {
    let words = error.as_db_error().map_or("", |it| it.message());
    match words.starts_with("unsupported startup parameter") && words.contains("options") {
        true => {
            " (`schema` and the URL's other settings are sent as `options`. Use `ALTER ROLE .. SET` \
             instead; with `pgbouncer=true`, `schema=public` and `statement_timeout` may stay)"
        }
        false => "",
    }
}

impl fmt::Display for DialError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(cause) => f.write_str(cause),
            Self::Socket { server, source } => write!(f, "{server}: {source}"),
            Self::Tls { server, source } => {
                write!(f, "{server}: TLS failed: {source}{}", tls::hint(source))
            }
            Self::TlsRefused { server } => {
                write!(f, "{server}: the server does not offer TLS, which `sslmode` requires")
            }
            // tokio-postgres's own words are only a category, such as "db error".
            Self::Startup { server, source } => {
                write!(f, "{server}: {}{}", source.source().unwrap_or(source), hint(source))
            }
            Self::Unsuitable { server, found } => {
                write!(f, "{server}: the server is {found}, against `target_session_attrs`")
            }
            Self::TimedOut { server, limit } => write!(f, "{server}: timed out after {limit:?}"),
            Self::Several(failures) => {
                let mut each: Vec<_> = failures.iter().map(Self::to_string).collect();
                each.dedup();
                f.write_str(&each.join("; "))
            }
        }
    }
}

impl Error for DialError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Socket { source, .. } | Self::Tls { source, .. } => Some(source),
            Self::Startup { source, .. } => Some(source),
            Self::Several(failures) => self.most_telling(failures)?.source(),
            _ => None,
        }
    }
}
