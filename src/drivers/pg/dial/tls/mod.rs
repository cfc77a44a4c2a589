//! What `sslmode` asks for, and the request that starts TLS.

#[cfg(feature = "rustls")]
mod connector;
#[cfg(feature = "rustls")]
mod revoked;
#[cfg(feature = "rustls")]
mod verifier;
#[cfg(feature = "rustls")]
mod version_one;

use std::sync::{Arc, Once};
use std::{fmt, io};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::config::{Config, SslMode, SslNegotiation};

#[cfg(feature = "rustls")]
use self::connector::Connector;
use super::DialError;
use super::socket::Stream;

/// The protocol's SSLRequest: its length, then the numbers 1234 and 5679.
const TLS_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xD2, 0x16, 0x2F];

/// The `sslrootcert` that stands for the operating system's roots.
const SYSTEM_ROOTS: &str = "system";

/// libpq's `sslmode`, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Mode {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        match text.to_ascii_lowercase().as_str() {
            "disable" => Ok(Self::Disable),
            "allow" => Ok(Self::Allow),
            "prefer" => Ok(Self::Prefer),
            "require" => Ok(Self::Require),
            "verify-ca" => Ok(Self::VerifyCa),
            "verify-full" => Ok(Self::VerifyFull),
            _ => Err("`sslmode` must be disable, allow, prefer, require, verify-ca or verify-full"),
        }
    }
}

/// `sslmode`, `sslrootcert`, `sslcert` and `sslkey`, as they were given. The last three are the
/// names of files, or PEM text.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct TlsParameters {
    pub(super) mode: Option<Mode>,
    pub(super) root_cert: Option<String>,
    pub(super) cert: Option<String>,
    pub(super) key: Option<String>,
    /// They came from a connection string, for which libpq also looks in the home directory.
    pub(super) reads_default_root: bool,
    /// They are meant as sqlx means them. It trusts the public roots unless it is given others, and
    /// never gives up TLS that a server has offered.
    pub(super) is_of_sqlx: bool,
}

impl TlsParameters {
    pub(super) fn of(config: &Config) -> Self {
        let mode = match config.get_ssl_mode() {
            SslMode::Disable => Mode::Disable,
            SslMode::Prefer => Mode::Prefer,
            _ => Mode::Require,
        };
        Self { mode: Some(mode), ..Self::default() }
    }

    fn effective_mode(&self) -> Result<Mode, &'static str> {
        if self.root_cert.as_deref() != Some(SYSTEM_ROOTS) {
            return Ok(self.mode.unwrap_or(Mode::Prefer));
        }
        // Anyone can get a certificate from a public CA, so only the name proves anything.
        match self.mode {
            None | Some(Mode::VerifyFull) => Ok(Mode::VerifyFull),
            Some(_) => Err("`sslrootcert=system` needs `sslmode=verify-full`"),
        }
    }
}

/// What one try does about TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encryption {
    Off,
    IfOffered,
    Required,
}

#[derive(Clone)]
pub(super) struct Tls {
    mode: Mode,
    direct: bool,
    may_give_up: bool,
    warning: Arc<Once>,
    #[cfg(feature = "rustls")]
    connector: Option<Connector>,
}

impl Tls {
    pub(super) fn new(given: &TlsParameters, negotiation: SslNegotiation) -> Result<Self, String> {
        let mode = given.effective_mode()?;
        let direct = negotiation == SslNegotiation::Direct;
        if direct && mode < Mode::Require {
            return Err("`sslnegotiation=direct` needs `sslmode=require` or stronger".into());
        }
        Self::with_mode(mode, direct, given)
    }

    #[cfg(feature = "sqlx")]
    pub(super) fn off() -> Self {
        Self {
            mode: Mode::Disable,
            direct: false,
            may_give_up: false,
            warning: Arc::new(Once::new()),
            connector: None,
        }
    }

    /// The first try, and the one to make if that is turned down.
    pub(super) fn plan(&self) -> (Encryption, Option<Encryption>) {
        match self.mode {
            Mode::Disable => (Encryption::Off, None),
            Mode::Allow => (Encryption::Off, Some(Encryption::Required)),
            Mode::Prefer => (Encryption::IfOffered, self.may_give_up.then_some(Encryption::Off)),
            Mode::Require | Mode::VerifyCa | Mode::VerifyFull => (Encryption::Required, None),
        }
    }

    /// Says, once for all of a driver's connections, that `prefer` has given TLS up.
    pub(super) fn warn_of_plain_text(&self, failure: &DialError) {
        self.warning.call_once_force(|_| {
            tracing::warn!(target: "scopepool", "connected without encryption, as `sslmode=prefer` allows: {failure}");
        });
    }

