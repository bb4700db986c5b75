//! Runs the commands that the README and docs/cli.md show, in their order.

use crate::shell::Shell;

on_servers!(the_commands_of_the_readme_work, the_commands_of_the_manual_work);

/// A script that creates the files and the variable that the pages take for granted.
const SETUP: &str = r#"
printf 'ops@example.com\nnobody\n' > addresses.txt
printf '\377\330' > photo.jpg
printf '#!/bin/sh\ngrep -q @ || { echo no such user >&2; exit 65; }\n' > send-email; chmod +x send-email
OTHER_URL=$COORDQ_URL-other
"#;

async fn run_blocks(shell: &Shell, page: &str) -> String {
    let blocks = page.split("```sh\n").skip(1).filter_map(|block| block.split("```").next());
    // The lines that install coordq or start a store are skipped, because both are done already.
    let is_to_run = |line: &&str| !["cargo ", "scripts/"].iter().any(|program| line.contains(program));
    let lines: Vec<&str> = blocks.flat_map(str::lines).filter(is_to_run).collect();
    shell.write(
        "page",
        format!("{SETUP}{}", lines.join("\n").replace("/shop/", &format!("/{}/", crate::common::fresh_root()))),
    );
    shell.ok("bash -e -x -o pipefail page").await
}

async fn the_commands_of_the_readme_work(shell: Shell) {
    assert_eq!(run_blocks(&shell, include_str!("../../README.md")).await.matches("got ").count(), 100);
}

async fn the_commands_of_the_manual_work(shell: Shell) {
    let shown = run_blocks(&shell, include_str!("../../docs/cli.md")).await;
    assert!(shown.contains("no such user"), "{shown}");
    assert!(shown.contains("the stored tree is sound"), "{shown}");
}
