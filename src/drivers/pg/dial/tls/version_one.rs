//! X.509 certificates of version 1, which libpq takes and rustls cannot read.
//!
//! `openssl x509 -req`, as PostgreSQL's manual has it, made them until OpenSSL 3.2.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use rustls::{CertificateError, DigitallySignedStruct, Error, OtherError};
use std::sync::Arc;
use x509_cert::der::{Decode, Encode, EncodeValue};
use x509_cert::ext::pkix::{BasicConstraints, NameConstraints};
use x509_cert::spki::{AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned};
use x509_cert::{Certificate, Version};

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

pub(super) struct VersionOne(Certificate);

impl VersionOne {
    pub(super) fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let certificate = Certificate::from_der(certificate).ok()?;
        (certificate.tbs_certificate.version == Version::V1).then_some(Self(certificate))
    }

    pub(super) fn refusal(why: &str) -> Error {
        let words = format!("the server's certificate is of X.509 version 1, and {why}");
        let cause = std::io::Error::other(words);
        CertificateError::Other(OtherError(Arc::new(cause))).into()
    }

    pub(super) fn public_key(&self) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
        let key = self.0.tbs_certificate.subject_public_key_info.to_der();
        Ok(key.map_err(|_| CertificateError::BadEncoding)?.into())
    }

    /// Only a trusted certificate's own signature counts. Longer chains are left to rustls.
    pub(super) fn check_issuer(
        &self,
        trusted: &[CertificateDer<'_>],
        algorithms: &[Algorithm],
    ) -> Result<(), Error> {
        let Certificate { tbs_certificate: signed, signature_algorithm, signature } = &self.0;
        let message = signed.to_der().map_err(|_| CertificateError::BadEncoding)?;
        let is_signer = |root: Certificate| {
            let (root, used) = (root.tbs_certificate, contents(signature_algorithm));
            let is_authority = root.version == Version::V1
                || matches!(root.get(), Ok(Some((_, BasicConstraints { ca: true, .. }))));
            let algorithms = algorithms.iter().filter(|it| *it.signature_alg_id() == *used);
            root.subject == signed.issuer
                && is_authority
                && matches!(root.get::<NameConstraints>(), Ok(None))
                && is_valid(
                    &root.subject_public_key_info,
                    algorithms,
                    &message,
                    signature.raw_bytes(),
                )
        };
        if trusted.iter().filter_map(|root| Certificate::from_der(root).ok()).any(is_signer) {
            return Ok(());
        }
        Err(Self::refusal("no certificate in `sslrootcert` has signed it directly"))
    }

    /// For TLS 1.2, where rustls has no call that takes a bare key.
    pub(super) fn check_handshake(
        &self,
        message: &[u8],
        signed: &DigitallySignedStruct,
        supported: &WebPkiSupportedAlgorithms,
    ) -> Result<HandshakeSignatureValid, Error> {
        let schemes = supported.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let key = &self.0.tbs_certificate.subject_public_key_info;
        if is_valid(key, schemes.flat_map(|(_, all)| *all), message, signed.signature()) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        Err(CertificateError::BadSignature.into())
    }
}

fn is_valid<'a>(
    key: &SubjectPublicKeyInfoOwned,
    algorithms: impl Iterator<Item = &'a Algorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let (kind, key) = (contents(&key.algorithm), key.subject_public_key.raw_bytes());
    let mut fitting = algorithms.filter(|algorithm| *algorithm.public_key_alg_id() == *kind);
    fitting.any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
}

/// An identifier as rustls writes it, without the outer tag and length. Empty, it matches none.
fn contents(identifier: &AlgorithmIdentifierOwned) -> Vec<u8> {
    let mut bytes = Vec::new();
    identifier.encode_value(&mut bytes).map(|()| bytes).unwrap_or_default()
}
