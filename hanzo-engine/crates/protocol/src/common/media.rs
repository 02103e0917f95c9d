//! Where the images and recordings of a request may come from.

use std::path::{Component, Path, PathBuf, Prefix};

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

/// How a URL that is allowed must be read.
enum Location {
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
        Ok(match self.check_location(url)? {
            Location::AnyUrl => Image::from_url(url),
            Location::PublicUrl => Image::from_public_url(url),
            Location::File(path) => Image::from_path(path),
        })
    }

    pub(crate) fn audio(&self, url: &str) -> Result<AudioInput, &'static str> {
        Ok(match self.check_location(url)? {
            Location::AnyUrl => AudioInput::from_url(url),
            Location::PublicUrl => AudioInput::from_public_url(url),
            Location::File(path) => AudioInput::from_path(path),
        })
    }

    fn check_location(&self, url: &str) -> Result<Location, &'static str> {
        if ["data:", "http://", "https://"].into_iter().any(|scheme| strip_scheme(url, scheme).is_some()) {
            return Ok(if self.private_urls { Location::AnyUrl } else { Location::PublicUrl });
        }
        let path = match strip_scheme(url, "file://") {
            Some(encoded) => path_of_file_url(encoded),
            None => PathBuf::from(url),
        };
        if self.any_file {
            return Ok(Location::File(path));
        }
        if self.folders.is_empty() {
            return Err("it must be a `data:` URI or an HTTP URL; files are read only under a `--media-dir`");
        }
        // One answer for a file that is missing and for one that is forbidden, so that neither can be probed for.
        let found = self.folders.iter().find_map(|folder| resolve_inside(folder, &path));
        found.map(Location::File).ok_or("it is not a file under the server's media folder")
    }
}

/// The rest of `url`, if it starts with `scheme` in any case.
fn strip_scheme<'a>(url: &'a str, scheme: &str) -> Option<&'a str> {
    let (start, rest) = url.trim_start().split_at_checked(scheme.len())?;
    start.eq_ignore_ascii_case(scheme).then_some(rest)
}

/// The path in what follows `file://`.
fn path_of_file_url(encoded: &str) -> PathBuf {
    let path = percent_decode_str(encoded).decode_utf8_lossy();
    match path.strip_prefix('/') {
        // The slash in `/C:/photo.png` is not part of the path.
        Some(rest) if windows_prefix(Path::new(rest)).is_some_and(is_drive) => rest.into(),
        _ => PathBuf::from(&*path),
    }
}

/// The real path of a file, if it is inside `folder` once links and `..` have been followed.
fn resolve_inside(folder: &Path, path: &Path) -> Option<PathBuf> {
    let real_folder = folder.canonicalize().ok()?;
    // Just to look at `\\host\share`, Windows signs in to that host as the server's user.
    let is_on_share_or_device = windows_prefix(path).is_some_and(|prefix| !is_drive(prefix));
    if is_on_share_or_device && !path.starts_with(folder) && !path.starts_with(&real_folder) {
        return None;
    }
    real_folder.join(path).canonicalize().ok().filter(|path| path.starts_with(&real_folder))
}

/// The drive, share or device that a path starts with. It is always `None` on other systems.
fn windows_prefix(path: &Path) -> Option<Prefix<'_>> {
    match path.components().next()? {
        Component::Prefix(prefix) => Some(prefix.kind()),
        _ => None,
    }
}

fn is_drive(prefix: Prefix) -> bool {
    matches!(prefix, Prefix::Disk(_) | Prefix::VerbatimDisk(_))
}
