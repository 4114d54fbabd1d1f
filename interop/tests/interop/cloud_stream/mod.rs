//! Partitions against a running Spring Cloud Stream producer.

mod producer;
mod routing;
mod sharing;
