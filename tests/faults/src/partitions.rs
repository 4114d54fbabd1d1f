//! The partitions' names and keys, worked out from `docs/stored-formats.md` without the library.

use xxhash_rust::xxh3::xxh3_64;

pub const EXCHANGE: &str = "accounts";
pub const GROUP: &str = "billing";
pub const COUNT: usize = 64;
/// Stands for all of their queues, in the journals and the report.
pub const PARTITIONED: &str = "partitions";

/// The numbers from here on go to the partitions.
pub const FIRST: u64 = 2_000_000_000_000;
/// Two in each partition, so that one goes on while the other waits for a retry.
pub const KEYS: u64 = 2 * COUNT as u64;
/// A key's messages come this many in a row, so that one is waiting while another is in a call.
const BURST: u64 = 2;

pub fn key(number: u64) -> u64 {
    (number - FIRST) / BURST % KEYS
}

/// The partition of a message.
pub fn of(number: u64) -> usize {
    of_key(key(number))
}

pub fn of_key(key: u64) -> usize {
    key as usize % COUNT
}

/// A text that hashes to the key's partition. Shares show only if each partition has steady traffic.
pub fn key_text(key: u64) -> String {
    let fits = |text: &String| xxh3_64(text.as_bytes()) % COUNT as u64 == of_key(key) as u64;
    (0..).map(|salt| format!("customer-{key}-{salt}")).find(fits).expect("a text that fits")
}

pub fn group() -> String {
    format!("{EXCHANGE}.{GROUP}")
}

pub fn queue(partition: usize) -> String {
    format!("{}.{partition}", group())
}

pub fn queues() -> impl Iterator<Item = String> {
    (0..COUNT).map(queue)
}
