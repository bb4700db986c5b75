//! The list of commands in `coordq --help`, grouped by task. clap itself can only list all commands under one heading.

const CONVENTIONS: &str = "\
Run `coordq COMMAND --help` for a command's flags and examples.
Exit codes: 0 done, 1 failed, 2 wrong usage, 3 nothing to do, 4 outcome unknown.
Write durations as 90s or 1h30m, sizes as 64MiB, and times as RFC 3339.
A time with no zone is local. A cron schedule with no zone is in UTC.";

/// A command's name, and what it does in one line.
type Summary = (&'static str, &'static str);

const GROUPS: &[(&str, &[Summary])] = &[
    (
        "Send messages",
        &[
            ("publish", "Publish a message, or one for each line of stdin"),
            ("cron", "Publish a message on a schedule"),
            ("topic", "Publish to several queues at once"),
            ("transact", "Publish and write your own keys in one transaction"),
        ],
    ),
    (
        "Receive messages",
        &[
            ("work", "Run a command for each message"),
            ("poll", "Take one message, and print it or run a command on it"),
            ("subscribe", "Print each message as it arrives"),
        ],
    ),
    (
        "Look at messages",
        &[
            ("ls", "List messages, with filters"),
            ("get", "Show one message with its errors and payload"),
            ("await", "Wait until a message has ended, and print its result"),
            ("results", "Print the results of a message's parents"),
            ("digests", "List the records by which duplicates are recognised"),
            ("read", "Print the value of one of your own keys"),
        ],
    ),
    (
        "Change messages",
        &[
            ("retry", "Make dead, retrying or scheduled messages ready now"),
            ("hold", "Keep messages from running until you unhold them"),
            ("unhold", "Let held messages run"),
            ("cancel", "Make messages dead, and stop them if they are running"),
            ("complete", "Complete messages without running them"),
            ("fail", "Record a failed attempt without running the message"),
            ("merge", "Add JSON fields to messages"),
            ("delete", "Delete messages by id, title or filter"),
        ],
    ),
    (
        "Manage queues",
        &[
            ("config", "Show or change a queue's settings, or the root's budget"),
            ("pause", "Stop a queue's consumers from taking messages"),
            ("resume", "Let a paused queue's consumers take messages again"),
            ("clear", "Delete all of a queue's messages in one state"),
            ("destroy", "Delete a queue with all its messages"),
            ("export", "Write a queue to a file of JSON Lines"),
            ("import", "Load an export, or migrate from another queue library"),
        ],
    ),
    (
        "Monitor and diagnose",
        &[
            ("doctor", "Check the cluster and the queues, and say what is wrong"),
            ("stats", "Count the messages in each state"),
            ("workers", "List the connected clients and what each is running"),
            ("web", "Serve the dashboard and Prometheus metrics"),
            ("bench", "Measure throughput and latency on your cluster"),
        ],
    ),
    (
        "Get help",
        &[("completions", "Print a completion script for your shell"), ("help", "Print the help of a command")],
    ),
];

pub fn add_to(cli: clap::Command) -> clap::Command {
    let (heading, literal) = (*cli.get_styles().get_header(), *cli.get_styles().get_literal());
    let width = summaries().map(|(name, _)| name.len()).max().unwrap_or(0);
    let mut template = String::from("{about}\n\n{usage-heading} {usage}\n");
    for (task, commands) in GROUPS {
        template += &format!("\n{heading}{task}:{heading:#}\n");
        for (name, summary) in *commands {
            template += &format!("  {literal}{name:width$}{literal:#}  {summary}\n");
        }
    }
    template += &format!("\n{heading}Options:{heading:#}\n{{options}}{{after-help}}");
    cli.help_template(template).after_help(CONVENTIONS)
}

fn summaries() -> impl Iterator<Item = &'static Summary> {
    GROUPS.iter().flat_map(|(_, commands)| *commands)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_is_listed_once() {
        let mut cli = crate::Cli::command();
        cli.build();
        let shown = cli.get_subcommands().filter(|command| !command.is_hide_set());
        let mut commands = Vec::from_iter(shown.map(clap::Command::get_name));
        let mut listed = Vec::from_iter(summaries().map(|&(name, _)| name));
        commands.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, commands);
    }

    #[test]
    fn each_command_takes_one_line_of_a_narrow_terminal() {
        let help = add_to(crate::Cli::command()).term_width(80).render_help().to_string();
        for (name, summary) in summaries() {
            let line = help.lines().find(|line| line.starts_with(&format!("  {name} "))).unwrap();
            assert!(line.ends_with(summary), "{line}");
            assert!(line.len() <= 80, "{line}");
        }
    }
}
