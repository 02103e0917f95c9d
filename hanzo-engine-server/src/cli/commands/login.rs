//! `login`: saves a Hub token.

use std::io::IsTerminal;

use anyhow::Result;
use hanzo_engine::HubAccount;

use super::{note, wait_for};

#[derive(clap::Args)]
pub struct Args {
    /// A token from https://huggingface.co/settings/tokens [default: ask, or read standard input]
    #[arg(long)]
    token: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let token = match self.token {
            Some(token) => token,
            None if std::io::stdin().is_terminal() => rpassword::prompt_password(
                "A token from https://huggingface.co/settings/tokens (not shown): ",
            )?,
            None => std::io::read_to_string(std::io::stdin())?,
        };
        note(&format!("Logged in as {}.", wait_for(HubAccount::log_in(token))??.name));
        if std::env::var_os("HF_TOKEN").is_some() {
            note("HF_TOKEN is set, and is used instead for as long as it is.");
        }
        Ok(())
    }
}
