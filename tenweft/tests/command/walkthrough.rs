//! The listings in `docs/walkthrough.md` are what the command prints.

use std::fs;

use crate::sandbox::{Sandbox, printed};

#[test]
fn each_listing_is_an_excerpt_of_its_commands_output() {
    let page = include_str!("../../../docs/walkthrough.md");
    let blocks: Vec<(&str, &str)> =
        page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect();
    let sandbox = Sandbox::new("");
    fs::write(sandbox.path("layer.te"), blocks[0].1).unwrap();

    assert_eq!(blocks.len(), 11);
    for pair in blocks[1..].chunks(2) {
        let [("sh", command), (_, listing)] = pair else { panic!("expected a command and its listing: {pair:?}") };
        let arguments = command.trim().strip_prefix("tenweft ").unwrap();
        let output = printed(sandbox.command(arguments).env("RAYON_NUM_THREADS", "1"));
        let mut remaining = output.lines();
        for line in listing.lines().filter(|line| line.trim() != "...") {
            assert!(remaining.any(|printed_line| printed_line == line), "`{arguments}` does not print `{line}`");
        }
    }
}
