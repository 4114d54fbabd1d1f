//! The manual: a guide, recipes for common tasks, and a page for each topic.
//!
//! | to | read |
//! |---|---|
//! | begin | [the guide](guide), then the [recipes] and [examples] |
//! | receive | [listeners], [the container](container), [concurrency], [partitions], [prefetch] |
//! | deal with failures | [errors], [failures], [parked messages](parked), [idempotency] |
//! | send | [messages], [sending], [the outbox](outbox), [queues and exchanges](topology) |
//! | test | [testing] |
//! | set up and operate | [connecting], [settings], [observability], [delivery limits](delivery_limits), [checking a broker](check) |
//! | look up | [guarantees], [performance], [Spring AMQP](spring), [stored formats](stored_formats), [architecture] |

/// Makes a module of each page. The first definition of a link wins, so those in `links.md` replace
/// the page's own, which are paths in the repository. A page that needs features is always shown,
/// but its examples are tested only with them.
macro_rules! pages {
    ($($name:ident: $path:literal $(needs $($feature:literal)+)?,)*) => {$(
        #[cfg(any(not(doctest), all($($(feature = $feature),+)?)))]
        #[cfg_attr(docsrs, doc(auto_cfg = false))]
        // Left out of tests, so that a failing example is reported at its own page and line.
        #[cfg_attr(not(doctest), doc = include_str!("links.md"), doc = "")]
        #[doc = include_str!(concat!("../../docs/", $path))]
        pub mod $name {}
    )*};
}

pages! {
    architecture: "architecture.md",
    check: "check.md",
    concurrency: "concurrency.md",
    connecting: "connecting.md",
    container: "container.md",
    delivery_limits: "delivery-limits.md",
    errors: "errors.md",
    failures: "failures.md",
    guarantees: "guarantees.md",
    guide: "guide.md",
    idempotency: "idempotency.md" needs "postgres" "redis",
    listeners: "listeners.md",
    messages: "messages.md",
    observability: "observability.md",
    outbox: "outbox.md" needs "postgres",
    parked: "parked.md",
    partitions: "partitions.md",
    performance: "performance.md",
    prefetch: "prefetch.md",
    sending: "sending.md",
    settings: "settings.md",
    spring: "spring.md",
    stored_formats: "stored-formats.md",
    testing: "testing.md" needs "sqlite",
    topology: "topology.md",
}

/// Short solutions to common tasks.
pub mod recipes {
    pages! {
        error_types: "recipes/error-types.md" needs "postgres",
        from_spring: "recipes/from-spring.md",
        integration_tests: "recipes/integration-tests.md",
        kubernetes: "recipes/kubernetes.md",
        ordered_replicas: "recipes/ordered-replicas.md",
        publishing: "recipes/publishing.md" needs "postgres",
        rate_limited_api: "recipes/rate-limited-api.md",
        timeout: "recipes/timeout.md" needs "postgres",
    }
}

/// The programs in the `examples` folder.
#[cfg(not(doctest))]
pub mod examples {
    macro_rules! programs {
        ($($name:ident)*) => {$(
            #[doc = concat!("`examples/", stringify!($name), ".rs`\n\n```rust")]
            #[doc = include_str!(concat!("../../examples/", stringify!($name), ".rs"))]
            #[doc = "```"]
            pub mod $name {}
        )*};
    }
    programs! {
        batches keyed_order orders partitions protobuf quickstart request_reply service topics
        transfers workers
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
