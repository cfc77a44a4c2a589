//! Checks as much of a server's certificate as `sslmode` asks for.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use std::iter;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::revoked::Revoked;
use super::version_one::VersionOne;

/// The certificates that are trusted.
#[derive(Debug)]
pub(super) struct Roots {
    store: RootCertStore,
    certificates: Vec<CertificateDer<'static>>,
}

impl Roots {
    /// `None` if not one of them is usable.
    pub(super) fn new(certificates: Vec<CertificateDer<'static>>) -> Option<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates.iter().cloned());
        (!store.is_empty()).then_some(Self { store, certificates })
    }
}

#[derive(Debug)]
pub(super) struct Verifier {
    /// Without roots, any certificate will do.
    pub(super) roots: Option<Roots>,
    pub(super) revoked: Revoked,
    pub(super) checks_name: bool,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        iter::once(certificate).chain(intermediates).try_for_each(|it| self.revoked.check(it))?;
        let old = VersionOne::of(certificate);
        match &self.roots {
            None => {}
            // A self-signed certificate that is its own root. OpenSSL marks it as
            // a CA, and rustls builds no chain that starts with one.
            Some(roots) if roots.certificates.contains(certificate) => {
                check_dates(certificate, now)?
            }
            Some(roots) if let Some(old) = &old => {
                check_dates(certificate, now)?;
                old.check_issuer(&roots.certificates, self.algorithms.all)?;
            }
            Some(roots) => verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(certificate)?,
                &roots.store,
                intermediates,
                now,
                self.algorithms.all,
            )?,
        }
        if self.checks_name && old.is_some() {
            return Err(VersionOne::refusal("has no subjectAltName for `verify-full` to check"));
        }
        if self.checks_name {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match VersionOne::of(certificate) {
            Some(old) => old.check_handshake(message, signature, &self.algorithms),
            None => {
                crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
            }
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match VersionOne::of(certificate) {
            Some(old) => {
                let key = old.public_key()?;
                crypto::verify_tls13_signature_with_raw_key(
                    message,
                    &key,
                    signature,
                    &self.algorithms,
                )
            }
            None => {
                crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
            }
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn decode(certificate: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}

fn check_dates(certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), CertificateError> {
    let validity = decode(certificate)?.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}
