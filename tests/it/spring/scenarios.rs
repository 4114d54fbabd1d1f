//! Keeps the table of scenarios in `interop/README.md` true.

use std::process::Command;

#[test]
fn each_of_the_forty_scenarios_names_tests_that_exist() {
    let listing = Command::new(std::env::current_exe().unwrap()).arg("--list").output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    let tests: Vec<_> = listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();

    let page = include_str!("../../../interop/README.md");
    let (_, table) = page.split_once("| scenario |").unwrap();
    let rows: Vec<_> = table.lines().filter(|line| line.starts_with("| ")).collect();
    assert_eq!(rows.len(), 40);
    for row in rows {
        let cell = row.trim_end_matches('|').rsplit('|').next().unwrap();
        for name in cell.split("<br>").map(|name| name.trim_matches([' ', '`'])) {
            assert!(tests.contains(&name), "no test is named {name:?}, as in {row}");
        }
    }
}
