//! Reads an option whose value is one of a few names.

use crate::{Error, Result};

/// The choice that `text` names. Case and underscores do not matter, so `q4_k` is `Q4K`.
pub fn parse_choice<T: Copy>(option: &'static str, text: &str, choices: &[(&str, T)]) -> Result<T> {
    let plain = |text: &str| text.trim().replace('_', "").to_ascii_lowercase();
    choices.iter().find(|(name, _)| plain(name) == plain(text)).map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        Error::argument(option, format!("`{text}` is not one of {}", names.join(", ")))
    })
}
