//! The customers, who repeat a request until it is answered.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::http::StatusCode;
use futures::future::join_all;
use harness::eventually_within;
use tokio::{sync::watch, task::spawn_blocking};

use crate::plan::{Replica, Request};

const AT_ONCE: usize = 16;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const GIVE_UP: Duration = Duration::from_secs(180);

pub struct Clients {
    http: ureq::Agent,
    /// The replicas that take requests.
    urls: Mutex<HashMap<Replica, String>>,
    next: AtomicUsize,
    allowed: watch::Sender<usize>,
    begun: watch::Sender<usize>,
    repeats: AtomicUsize,
}

impl Clients {
    pub fn new() -> Self {
        let http = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections(2 * AT_ONCE)
            .max_idle_connections_per_host(AT_ONCE)
            .timeout_global(Some(ANSWER_TIMEOUT));
        Self {
            http: http.build().new_agent(),
            urls: Mutex::default(),
            next: AtomicUsize::new(0),
            allowed: watch::Sender::new(0),
            begun: watch::Sender::new(0),
            repeats: AtomicUsize::new(0),
        }
    }

    pub fn add(&self, replica: Replica, url: String) {
        self.urls.lock().unwrap().insert(replica, url);
    }

    /// Comes before a kill, after which the port may be anybody's.
    pub fn remove(&self, replica: Replica) {
        self.urls.lock().unwrap().remove(&replica);
    }

    /// Lets the first `requests` begin.
    pub fn allow(&self, requests: usize) {
        self.allowed.send_modify(|allowed| *allowed = requests.max(*allowed));
    }

    pub async fn until_begun(&self, requests: usize) {
        let _ = self.begun.subscribe().wait_for(|begun| *begun >= requests).await;
    }

    /// How often a request got no answer, or was told to come again.
    pub fn repeats(&self) -> usize {
        self.repeats.load(Relaxed)
    }

    /// Ends when every request is answered.
    pub async fn send(&self, requests: &[Request]) {
        let client = async |_| {
            loop {
                let index = self.next.fetch_add(1, Relaxed);
                let Some(request) = requests.get(index) else { return };
                let _ = self.allowed.subscribe().wait_for(|allowed| index < *allowed).await;
                self.begun.send_modify(|begun| *begun += 1);
                let what = format!("an answer to request {}", request.id);
                eventually_within(GIVE_UP, &what, || self.is_answered(request)).await;
            }
        };
        join_all((0..AT_ONCE).map(client)).await;
    }

    async fn is_answered(&self, request: &Request) -> bool {
        let Some(url) = fastrand::choice(self.urls.lock().unwrap().values()).cloned() else {
            return false;
        };
        let post = self.http.post(url).content_type("application/json");
        let body = serde_json::to_string(request).expect("a request is JSON");
        let answer = spawn_blocking(move || post.send(body).map(|answer| answer.status())).await;
        match answer.expect("posting does not panic") {
            Ok(StatusCode::CREATED) if !request.roll_back => true,
            Ok(StatusCode::CONFLICT) if request.roll_back => true,
            Ok(StatusCode::SERVICE_UNAVAILABLE) | Err(_) => {
                self.repeats.fetch_add(1, Relaxed);
                false
            }
            Ok(other) => panic!("request {} was answered with {other}", request.id),
        }
    }
}
