//! The user's account on the Hub.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use reqwest::StatusCode;
use serde::Deserialize;

use super::client::{Client, Failure, Patience};

/// Someone is waiting at a prompt for the answer.
const PATIENCE: Patience = Patience { timeout: Duration::from_secs(10), retries: 1 };

#[derive(Deserialize)]
struct User {
    name: String,
}

/// `HF_TOKEN`, or else the token that a login saved.
pub(super) fn saved_token() -> Option<String> {
    if super::is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let is_given = |token: &String| !token.trim().is_empty();
    let saved = || std::fs::read_to_string(super::token_path()).ok().filter(is_given);
    std::env::var("HF_TOKEN").ok().filter(is_given).or_else(saved)
}

/// Asks the Hub whose token this is, or the saved one if it is `None`. The answer is `None` if the Hub
/// knows no such token.
pub fn whoami(token: Option<&str>) -> Result<Option<String>> {
    if super::is_offline() {
        return Err(Error::Hub("HF_HUB_OFFLINE is set".into()));
    }
    let client = Client::new(token.map(String::from).or_else(saved_token), &Reporter::default())?;
    match client.get_json::<User>(&client.url(["api", "whoami-v2"]), PATIENCE) {
        Ok(user) => Ok(Some(user.name)),
        Err(Failure::Refused { status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, .. }) => Ok(None),
        Err(failure) => Err(Error::Hub(failure.to_string())),
    }
}

/// Checks a token with the Hub, saves it where Python's client does, and returns its owner's name.
pub fn log_in(token: &str) -> Result<String> {
    let token = token.trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::argument("token", "it must be one word, such as `hf_...`"));
    }
    let refused =
        || Error::argument("token", "the Hub refused it; make one at https://huggingface.co/settings/tokens");
    let owner = whoami(Some(token))?.ok_or_else(refused)?;
    let path = super::token_path();
    save_privately(&path, token).map_err(Error::write(&path))?;
    Ok(owner)
}

/// An earlier token is replaced only once the new one is whole.
fn save_privately(path: &Path, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let (draft, mut options) =
        (path.with_extension(format!("{}.new", std::process::id())), std::fs::File::options());
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(&draft)?.write_all(text.as_bytes())?;
    std::fs::rename(draft, path)
}
