//! Where the images and recordings of a request may come from.

use std::path::{Path, PathBuf};

use hanzo_engine_core::{AudioInput, Image};
use percent_encoding::percent_decode_str;

/// What an `image_url` or an `audio_url` may name. By default that is a `data:` URI or a public HTTP address.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MediaAccess {
    private_urls: bool,
    any_file: bool,
    folders: Vec<PathBuf>,
}

enum Place {
    AnyUrl,
    PublicUrl,
    File(PathBuf),
}

impl MediaAccess {
    /// Any URL and any file, for requests that are the program's own.
    pub fn unrestricted() -> Self {
        Self { private_urls: true, any_file: true, folders: Vec::new() }
    }

    /// Allows addresses on this machine and on private networks.
    pub fn with_private_urls(self) -> Self {
        Self { private_urls: true, ..self }
    }

    /// Allows the files under a folder, by a path or a `file://` URL that is absolute or starts there.
    pub fn with_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(folder.into());
        self
    }

    pub(crate) fn image(&self, url: &str) -> Result<Image, &'static str> {
        Ok(match self.locate(url)? {
            Place::AnyUrl => Image::from_url(url),
            Place::PublicUrl => Image::from_public_url(url),
            Place::File(path) => Image::from_path(path),
        })
    }

    pub(crate) fn audio(&self, url: &str) -> Result<AudioInput, &'static str> {
        Ok(match self.locate(url)? {
            Place::AnyUrl => AudioInput::from_url(url),
            Place::PublicUrl => AudioInput::from_public_url(url),
            Place::File(path) => AudioInput::from_path(path),
        })
    }

    fn locate(&self, url: &str) -> Result<Place, &'static str> {
        let after = |scheme: &str| {
            url.trim_start()
                .split_at_checked(scheme.len())
                .filter(|(start, _)| start.eq_ignore_ascii_case(scheme))
        };
        if ["data:", "http://", "https://"].into_iter().any(|scheme| after(scheme).is_some()) {
            return Ok(if self.private_urls { Place::AnyUrl } else { Place::PublicUrl });
        }
        let path =
            after("file://").map_or(url.into(), |(_, path)| percent_decode_str(path).decode_utf8_lossy());
        if self.any_file {
            return Ok(Place::File((*path).into()));
        }
        if self.folders.is_empty() {
            return Err("it must be a `data:` URI or an HTTP URL; files are read only under a `--media-dir`");
        }
        // One answer for a file that is missing and for one that is forbidden, so that neither can be probed for.
        let found = self.folders.iter().find_map(|folder| within(folder, Path::new(&*path)));
        found.map(Place::File).ok_or("it is not a file under the server's media folder")
    }
}

/// Links and `..` are followed before the check.
fn within(folder: &Path, path: &Path) -> Option<PathBuf> {
    let folder = folder.canonicalize().ok()?;
    folder.join(path).canonicalize().ok().filter(|path| path.starts_with(&folder))
}
