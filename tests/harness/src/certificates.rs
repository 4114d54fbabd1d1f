//! Throwaway certificate authorities.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};

/// A certificate and its PKCS #8 private key, both in PEM.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The certificate.
    pub certificate: String,
    /// The private key.
    pub key: String,
}

/// An authority and what it has signed.
#[derive(Clone, Debug)]
pub struct Certificates {
    /// The authority's certificate, in PEM.
    pub ca: String,
    /// Valid for `localhost` only, so `127.0.0.1` is a wrong name.
    pub server: Identity,
    /// Its common name is [`CLIENT_NAME`](Self::CLIENT_NAME).
    pub client: Identity,
}

impl Certificates {
    /// The user whom SASL EXTERNAL finds in the client certificate.
    pub const CLIENT_NAME: &str = "certified-client";

    /// A new authority called `name`, unrelated to any other.
    pub fn generate(name: &str) -> Self {
        Self::try_generate(name).expect("generate certificates")
    }

    fn try_generate(name: &str) -> Result<Self, rcgen::Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;

        let issue = |subject: &str, purpose| {
            let mut params = CertificateParams::new([subject.to_owned()])?;
            params.distinguished_name.push(DnType::CommonName, subject);
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            params.extended_key_usages = vec![purpose];
            let key = KeyPair::generate()?;
            let certificate = params.signed_by(&key, &authority)?.pem();
            Ok::<_, rcgen::Error>(Identity { certificate, key: key.serialize_pem() })
        };
        Ok(Self {
            ca: authority.pem(),
            server: issue("localhost", ExtendedKeyUsagePurpose::ServerAuth)?,
            client: issue(Self::CLIENT_NAME, ExtendedKeyUsagePurpose::ClientAuth)?,
        })
    }
}
