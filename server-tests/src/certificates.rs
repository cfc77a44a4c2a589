//! A private certificate authority, and the one certificate that it signs.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// All in PEM.
pub(crate) struct Certificates {
    pub(crate) authority: String,
    pub(crate) server: String,
    pub(crate) server_key: String,
}

pub(crate) fn for_names(names: &[&str]) -> Result<Certificates, rcgen::Error> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    (authority.distinguished_name).push(DnType::CommonName, "scopepool test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let mut server = CertificateParams::new(Vec::from_iter(names.iter().map(ToString::to_string)))?;
    (server.distinguished_name).push(DnType::CommonName, "scopepool test server");
    let server_key = KeyPair::generate()?;
    Ok(Certificates {
        authority: authority.pem(),
        server: server.signed_by(&server_key, &authority)?.pem(),
        server_key: server_key.serialize_pem(),
    })
}
