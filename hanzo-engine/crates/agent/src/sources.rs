//! Numbers the web pages that a model is shown, and finds where its answer cites them.

use hanzo_engine_core::{Citation, Source};

/// Marks such as `[1]` are the only way to learn which part of an answer rests on which page.
const CITATION_FORMAT: &str = "Cite a page by its number, like [1].";

/// A page, with some or all of its text.
#[cfg_attr(not(feature = "search"), allow(dead_code, reason = "only a search makes one"))]
pub(crate) struct Quote {
    pub source: Source,
    pub text: String,
}

/// The pages that one request's searches have shown. A page's number is its index plus one.
#[derive(Default)]
pub(crate) struct Sources(Vec<Source>);

impl Sources {
    /// The result of a search as the model sees it. A page keeps its number from one search to the next.
    pub fn format_quotes(&mut self, quotes: Vec<Quote>) -> String {
        if quotes.is_empty() {
            return "The search found nothing.".into();
        }
        let mut result = String::new();
        for Quote { source, text } in quotes {
            let number = self.number_for(&source);
            result += &format!("[{number}] {}\n{}\n{text}\n\n", source.title, source.url);
        }
        result + CITATION_FORMAT
    }

    /// A citation for each number in a mark such as `[1]` or `[1, 2]`, with the mark's range in characters. If there
    /// is none, every page is cited with an empty range at the end.
    pub fn cited_in(&self, answer: &str) -> Vec<Citation> {
        let mut citations = Vec::new();
        for (start, (byte_offset, _)) in answer.char_indices().enumerate() {
            let Some(numbers) = mark_contents(&answer[byte_offset..]) else { continue };
            let end = start + numbers.len() + "[]".len();
            for source in numbers.split(',').filter_map(|number| self.source_numbered(number)) {
                citations.push(Citation::new(source.clone(), start..end));
            }
        }
        if citations.is_empty() {
            let end = answer.chars().count();
            citations.extend(self.0.iter().map(|source| Citation::new(source.clone(), end..end)));
        }
        citations
    }

    fn number_for(&mut self, source: &Source) -> usize {
        if let Some(index) = self.0.iter().position(|known| known.url == source.url) {
            return index + 1;
        }
        self.0.push(source.clone());
        self.0.len()
    }

    fn source_numbered(&self, number: &str) -> Option<&Source> {
        let number: usize = number.trim().parse().ok()?;
        self.0.get(number.checked_sub(1)?)
    }
}

/// If `text` starts with a mark such as `[1, 2]`, the text between its brackets.
fn mark_contents(text: &str) -> Option<&str> {
    let rest = text.strip_prefix('[')?;
    let len = rest.find(|next| !matches!(next, '0'..='9' | ',' | ' '))?;
    rest[len..].starts_with(']').then_some(&rest[..len])
}
