//! The page of settings has a row for every key that serde accepts.

use rabbit_listener::{BrokerSettings, ContainerSettings};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::page::read;

/// The keys at `path` and below it, which serde lists when it refuses an unknown one.
fn keys<T: DeserializeOwned>(path: &[&str]) -> Vec<String> {
    let unknown = path.iter().rev().fold(json!({ "?": 0 }), |inner, &key| json!({ key: inner }));
    let refusal = serde_json::from_value::<T>(unknown).err().map(|error| error.to_string());
    match refusal.as_deref().and_then(|text| text.split_once("unknown field `?`")) {
        Some((_, expected)) => {
            let names = expected.split('`').skip(1).step_by(2);
            names.flat_map(|name| keys::<T>(&[path, &[name]].concat())).collect()
        }
        None => vec![path.join(".")],
    }
}

#[test]
fn the_settings_page_has_a_row_for_every_key() {
    let mut keys = [keys::<BrokerSettings>(&[]), keys::<ContainerSettings>(&[])].concat();
    for nested in ["tls.ca_file", "retry.delayed", "circuit_breaker.failures"] {
        assert!(keys.iter().any(|key| key == nested), "{nested} is not among {keys:?}");
    }

    let page = read("docs/settings.md");
    let rows: String =
        page.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next()).collect();
    keys.retain(|key| !rows.contains(&format!("`{key}`")));
    assert!(keys.is_empty(), "docs/settings.md lacks {keys:?}");
}
