//! Sets rustls up from libpq's parameters and the files that they name.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, Error, InconsistentKeys};
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::super::socket::{Stream, Transport};
use super::revoked::Revoked;
use super::verifier::{Roots, Verifier};
use super::{Mode, SYSTEM_ROOTS, TlsParameters};

const ROOTS: &str = "root.crt";
const PEM_START: &str = "-----BEGIN";

#[derive(Clone)]
pub(super) struct Connector(MakeRustlsConnect);

impl Connector {
    pub(super) fn new(mode: Mode, given: &TlsParameters) -> Result<Self, String> {
        // Named, since rustls panics if a build has two providers and no default.
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let revoked = revoked(mode, given)?;
        let verifier = Verifier {
            roots: roots(mode, given, &revoked)?,
            revoked,
            checks_name: mode == Mode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| format!("cannot set up TLS: {error}"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));

        let mut config = match (&given.cert, &given.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert), Some(key)) => {
                let identity = identity(cert, key, &provider)?;
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            _ => return Err("`sslcert` and `sslkey` must be given together".into()),
        };
        // Direct negotiation depends on it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        // PostgreSQL never resumes a session.
        config.resumption = Resumption::disabled();
        Ok(Self(MakeRustlsConnect::new(config)))
    }

    pub(super) async fn encrypt(&self, socket: Stream, name: &str) -> io::Result<Stream> {
        // An IPv6 zone is no part of what a certificate names.
        let name = name.split_once('%').map_or(name, |(address, _)| address);
        let Ok(handshake) = MakeTlsConnect::<Stream>::make_tls_connect(&mut self.0.clone(), name);
        Ok(Stream::new(handshake.connect(socket).await?))
    }
}

impl Transport for <MakeRustlsConnect as MakeTlsConnect<Stream>>::Stream {
    fn binding(&self) -> ChannelBinding {
        self.channel_binding()
    }
}

fn identity(cert: &str, key: &str, provider: &CryptoProvider) -> Result<CertifiedKey, String> {
    let unusable = |error| format!("cannot use `sslcert` with `sslkey`: {error}");
    let key = provider.key_provider.load_private_key(read_key(key)?).map_err(unusable)?;
    let identity = CertifiedKey::new(read_certificates("sslcert", cert.as_ref())?, key);
    match identity.keys_match() {
        Err(error @ Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => Err(unusable(error)),
        // rustls cannot read a certificate of version 1, but the server can.
        _ => Ok(identity),
    }
}

/// What the server's certificate must lead to, if anything.
fn roots(mode: Mode, given: &TlsParameters, revoked: &Revoked) -> Result<Option<Roots>, String> {
    let roots = match given.root_cert.as_deref() {
        // libpq checks here too, and then falls back to plain text, which is no safer.
        _ if mode < Mode::Require => return Ok(None),
        Some(SYSTEM_ROOTS) => system_roots(),
        Some(path) => file_roots(path.as_ref(), revoked),
        #[cfg(feature = "sqlx")]
        None if given.is_of_sqlx => return (mode > Mode::Require).then(public_roots).transpose(),
        None => match default_file(ROOTS, given) {
            Some(path) => file_roots(&path, revoked),
            None if mode == Mode::Require => return Ok(None),
            None if mode == Mode::VerifyFull => system_roots(),
            None => Err("`sslmode=verify-ca` needs `sslrootcert` or ~/.postgresql/root.crt".into()),
        },
    };
    roots.map(Some)
}

/// The list counts wherever a certificate is checked at all.
fn revoked(mode: Mode, given: &TlsParameters) -> Result<Revoked, String> {
    let has_file = given.root_cert.is_some() || default_file(ROOTS, given).is_some();
    let has_roots = mode > Mode::Require || (mode == Mode::Require && has_file);
    let list = default_file("root.crl", given).filter(|_| has_roots);
    list.map_or_else(|| Ok(Revoked::default()), |path| Revoked::read(&path))
}

fn default_file(name: &str, given: &TlsParameters) -> Option<PathBuf> {
    let directory = if cfg!(windows) {
        PathBuf::from(std::env::var_os("APPDATA")?).join("postgresql")
    } else {
        std::env::home_dir()?.join(".postgresql")
    };
    Some(directory.join(name)).filter(|path| given.reads_default_root && path.exists())
}

fn file_roots(path: &Path, revoked: &Revoked) -> Result<Roots, String> {
    let mut certificates = read_certificates("sslrootcert", path)?;
    // A server need not send an authority that the client has.
    certificates.retain(|it| revoked.check(it).is_ok());
    Roots::new(certificates)
        .ok_or_else(|| "`sslrootcert` has no usable certificate that is not revoked".into())
}

fn system_roots() -> Result<Roots, String> {
    let found = rustls_native_certs::load_native_certs();
    Roots::new(found.certs).ok_or_else(|| match found.errors.first() {
        Some(error) => format!("cannot read the system's root certificates: {error}"),
        None => "the system has no root certificates; name a file in `sslrootcert`".into(),
    })
}

/// sqlx's default TLS feature brings its own roots, so its users' images may have none.
#[cfg(feature = "sqlx")]
fn public_roots() -> Result<Roots, String> {
    let bundled = || Roots::new(webpki_root_certs::TLS_SERVER_ROOT_CERTS.to_vec());
    system_roots().or_else(|cause| bundled().ok_or(cause))
}

/// The PEM text that a parameter names or holds, and how an error may refer to it.
fn read_pem(key: &str, value: &Path) -> Result<(Vec<u8>, String), String> {
    if let Some(text) = value.to_str().filter(|text| text.contains(PEM_START)) {
        return Ok((text.into(), format!("`{key}`")));
    }
    let name = format!("`{key}` {}", value.display());
    match std::fs::read(value) {
        Ok(pem) => Ok((pem, name)),
        Err(error) => Err(format!("cannot read {name}: {error}")),
    }
}

// The parser's own errors may quote the text.
fn read_certificates(key: &str, value: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let (pem, name) = read_pem(key, value)?;
    match CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(format!("{name} has no certificate in PEM form")),
    }
}

fn read_key(value: &str) -> Result<PrivateKeyDer<'static>, String> {
    let (pem, name) = read_pem("sslkey", value.as_ref())?;
    PrivateKeyDer::from_pem_slice(&pem)
        .map_err(|_| format!("{name} has no unencrypted private key in PEM form"))
}
