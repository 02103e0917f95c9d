//! Stand-ins for what the engine itself writes into messages.
//!
//! Control tokens in a message stay text, but the markup of a call that the engine writes there must become tokens.
//! So the template is given stand-ins, which are replaced with the markup after rendering. One more stand-in marks
//! where a continued message ends.

use std::hash::{BuildHasher, RandomState};

use hanzo_engine_core::{Error, Result};

use crate::tool_parser::ToolCallFormat;

const END_OF_MESSAGE: &str = "end";

/// Each stand-in is a random prefix, which no message can spell, followed by a suffix that says what it stands for.
pub(super) struct StandIns {
    prefix: String,
}

impl StandIns {
    pub fn new() -> Self {
        let hasher = RandomState::new();
        Self { prefix: format!("x{:016x}{:016x}", hasher.hash_one(0), hasher.hash_one(1)) }
    }

    /// Writes one turn's calls, each given as a name and the JSON of its arguments. There is a stand-in for each
    /// part of a format's spelling, so only the formats whose arguments are JSON can be written.
    pub fn write_calls<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
        let [start, before_name, before_arguments, after_arguments, between, end] =
            std::array::from_fn(|part| format!("{}{part}", self.prefix));
        let write =
            |(name, arguments)| format!("{before_name}{name}{before_arguments}{arguments}{after_arguments}");
        let calls: Vec<_> = calls.into_iter().map(write).collect();
        format!("{start}{}{end}", calls.join(&between))
    }

    /// Replaces the stand-ins of [`write_calls`](Self::write_calls) with the parts of the format's spelling.
    pub fn spell_calls(&self, mut prompt: String, format: &ToolCallFormat) -> String {
        if prompt.contains(&self.prefix) {
            for (part, markup) in format.spelling.parts().iter().enumerate() {
                prompt = prompt.replace(&format!("{}{part}", self.prefix), markup);
            }
        }
        prompt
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
