//! Reads the certificate files that a config names.

use std::path::Path;

use nodeproof_system::Error;
use rustls::pki_types::CertificateDer;

/// Returns every certificate in a PEM file, and ignores anything else in the file.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    certificates_in(path, &read_pem(path)?)
}

pub fn certificates_in(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all =
        nodeproof_protocol::pem::certificates(pem).map_err(|problem| Error::file(path, problem))?;
    match all.iter().position(|der| x509_parser::parse_x509_certificate(der).is_err()) {
        None => Ok(all.into_iter().map(CertificateDer::from).collect()),
        Some(index) => Err(Error::file(
            path,
            format!(
                "certificate {} is damaged. If this is a .p7b file, convert it with `openssl pkcs7 -print_certs`",
                index + 1
            ),
        )),
    }
}

/// Reads a PEM file, decoding it if it has a byte order mark, because PowerShell saves text as
/// UTF-16.
pub fn read_pem(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = std::fs::read(path).map_err(|cause| Error::file(path, cause))?;
    Ok(match encoding_rs::Encoding::for_bom(&bytes) {
        Some((encoding, _)) => encoding.decode(&bytes).0.into_owned().into(),
        None => bytes,
    })
}
