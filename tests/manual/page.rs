//! Reads as much of Markdown as the manual uses.

use std::{fs, path::Path};

pub(crate) const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub(crate) fn read(path: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

#[derive(Default)]
pub(crate) struct Page {
    /// From the root of the repository.
    pub(crate) path: String,
    pub(crate) anchors: Vec<String>,
    /// The lines of its Rust examples.
    pub(crate) rust: Vec<String>,
    /// The `target` of each `[text](target)`.
    pub(crate) inline: Vec<String>,
    /// The `label` of each `[text][label]`.
    pub(crate) labels: Vec<String>,
    /// Each `[label]: target`.
    pub(crate) definitions: Vec<(String, String)>,
}

impl Page {
    /// The pages that rustdoc shows.
    pub(crate) fn manual() -> Vec<Self> {
        let mut pages = Vec::new();
        for folder in ["docs", "docs/recipes"] {
            for entry in fs::read_dir(Path::new(ROOT).join(folder)).unwrap() {
                let name = entry.unwrap().file_name().into_string().unwrap();
                if name.ends_with(".md") {
                    pages.push(Self::open(&format!("{folder}/{name}")));
                }
            }
        }
        pages
    }

    pub(crate) fn all() -> Vec<Self> {
        let others = [
            "README.md",
            "CHANGELOG.md",
            "CONTRIBUTING.md",
            "bench/README.md",
            "interop/README.md",
        ];
        Self::manual().into_iter().chain(others.map(Self::open)).collect()
    }

    pub(crate) fn open(path: &str) -> Self {
        let mut page = Self { path: path.to_owned(), ..Self::default() };
        let (text, mut prose, mut block) = (read(path), String::new(), None);
        for line in text.lines() {
            if let Some(language) = line.trim_start().strip_prefix("```") {
                block = block.xor(Some(language));
            } else if let Some(language) = block {
                if language.is_empty() || language.starts_with("rust") {
                    page.rust.push(line.to_owned());
                }
            } else if let Some((label, target)) = definition(line) {
                page.definitions.push((label.to_owned(), target.to_owned()));
            } else {
                page.anchors.extend(line.strip_prefix('#').map(anchor));
                prose.extend([line, "\n"]);
            }
        }
        let prose: String = prose.split('`').step_by(2).collect();
        let between = |open, close| {
            let inside = |rest: &str| rest.split(close).next().unwrap().to_owned();
            prose.split(open).skip(1).map(inside).collect()
        };
        Self { inline: between("](", ')'), labels: between("][", ']'), ..page }
    }
}

fn definition(line: &str) -> Option<(&str, &str)> {
    line.strip_prefix('[')?.split_once("]: ").filter(|(label, _)| !label.contains(']'))
}

fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&c| c.is_alphanumeric() || c == '-' || c == '_').collect()
}
