//! The user's account on the Hub: finding the saved token, checking it, and logging in.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use reqwest::StatusCode;
use serde::Deserialize;

use super::client::{Client, HubError, RetryPolicy};
use crate::atomic_file::parent_folder;

/// These requests give up soon, because someone is waiting at a prompt.
const RETRY_POLICY: RetryPolicy = RetryPolicy { timeout: Duration::from_secs(10), retries: 1 };

#[derive(Deserialize)]
struct User {
    name: String,
}

/// `HF_TOKEN`, or else the token that a login saved.
pub(super) fn saved_token() -> Option<String> {
    if super::env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let is_not_blank = |token: &String| !token.trim().is_empty();
    let saved = || std::fs::read_to_string(token_path()).ok().filter(is_not_blank);
    std::env::var("HF_TOKEN").ok().filter(is_not_blank).or_else(saved)
}

/// Asks the Hub whose token this is, or the saved one if it is `None`. The answer is `None` if the Hub
/// knows no such token.
pub fn whoami(token: Option<&str>) -> Result<Option<String>> {
    if super::is_offline() {
        return Err(Error::Hub("HF_HUB_OFFLINE is set".into()));
    }
    let client = Client::new(token.map(String::from).or_else(saved_token), &Reporter::default())?;
    match client.get_json::<User>(&client.url(&["api", "whoami-v2"]), RETRY_POLICY) {
        Ok(user) => Ok(Some(user.name)),
        Err(HubError::Refused { status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, .. }) => Ok(None),
        Err(error) => Err(Error::Hub(error.to_string())),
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
    let path = token_path();
    save_privately(&path, token).map_err(Error::write(&path))?;
    Ok(owner)
}

fn token_path() -> PathBuf {
    crate::user_dirs::path_from_env("HF_TOKEN_PATH").unwrap_or_else(|| super::hf_home().join("token"))
}

/// Replaces the file atomically. Like any temporary file, the new one can be read only by its owner.
fn save_privately(path: &Path, text: &str) -> std::io::Result<()> {
    let folder = parent_folder(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
