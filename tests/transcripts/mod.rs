//! Runs the transcripts in this folder against the state machines that they are named for.
//!
//! A transcript is a list of cases. Each case begins with `== its name`, and gets a fresh state machine. Each further line
//! is `command => what must come of it`. A line that begins with `#` is a comment.

use std::fmt::Debug;

use crate::base::{Error, ErrorKind};

/// A verb, and then words such as `stale` or `bucket=3`.
pub struct Command<'a> {
    pub verb: &'a str,
    pub words: Vec<&'a str>,
}

impl<'a> Command<'a> {
    pub fn has(&self, word: &str) -> bool {
        self.words.contains(&word)
    }

    pub fn value(&self, name: &str) -> Option<&'a str> {
        self.words.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// 0 if the command does not give the number.
    pub fn number(&self, name: &str) -> u64 {
        self.value(name).map_or(0, |value| value.parse().unwrap())
    }

    /// An error of the kind that one of the words names.
    pub fn error(&self) -> Error {
        let kinds = [ErrorKind::Unavailable, ErrorKind::StoreFull, ErrorKind::Unreadable, ErrorKind::PermissionDenied];
        let kind = kinds.into_iter().find(|kind| self.has(&format!("{kind:?}"))).expect("the command names no error");
        Error::new(kind, "as the transcript says")
    }
}

/// The name of an enum's variant, without its fields.
pub fn variant(value: &impl Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}

/// Fails with every line of `NAME.txt` for which `run` gives something else than the line says.
pub fn check<S>(name: &str, start: impl Fn() -> S, run: impl Fn(&mut S, &Command<'_>) -> String) {
    let path = format!("tests/transcripts/{name}.txt");
    let text = std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let (mut machine, mut differences) = (None, Vec::new());
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
        if line.starts_with("== ") {
            machine = Some(start());
            continue;
        }
        let (command, expected) = line.split_once("=>").unwrap_or_else(|| panic!("{path}:{number} has no =>"));
        let mut words = command.split_whitespace();
        let command = Command { verb: words.next().unwrap(), words: words.collect() };
        let actual = run(machine.as_mut().expect("a transcript begins with == and a name"), &command);
        if actual != expected.trim() {
            differences.push(format!("{path}:{number}: {line}\n    but it gave: {actual}"));
        }
    }
    assert!(machine.is_some(), "{path} has no case");
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
}
