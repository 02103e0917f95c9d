//! An image that a person names in the terminal.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine::{Image, Model, ModelKind, TextMessageRole, VisionMessages, image};

/// Returns a URL, or a `data:` URI of a file, so that a chat does not change or break when the file does.
pub fn attach(name: &str, model: &Model) -> Result<String> {
    ensure!(model.kind() == ModelKind::Vision, "this model reads only text; use a vision model");
    let check = |image| {
        model.tokenize_chat(VisionMessages::new().add_image_message(TextMessageRole::User, "", [image]))
    };
    if name.starts_with("http://") || name.starts_with("https://") {
        check(Image::from_url(name))?;
        return Ok(name.into());
    }
    let path = path_of(name);
    check(Image::from_path(&path))?;
    let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(format!(
        "data:{};base64,{}",
        image::guess_format(&bytes)?.to_mime_type(),
        BASE64_STANDARD.encode(bytes)
    ))
}

/// A terminal quotes or escapes the name of a file that is dropped on it, and no shell has undone that.
fn path_of(name: &str) -> PathBuf {
    if Path::new(name).exists() {
        return name.into();
    }
    let name = name.trim_matches(['"', '\'']).replace("\\ ", " ");
    name.strip_prefix("~/")
        .zip(std::env::home_dir())
        .map_or_else(|| (&name).into(), |(rest, home)| home.join(rest))
}
