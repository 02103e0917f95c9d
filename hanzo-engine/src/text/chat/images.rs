//! Widens the one marker that a template writes for an image into all of the image's tokens.

use crate::text::Tokenizer;
use crate::{Error, Result};

pub(crate) struct Expansions<'a> {
    pub marker: &'a str,
    pub placeholder: &'a str,
    /// Any token will do, since its embedding is replaced.
    pub placeholder_id: u32,
    /// For each image, what takes its marker's place.
    pub texts: Vec<&'a str>,
}

impl Expansions<'_> {
    /// Puts `mark` inside any marker or placeholder that a message quotes. Returns whether there was one.
    pub(super) fn mark_quoted(&self, text: &mut String, mark: char) -> bool {
        let len = text.len();
        for word in [self.marker, self.placeholder] {
            *text = text.replace(word, &format!("{}{mark}{}", &word[..1], &word[1..]));
        }
        text.len() > len
    }

    pub(super) fn encode(
        &self,
        prompt: &str,
        mark: Option<char>,
        tokenizer: &Tokenizer,
    ) -> Result<(Vec<u32>, Vec<usize>)> {
        let (shown, given) = (prompt.matches(self.marker).count(), self.texts.len());
        let expansions = self.texts.iter().copied().chain([""]);
        let text: String =
            prompt.split(self.marker).zip(expansions).flat_map(|(before, image)| [before, image]).collect();
        let wanted: usize = self.texts.iter().map(|text| text.matches(self.placeholder).count()).sum();
        if shown != given || text.matches(self.placeholder).count() != wanted {
            return Err(Error::Template(format!(
                "it shows {shown} of the {given} images; put them in the user's messages, and use the model's own template"
            )));
        }
        let (mut tokens, mut positions) = (Vec::new(), Vec::new());
        for (index, between) in text.split(self.placeholder).enumerate() {
            if index > 0 {
                positions.push(tokens.len());
                tokens.push(self.placeholder_id);
            }
            if !between.is_empty() {
                tokens.extend(tokenizer.encode_marked(between, mark)?);
            }
        }
        Ok((tokens, positions))
    }
}
