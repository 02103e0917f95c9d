//! Derives the markup around calls, and checks the whole format against the template.

use std::sync::Arc;

use hanzo_engine_core::TextMessages;
use serde_json::{Value, json};

use super::arguments::{self, HARD_TEXT, TEXT};
use super::diff::{common_prefix_len, common_suffix_len, split_end, with_index_slots};
use super::probe::{self, FLAG_KEY, LIST_KEY, NOTE_KEY, NUMBER_KEY, OBJECT_KEY, Probe, TEXT_KEY, TOOL_NAMES};
use super::{Vocabulary, sections};
use crate::tool_parser::OutputParser;
use crate::tool_parser::landmarks::Envelope;
use crate::tool_parser::markup::{self, ID, NAME, atoms};
use crate::tool_parser::syntax::{CallSpelling, ChatSyntax, Origin, ReasoningTags, ToolCallFormat};

/// Mistral's templates take only ids of nine letters and digits.
const IDS: [&str; 2] = ["probeidxa", "probeidxb"];

/// Renders calls, in a form of message that the template shows.
pub(super) struct CallProbe<'a> {
    probe: &'a Probe<'a>,
    reasoning: Option<&'a ReasoningTags>,
    /// Whether the message's content is null, and not an empty text.
    has_null_content: bool,
    /// Whether arguments are given as a string of JSON, and not as an object.
    has_text_arguments: bool,
    /// Whether ids are like `functions.NAME:0`, for a template that shows a call's id and not its name.
    has_names_in_ids: bool,
}

impl<'a> CallProbe<'a> {
    /// It is `None` if the template never renders a call.
    pub fn new(probe: &'a Probe<'a>, reasoning: Option<&'a ReasoningTags>) -> Option<Self> {
        let mut nearest = None;
        for has_names_in_ids in [false, true] {
            for has_text_arguments in [false, true] {
                for has_null_content in [true, false] {
                    let form =
                        Self { probe, reasoning, has_null_content, has_text_arguments, has_names_in_ids };
                    let Some(reply) = form.reply(&[sample()]).filter(|reply| reply.contains(NAME)) else {
                        continue;
                    };
                    // Python's spelling of null or of the arguments shows that the template expects text there.
                    if !reply.contains("None") && !reply.contains(&format!("{{'{TEXT_KEY}': '{TEXT}'}}")) {
                        return Some(form);
                    }
                    nearest.get_or_insert(form);
                }
            }
        }
        nearest
    }

    /// The format, and any control token that ends a turn of calls in the place of the usual end token.
    pub fn derive(
        &self,
        vocabulary: Vocabulary,
    ) -> Result<(Arc<ToolCallFormat>, Option<String>), &'static str> {
        let (arguments, sample_text) =
            arguments::derive(self).ok_or("its calls have neither JSON nor pairs of a key and a value")?;
        let [sorts_arguments, sorts_members] = arguments::sorts_keys(self);
        let spelling = CallSpelling { arguments, sorts_arguments, sorts_members, ..CallSpelling::default() };
        let (mut spelling, end_of_calls) = self
            .add_call_markup(spelling, &sample_text, vocabulary)
            .ok_or("it repeats a call's arguments")?;
        put_name_first(&mut spelling);
        if !spelling.head.contains(NAME) || spelling.before_calls.contains(NAME) {
            return Err("its calls do not each have their tool's name before their arguments");
        }
        spelling.empty_call = self.empty_call(&spelling, vocabulary);

