//! The examples that each command's help ends with.

const EXAMPLES: &[(&str, &[&str])] = &[
    (
        "coordq",
        &[
            "export COORDQ_URL=zk://localhost:2181",
            "coordq publish emails hello",
            "coordq work emails --until-empty -- cat",
            "coordq stats",
            "coordq doctor",
        ],
    ),
    (
        "publish",
        &[
            "coordq publish emails hello",
            "coordq publish emails --lines < addresses.txt",
            "coordq publish emails hello --title welcome:42 --delay 1h30m",
            "coordq publish ledger credit --key account:7",
            "coordq publish sums --lines --kind part --then total --then-kind sum < parts.txt",
        ],
    ),
    ("poll", &["coordq poll images --wait 30s > photo.jpg", "coordq poll emails -- ./send-email"]),
    (
        "subscribe",
        &["coordq subscribe events >> events.log", "coordq subscribe events --auto-ack --json | jq .payload"],
    ),
    (
        "work",
        &[
            "coordq work emails --concurrency 8 --timeout 5m -- ./send-email",
            "coordq work words --result --until-empty -- wc -c",
        ],
    ),
    ("stats", &["coordq stats", "coordq stats emails --watch"]),
    ("workers", &["coordq workers", "coordq workers emails --json"]),
    (
        "web",
        &["coordq web --demo", "coordq web --read-only", "coordq web --listen 0.0.0.0:8420 --token-file token.txt"],
    ),
    ("ls", &["coordq ls emails --state dead", "coordq ls --has-errors --newer-than 2h"]),
    ("get", &["coordq get emails r4-0-7k2m9x4qv1c80001", "coordq get emails --title welcome:42 --json"]),
    ("await", &["coordq await sums r4-0-7k2m9x4qv1c80001 --timeout 1m"]),
    ("retry", &["coordq retry emails r4-0-7k2m9x4qv1c80001", "coordq retry emails --dead --error timeout --dry-run"]),
    (
        "delete",
        &["coordq delete emails --title welcome:42", "coordq delete emails --state dead --older-than 7d --dry-run"],
    ),
    ("hold", &["coordq hold emails --title welcome:42"]),
    ("unhold", &["coordq unhold emails --title welcome:42"]),
    ("cancel", &["coordq cancel emails --title welcome:42 --reason unsubscribed"]),
    ("complete", &["coordq complete emails r4-0-7k2m9x4qv1c80001"]),
    ("fail", &["coordq fail emails r4-0-7k2m9x4qv1c80001 --error bounced"]),
    ("merge", &[r#"coordq merge emails --title welcome:42 --fields '{"approved":true}'"#]),
    ("clear", &["coordq clear emails", "coordq clear emails --state dead --force"]),
    ("destroy", &["coordq destroy emails"]),
    (
        "config",
        &[
            "coordq config emails",
            "coordq config emails max_attempts=5 max_bytes=64MiB keep_completed=1h",
            "coordq config emails max_running=4 rate=10/s",
        ],
    ),
    ("pause", &["coordq pause emails"]),
    ("resume", &["coordq resume emails"]),
    ("results", &["coordq results sums r4-0-7k2m9x4qv1c80001"]),
    (
        "cron",
        &[
            "coordq cron add reports nightly @daily sales --zone Europe/Paris",
            "coordq cron ls",
            "coordq cron rm reports nightly",
        ],
    ),
    ("topic", &["coordq topic bind signups emails billing", "coordq topic publish signups user:42", "coordq topic ls"]),
    (
        "transact",
        &[
            r#"coordq transact '{"check":{"/app/day":"1"},"set":{"/app/day":"2"},"publish":[{"queue":"days","payload":"2"}]}'"#,
        ],
    ),
    ("read", &["coordq read /app/day"]),
    ("digests", &["coordq digests emails", "coordq digests emails --reap"]),
    ("doctor", &["coordq doctor", "coordq doctor --repair"]),
    (
        "export",
        &["coordq export emails emails.jsonl", "coordq export emails | coordq --url etcd://localhost import emails"],
    ),
    (
        "import",
        &[
            "coordq import emails emails.jsonl",
            "zcat emails.jsonl.gz | coordq import emails",
            "coordq import emails --from kazoo /queues/emails --follow",
        ],
    ),
    ("bench", &["coordq bench --messages 100000 --bytes 256 --consumers 1"]),
    (
        "completions",
        &["source <(coordq completions bash)", "coordq completions fish > ~/.config/fish/completions/coordq.fish"],
    ),
];

pub fn add_to(cli: clap::Command) -> clap::Command {
    fn add(command: clap::Command) -> clap::Command {
        let Some((_, examples)) = EXAMPLES.iter().find(|(name, _)| *name == command.get_name()) else { return command };
        let before = command.get_after_help().map(|text| format!("{text}\n\n")).unwrap_or_default();
        command.after_help(format!("{before}Examples:\n  {}", examples.join("\n  ")))
    }
    add(cli).mut_subcommands(add)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let cli = add_to(crate::Cli::command());
        cli.clone().debug_assert();
        for command in cli.get_subcommands().filter(|command| !command.is_hide_set()) {
            assert!(
                command.get_after_help().is_some_and(|help| help.to_string().contains("Examples:")),
                "{}",
                command.get_name()
            );
        }
        let parts =
            EXAMPLES.iter().flat_map(|(_, examples)| *examples).flat_map(|line| line.split(['|', '<', '>', '(', ')']));
        for line in parts.map(str::trim).filter(|part| part.starts_with("coordq ")) {
            let words = line.split(' ').map(|word| word.trim_matches('\''));
            cli.clone().try_get_matches_from(words).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }
}
