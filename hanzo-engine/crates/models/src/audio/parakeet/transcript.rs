//! Groups timed tokens into words, and words into phrases.

use hanzo_engine_media::sound::SAMPLE_RATE;
use hanzo_engine_media::{Segment, Word};
use hanzo_engine_text::Tokenizer;

use super::{SAMPLES_PER_FRAME, Step};

/// A pause of more than this ends a phrase. Some models write no punctuation, and their phrases end only so.
const PAUSE_SECONDS: f64 = 0.6;

/// The words of a window of `num_samples`. A word starts at each token that starts with a space.
pub(super) fn words(steps: &[Step], tokenizer: &Tokenizer, num_samples: usize) -> Vec<Word> {
    let bytes = |step: &Step| tokenizer.token_bytes(step.token);
    let seconds = |frame: usize| (frame * SAMPLES_PER_FRAME).min(num_samples) as f64 / SAMPLE_RATE as f64;
    let mut words = Vec::new();
    for tokens in steps.chunk_by(|_, next| !bytes(next).starts_with(b" ")) {
        let spelling = Vec::from_iter(tokens.iter().flat_map(bytes).copied());
        let text = String::from_utf8_lossy(&spelling).trim().to_owned();
        if text.is_empty() {
            continue;
        }
        // Punctuation is often written well after the word that it follows, so it adds no time.
        let is_spoken = |step: &&Step| !bytes(step).iter().all(u8::is_ascii_punctuation);
        let first = &tokens[0];
        let last = tokens.iter().rfind(is_spoken).unwrap_or(first);
        words.push(Word::new(seconds(first.frames.start), seconds(last.frames.end), text));
    }
    words
}

/// Joins words up to the end of a sentence, or up to a pause. The text of each phrase starts with a space.
pub(super) fn phrases(words: &[Word]) -> Vec<Segment> {
    let continues = |word: &Word, next: &Word| {
        !word.text.ends_with(['.', '?', '!']) && next.start - word.end <= PAUSE_SECONDS
    };
    let mut phrases = Vec::new();
    for phrase in words.chunk_by(continues) {
        let text = phrase.iter().flat_map(|word| [" ", word.text.as_str()]).collect();
        phrases.push(Segment::new(phrase[0].start, phrase[phrase.len() - 1].end, text));
    }
    phrases
}
