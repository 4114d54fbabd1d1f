//! The outbox and its relay, on each database.
