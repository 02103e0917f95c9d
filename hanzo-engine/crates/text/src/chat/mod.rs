//! From a chat to the text and the tokens of a prompt.

mod history;
pub mod markers;
mod stand_in;

use std::collections::HashSet;

use hanzo_engine_core::request::{Attachment, is_valid_tool_name};
use hanzo_engine_core::{
    Error, Message, Result, TextMessageRole, TextMessages, Tool, ToolCallResponse, ToolChoice,
};
use history::{Arguments, SystemTurns};
use markers::{EncodedPrompt, PlaceholderExpansions, PlaceholderFormat};
use serde_json::{Map, Value, json};
use stand_in::StandIns;

use crate::Tokenizer;
use crate::chat_template::ChatTemplate;
use crate::tokenizer::unused_character;
use crate::tool_parser::{CallBody, ChatSyntax, HERMES, ReasoningTags, ToolCallFormat};

const MAX_ATTACHMENTS: usize = 128;
const MAX_TOOLS: usize = 1024;
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub struct ChatRenderer {
    /// A model whose template is missing or broken can still complete raw text.
    template: Result<ChatTemplate>,
    /// `bos_token` and its like.
    variables: Map<String, Value>,
    pub syntax: ChatSyntax,
    tool_listing: ToolListing,
    /// Whether the template shows earlier calls. If not, they are written into the messages' text.
    shows_calls: bool,
    /// Whether it has a turn for a tool's result. If not, that becomes a turn of the user.
    shows_results: bool,
    stand_ins: StandIns,
    knows_developer: bool,
    /// Whether it takes even plain text as a list of parts.
    needs_parts: bool,
    /// If it takes only text, what stands there for an image and for a recording.
    inlined: Option<[String; 2]>,
}

/// How the model is shown its tools.
#[derive(Clone, Copy, PartialEq)]
enum ToolListing {
    /// The template reads the variable `tools`.
    Variable,
    /// It reads the field `tools` of the system message, as Phi 4 Mini's does.
    SystemField,
    /// The engine describes them in the system message.
    Described,
}

/// A rendered chat.
pub struct RenderedPrompt {
    pub text: String,
    variables: Map<String, Value>,
}

impl ChatRenderer {
    pub fn new(template: Result<ChatTemplate>, variables: Map<String, Value>, tokenizer: &Tokenizer) -> Self {
        let source = template.as_ref().map_or("", ChatTemplate::source);
        let (thinking, native) = (
            ReasoningTags::detect(source, |tag| tokenizer.token_to_id(tag).is_some()),
            ToolCallFormat::detect(source),
        );
        let knows_developer = ["'developer'", "\"developer\""].iter().any(|role| source.contains(role));
        let dialect = ChatSyntax { reasoning: thinking, tool_calls: native.unwrap_or(&HERMES) };
        let mut format = Self {
            template,
            variables,
            syntax: dialect,
            tool_listing: ToolListing::Variable,
            shows_calls: true,
            shows_results: true,
            stand_ins: StandIns::new(),
            knows_developer,
            needs_parts: false,
            inlined: None,
        };

        let greeting = TextMessages::new().add_message(TextMessageRole::User, "probe_text");
        let greets =
            |format: &Self| format.render(&greeting).is_ok_and(|prompt| prompt.text.contains("probe_text"));
        if !greets(&format) {
            format.needs_parts = true;
            format.needs_parts = greets(&format);
        }

        format.probe_tools(native.is_some());
        format
    }

