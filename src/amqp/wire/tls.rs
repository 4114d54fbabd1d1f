//! Builds a rustls configuration from PEM.

use std::sync::Arc;

pub(crate) use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::{Error, ErrorKind, error::ensure};

/// PEM text, and how to speak of it in an error.
pub(crate) struct Pem {
    pub(crate) origin: String,
    pub(crate) text: Vec<u8>,
}

impl Pem {
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(self.content()).collect();
        all.ok().filter(|all| !all.is_empty()).ok_or_else(|| self.lacks("certificate"))
    }

    fn key(&self) -> Result<PrivateKeyDer<'static>, Error> {
        // The parser's own error can quote a line of the key.
        PrivateKeyDer::from_pem_slice(self.content())
            .map_err(|_| self.lacks("unencrypted private key"))
    }

    fn content(&self) -> &[u8] {
        self.text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.text)
    }

    fn lacks(&self, what: &str) -> Error {
        Error::new(ErrorKind::Tls, format_args!("{} holds no {what} in PEM", self.origin))
    }
}

/// Trusts `ca`, or without it the system's roots, which it reads from disk.
pub(crate) fn client_config(
    ca: Option<Pem>,
    identity: Option<(Pem, Pem)>,
) -> Result<ClientConfig, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &ca {
        Some(ca) => ca.certificates()?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let origin = ca.as_ref().map_or("the system's certificate store", |ca| &ca.origin);
    ensure!(!roots.is_empty(), Tls, "{origin} holds no usable root certificate");

    let builder = config_builder()?.with_root_certificates(roots);
    let Some((chain, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    builder.with_client_auth_cert(chain.certificates()?, key.key()?).map_err(|error| {
        Error::caused(ErrorKind::Tls, "the client certificate cannot be used", error)
    })
}

pub(crate) fn config_builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, Error> {
    ClientConfig::builder_with_provider(provider()?)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::caused(ErrorKind::Tls, "the crypto provider cannot be used", error))
}

/// The application's choice wins, and we never install one of our own.
fn provider() -> Result<Arc<CryptoProvider>, Error> {
    #[allow(
        deprecated,
        reason = "rustls prefers aws-lc-rs, and so do we, but the choice is the application's"
    )]
    let built_in: &[fn() -> CryptoProvider] = &[
        #[cfg(feature = "aws-lc-rs")]
        tokio_rustls::rustls::crypto::aws_lc_rs::default_provider,
        #[cfg(feature = "ring")]
        tokio_rustls::rustls::crypto::ring::default_provider,
    ];
    let chosen = CryptoProvider::get_default().cloned();
    chosen.or_else(|| built_in.first().map(|build| Arc::new(build()))).ok_or_else(|| {
        let advice =
            "install a rustls crypto provider, or enable the `ring` or `aws-lc-rs` feature";
        Error::new(ErrorKind::Tls, format_args!("amqps:// needs cryptography: {advice}"))
    })
}
