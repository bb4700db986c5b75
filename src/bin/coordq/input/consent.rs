//! Asking the user to confirm before something is deleted or moved.

use std::fmt::Display;
use std::io::IsTerminal;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::output::exit::{Exit, Result};

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask first; needed when stdin is not a terminal
    #[arg(long)]
    pub force: bool,
}

impl Consent {
    pub fn is_needed(&self) -> Result<bool> {
        if !self.force && !std::io::stdin().is_terminal() {
            return Err(Exit::usage("there is no terminal to ask on; pass --force to go ahead"));
        }
        Ok(!self.force)
    }

    pub async fn ask(&self, question: impl Display) -> Result {
        let mut answer = String::new();
        let ask = async {
            tokio::io::stderr().write_all(format!("{question} [y/N] ").as_bytes()).await?;
            BufReader::new(tokio::io::stdin()).read_line(&mut answer).await
        };
        ask.await.map_err(|error| Exit::io("cannot ask", error))?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Exit::failed("nothing was deleted")),
        }
    }
}