    /// Finds out how much the template does with tools, by rendering some.
    ///
    /// A template's own way is used only if `format_is_known`, since the calls that it leads to must be parsed.
    fn probe_tools(&mut self, format_is_known: bool) {
        let shows = |format: &Self, chat: &TextMessages, text| {
            format_is_known && format.render(chat).is_ok_and(|prompt| prompt.text.contains(text))
        };
        let mut probe = TextMessages::new().add_message(TextMessageRole::User, "?");
        probe.tools.push(Tool::new("probe_tool").with_description("probe_text"));
        if !shows(self, &probe, "probe_text") {
            self.tool_listing = ToolListing::SystemField;
            if !shows(self, &probe, "probe_text") {
                self.tool_listing = ToolListing::Described;
            }
        }

        let call = ToolCallResponse::new("call00001", "probe_tool", r#"{"probe_key": 1}"#);
        let probe = probe
            .push(Message::new(TextMessageRole::Assistant, "").with_tool_calls(vec![call]))
            .push(Message::new(TextMessageRole::Tool, "probe_result").with_tool_call_id("call00001"));
        self.shows_calls = shows(self, &probe, "probe_key") && shows(self, &probe, "probe_result");
        self.shows_results = shows(self, &probe, "probe_result");

        // The engine can write only the formats whose arguments are JSON.
        let must_write_calls = self.tool_listing == ToolListing::Described || !self.shows_calls;
        if must_write_calls && matches!(self.syntax.tool_calls.body, CallBody::Tagged(_)) {
            self.syntax.tool_calls = &HERMES;
            self.tool_listing = ToolListing::Described;
            self.shows_calls = false;
            self.shows_results = false;
        }
    }

    /// Finds out whether the markers of a model's senses must be written into its messages.
    pub fn probe_modalities(&mut self, markups: [Option<&PlaceholderFormat>; 2]) {
        let Some(sight) = markups[0].filter(|markup| markup.inline_suffix.is_some()) else { return };
        let probe = TextMessages::new().add_image_message(
            TextMessageRole::User,
            "?",
            [hanzo_engine_core::Image::from_bytes([])],
        );
        if !self.render(&probe).is_ok_and(|prompt| prompt.text.contains(sight.marker)) {
            self.inlined = Some(markups.map(|own| {
                own.map(|own| [own.marker, own.inline_suffix.unwrap_or("")].concat()).unwrap_or_default()
            }));
        }
    }

    /// Renders the template, and resolves the stand-ins in its messages.
    fn fill(&self, template: &ChatTemplate, variables: &Map<String, Value>) -> Result<String> {
        let mut prompt = self.render_with_inlined_media(template, variables)?;
        if variables["add_generation_prompt"] == false {
            prompt = self.stand_ins.cut_at_end_of_message(prompt)?;
        }
        Ok(self.stand_ins.spell_calls(prompt, self.syntax.tool_calls))
    }

    fn render_with_inlined_media(
        &self,
        template: &ChatTemplate,
        variables: &Map<String, Value>,
    ) -> Result<String> {
        let Some(markers) = &self.inlined else { return template.render(variables) };
        let mut variables = variables.clone();
        for message in variables["messages"].as_array_mut().into_iter().flatten() {
            let written =
                |part: &Value| match Attachment::MODALITY_NAMES.iter().position(|name| part["type"] == *name)
                {
                    Some(sense) => markers[sense].clone(),
                    None => part["text"].as_str().unwrap_or_default().to_owned(),
                };
            if let Some(parts) = message["content"].as_array() {
                message["content"] = parts.iter().map(written).collect::<String>().into();
            }
        }
        template.render(&variables)
    }

    /// The prompt as transformers would write it. Where the template would refuse the chat or lose an
    /// instruction, the nearest chat that it takes whole is rendered instead.
    pub fn render(&self, chat: &TextMessages) -> Result<RenderedPrompt> {
        validate(chat)?;
        let template = self.template.as_ref().map_err(Error::clone)?;
        let messages = history::adapt_messages(self, chat);
        let instructions: Vec<_> = messages.iter().filter(|message| message.is_instruction()).collect();
        let has_calls = messages.iter().any(|message| !message.tool_calls.is_empty());
        let mut variables = self.variables_for(chat);
        let (mut lossy, mut refusal) = (None, None);
        for turns in [SystemTurns::AsGiven, SystemTurns::OneLeading, SystemTurns::None] {
            for arguments in [Arguments::Parsed, Arguments::Text].into_iter().take(1 + usize::from(has_calls))
            {
                let mut listed = history::to_json(&turns.arrange(&messages), arguments, self.needs_parts);
                if self.tool_listing == ToolListing::SystemField && !chat.offered_tools().is_empty() {
                    listed[0]["tools"] = history::tools_field(chat.offered_tools()).into();
                }
                variables.insert("messages".into(), listed);
                match self.fill(template, &variables) {
                    Ok(text) if shows_all(&text, &instructions) => {
                        return Ok(RenderedPrompt { text, variables });
                    }
                    Ok(text) => {
                        _ = lossy.get_or_insert_with(|| RenderedPrompt { text, variables: variables.clone() })
                    }
                    Err(error) => _ = refusal.get_or_insert(error),
                }
            }
        }
        lossy.ok_or_else(|| refusal.unwrap_or_else(ChatTemplate::missing_error))
    }

    /// Control tokens that the chat only quotes stay text, unless it asks otherwise.
    pub fn encode(
        &self,
        chat: &TextMessages,
        prompt: &RenderedPrompt,
        tokenizer: &Tokenizer,
        senses: &[PlaceholderExpansions],
    ) -> Result<EncodedPrompt> {
        let (template, mut variables) =
            (self.template.as_ref().map_err(Error::clone)?, prompt.variables.clone());
        let (marker, mut quotes) = (unused_character(&prompt.text)?, false);
        for (_, value) in variables.iter_mut().filter(|(name, _)| !self.variables.contains_key(*name)) {
            for_each_string(value, &mut |text| {
                if !chat.parse_control_tokens && tokenizer.has_control_token(text) {
                    (*text, quotes) = (tokenizer.mark_control_tokens(text, marker), true);
                }
                senses.iter().for_each(|sense| quotes |= sense.format.mark_quoted(text, marker));
            });
        }
        let marked = quotes.then(|| self.fill(template, &variables)).transpose()?;
        let (text, marker) = (marked.as_ref().unwrap_or(&prompt.text), quotes.then_some(marker));
        if !senses.is_empty() {
            return markers::encode(text, senses, marker, tokenizer);
        }
        let mut tokens = tokenizer.encode_marked(text, marker)?;
        if template.is_builtin() || tokenizer.always_adds_bos() {
            tokenizer.ensure_bos(&mut tokens);
        }
        Ok((tokens, Vec::new()))
    }

    fn variables_for(&self, chat: &TextMessages) -> Map<String, Value> {
        let tools = Some(chat.offered_tools())
            .filter(|tools| self.tool_listing == ToolListing::Variable && !tools.is_empty());
        let mut variables = self.variables.clone();
        variables.insert(
            "tools".into(),
            json!(tools.map(|tools| Vec::from_iter(tools.iter().map(Tool::to_json)))),
        );
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), (!chat.continue_final_message).into());
        if let Some(effort) = chat.reasoning_effort {
            variables.insert("reasoning_effort".into(), format!("{effort:?}").to_lowercase().into());
        }
        if let Some(enable) = chat.enable_thinking.or(chat.reasoning_effort.map(|_| true)) {
            // DeepSeek's name for the same switch.
            variables.extend(["enable_thinking", "thinking"].map(|name| (name.into(), enable.into())));
        }
        variables.extend(chat.template_variables.clone());
        variables
    }
}

