//! The way to the management API, and the exit codes.

use std::sync::Arc;

use harness::{Certificates, Rabbit, json, refused_url};
use rabbit_listener::rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

use super::{command, declare, output};
use crate::support::Seen;

async fn check(rabbit: &Rabbit, management: &str, arguments: &[&str]) -> (i32, String) {
    let mut command = command(rabbit, arguments);
    command.env("MANAGEMENT_URL", management);
    let (code, report, error) = output(command).await;
    (code, report + &error)
}

/// Serves the management API over TLS under `/mq`, and notes each request's first line.
async fn front(rabbit: &Rabbit, certificates: &Certificates, requests: Seen<String>) -> String {
    let server = &certificates.server;
    let chain = vec![CertificateDer::from_pem_slice(server.certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(server.key.as_bytes()).unwrap();
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(chain, key).unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://localhost:{}/mq", listener.local_addr().unwrap().port());
    let broker = rabbit.node().management_url().replace("http://", "");
    let relay = move |client| {
        let (acceptor, broker, requests) = (acceptor.clone(), broker.clone(), requests.clone());
        async move {
            let (from_client, mut to_client) = tokio::io::split(acceptor.accept(client).await?);
            let (mut from_broker, mut to_broker) = TcpStream::connect(broker).await?.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_broker, &mut to_client).await });
            let mut lines = BufReader::new(from_client).lines();
            while let Some(line) = lines.next_line().await? {
                if line.ends_with(" HTTP/1.1") {
                    requests.push(line.clone());
                }
                to_broker.write_all((line.replacen(" /mq/", " /", 1) + "\r\n").as_bytes()).await?;
            }
            std::io::Result::Ok(())
        }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client));
        }
    });
    url
}

#[tokio::test]
async fn https_under_a_prefix_trusts_the_ca_file_and_only_reads() {
    let rabbit = Rabbit::shared().await;
    let (certificates, requests) = (Certificates::generate("front"), Seen::new());
    let url = front(&rabbit, &certificates, requests.clone()).await;
    let ca = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&ca, &certificates.ca).unwrap();

    let (code, text) = check(&rabbit, &url, &[]).await;
    assert!(code == 3 && text.contains("certificate"), "{text}");
    for ending in ["", "/", "/api", "/api/"] {
        let arguments = ["--ca-file", ca.path().to_str().unwrap()];
        let (code, text) = check(&rabbit, &format!("{url}{ending}"), &arguments).await;
        assert_eq!(code, 0, "{text}");
    }
    assert!(requests.at_least(1).await.iter().all(|line| line.starts_with("GET /mq/api/")));
}

#[tokio::test]
async fn a_node_that_is_down_or_silent_is_passed_over() {
    let rabbit = Rabbit::shared().await;
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let down = refused_url().replace("amqp://guest:guest", "http://guest:s3cret");
    let dead = format!("{down},http://{}", silent.local_addr().unwrap());

    let (code, text) = check(&rabbit, &dead, &["--timeout", "300ms"]).await;
    assert!(code == 3 && text.contains("refused") && text.contains("within 300ms"), "{text}");
    assert!(!text.contains("s3cret"), "{text}");

    let (code, text) =
        check(&rabbit, &format!("{down},{}", rabbit.node().management_url()), &[]).await;
    assert_eq!(code, 0, "{text}");
}

#[tokio::test]
async fn a_wrong_address_says_what_is_wrong_and_shows_no_password() {
    let rabbit = Rabbit::shared().await;
    let url = rabbit.node().management_url();
    let wrong = url.replace("://", "://guest:s3cret@");
    let elsewhere = format!("--url={}-x", rabbit.url());
    for (management, arguments, expected, why) in [
        ("", &[][..], 2, "MANAGEMENT_URL"),
        (&wrong, &[], 3, "refuses the user"),
        (&wrong, &["--help"], 0, "--management-url"),
        (url, &[&*wrong], 3, "no queue"),
        (url, &["orders", &wrong], 2, "unexpected argument"),
        (&format!("{url}/other"), &[], 3, "/other/api/overview"),
        (url, &[&elsewhere], 3, "no virtual host"),
        (url, &["--allow", "anything"], 2, "delivery-limit"),
    ] {
        let (code, text) = check(&rabbit, management, arguments).await;
        assert!(
            code == expected && text.contains(why) && !text.contains("s3cret"),
            "{code} {text}"
        );
    }
}

#[tokio::test]
async fn a_closed_pipe_does_not_hide_a_risk() {
    let rabbit = Rabbit::shared().await;
    declare(&rabbit, "orders", json!({ "x-max-length": 1 })).await;
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut check = command(&rabbit, &[]);
    check.stdout(writer);

    assert_eq!(output(check).await, (1, String::new(), String::new()));
}
