//! Finding a queue by name, with suggestions for a mistyped name, and finding a message by title.

use coordq::{Client, Queue, Raw};

use crate::output::exit::{Code, Exit, Result};
use coordq::{MessageId, MessageInfo, State};
use futures::TryStreamExt;
use std::future::ready;

const MOST_SUGGESTED: usize = 3;

/// Returns the queue if it exists, and otherwise an error with the exit code `code`.
pub async fn queue(client: &Client, name: &str, code: Code) -> Result<Queue<Raw>> {
    let queue = client.raw_queue(name)?;
    if queue.exists().await? {
        return Ok(queue);
    }
    let hint = match near(name, client.queue_names().await?) {
        near if near.is_empty() => "`coordq stats` lists them".to_owned(),
        near => format!("did you mean {}?", near.join(" or ")),
    };
    Err(Exit::new(code, format_args!("there is no queue {name:?}; {hint}")))
}

/// Returns the queue, for commands that create it if needed. Warns if the name of a new queue looks like a typo.
pub async fn or_new(client: &Client, name: &str) -> Result<Queue<Raw>> {
    let queue = client.raw_queue(name)?;
    if !queue.exists().await? {
        let is_a_letter_off = |known: &String| name.len() > 4 && strsim::damerau_levenshtein(known, name) == 1;
        // Names with digits, such as `shard1` and `shard2`, are usually similar on purpose.
        let is_numbered = name.contains(|c: char| c.is_ascii_digit());
        if let Some(near) = client.queue_names().await?.into_iter().find(is_a_letter_off).filter(|_| !is_numbered) {
            crate::output::log::say(format_args!("making a new queue {name:?}; did you mean {near:?}?"));
        }
    }
    Ok(queue)
}

/// Returns the `names` that resemble `name`, quoted, with the closest first.
fn near(name: &str, names: Vec<String>) -> Vec<String> {
    let typed = name.to_lowercase();
    let rate = |name: String| {
        let known = name.to_lowercase();
        let edits = strsim::damerau_levenshtein(&typed, &known);
        let is_part = typed.len() >= 3 && known.contains(&typed);
        (edits <= (typed.chars().count() + 2) / 4 || is_part).then_some((edits, name))
    };
    let mut near: Vec<(usize, String)> = names.into_iter().filter_map(rate).collect();
    near.sort();
    near.iter().take(MOST_SUGGESTED).map(|(_, name)| format!("{name:?}")).collect()
}

/// Returns the message that holds this title. Failing that, returns the last dead message with the title, or else the
/// last completed one.
pub async fn titled(queue: &Queue<Raw>, title: &str) -> Result<MessageId> {
    let mut found = queue.id_of(title).await?;
    for state in [State::Dead, State::Completed] {
        if found.is_none() {
            let last = |last, message: MessageInfo| {
                ready(Ok(if message.title.as_deref() == Some(title) { Some(message.id) } else { last }))
            };
            found = queue.list().state(state).stream().try_fold(None, last).await?;
        }
    }
    found.ok_or_else(|| {
        Exit::new(Code::NothingToDo, format_args!("no message in {:?} has the title {title:?}", queue.name()))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn typos_of_case_order_and_length_get_suggestions() {
        let near =
            |typed| super::near(typed, ["emails", "emails-eu", "images", "q"].map(String::from).into()).join(" ");
        assert_eq!(
            ["Emials", "email", "Q", "z", "reports"].map(near),
            [r#""emails""#, r#""emails" "emails-eu""#, r#""q""#, "", ""]
        );
    }
}
