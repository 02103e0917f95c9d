//! Derives a model's [`ChatSyntax`] from its chat template.
//!
//! A template renders earlier replies as the model was trained to write them. So `probe` renders replies in which
//! every name and value is a word that no template has, and whatever stands around those words is markup. Where two
//! pieces of markup meet, a second render with one more call or argument shows the border between them.
//!
//! `sections` finds the markup of reasoning and answers, `calls` that of calls, and `arguments` that inside a call.
//! A format is used only if the parser, following it, reads some harder calls back from the template's own text.

mod arguments;
mod calls;
mod diff;
mod probe;
mod sections;

use std::sync::Arc;

use serde_json::{Map, Value};

use self::calls::CallProbe;
use self::probe::Probe;
use super::formats::{self, FALLBACK};
use super::syntax::ChatSyntax;
use crate::Tokenizer;
use crate::chat_template::ChatTemplate;

/// What is known of a model's tokens.
#[derive(Clone, Copy, Default)]
pub struct Vocabulary<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    /// The texts of the tokens at which generation stops.
    pub end_tokens: &'a [String],
}

impl Vocabulary<'_> {
    fn has_token(self, text: &str) -> bool {
        self.tokenizer.is_some_and(|tokenizer| tokenizer.token_to_id(text).is_some())
    }

    fn is_control(self, text: &str) -> bool {
        self.tokenizer
            .is_some_and(|tokenizer| tokenizer.token_to_id(text).is_some_and(|id| tokenizer.is_control(id)))
    }
}

/// The syntax for a template that renders no probe, from what its `source` names.
pub(crate) fn assumed_syntax(source: &str, vocabulary: Vocabulary) -> ChatSyntax {
    let reasoning = formats::reasoning_tags(source, |token| vocabulary.has_token(token));
    formats::harmony(source).unwrap_or(ChatSyntax { reasoning, ..ChatSyntax::default() })
}

/// `variables` are those that come from the model. A template that `lists_tools` never gets the fallback format,
/// since its model was trained on another.
pub(crate) fn derive_syntax(
    template: &ChatTemplate,
    variables: &Map<String, Value>,
    vocabulary: Vocabulary,
    needs_content_parts: bool,
    lists_tools: bool,
) -> ChatSyntax {
    let source = template.source();
    if let Some(harmony) = formats::harmony(source) {
        return harmony;
    }
    let probe = Probe::new(template, variables, needs_content_parts);
    let rendered_reasoning = sections::reasoning_before_answer(&probe);
    let reasoning = rendered_reasoning
        .clone()
        .or_else(|| sections::reasoning_in_prompt(&probe))
        .or_else(|| formats::reasoning_tags(source, |token| vocabulary.has_token(token)));

    // A token inside the closing markup of reasoning ends a message, and the reply goes on.
    let mut end_tokens = vocabulary.end_tokens.to_vec();
    end_tokens.retain(|token| reasoning.as_ref().is_none_or(|tags| !tags.close.contains(token)));
    let vocabulary = Vocabulary { end_tokens: &end_tokens, ..vocabulary };

    let mut syntax = ChatSyntax { reasoning: reasoning.clone(), ..ChatSyntax::default() };
    syntax.answer_starts.extend(sections::answer_start(&probe, reasoning.as_ref()));

    match CallProbe::new(&probe, reasoning.as_ref()).map(|calls| (calls.derive(vocabulary), calls)) {
        Some((Ok((format, end_of_calls)), calls)) => {
            if rendered_reasoning.is_none()
                && let Some(tags) = sections::reasoning_before_call(&probe, &calls, &format)
            {
                syntax.reasoning = Some(tags);
            }
            if !syntax.answer_starts.is_empty() {
                syntax.answer_starts.extend(sections::preamble_start(&calls));
                syntax.answer_starts.dedup();
            }
            syntax.tool_calls = Ok(format);
            syntax.end_of_calls = end_of_calls;
        }
        Some((Err(reason), _)) => syntax.tool_calls = Err(reason),
        None => {
            let format = formats::built_in(source).map(Arc::new);
            syntax.tool_calls = format.ok_or("it lists tools, but never renders a call");
        }
    }
    if syntax.tool_calls.is_err() && !lists_tools {
        syntax.tool_calls = Ok(Arc::clone(&FALLBACK));
    }
    syntax.answer_end = sections::answer_end(&probe, vocabulary, &syntax);
    syntax
}
