//! Expands the markers of images and audio into placeholder tokens.
//!
//! A chat template writes one *marker* for each image or audio clip. The model's processor says what text replaces
//! it, which holds one *placeholder* for each row that the encoder will output. The embeddings at the placeholders'
//! positions are later overwritten with those rows.

use hanzo_engine_core::{Error, Result};

use crate::Tokenizer;

/// How one modality appears in a model's prompts.
pub struct PlaceholderFormat {
    /// What the chat template writes for one item.
    pub marker: &'static str,
    /// The text of the token whose embedding an encoder's row replaces.
    pub placeholder: &'static str,
    /// Set if the model's template may take only text. The marker is then written into the message, followed by this.
    pub inline_suffix: Option<&'static str>,
    /// Edits the prompt once the markers have been expanded.
    pub postprocess: fn(String) -> String,
}

/// The items of one modality in one chat.
pub struct PlaceholderExpansions<'a> {
    pub format: &'static PlaceholderFormat,
    /// The id to give each placeholder. Any token will do, since its embedding is replaced.
    pub placeholder_id: u32,
    /// The text that replaces each item's marker, in order.
    pub replacements: Vec<&'a str>,
    /// What errors call the items, such as "images".
    pub plural_name: &'static str,
}

/// A prompt's tokens, and for each modality the positions of its placeholders.
pub type EncodedPrompt = (Vec<u32>, Vec<Vec<usize>>);

impl PlaceholderFormat {
    /// A format whose marker is the placeholder itself.
    pub const fn new(placeholder: &'static str) -> Self {
        Self { marker: placeholder, placeholder, inline_suffix: None, postprocess: std::convert::identity }
    }

    pub(super) fn inline_marker(&self) -> String {
        [self.marker, self.inline_suffix.unwrap_or_default()].concat()
    }

    /// Puts `quote_mark` inside each marker and placeholder that a message quotes, so that they stay text. Returns
    /// whether there were any.
    pub(super) fn mark_quoted(&self, text: &mut String, quote_mark: char) -> bool {
        let original_len = text.len();
        for word in [self.marker, self.placeholder] {
            let (first, rest) = word.split_at(1);
            *text = text.replace(word, &format!("{first}{quote_mark}{rest}"));
        }
        text.len() > original_len
    }
}

impl PlaceholderExpansions<'_> {
    fn expand(&self, prompt: &str) -> Result<String> {
        let PlaceholderFormat { marker, placeholder, postprocess, .. } = *self.format;
        let mut replacements = self.replacements.iter();
        let mut text = String::new();
        for between_markers in prompt.split(marker) {
            text += between_markers;
            text += replacements.next().unwrap_or(&"");
        }

        let shown = prompt.matches(marker).count();
        let given = self.replacements.len();
        let placeholder_count = |text: &str| text.matches(placeholder).count();
        let expected_placeholders: usize = self.replacements.iter().copied().map(placeholder_count).sum();
        if shown != given || placeholder_count(&text) != expected_placeholders {
            return Err(Error::Template(format!(
                "it shows {shown} of the {given} {}; put them in the user's messages, and use the model's own template",
                self.plural_name
            )));
        }
        Ok(postprocess(text))
    }
}

/// Expands the markers in `prompt` and tokenizes it. `quote_mark` is the character inside quoted control tokens.
pub fn encode(
    prompt: &str,
    modalities: &[PlaceholderExpansions],
    quote_mark: Option<char>,
    tokenizer: &Tokenizer,
) -> Result<EncodedPrompt> {
    let mut text = prompt.to_owned();
    for modality in modalities {
        text = modality.expand(&text)?;
    }
    // The byte offset of each placeholder, with the index of its modality.
    let mut placeholders = Vec::new();
    for (index, modality) in modalities.iter().enumerate() {
        placeholders.extend(text.match_indices(modality.format.placeholder).map(|(start, _)| (start, index)));
    }
    placeholders.sort_unstable();
    let start_of = |number: usize| placeholders.get(number).map_or(text.len(), |&(start, _)| start);

    let mut tokens = tokenizer.encode_marked(&text[..start_of(0)], quote_mark)?;
    tokenizer.ensure_bos(&mut tokens);
    let mut positions = vec![Vec::new(); modalities.len()];
    for (number, &(start, index)) in placeholders.iter().enumerate() {
        let modality = &modalities[index];
        positions[index].push(tokens.len());
        tokens.push(modality.placeholder_id);
        let segment = &text[start..start_of(number + 1)];
        tokens.extend(encode_after_placeholder(segment, modality.format.placeholder, quote_mark, tokenizer)?);
    }
    Ok((tokens, positions))
}

/// The tokens of what follows the placeholder that `segment` starts with.
fn encode_after_placeholder(
    segment: &str,
    placeholder: &str,
    quote_mark: Option<char>,
    tokenizer: &Tokenizer,
) -> Result<Vec<u32>> {
    if segment.len() <= placeholder.len() {
        return Ok(Vec::new());
    }
    let is_control_token = tokenizer.token_to_id(placeholder).is_some_and(|id| tokenizer.is_control(id));
    if !is_control_token {
        return tokenizer.encode_marked(&segment[placeholder.len()..], quote_mark);
    }
    // Some tokenizers put a space before a text, but not after a control token. So that is encoded too, and dropped.
    let tokens = tokenizer.encode_marked(segment, quote_mark)?;
    Ok(tokens.into_iter().skip(1).collect())
}
