//! Widens the one marker that a template writes for an image or a recording into all of its tokens.

use hanzo_engine_core::{Error, Result};

use crate::Tokenizer;

/// How images, or recordings, appear in a model's prompts.
pub struct PlaceholderFormat {
    /// What a chat template writes for one.
    pub marker: &'static str,
    /// The token whose place a tower's rows take.
    pub placeholder: &'static str,
    /// If the model's template may take only text, what follows the marker when it is written into a message.
    pub inline_suffix: Option<&'static str>,
    /// Changes the prompt once the markers have been widened.
    pub postprocess: fn(String) -> String,
}

/// Those of one sense, in one chat.
pub struct PlaceholderExpansions<'a> {
    pub format: &'static PlaceholderFormat,
    /// Any token will do, since its embedding is replaced.
    pub placeholder_id: u32,
    /// What takes each marker's place.
    pub replacements: Vec<&'a str>,
    /// What they are, for an error.
    pub plural_name: &'static str,
}

/// A prompt's tokens, and for each sense the positions of its placeholders.
pub type EncodedPrompt = (Vec<u32>, Vec<Vec<usize>>);

impl PlaceholderFormat {
    pub const fn new(placeholder: &'static str) -> Self {
        Self { marker: placeholder, placeholder, inline_suffix: None, postprocess: std::convert::identity }
    }

    /// Puts `mark` inside any marker or placeholder that a message quotes. Returns whether there was one.
    pub(super) fn mark_quoted(&self, text: &mut String, mark: char) -> bool {
        let len = text.len();
        for word in [self.marker, self.placeholder] {
            *text = text.replace(word, &format!("{}{mark}{}", &word[..1], &word[1..]));
        }
        text.len() > len
    }
}

impl PlaceholderExpansions<'_> {
    fn expand(&self, prompt: String) -> Result<String> {
        let PlaceholderFormat { marker, placeholder, postprocess: tidy, .. } = *self.format;
        let (shown, given) = (prompt.matches(marker).count(), self.replacements.len());
        let expansions = self.replacements.iter().copied().chain([""]);
        let text: String =
            prompt.split(marker).zip(expansions).flat_map(|(before, own)| [before, own]).collect();
        let wanted: usize = self.replacements.iter().map(|text| text.matches(placeholder).count()).sum();
        if shown != given || text.matches(placeholder).count() != wanted {
            return Err(Error::Template(format!(
                "it shows {shown} of the {given} {}; put them in the user's messages, and use the model's own template",
                self.plural_name
            )));
        }
        Ok(tidy(text))
    }
}

/// `mark` is inside the control tokens that are only quoted.
pub fn encode(
    prompt: &str,
    senses: &[PlaceholderExpansions],
    mark: Option<char>,
    tokenizer: &Tokenizer,
) -> Result<EncodedPrompt> {
    let text = senses.iter().try_fold(prompt.to_owned(), |text, sense| sense.expand(text))?;
    let found = senses
        .iter()
        .enumerate()
        .flat_map(|(sense, own)| text.match_indices(own.format.placeholder).map(move |(at, _)| (at, sense)));
    let mut found = Vec::from_iter(found);
    found.sort_unstable();
    let ends = found.iter().map(|&(at, _)| at).chain([text.len()]);
    let mut tokens =
        tokenizer.encode_marked(&text[..found.first().map_or(text.len(), |&(at, _)| at)], mark)?;
    tokenizer.ensure_bos(&mut tokens);
    let mut positions = vec![Vec::new(); senses.len()];
    for (&(start, sense), end) in found.iter().zip(ends.skip(1)) {
        let PlaceholderExpansions { format: &PlaceholderFormat { placeholder, .. }, placeholder_id, .. } =
            senses[sense];
        positions[sense].push(tokens.len());
        tokens.push(placeholder_id);
        if start + placeholder.len() < end {
            // Some tokenizers put a space before a text, but not after a control token.
            let own = tokenizer.token_to_id(placeholder).filter(|&id| tokenizer.is_control(id));
            let from = if own.is_some() { start } else { start + placeholder.len() };
            tokens.extend(
                tokenizer.encode_marked(&text[from..end], mark)?.into_iter().skip(usize::from(own.is_some())),
            );
        }
    }
    Ok((tokens, positions))
}