pub fn validate(chat: &TextMessages) -> Result<()> {
    if chat.messages.is_empty() {
        return Err(Error::argument("messages", "there must be at least one"));
    }
    if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| chat.template_variables.contains_key(name)) {
        return Err(Error::argument("chat_template_kwargs", format!("`{name}` is set by the engine")));
    }
    if chat.continue_final_message {
        validate_continuation(chat)?;
    }
    if chat.attachments().count() > MAX_ATTACHMENTS {
        return Err(Error::argument(
            "messages",
            format!("they can have at most {MAX_ATTACHMENTS} images and recordings"),
        ));
    }
    if chat.tools.len() > MAX_TOOLS {
        return Err(Error::argument("tools", format!("there can be at most {MAX_TOOLS}")));
    }
    let mut names = HashSet::new();
    for Tool { name, parameters, .. } in &chat.tools {
        let fault = match parameters {
            _ if !is_valid_tool_name(name) => {
                "needs a name of up to 128 letters, digits, `_`, `-`, `.` and `:`"
            }
            _ if !names.insert(name) => "is given twice",
            Some(schema) if !schema.is_object() => "has `parameters` that are not a JSON schema object",
            _ => continue,
        };
        return Err(Error::argument("tools", format!("the tool `{name:.200}` {fault}")));
    }
    match &chat.tool_choice {
        ToolChoice::Required if names.is_empty() => {
            Err(Error::argument("tool_choice", "there are no tools to call"))
        }
        ToolChoice::Named(name) if !names.contains(name) => {
            Err(Error::argument("tool_choice", format!("`{name:.200}` is not one of the tools")))
        }
        _ => Ok(()),
    }
}

fn validate_continuation(chat: &TextMessages) -> Result<()> {
    let fault = match chat.messages.last() {
        Some(last) if last.role != "assistant" => "only a last message of the assistant can be continued",
        Some(last) if !last.tool_calls.is_empty() => {
            "a message with tool calls cannot be continued; add their results"
        }
        _ if chat.requires_tool_call() => "a message cannot be continued when `tool_choice` forces a call",
        _ => return Ok(()),
    };
    Err(Error::argument("continue_final_message", fault))
}

/// Only the start of each is looked for, since templates trim instructions and take switches out of them.
fn shows_all(prompt: &str, instructions: &[&Message]) -> bool {
    const MAX_CHECKED: usize = 16;
    let start =
        |text: &'_ str| text.trim_start().split(['/', '\n']).next().unwrap_or_default().trim_end().to_owned();
    instructions.iter().rev().take(MAX_CHECKED).all(|message| prompt.contains(&start(&message.text)))
}

/// Keys are visited as well as values.
fn for_each_string(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| for_each_string(item, visit)),
        Value::Object(fields) => {
            for (mut key, mut value) in std::mem::take(fields) {
                visit(&mut key);
                for_each_string(&mut value, visit);
                fields.insert(key, value);
            }
        }
        _ => {}
    }
}
