//! Each link leads to the same place in the repository and in rustdoc.

use std::{collections::BTreeSet, path::Path};

use crate::page::{Page, ROOT};

const FOR_RUSTDOC: &str = "src/manual/links.md";

/// The file, from the root, and the anchor that `target` names on `page`.
fn resolve<'a>(page: &Page, target: &'a str) -> (String, Option<&'a str>) {
    let (file, anchor) = target.split_once('#').map_or((target, None), |(a, b)| (a, Some(b)));
    let mut path: Vec<_> = page.path.split('/').collect();
    if !file.is_empty() {
        path.pop();
        for part in file.split('/') {
            if part == ".." {
                path.pop();
            } else {
                path.push(part);
            }
        }
    }
    (path.join("/"), anchor)
}

fn in_rustdoc((file, anchor): (String, Option<&str>)) -> String {
    let module = file.trim_start_matches("docs/").split('.').next().unwrap();
    let anchor = anchor.map(|anchor| format!("#{anchor}")).unwrap_or_default();
    format!("crate::manual::{}{anchor}", module.replace('/', "::").replace('-', "_"))
}

fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn every_relative_link_has_its_file_and_its_heading() {
    let mut faults = Vec::new();
    for page in Page::all() {
        let targets = page.inline.iter().chain(page.definitions.iter().map(|(_, target)| target));
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = resolve(&page, target);
            let has = |anchor| Page::open(&file).anchors.iter().any(|it| it == anchor);
            if !(Path::new(ROOT).join(&file).exists() && anchor.is_none_or(has)) {
                faults.push(format!("{}: {target} leads nowhere", page.path));
            }
        }
        let used: BTreeSet<_> = page.labels.iter().collect();
        let defined: BTreeSet<_> = page.definitions.iter().map(|(label, _)| label).collect();
        let path = &page.path;
        faults.extend(used.difference(&defined).map(|it| format!("{path}: [{it}] is undefined")));
        faults.extend(defined.difference(&used).map(|it| format!("{path}: [{it}] is unused")));
    }
    assert_none(&faults);
}

#[test]
fn rustdoc_has_the_same_target_for_every_link() {
    let (mut faults, mut needed) = (Vec::new(), BTreeSet::new());
    for page in Page::manual() {
        for target in page.inline.iter().filter(|it| !it.starts_with('#') && !it.contains("://")) {
            let cure = format!("write [text][label], and `[label]: {target}` at the page's end");
            faults.push(format!("{}: rustdoc cannot follow ({target}); {cure}", page.path));
        }
        for (label, target) in page.definitions.iter().filter(|(_, it)| !it.contains("://")) {
            needed.insert(format!("[{label}]: {}", in_rustdoc(resolve(&page, target))));
        }
    }
    let line = |(label, target)| format!("[{label}]: {target}");
    let given: BTreeSet<_> = Page::open(FOR_RUSTDOC).definitions.into_iter().map(line).collect();
    faults.extend(needed.difference(&given).map(|it| format!("add to {FOR_RUSTDOC}: {it}")));
    faults.extend(given.difference(&needed).map(|it| format!("remove from {FOR_RUSTDOC}: {it}")));

    let labels: BTreeSet<_> = needed.iter().map(|line| line.split(' ').next()).collect();
    assert_none(&faults);
    assert_eq!(labels.len(), needed.len(), "a label in {FOR_RUSTDOC} has two targets");
}
