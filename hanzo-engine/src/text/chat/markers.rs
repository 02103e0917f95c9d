//! Widens the one marker that a template writes for an image or a recording into all of its tokens.

use crate::text::Tokenizer;
use crate::{Error, Result};

/// How images, or recordings, appear in a model's prompts.
pub(crate) struct Markup {
    /// What a chat template writes for one.
    pub marker: &'static str,
    /// The token whose place a tower's rows take.
    pub placeholder: &'static str,
    /// If the model's template may take only text, what follows the marker when it is written into a message.
    pub inline: Option<&'static str>,
    /// Changes the prompt once the markers have been widened.
    pub tidy: fn(String) -> String,
}

/// Those of one sense, in one chat.
pub(crate) struct Expansions<'a> {
    pub markup: &'static Markup,
    /// Any token will do, since its embedding is replaced.
    pub placeholder_id: u32,
    /// What takes each marker's place.
    pub texts: Vec<&'a str>,
    /// What they are, for an error.
    pub plural: &'static str,
}

/// A prompt's tokens, and for each sense the positions of its placeholders.
pub(crate) type Encoded = (Vec<u32>, Vec<Vec<usize>>);

impl Markup {
    pub const fn of(placeholder: &'static str) -> Self {
        Self { marker: placeholder, placeholder, inline: None, tidy: std::convert::identity }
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

impl Expansions<'_> {
    fn widen(&self, prompt: String) -> Result<String> {
        let Markup { marker, placeholder, tidy, .. } = *self.markup;
        let (shown, given) = (prompt.matches(marker).count(), self.texts.len());
        let expansions = self.texts.iter().copied().chain([""]);
        let text: String =
            prompt.split(marker).zip(expansions).flat_map(|(before, own)| [before, own]).collect();
        let wanted: usize = self.texts.iter().map(|text| text.matches(placeholder).count()).sum();
        if shown != given || text.matches(placeholder).count() != wanted {
            return Err(Error::Template(format!(
                "it shows {shown} of the {given} {}; put them in the user's messages, and use the model's own template",
                self.plural
            )));
        }
        Ok(tidy(text))
    }
}

/// `mark` is inside the control tokens that are only quoted.
pub(crate) fn encode(
    prompt: &str,
    senses: &[Expansions],
    mark: Option<char>,
    tokenizer: &Tokenizer,
) -> Result<Encoded> {
    let text = senses.iter().try_fold(prompt.to_owned(), |text, sense| sense.widen(text))?;
    let found = senses
        .iter()
        .enumerate()
        .flat_map(|(sense, own)| text.match_indices(own.markup.placeholder).map(move |(at, _)| (at, sense)));
    let mut found = Vec::from_iter(found);
    found.sort_unstable();
    let ends = found.iter().map(|&(at, _)| at).chain([text.len()]);
    let mut tokens =
        tokenizer.encode_marked(&text[..found.first().map_or(text.len(), |&(at, _)| at)], mark)?;
    tokenizer.ensure_start(&mut tokens);
    let mut positions = vec![Vec::new(); senses.len()];
    for (&(start, sense), end) in found.iter().zip(ends.skip(1)) {
        let Expansions { markup: &Markup { placeholder, .. }, placeholder_id, .. } = senses[sense];
        positions[sense].push(tokens.len());
        tokens.push(placeholder_id);
        if start + placeholder.len() < end {
            // Some tokenizers put a space before a text, but not after a control token.
            let own = tokenizer.id(placeholder).filter(|&id| tokenizer.is_control(id));
            let from = if own.is_some() { start } else { start + placeholder.len() };
            tokens.extend(
                tokenizer.encode_marked(&text[from..end], mark)?.into_iter().skip(usize::from(own.is_some())),
            );
        }
    }
    Ok((tokens, positions))
}
