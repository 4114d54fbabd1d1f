//! The manual works both in the repository and in rustdoc, and names every setting.

mod links;
mod page;
mod settings;

use page::{Page, read};

#[test]
fn every_page_is_in_rustdoc_and_in_the_readme() {
    let (module, readme) = (read("src/manual/mod.rs"), read("README.md"));
    for Page { path, .. } in Page::manual() {
        let name = path.strip_prefix("docs/").unwrap();
        assert!(module.contains(&format!("{name:?}")), "src/manual/mod.rs lacks {name}");
        assert!(readme.contains(&format!("]({path})")), "README.md has no link to {path}");
    }
}

#[test]
fn no_example_has_a_line_that_rustdoc_would_hide() {
    for page in Page::all() {
        let hidden = page.rust.iter().find(|line| line.split_whitespace().next() == Some("#"));
        assert_eq!(hidden, None, "in {}", page.path);
    }
}
