//! Stand-ins for what the engine itself writes into messages.
//!
//! Control tokens in a message stay text, but the markup of a call that the engine writes there must become tokens.
//! So the template is given stand-ins, which are replaced with the markup after rendering. One more stand-in marks
//! where a continued message ends.

use std::hash::{BuildHasher, RandomState};

use hanzo_engine_core::{Error, Result};

use crate::tool_parser::ToolCallFormat;

const END_OF_MESSAGE: &str = "end";
/// On both sides of the hexadecimal bytes of some markup.
const MARKUP_FENCE: char = 'm';

/// Each stand-in is a random prefix, which no message can spell, followed by a suffix that says what it stands for.
pub(super) struct StandIns {
    prefix: String,
}

impl StandIns {
    pub fn new() -> Self {
        let hasher = RandomState::new();
        Self { prefix: format!("x{:016x}{:016x}", hasher.hash_one(0), hasher.hash_one(1)) }
    }

    /// Writes one turn's calls, each given as a name and the JSON of its arguments, with stand-ins for their markup.
    pub fn write_calls(&self, format: &ToolCallFormat, calls: &[(&str, &str)]) -> String {
        format.write_calls(calls, &|markup| {
            let hex: String = markup.bytes().map(|byte| format!("{byte:02x}")).collect();
            format!("{}{MARKUP_FENCE}{hex}{MARKUP_FENCE}", self.prefix)
        })
    }

    /// Replaces the stand-ins of [`write_calls`](Self::write_calls) with their markup.
    pub fn spell_calls(&self, prompt: String) -> String {
        let start = format!("{}{MARKUP_FENCE}", self.prefix);
        let Some((before, rest)) = prompt.split_once(&start) else { return prompt };
        let mut spelt = before.to_owned();
        for piece in rest.split(&start) {
            let (hex, text) = piece.split_once(MARKUP_FENCE).unwrap_or(("", piece));
            let byte_at = |offset| u8::from_str_radix(hex.get(offset..offset + 2)?, 16).ok();
            let markup: Vec<_> = (0..hex.len()).step_by(2).filter_map(byte_at).collect();
            spelt += &String::from_utf8_lossy(&markup);
            spelt += text;
        }
        spelt
    }

    /// The stand-in to put after the text of a message that is to be continued. Its trailing space shows whether
    /// the template trims messages.
    pub fn end_of_message(&self) -> String {
        format!("{}{END_OF_MESSAGE} ", self.prefix)
    }

    /// Cuts a prompt where its last message's text ends, as transformers does.
    pub fn cut_at_end_of_message(&self, mut prompt: String) -> Result<String> {
        let end = self.end_of_message();
        let Some(start) = prompt.rfind(end.trim_end()) else {
            return Err(Error::Template(
                "it does not show the last message, so that cannot be continued".into(),
            ));
        };
        let template_trims = !prompt[start..].starts_with(&end);
        let len = if template_trims { prompt[..start].trim_end().len() } else { start };
        prompt.truncate(len);
        Ok(prompt)
    }
}
