//! A broker with TLS, client certificates and OAuth 2.

use std::{
    ops::Deref,
    sync::LazyLock,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ring::hmac;
use serde_json::json;

use crate::{Certificates, NodeConfig, Rabbit, rabbit::Tenure, script::Shared};

static TRUSTED: LazyLock<Certificates> = LazyLock::new(|| Certificates::generate("trusted CA"));
static UNRELATED: LazyLock<Certificates> = LazyLock::new(|| Certificates::generate("unrelated CA"));

const TOKEN_KEY: &[u8] = b"signs tokens for a throwaway test broker";

/// A fresh virtual host on a shared broker that also speaks TLS and accepts OAuth 2 tokens.
///
/// It dereferences to a [`Rabbit`] on the plain port. Over TLS a client certificate is optional,
/// but one that is presented must be trusted.
#[derive(Debug)]
pub struct SecureRabbit(Rabbit);

impl SecureRabbit {
    /// Starts the broker at first use.
    pub async fn shared() -> Self {
        static BROKER: Shared = Shared::new();
        let script = BROKER.get(|| config().launch(1)).await;
        let rabbit = Rabbit::create(&script, Tenure::Shared).await;

        // One step inside the broker, because tests that add the same user over HTTP would race.
        let user = Certificates::CLIENT_NAME;
        rabbit
            .eval(&format!(
                r#"User = <<"{user}">>, All = <<".*">>,
                catch rabbit_auth_backend_internal:add_user(User, crypto:strong_rand_bytes(16), User),
                ok = rabbit_auth_backend_internal:set_permissions(User, VHost, All, All, All, User)"#
            ))
            .await;
        Self(rabbit)
    }

    /// The port of the TLS listener, on `127.0.0.1`.
    pub fn tls_port(&self) -> u16 {
        let port = self.node().script.announced("AMQPS_PORT");
        port.and_then(|port| port.parse().ok()).expect("an announced TLS port")
    }

    /// `amqps://guest:guest@localhost:<port>/<vhost>`.
    pub fn tls_url(&self) -> String {
        format!("amqps://guest:guest@localhost:{}/{}", self.tls_port(), self.vhost())
    }

    /// The same listener under a name that its certificate does not cover.
    pub fn wrong_name_url(&self) -> String {
        self.tls_url().replace("localhost", "127.0.0.1")
    }

    /// The broker's authority, and a client identity that may log in with SASL EXTERNAL.
    pub fn certificates(&self) -> &'static Certificates {
        &TRUSTED
    }

    /// An authority that the broker neither trusts nor is signed by.
    pub fn unrelated_certificates(&self) -> &'static Certificates {
        &UNRELATED
    }

    /// A token with every permission on this virtual host, to give as the password of any user
    /// name. Its lifetime is rounded up to a whole second.
    pub fn token(&self, lifetime: Duration) -> String {
        let expiry =
            (SystemTime::now() + lifetime).duration_since(UNIX_EPOCH).expect("a sane clock");
        let scope = ["configure", "write", "read"]
            .map(|right| format!("rabbitmq.{right}:{}/*", self.vhost()));
        let header = json!({ "alg": "HS256", "typ": "JWT", "kid": "test" });
        let claims = json!({
            "sub": "token-holder",
            "aud": ["rabbitmq"],
            "exp": expiry.as_secs() + 1,
            "scope": scope,
        });
        let signed =
            [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, TOKEN_KEY), signed.as_bytes());
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }
}

impl Deref for SecureRabbit {
    type Target = Rabbit;

    fn deref(&self) -> &Rabbit {
        &self.0
    }
}

fn config() -> NodeConfig {
    // rabbitmq.conf has no way to state a symmetric signing key.
    let oauth = format!(
        r#"[{{rabbitmq_auth_backend_oauth2, [
            {{resource_server_id, <<"rabbitmq">>}},
            {{key_config, [{{signing_keys, #{{<<"test">> => {{map,
                #{{<<"kty">> => <<"oct">>, <<"alg">> => <<"HS256">>, <<"k">> => <<"{}">>}}
            }}}}}}]}}
        ]}}]."#,
        URL_SAFE_NO_PAD.encode(TOKEN_KEY)
    );
    NodeConfig::new()
        .file("ca.pem", &TRUSTED.ca)
        .file("server.pem", &TRUSTED.server.certificate)
        .file("server.key", &TRUSTED.server.key)
        .set("ssl_options.cacertfile", "@EXTRA@/ca.pem")
        .set("ssl_options.certfile", "@EXTRA@/server.pem")
        .set("ssl_options.keyfile", "@EXTRA@/server.key")
        .set("ssl_options.verify", "verify_peer")
        .set("ssl_options.fail_if_no_peer_cert", false)
        .plugin("rabbitmq_auth_mechanism_ssl")
        .set("auth_mechanisms.1", "PLAIN")
        .set("auth_mechanisms.2", "EXTERNAL")
        .set("ssl_cert_login_from", "common_name")
        .plugin("rabbitmq_auth_backend_oauth2")
        .set("auth_backends.1", "internal")
        .set("auth_backends.2", "rabbit_auth_backend_oauth2")
        .file("advanced.config", &oauth)
}
