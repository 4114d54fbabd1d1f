use std::{path::PathBuf, sync::Arc};

use harness::{Certificates, Identity, SecureRabbit};
use rabbit_listener::{
    BrokerSettings, Destination, ErrorKind, Message, Queue,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::{self, CryptoProvider},
        pki_types::{CertificateDer, pem::PemObject},
    },
};
use tempfile::TempDir;

use super::assert_refused;
use crate::{
    support::{builder, connect},
    telemetry::process::{given_url, rerun},
};

/// With both features on, this is the one that the library would not choose.
#[allow(deprecated, reason = "rustls discourages ring, and an application may still choose it")]
fn provider() -> CryptoProvider {
    #[cfg(feature = "ring")]
    return crypto::ring::default_provider();
    #[cfg(not(feature = "ring"))]
    return crypto::aws_lc_rs::default_provider();
}

struct Scene {
    rabbit: SecureRabbit,
    folder: TempDir,
}

impl Scene {
    async fn new() -> Self {
        Self { rabbit: SecureRabbit::shared().await, folder: TempDir::new().unwrap() }
    }

    fn file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path
    }

    fn ca_file(&self) -> PathBuf {
        self.file("ca.pem", &self.rabbit.certificates().ca)
    }

    fn trusting(&self, url: &str) -> BrokerSettings {
        let mut settings = BrokerSettings::from(url);
        settings.tls.ca_file = Some(self.ca_file());
        settings
    }

    fn identified(&self, identity: &Identity) -> BrokerSettings {
        let mut settings = self.trusting(&self.rabbit.tls_url());
        settings.tls.cert_file = Some(self.file("client.pem", &identity.certificate));
        settings.tls.key_file = Some(self.file("client.key", &identity.key));
        settings.tls.external_auth = true;
        settings
    }
}

/// Gives the URL in a process whose system roots are the broker's CA.
async fn with_system_roots() -> Option<String> {
    let url = given_url();
    if url.is_none() {
        let scene = Scene::new().await;
        rerun(&scene.rabbit.tls_url(), |child| child.env("SSL_CERT_FILE", scene.ca_file())).await;
    }
    url
}

/// The message is larger than a TLS record, and than the socket's buffers.
async fn assert_works(settings: impl Into<BrokerSettings>) {
    let (broker, body) = (connect(settings).await, vec![7; 2 << 20]);
    let echo = builder(&broker).queue(Queue::classic("q")).handler(|body: Vec<u8>| async { body });
    let _echo = echo.start().await.unwrap();
    let request = Message::bytes(body.clone());
    let reply = broker.publisher().request(Destination::queue("q"), request).await.unwrap();
    assert!(reply.body() == body);
    broker.close().await;
}

#[tokio::test]
async fn amqps_works_unaided_with_the_systems_roots_and_installs_no_provider() {
    let Some(url) = with_system_roots().await else { return };
    assert_works(url).await;
    assert!(CryptoProvider::get_default().is_none());
}

#[tokio::test]
async fn the_provider_that_the_application_installed_is_the_one_used() {
    let Some(url) = with_system_roots().await else { return };
    connect(&url).await;
    CryptoProvider { cipher_suites: Vec::new(), ..provider() }.install_default().unwrap();
    assert_refused(url, ErrorKind::Tls, "no usable cipher suites").await;
}

#[tokio::test]
async fn a_private_ca_is_read_from_pem() {
    let scene = Scene::new().await;
    assert_works(scene.trusting(&scene.rabbit.tls_url())).await;
}

#[tokio::test]
async fn a_whole_rustls_configuration_can_be_built_from_the_reexport() {
    let rabbit = SecureRabbit::shared().await;
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(rabbit.certificates().ca.as_bytes()).unwrap())
        .unwrap();
    let config = ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut settings = BrokerSettings::from(rabbit.tls_url());
    settings.tls.config = Some(Arc::new(config));
    assert_works(settings).await;
}

#[tokio::test]
async fn a_client_certificate_logs_in_by_sasl_external_from_two_files_or_one() {
    let scene = Scene::new().await;
    let client = &scene.rabbit.certificates().client;
    let _two = connect(scene.identified(client)).await;

    let mut settings = scene.trusting(&(scene.rabbit.tls_url() + "?auth_mechanism=external"));
    let both = format!("{}{}", client.key, client.certificate);
    settings.tls.cert_file = Some(scene.file("both.pem", &both));
    let _one = connect(settings).await;

    let connections = scene.rabbit.list_connections().await;
    let users: Vec<_> = connections.iter().map(|one| &one.user).collect();
    assert_eq!(users, [Certificates::CLIENT_NAME; 2]);
}

#[tokio::test]
async fn files_are_read_again_for_each_connection() {
    let scene = Scene::new().await;
    let broker = connect(scene.trusting(&scene.rabbit.tls_url())).await;
    scene.file("ca.pem", &scene.rabbit.unrelated_certificates().ca);
    let started = builder(&broker).queue(Queue::classic("q")).handler(|| async {}).start().await;
    assert_eq!(started.unwrap_err().kind(), ErrorKind::Tls);
}

#[tokio::test]
async fn an_untrusted_or_wrongly_named_server_is_refused_promptly_with_the_reason() {
    let scene = Scene::new().await;
    let wrong_name = scene.trusting(&scene.rabbit.wrong_name_url());
    assert_refused(wrong_name, ErrorKind::Tls, "not valid for name").await;

    let untrusted = scene.trusting(&scene.rabbit.tls_url());
    scene.file("ca.pem", &scene.rabbit.unrelated_certificates().ca);
    assert_refused(untrusted, ErrorKind::Tls, "UnknownIssuer").await;
}

#[tokio::test]
async fn an_untrusted_client_certificate_is_refused_promptly_with_the_reason() {
    let scene = Scene::new().await;
    let stranger = scene.identified(&scene.rabbit.unrelated_certificates().client);
    assert_refused(stranger, ErrorKind::Tls, "UnknownCA").await;
}

#[tokio::test]
async fn the_wrong_scheme_for_a_port_gets_an_error_that_mentions_tls() {
    let scene = Scene::new().await;
    let plain_port = scene.trusting(&scene.rabbit.url().replace("amqp:", "amqps:"));
    assert_refused(plain_port, ErrorKind::Tls, "does this port use TLS").await;

    let tls_port = scene.rabbit.tls_url().replace("amqps:", "amqp:");
    let error = rabbit_listener::Broker::connect(tls_port).await.unwrap_err();
    assert!(error.to_string().contains("amqps://"), "{error:?}");
}

#[tokio::test]
async fn files_and_settings_that_cannot_work_are_named() {
    let scene = Scene::new().await;
    let client = &scene.rabbit.certificates().client;
    let mut settings = scene.identified(client);
    scene.file("client.key", &scene.rabbit.unrelated_certificates().client.key);
    assert_refused(settings.clone(), ErrorKind::Tls, "KeyMismatch").await;
    scene.file("client.key", "not PEM");
    assert_refused(settings.clone(), ErrorKind::Tls, "client.key holds no").await;
    settings.tls.ca_file = Some(scene.folder.path().join("typo.pem"));
    assert_refused(settings, ErrorKind::Tls, "typo.pem").await;

    let unencrypted = scene.trusting(&scene.rabbit.url());
    assert_refused(unencrypted, ErrorKind::InvalidSettings, "amqps://").await;
}
