//! What `--help` shows beyond the descriptions of the flags.

mod examples;
mod overview;

/// Adds the overview of all commands, and each command's examples.
pub fn add_to(cli: clap::Command) -> clap::Command {
    examples::add_to(overview::add_to(cli))
}
