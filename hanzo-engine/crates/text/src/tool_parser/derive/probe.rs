//! Renders a one-question chat with some reply, and picks out the text that the model would have written.

use hanzo_engine_core::Tool;
use serde_json::{Map, Value, json};

use super::diff::common_prefix_len;
use crate::chat_template::ChatTemplate;
use crate::tool_parser::markup::tag_suffixes;

const QUESTION: &str = "probe_question";
pub(super) const ANSWER: &str = "probe_answer";
pub(super) const THOUGHT: &str = "probe_thought";
pub(super) const TOOL_NAMES: [&str; 2] = ["probe_first_tool", "probe_second_tool"];

/// The tools' parameters. The two strings are not in alphabetical order, which shows whether keys are sorted.
pub(super) const TEXT_KEY: &str = "probe_text";
pub(super) const NOTE_KEY: &str = "probe_note";
pub(super) const NUMBER_KEY: &str = "probe_number";
pub(super) const FLAG_KEY: &str = "probe_flag";
pub(super) const LIST_KEY: &str = "probe_list";
pub(super) const OBJECT_KEY: &str = "probe_object";

pub(super) struct Probe<'a> {
    template: &'a ChatTemplate,
    variables: Map<String, Value>,
    needs_content_parts: bool,
    /// The generation prompt from the question on, with thinking turned on.
    pub thinking_prompt: String,
    /// The same with thinking turned off.
    pub plain_prompt: String,
    /// Whether asking for a generation prompt adds anything.
    pub has_generation_prompt: bool,
}

pub(super) fn tools() -> Vec<Tool> {
    let typed = |name: &str| json!({"type": name, "description": "A value."});
    let mut object = typed("object");
    object["properties"] = json!({TEXT_KEY: typed("string"), FLAG_KEY: typed("boolean")});
    let mut list = typed("array");
    list["items"] = object.clone();
    let properties = json!({
        TEXT_KEY: typed("string"),
        NOTE_KEY: typed("string"),
        NUMBER_KEY: typed("number"),
        FLAG_KEY: typed("boolean"),
        LIST_KEY: list,
        OBJECT_KEY: object,
    });
    let parameters = json!({"type": "object", "properties": properties, "required": []});
    let tool = |name| Tool::new(name).with_description("A tool.").with_parameters(parameters.clone());
    TOOL_NAMES.map(tool).into()
}

/// `message` with reasoning, under each name by which templates read it.
pub(super) fn with_reasoning(mut message: Value, reasoning: &str) -> Value {
    for field in ["reasoning_content", "reasoning", "thinking"] {
        message[field] = reasoning.into();
    }
    message
}

impl<'a> Probe<'a> {
    pub fn new(
        template: &'a ChatTemplate,
        variables: &Map<String, Value>,
        needs_content_parts: bool,
    ) -> Self {
        let mut probe = Self {
            template,
            variables: variables.clone(),
            needs_content_parts,
            thinking_prompt: String::new(),
            plain_prompt: String::new(),
            has_generation_prompt: false,
        };
        probe.variables.insert("documents".into(), Value::Null);
        probe.variables.insert("tools".into(), tools().iter().map(Tool::to_json).collect());
        if probe.render(None, true, true).is_none() {
            probe.variables.insert("tools".into(), Value::Null);
        }
        probe.thinking_prompt = probe.render(None, true, true).unwrap_or_default();
        probe.plain_prompt = probe.render(None, true, false).unwrap_or_default();
        probe.has_generation_prompt =
            probe.render(None, false, true).as_ref() != Some(&probe.thinking_prompt);
        probe
    }

    pub fn message(&self, role: &str, text: &str) -> Value {
        let content =
            if self.needs_content_parts { json!([{"type": "text", "text": text}]) } else { json!(text) };
        json!({"role": role, "content": content})
    }

    /// All that follows the question, in a chat that ends with `reply`.
    pub fn turn(&self, reply: &Value) -> Option<String> {
        // Some templates demand a field for reasoning.
        let with_field = || self.render(Some(with_reasoning(reply.clone(), "")), false, true);
        self.render(Some(reply.clone()), false, true).or_else(with_field)
    }

    /// The part of a [`turn`](Self::turn) that no generation prompt has.
    pub fn after_prompt<'t>(&self, turn: &'t str) -> &'t str {
        let rests = [&self.thinking_prompt, &self.plain_prompt].map(|prompt| after(prompt, turn));
        rests.into_iter().min_by_key(|rest| rest.len()).unwrap_or(turn)
    }

    /// What follows the text of an answer, up to the end of the chat.
    pub fn answer_ending(&self) -> String {
        let turn = self.turn(&self.message("assistant", ANSWER)).unwrap_or_default();
        turn.split_once(ANSWER).map_or("", |(_, ending)| ending).into()
    }

    fn render(&self, reply: Option<Value>, add_generation_prompt: bool, thinking: bool) -> Option<String> {
        let mut variables = self.variables.clone();
        let messages = [self.message("user", QUESTION)].into_iter().chain(reply);
        variables.insert("messages".into(), messages.collect());
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        for name in ["enable_thinking", "thinking"] {
            variables.insert(name.into(), thinking.into());
        }
        let text = self.template.render(&variables).ok()?;
        Some(text.rsplit_once(QUESTION)?.1.into())
    }
}

/// The part of `turn` that `prompt` lacks.
pub(super) fn after<'t>(prompt: &str, turn: &'t str) -> &'t str {
    let (shared, rest) = turn.split_at(common_prefix_len(prompt, turn));
    // A prompt may have an instruction that the turn lacks, and only then the header that they share.
    let mut headers = tag_suffixes(&prompt[shared.len()..]);
    headers.find_map(|header| rest.strip_prefix(header)).unwrap_or(rest)
}
