//! What the compiler says about a user's code. Only this crate's own words are checked, since
//! the rest changes with each release. `rustc` runs directly against the library that cargo has
//! built, so no dependency is built again.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let this_test = std::env::current_exe().unwrap();
    let is_ours = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("librabbit_listener-") && name.ends_with(".rlib")
    };
    let files = this_test.parent().unwrap().read_dir().unwrap();
    let mut builds: Vec<_> = files.map(|file| file.unwrap().path()).filter(is_ours).collect();
    builds.sort_by_key(|path| path.metadata().unwrap().modified().unwrap());
    // A newer build may come from another toolchain, or have other features.
    let postgres = if cfg!(feature = "postgres") { "use outbox::sqlx::Postgres;" } else { "" };
    let correct = format!("{postgres} builder.handler(async |_: String| ())");
    let usable = |build: &PathBuf| compile(build, &correct).is_ok();
    builds.into_iter().rfind(usable).expect("rustc compiles a correct handler")
});

fn compile(library: &Path, code: &str) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("user.rs");
    let program = format!(
        "use rabbit_listener::*;\npub fn user(builder: ContainerBuilder) {{ let _ = {{\n{code}\n}}; }}"
    );
    std::fs::write(&source, program).unwrap();
    let output = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--out-dir"])
        .args([folder.path(), &source])
        .arg(format!("--extern=rabbit_listener={}", library.display()))
        .arg(format!("-Ldependency={}", library.parent().unwrap().display()))
        .output()
        .unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[track_caller]
fn assert_advises(code: &str, advice: &str) {
    let errors = compile(&LIBRARY, code).expect_err("it compiled");
    assert!(errors.contains(advice), "no {advice:?} in:\n{errors}");
}

#[test]
fn an_argument_that_is_no_extractor_is_told_which_ones_there_are() {
    assert_advises(
        "struct Order; async fn ship(_: Order) {} builder.handler(ship)",
        "each argument must be an owned extractor: `Json<T>`",
    );
}

#[test]
fn another_crates_json_is_named_as_the_likely_cause() {
    for call in [
        "handler(async |_: axum::Json<u8>| ())",
        "batch_handler(async |_: Vec<axum::Json<u8>>| ())",
    ] {
        let code = format!("mod axum {{ pub struct Json<T>(pub T); }} builder.{call}");
        assert_advises(&code, "axum's have the same names");
    }
}

#[test]
fn a_route_without_a_typed_message_is_told_to_name_itself() {
    assert_advises(
        "builder.handler(Router::by_type().on(async |_: String| ()))",
        "its last argument must be a `TypedMessage`",
    );
}

#[test]
fn a_plain_function_is_pointed_to_blocking() {
    assert_advises("fn ship(_: String) {} builder.handler(ship)", "in `blocking(...)`");
}

#[test]
fn a_wrong_return_type_is_told_the_right_ones() {
    assert_advises(
        "async fn ship() -> u32 { 1 } builder.handler(ship)",
        "must return `()`, `Json<T>`",
    );
}

#[test]
fn missing_state_is_a_compile_error_that_says_how_to_give_it() {
    assert_advises("async fn ship(_: State<u32>) {} builder.handler(ship)", "call `.state(...)`");
}

#[test]
fn a_function_given_as_a_listener_is_pointed_to_handler() {
    assert_advises("async fn ship() {} builder.listener(ship)", "call `.handler(...)`");
}

#[test]
fn a_batch_handler_without_a_vec_is_shown_its_signature() {
    assert_advises(
        "async fn store(_: String, _: Headers) {} builder.batch_handler(store)",
        "a batch handler is an `async fn(Vec<T>)`",
    );
}

#[test]
fn a_builder_without_a_listener_cannot_start() {
    assert_advises("builder.start()", "HasListener");
}

#[test]
fn an_ack_handle_cannot_be_settled_twice() {
    assert_advises("|handle: AckHandle| { handle.ack(); handle.ack() }", "AckHandle::ack");
}

/// The compiler remembers what it has proved, so one call in a crate would make the next shallower.
#[test]
fn every_public_call_can_be_spawned_from_twelve_async_functions_deep() {
    const LAYERS: usize = 12;
    let calls = [
        ("()", r#"Broker::connect("")"#),
        ("Broker", r#"it.declare(Queue::quorum("q"))"#),
        ("Broker", r#"it.unbind(Binding::queue("q", "x"))"#),
        ("Broker", r#"it.queue_info("q")"#),
        ("Broker", r#"it.purge_queue("q")"#),
        ("Broker", r#"it.delete_queue("q")"#),
        ("Broker", r#"it.delete_exchange("x")"#),
        ("Broker", r#"it.parked("q").replay()"#),
        ("Broker", r#"it.parked("q").purge()"#),
        ("Broker", r#"async { let _held = it.parked("q").list(); async {}.await }"#),
        ("Broker", "it.close()"),
        ("Broker", "ListenerContainer::builder(it).handler(async || ()).start()"),
        ("Broker", "ContainerGroup::start([ListenerContainer::builder(it).handler(async || ())])"),
        ("Publisher", "it.send(None, Message::default())"),
        ("Publisher", "it.send_all(None, [Message::default()])"),
        ("Publisher", "it.request(None, Message::default())"),
        ("ListenerContainer", "it.start()"),
        ("ListenerContainer", "it.stop()"),
        ("ListenerContainer", "it.pause()"),
        ("ListenerContainer", "it.resume()"),
        ("ListenerContainer", r#"it.add_queue("q")"#),
        ("ListenerContainer", r#"it.remove_queue("q")"#),
        ("ListenerContainer", "it.run_until(shutdown_signal())"),
        ("ContainerGroup", "it.stop()"),
        ("ContainerGroup", "it.run_until(shutdown_signal())"),
        ("Next", "it.run(None.unwrap())"),
        #[cfg(feature = "postgres")]
        ("idempotency::Inbox<idempotency::sqlx::Postgres>", "it.set_up()"),
        #[cfg(feature = "postgres")]
        ("idempotency::Inbox<idempotency::sqlx::Postgres>", "it.prune()"),
        #[cfg(feature = "postgres")]
        ("(outbox::Outbox<outbox::sqlx::Postgres>, Broker)", "it.0.relay(&it.1).start()"),
        ("Delivery", "it.cancelled()"),
        ("testing::TestContainer", "it.deliver(Message::default())"),
    ];
    let failure = |(owner, call): (&str, &str)| {
        let mut code = format!("async fn f0(it: &{owner}) {{ let _ = {call}.await; }}\n");
        for below in 0..LAYERS {
            code += &format!("async fn f{}(it: &{owner}) {{ f{below}(it).await }}\n", below + 1);
        }
        code += "fn spawn(_: impl Future + Send) {}\n";
        code += &format!("|it: {owner}| spawn(async move {{ f{LAYERS}(&it).await }})");
        let errors = compile(&LIBRARY, &code).err()?;
        Some(format!("{call}: {:?}", errors.lines().find(|line| line.starts_with("error"))))
    };
    let failures: Vec<_> = calls.into_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}
