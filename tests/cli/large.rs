//! Publishing and consuming 100,000 lines with the default settings, while a consumer is killed.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::common::{Counts, eventually};
use crate::shell::Shell;

on_servers!(every_line_arrives_though_a_consumer_is_killed);

async fn every_line_arrives_though_a_consumer_is_killed(shell: Shell) {
    let lines: BTreeSet<String> = (0..100_000).map(|number| format!("line {number}")).collect();
    shell.write("in", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    assert_eq!(shell.ok("coordq publish q --lines < in").await.lines().collect::<BTreeSet<_>>().len(), lines.len());

    let files = ["killed", "second", "third"];
    let [victim, survivors @ ..] = files.map(|file| shell.start(&format!("coordq subscribe q --until-empty > {file}")));
    eventually("the victim is well under way", async || shell.read("killed").len() > 50_000).await;
    victim.signal(Signal::KILL);
    assert_eq!(victim.finish().await.code, -1);
    for survivor in survivors {
        assert_eq!(survivor.finish().await.code, 0);
    }

    let [killed, second, third] = files.map(|file| shell.lines(file));
    let survived: BTreeSet<&String> = second.iter().chain(&third).collect();
    assert_eq!(survived.len(), second.len() + third.len(), "only what the victim wrote may come twice");
    let arrived: BTreeSet<&String> = survived.into_iter().chain(&killed).collect();
    assert!(lines.iter().all(|line| arrived.contains(line)));
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 100_000 });
}
