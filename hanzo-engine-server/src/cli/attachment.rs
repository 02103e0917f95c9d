//! An image or a recording that a person names in the terminal.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hanzo_engine::{AudioInput, Image, Message, Model, ModelKind, TextMessageRole, VisionMessages};

/// A URL, or the contents of a file, so that a chat does not change or break when the file does.
#[derive(Clone)]
pub enum Attachment {
    Image(Image),
    Audio(AudioInput),
}

impl Attachment {
    pub fn image(name: &str, model: &Model) -> Result<Self> {
        ensure!(model.kind() == ModelKind::Vision, "this model reads only text; use a vision model");
        let image = if is_url(name) { Image::from_url(name) } else { Image::from_path(path_of(name)) };
        // This refuses a file that is too large or is no image, before all of it is read.
        model.tokenize_chat(VisionMessages::new().add_image_message(
            TextMessageRole::User,
            "",
            [image.clone()],
        ))?;
        Ok(Self::Image(if is_url(name) { image } else { Image::from_bytes(read(name)?) }))
    }

    pub fn audio(name: &str, model: &Model) -> Result<Self> {
        let audio = recording(name);
        model.tokenize_chat(VisionMessages::new().add_audio_message(
            TextMessageRole::User,
            "",
            [audio.clone()],
        ))?;
        Ok(Self::Audio(if is_url(name) { audio } else { AudioInput::from_bytes(read(name)?) }))
    }

    pub fn add_to(self, message: Message) -> Message {
        match self {
            Self::Image(image) => message.add_image(image),
            Self::Audio(audio) => message.add_audio(audio),
        }
    }
}

pub fn recording(name: &str) -> AudioInput {
    if is_url(name) { AudioInput::from_url(name) } else { AudioInput::from_path(path_of(name)) }
}

fn is_url(name: &str) -> bool {
    name.starts_with("http://") || name.starts_with("https://")
}

fn read(name: &str) -> Result<Vec<u8>> {
    let path = path_of(name);
    std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// A terminal quotes or escapes the name of a file that is dropped on it, and no shell has undone that.
pub fn path_of(name: &str) -> PathBuf {
    if Path::new(name).exists() {
        return name.into();
    }
    let unquoted = name.trim_matches(['"', '\'']);
    // On Windows a backslash separates folders, and escapes nothing.
    let path = PathBuf::from(if cfg!(windows) { unquoted.into() } else { unquoted.replace("\\ ", " ") });
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_name_is_read_as_this_systems_shell_would() {
        let in_home = std::env::home_dir().unwrap().join("my cat.png");
        assert_eq!(path_of("'~/my cat.png'"), in_home);
        assert_eq!(path_of("~cat.png"), Path::new("~cat.png"));
        if cfg!(windows) {
            assert_eq!(path_of(r#""~\my cat.png""#), in_home);
            assert_eq!(path_of(r"C:\ cats\a.png"), Path::new(r"C:\ cats\a.png"));
        } else {
            assert_eq!(path_of(r"~/my\ cat.png"), in_home);
        }
    }
}