        let format = Arc::new(ToolCallFormat::new(Origin::Derived, spelling));
        if !self.reads_back(&format) {
            return Err("the calls that it renders cannot be read back without loss");
        }
        Ok((format, end_of_calls))
    }

    /// What the model would write for one call for each of `arguments`, with slots for names and ids.
    pub fn reply(&self, arguments: &[Value]) -> Option<String> {
        Some(with_slots(&self.render(&self.message(arguments))?))
    }

    /// The same for one call that has `text` before it.
    pub fn reply_with_text(&self, text: &str) -> Option<String> {
        let mut message = self.sample_message();
        message["content"] = self.probe.message("assistant", text)["content"].take();
        Some(with_slots(&self.render(&message)?))
    }

    pub fn sample_message(&self) -> Value {
        self.message(&[sample()])
    }

    fn message(&self, arguments: &[Value]) -> Value {
        let call = |(index, arguments): (usize, &Value)| {
            let name = TOOL_NAMES[index];
            let id =
                if self.has_names_in_ids { format!("functions.{name}:{index}") } else { IDS[index].into() };
            let arguments =
                if self.has_text_arguments { arguments.to_string().into() } else { arguments.clone() };
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        };
        let mut message = self.probe.message("assistant", "");
        if self.has_null_content {
            message["content"] = Value::Null;
        }
        message["tool_calls"] = arguments.iter().enumerate().map(call).collect();
        message
    }

    fn render(&self, message: &Value) -> Option<String> {
        let turn = self.probe.turn(message)?;
        Some(sections::without_reasoning(self.probe.after_prompt(&turn), self.reasoning).into())
    }

    /// Fills in the markup around arguments. `sample_text` is how the template writes the sample's arguments.
    fn add_call_markup(
        &self,
        mut spelling: CallSpelling,
        sample_text: &str,
        vocabulary: Vocabulary,
    ) -> Option<(CallSpelling, Option<String>)> {
        let two_calls = self.reply(&[sample(), sample()]).unwrap_or_default();
        let [before, middle, after] = two_calls.split(sample_text).collect::<Vec<_>>()[..] else {
            let one_call = self.reply(&[sample()])?;
            let (head, after) =
                one_call.split_once(sample_text).filter(|(_, after)| !after.contains(TEXT))?;
            spelling.head = head.into();
            spelling.tail = self.without_turn_end(after, vocabulary).into();
            return Some((spelling, None));
        };
        let written = self.without_turn_end(after, vocabulary);

        // The text between the two calls' arguments is a tail, what stands between calls, and a head.
        let head_len = common_suffix_len(before, middle);
        let (before_calls, first_head) = split_end(before, head_len);
        let (middle, second_head) = split_end(middle, head_len);
        let tail_len = common_prefix_len(middle, written);
        let (first_tail, between_calls) = middle.split_at(tail_len);
        let (second_tail, mut after_calls) = written.split_at(tail_len);

        let lacks_usual_end = written.len() == after.trim_end().len();
        let last_atom =
            atoms(after_calls).last().filter(|atom| lacks_usual_end && vocabulary.is_control(atom));
        if let Some(token) = last_atom {
            after_calls = split_end(after_calls, token.len()).0;
        }
        spelling.before_calls = before_calls.into();
        spelling.head = with_index_slots(first_head, second_head);
        spelling.tail = with_index_slots(first_tail, second_tail);
        spelling.between_calls = Some(between_calls.into());
        spelling.after_calls = after_calls.into();
        Some((spelling, last_atom.map(String::from)))
    }

    /// `text` up to the end token. If none is known, it is cut before the ending that an answer has too.
    fn without_turn_end<'t>(&self, text: &'t str, vocabulary: Vocabulary) -> &'t str {
        let text = text.trim_end();
        let own_len = text.len() - common_suffix_len(text, self.probe.answer_ending().trim());
        let end_token = sections::first_end_token(text, vocabulary);
        let len = end_token.filter(|&len| len <= own_len + sections::MAX_ENDING_BYTES).unwrap_or(own_len);
        text[..len].trim_end()
    }

    /// The markup of a call with no arguments, if the head and the tail do not make it.
    fn empty_call(&self, spelling: &CallSpelling, vocabulary: Vocabulary) -> Option<String> {
        let text = self.render(&self.message(&[json!({})]))?;
        let is_spelt = |arguments| {
            markup::read(
                &format!("{}{}{arguments}{}", spelling.before_calls, spelling.head, spelling.tail),
                &text,
            )
            .is_ok()
        };
        if is_spelt("") || is_spelt("{}") {
            return None;
        }
        let reply = with_slots(&text);
        let call = self.without_turn_end(reply.strip_prefix(&spelling.before_calls)?, vocabulary);
        Some(call.strip_suffix(&spelling.after_calls).unwrap_or(call).into())
    }

    /// Whether the parser gets the same calls back from the template's text, with values of every kind.
    fn reads_back(&self, format: &Arc<ToolCallFormat>) -> bool {
        let object = json!({TEXT_KEY: HARD_TEXT, FLAG_KEY: false});
        let every_kind = json!({
            TEXT_KEY: HARD_TEXT,
            NOTE_KEY: "12",
            NUMBER_KEY: -1.5,
            FLAG_KEY: true,
            LIST_KEY: [object, object],
            OBJECT_KEY: object,
        });
        let mut turns = vec![vec![every_kind.clone()], vec![json!({})]];
        if format.allows_parallel_calls() {
            turns.push(vec![sample(), every_kind]);
        }
        let syntax = Arc::new(ChatSyntax { tool_calls: Ok(Arc::clone(format)), ..ChatSyntax::default() });
        let mut chat = TextMessages::new();
        chat.tools = probe::tools();

        turns.iter().all(|arguments| {
            let Ok(mut parser) = OutputParser::new(&syntax, &chat, "") else { return false };
            let text = self.render(&self.message(arguments)).unwrap_or_default();
            let calls = parser.push(&text, true).tool_calls;
            let found =
                calls.iter().map(|call| (call.name.as_deref(), serde_json::from_str(&call.arguments).ok()));
            found.eq(TOOL_NAMES
                .iter()
                .zip(arguments)
                .map(|(&name, arguments)| (Some(name), Some(arguments.clone()))))
        })
    }
}

/// The simplest arguments: one string.
pub(super) fn sample() -> Value {
    json!({TEXT_KEY: TEXT})
}

fn with_slots(text: &str) -> String {
    let names = TOOL_NAMES.map(|name| (name, NAME));
    let ids = IDS.map(|id| (id, ID));
    names.iter().chain(&ids).fold(text.into(), |text, (word, slot)| text.replace(word, &slot.to_string()))
}

/// Respells a JSON object that has the name after the arguments, since a grammar must know the tool first.
fn put_name_first(spelling: &mut CallSpelling) {
    if !spelling.head.contains(NAME)
        && let Some(Envelope { name_key, arguments_key, before, after, .. }) = Envelope::find(spelling)
    {
        spelling.head = format!("{before}{{\"{name_key}\": \"{NAME}\", \"{arguments_key}\": ");
        spelling.tail = format!("}}{after}");
    }
}
