//! Stand-ins for what the engine itself writes into messages.
//!
//! Control tokens in a message stay text, but the markup of a call that the engine writes there must become tokens.
//! So the template is given a stand-in, which is replaced after rendering. Another marks where a continued message ends.

use std::hash::{BuildHasher, RandomState};

use hanzo_engine_core::{Error, Result};

use crate::tool_parser::ToolCallFormat;

const END_OF_MESSAGE: &str = "end";

/// Each stand-in is a random word, so that no message can spell it, and a suffix.
pub(super) struct StandIns {
    word: String,
}

impl StandIns {
    pub fn new() -> Self {
        let keys = RandomState::new();
        Self { word: format!("x{:016x}{:016x}", keys.hash_one(0), keys.hash_one(1)) }
    }

    /// One turn's calls, each a name and the JSON of its arguments. Only formats that hold JSON can be written.
    pub fn write_calls<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
        let [start, before_name, before_arguments, after_arguments, between, end] =
            std::array::from_fn(|part| format!("{}{part}", self.word));
        let write =
            |(name, arguments)| format!("{before_name}{name}{before_arguments}{arguments}{after_arguments}");
        let calls: Vec<_> = calls.into_iter().map(write).collect();
        format!("{start}{}{end}", calls.join(&between))
    }

    /// Replaces the stand-ins of [`write_calls`](Self::write_calls) with the parts of the format's spelling.
    pub fn spell_calls(&self, mut prompt: String, format: &ToolCallFormat) -> String {
        if prompt.contains(&self.word) {
            for (part, markup) in format.spelling.iter().enumerate() {
                prompt = prompt.replace(&format!("{}{part}", self.word), markup);
            }
        }
        prompt
    }

    /// Goes after the text of a message that is to be continued. Its space shows whether the template trims.
    pub fn end_of_message(&self) -> String {
        format!("{}{END_OF_MESSAGE} ", self.word)
    }

    /// Cuts a prompt where its last message's text ends, as transformers does.
    pub fn cut_at_end_of_message(&self, mut prompt: String) -> Result<String> {
        let end = self.end_of_message();
        let Some(at) = prompt.rfind(end.trim_end()) else {
            return Err(Error::Template(
                "it does not show the last message, so that cannot be continued".into(),
            ));
        };
        let template_trims = !prompt[at..].starts_with(&end);
        prompt.truncate(if template_trims { prompt[..at].trim_end().len() } else { at });
        Ok(prompt)
    }
}
