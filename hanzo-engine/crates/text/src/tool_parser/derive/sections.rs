//! Derives the markup around reasoning, and around the text for the user.

use super::Vocabulary;
use super::calls::CallProbe;
use super::diff::common_prefix_len;
use super::probe::{ANSWER, Probe, THOUGHT, after, with_reasoning};
use crate::tool_parser::markup::{self, NAME, atoms, is_tag, tag_suffixes};
use crate::tool_parser::syntax::{ChatSyntax, ReasoningTags, ToolCallFormat};

/// The most markup that a model writes to end its turn. Anything longer is a turn that the template adds.
pub(super) const MAX_ENDING_BYTES: usize = 64;

/// The tags of a template that renders reasoning before an answer.
pub(super) fn reasoning_before_answer(probe: &Probe) -> Option<ReasoningTags> {
    let turn = probe.turn(&with_reasoning(probe.message("assistant", ANSWER), THOUGHT))?;
    let (before, rest) = split_at_thought(&turn)?;
    let between = rest.split_once(ANSWER)?.0.trim();
    // An answer may have markup of its own, which it also has with no reasoning before it.
    let answer_start = text_before_answer(probe).unwrap_or_default();
    let close = between.strip_suffix(answer_start.trim()).filter(|close| !close.trim().is_empty());
    tags(probe, before, close.unwrap_or(between))
}

/// The tags of a template that keeps reasoning only before calls.
pub(super) fn reasoning_before_call(
    probe: &Probe,
    calls: &CallProbe,
    format: &ToolCallFormat,
) -> Option<ReasoningTags> {
    let turn = probe.turn(&with_reasoning(calls.sample_message(), THOUGHT))?;
    let (before, rest) = split_at_thought(&turn)?;
    let opening = format!("{}{}", format.spelling.before_calls, format.spelling.head);
    let (close_len, _) =
        rest.char_indices().find(|&(start, _)| markup::read(&opening, &rest[start..]).is_ok())?;
    tags(probe, before, &rest[..close_len])
}

/// The tags of a template that turns thinking off by closing it in the generation prompt.
pub(super) fn reasoning_in_prompt(probe: &Probe) -> Option<ReasoningTags> {
    let close = atoms(probe.plain_prompt.trim_end()).last()?;
    let name = close.strip_prefix("</").filter(|name| name.ends_with('>'))?;
    let is_switch = !probe.thinking_prompt.trim_end().ends_with(close);
    is_switch.then(|| ReasoningTags::new(&format!("<{name}"), close))
}

/// The text on both sides of the reasoning, if a turn shows that exactly once.
fn split_at_thought(turn: &str) -> Option<(&str, &str)> {
    turn.split_once(THOUGHT).filter(|(_, rest)| !rest.contains(THOUGHT))
}

/// `before` is the turn up to the reasoning, of which only the end is the opening tag.
fn tags(probe: &Probe, before: &str, close: &str) -> Option<ReasoningTags> {
    let prompt = &probe.thinking_prompt;
    let written_by_model = after(prompt, before);
    let only_in_prompt = &prompt[common_prefix_len(prompt, before)..];
    // If the prompt opens the reasoning, the tag is as much of its end as tells it from a prompt that does not.
    let is_telling =
        |end: &&str| *prompt == probe.plain_prompt || !probe.plain_prompt.trim_end().ends_with(end);
    let before = before.trim_end();
    let end_of_prompt = tag_suffixes(before).filter(is_telling).last().or(before.lines().last());

    let candidates = [written_by_model, only_in_prompt, end_of_prompt.unwrap_or_default()];
    let open = candidates.into_iter().find(|open| !open.trim().is_empty() && open.trim() != close.trim())?;
    (!close.trim().is_empty()).then(|| ReasoningTags::new(open, close))
}

/// What the model writes before an answer that has no reasoning.
fn text_before_answer(probe: &Probe) -> Option<String> {
    let turn = probe.turn(&probe.message("assistant", ANSWER))?;
    Some(probe.after_prompt(turn.split_once(ANSWER)?.0).into())
}

/// `text` without the empty reasoning that it may start with.
pub(super) fn without_reasoning<'t>(text: &'t str, reasoning: Option<&ReasoningTags>) -> &'t str {
    let tags = reasoning.into_iter().flat_map(|tags| [&tags.open, &tags.close]);
    tags.fold(text, |text, tag| markup::read(tag, text).map_or(text, |found| found.rest))
}

pub(super) fn answer_start(probe: &Probe, reasoning: Option<&ReasoningTags>) -> Option<String> {
    let turn = probe.turn(&probe.message("assistant", ANSWER))?;
    let (before, _) = turn.split_once(ANSWER)?;
    let start = without_reasoning(probe.after_prompt(before), reasoning);
    // Plain words are markup only after a whole generation prompt. Otherwise they may be the name of a role.
    let follows_prompt = probe.has_generation_prompt && before.starts_with(&probe.plain_prompt);
    let first = atoms(start.trim_start()).next()?;
    (follows_prompt || is_tag(first)).then(|| start.into())
}

/// The markup before text that a call follows, which may differ from that before a final answer.
pub(super) fn preamble_start(calls: &CallProbe) -> Option<String> {
    let reply = calls.reply_with_text(ANSWER)?;
    let (start, _) = reply.split_once(ANSWER)?;
    (!start.trim().is_empty() && !start.contains(NAME)).then(|| start.into())
}

/// The markup between an answer and the end token. `syntax` has all the other markup.
pub(super) fn answer_end(probe: &Probe, vocabulary: Vocabulary, syntax: &ChatSyntax) -> String {
    let ending = probe.answer_ending();
    let ending = ending.trim();
    let Some(first_tag) = atoms(ending).next().filter(|atom| is_tag(atom)) else { return String::new() };
    // A tag that other markup has too reaches the parser, which must not take it for text.
    let reaches_parser = syntax.all_markup().iter().any(|markup| markup.contains(first_tag));
    match first_end_token(ending, vocabulary) {
        Some(len) if len <= MAX_ENDING_BYTES => ending[..len].trim_end().into(),
        _ if reaches_parser || !syntax.answer_starts.is_empty() => first_tag.into(),
        _ => String::new(),
    }
}

/// Where in `text` generation would stop.
pub(super) fn first_end_token(text: &str, vocabulary: Vocabulary) -> Option<usize> {
    vocabulary.end_tokens.iter().filter_map(|token| text.find(token)).min()
}
