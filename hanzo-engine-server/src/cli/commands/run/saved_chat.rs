//! The file that `/save` writes and `/load` reads. The chat page exports the same.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hanzo_engine::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cli::args::read_input;

const VERSION: u64 = 1;
const MAX_MIB: u64 = 1024;

#[derive(Serialize, Deserialize)]
struct SavedChat {
    version: u64,
    messages: Vec<Message>,
}

/// Writes a chat. The only file that it replaces is another saved chat.
pub fn save(path: &Path, messages: Vec<Message>) -> Result<()> {
    let is_replaceable = |text: String| text.is_empty() || version_of(&text).is_some();
    if path.is_file() && !read_input(path, MAX_MIB).is_ok_and(is_replaceable) {
        bail!("{} exists and is not a saved chat; choose another name", path.display());
    }
    let text = serde_json::to_string_pretty(&SavedChat { version: VERSION, messages })?;
    std::fs::write(path, text + "\n").with_context(|| format!("cannot write {}", path.display()))
}

pub fn load(path: &Path) -> Result<Vec<Message>> {
    let name = path.display();
    ensure!(path != "-", "/load takes a file, not standard input");
    let text = read_input(path, MAX_MIB)?;
    let version = version_of(&text).with_context(|| format!("{name} is not a saved chat"))?;
    ensure!(
        version == VERSION,
        "{name} has version {version}, and this hanzo-engine reads version {VERSION}"
    );
    let saved: SavedChat = serde_json::from_str(&text).with_context(|| format!("cannot load {name}"))?;
    // The person who named the file could also have attached anything that it names.
    Ok(saved.messages.into_iter().map(Message::with_private_urls).collect())
}

/// `None` if the text is not a saved chat of any version.
fn version_of(text: &str) -> Option<u64> {
    let saved: Value = serde_json::from_str(text).ok()?;
    saved["version"].as_u64().filter(|_| saved["messages"].is_array())
}
