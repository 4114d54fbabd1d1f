//! Gives a test a process of its own, for what is global: a subscriber, a recorder, a crypto
//! provider or the environment.

use std::{env, process::Command, thread};

use harness::{Child, Rabbit};

const URL: &str = "RABBIT_LISTENER_TEST_URL";

/// In a process that [`rerun`] started, the URL that it was given.
pub(crate) fn given_url() -> Option<String> {
    env::var(URL).ok()
}

/// Runs the calling test again in a new process, and fails if it fails there.
pub(crate) async fn rerun(url: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) {
    let test = thread::current().name().expect("a thread named after its test").to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    let mut child = Child::spawn(adjust(command.args(["--exact", &test]).env(URL, url)));
    let output = child.remaining_lines().await.join("\n");
    assert!(child.wait().await.success() && output.contains(" 1 passed"), "{output}");
}

/// Gives the URL of a fresh virtual host in the test's own process, and `None` in the first one,
/// once the test has passed in the other.
pub(crate) async fn own_process() -> Option<String> {
    let url = given_url();
    if url.is_none() {
        let rabbit = Rabbit::shared().await;
        rerun(&rabbit.url(), |command| command).await;
    }
    url
}