    /// Asks whether the server will speak TLS.
    pub(super) async fn ask(&self, socket: &mut Stream) -> io::Result<bool> {
        if self.direct {
            return Ok(true);
        }
        socket.write_all(&TLS_REQUEST).await?;
        socket.flush().await?;
        // One byte only: what follows it must go through TLS to be believed.
        match socket.read_u8().await? {
            b'S' => Ok(true),
            b'N' => Ok(false),
            b'E' => Err(io::Error::other("the server could not start a session")),
            _ => Err(io::Error::other("the answer is not PostgreSQL's")),
        }
    }
}

#[cfg(feature = "rustls")]
impl Tls {
    fn with_mode(mode: Mode, direct: bool, given: &TlsParameters) -> Result<Self, String> {
        let connector = (mode != Mode::Disable).then(|| Connector::new(mode, given));
        Ok(Self {
            mode,
            direct,
            may_give_up: !given.is_of_sqlx,
            warning: Arc::new(Once::new()),
            connector: connector.transpose()?,
        })
    }

    pub(super) async fn encrypt(&self, socket: Stream, name: &str) -> io::Result<Stream> {
        let connector = self.connector.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        connector.encrypt(socket, name).await
    }
}

#[cfg(not(feature = "rustls"))]
impl Tls {
    fn with_mode(mode: Mode, direct: bool, given: &TlsParameters) -> Result<Self, String> {
        let names_files = given.root_cert.is_some() || given.cert.is_some() || given.key.is_some();
        if mode >= Mode::Require || (mode != Mode::Disable && names_files) {
            return Err("TLS is asked for, which needs scopepool's `rustls` feature".into());
        }
        Ok(Self {
            mode: Mode::Disable,
            direct,
            may_give_up: !given.is_of_sqlx,
            warning: Arc::new(Once::new()),
        })
    }

    pub(super) async fn encrypt(&self, _: Stream, _: &str) -> io::Result<Stream> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Whether one side refused the other's certificate or terms, as opposed to losing the socket.
#[cfg(feature = "rustls")]
pub(super) fn is_rejection(error: &io::Error) -> bool {
    use rustls::{AlertDescription, Error};

    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::AlertReceived(alert)) => *alert != AlertDescription::InternalError,
        Some(
            Error::InvalidCertificate(_)
            | Error::NoCertificatesPresented
            | Error::PeerIncompatible(_),
        ) => true,
        // A host name that no certificate could bear.
        _ => error.kind() == io::ErrorKind::InvalidInput,
    }
}

#[cfg(not(feature = "rustls"))]
pub(super) fn is_rejection(_: &io::Error) -> bool {
    false
}

/// What an error's own words leave out.
pub(super) fn hint(error: &io::Error) -> &'static str {
    // The alert is all that a server sends when it has nothing in common with the client.
    if error.to_string().contains("HandshakeFailure") {
        ". The server's key or curve may be one that ring lacks, such as P-521 or Ed448"
    } else {
        ""
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.mode.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Target;
    use super::*;

    #[test]
    fn the_systems_roots_imply_verify_full() {
        let given = TlsParameters { root_cert: Some("system".into()), ..Default::default() };
        assert_eq!(given.effective_mode(), Ok(Mode::VerifyFull));
        assert_eq!(TlsParameters::default().effective_mode(), Ok(Mode::Prefer));
    }

    #[test]
    fn settings_that_cannot_be_kept_are_refused() {
        let cases = [
            ("sslrootcert=system sslmode=require", "verify-full"),
            ("sslnegotiation=direct", "`sslmode=require`"),
            #[cfg(feature = "rustls")]
            ("sslmode=require sslrootcert=missing.pem", "missing.pem"),
            #[cfg(feature = "rustls")]
            ("sslmode=verify-ca sslrootcert=Cargo.toml", "no certificate"),
            #[cfg(feature = "rustls")]
            ("sslcert=client.pem", "`sslkey`"),
            #[cfg(not(feature = "rustls"))]
            ("sslmode=verify-full", "`rustls` feature"),
            #[cfg(not(feature = "rustls"))]
            ("sslrootcert=ca.pem", "`rustls` feature"),
        ];
        for (text, cause) in cases {
            let error = Target::parse(text).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn disable_reads_no_files() {
        let target = Target::parse("sslmode=disable sslrootcert=missing.pem").unwrap();
        assert_eq!(target.tls.plan(), (Encryption::Off, None));
    }
}
