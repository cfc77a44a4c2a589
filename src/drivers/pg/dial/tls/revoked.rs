//! The certificates that libpq's `root.crl` lists as revoked.
//!
//! The file is trusted as the roots are, and can only turn a certificate down. So neither its
//! signature nor its age is checked.

use rustls::CertificateError;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};
use std::path::Path;
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::Decode;

#[derive(Debug, Default)]
pub(super) struct Revoked(Vec<CertificateList>);

impl Revoked {
    pub(super) fn read(path: &Path) -> Result<Self, String> {
        let decode = |der: Result<CertificateRevocationListDer<'_>, _>| {
            CertificateList::from_der(&der.ok()?).ok()
        };
        let lists = CertificateRevocationListDer::pem_file_iter(path).ok();
        let lists = lists.and_then(|lists| lists.map(decode).collect::<Option<Vec<_>>>());
        lists.filter(|lists| !lists.is_empty()).map(Self).ok_or_else(|| {
            format!(
                "cannot read {} as revocation lists of version 2 in PEM form. Renew it, or remove it",
                path.display()
            )
        })
    }

    pub(super) fn check(&self, certificate: &CertificateDer<'_>) -> Result<(), CertificateError> {
        if self.0.is_empty() {
            return Ok(());
        }
        let own = Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
        let own = own.tbs_certificate;
        let lists = self.0.iter().map(|it| &it.tbs_cert_list).filter(|it| it.issuer == own.issuer);
        let mut listed = lists.flat_map(|list| list.revoked_certificates.iter().flatten());
        match listed.any(|it| it.serial_number == own.serial_number) {
            true => Err(CertificateError::Revoked),
            false => Ok(()),
        }
    }
}
