//! The user's folders, found as Python's `huggingface_hub` finds them on every platform.

use std::env;
use std::path::PathBuf;

/// `XDG_CACHE_HOME`, or else `~/.cache`.
pub(crate) fn cache_home() -> PathBuf {
    path_from_env("XDG_CACHE_HOME").unwrap_or_else(|| home().join(".cache"))
}

/// The path in an environment variable, with a leading `~` expanded. An empty variable counts as unset.
pub(crate) fn path_from_env(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(home().join(rest)),
        Err(_) => Some(path),
    }
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}
