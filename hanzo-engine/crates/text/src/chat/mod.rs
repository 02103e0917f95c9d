//! Turns a chat into the text and the tokens of a prompt.
//!
//! The prompt is what transformers' `apply_chat_template` would write. But templates differ in what they accept,
//! and many drop or refuse tools, system messages or images. So when a model is loaded, `probe` renders sample chats
//! to learn what its template supports, and how the model spells its replies. For each request, `history` then rewrites the messages into that subset.
//!
//! A control token that a message only quotes must stay text, or a user could forge a turn. So
//! [`ChatRenderer::encode`] puts a marker character inside each quoted one, and renders the chat a second time.

mod history;
mod message_json;
pub mod placeholders;
mod probe;
mod stand_in;
mod validate;

use std::sync::Arc;

use hanzo_engine_core::request::Attachment;
use hanzo_engine_core::{Error, Message, Result, TextMessages, Tool};
use history::SystemTurns;
use message_json::ArgumentsForm;
use placeholders::{EncodedPrompt, PlaceholderExpansions};
use probe::{TemplateSupport, ToolListing};
use serde_json::{Map, Value};
use stand_in::StandIns;
pub use validate::{is_oversized, validate};

use crate::Tokenizer;
use crate::chat_template::ChatTemplate;
use crate::tokenizer::unused_character;
use crate::tool_parser::{ChatSyntax, Vocabulary};

/// How many of a chat's last system messages are looked for in the prompt.
const MAX_CHECKED_INSTRUCTIONS: usize = 16;

type Variables = Map<String, Value>;

/// Renders chats for one model.
pub struct ChatRenderer {
    /// An error here is reported only for chats, since a model with no usable template can still complete raw text.
    template: Result<ChatTemplate>,
    /// The variables that come from the model, such as `bos_token`.
    model_variables: Variables,
    pub syntax: Arc<ChatSyntax>,
    support: TemplateSupport,
    stand_ins: StandIns,
    /// The renderer for chats that have tools, if the model has a second template for those.
    pub(crate) for_tools: Option<Box<Self>>,
}

pub struct RenderedPrompt {
    pub text: String,
    /// The variables that gave the text, for rendering it again.
    variables: Variables,
}

impl ChatRenderer {
    pub fn new(template: Result<ChatTemplate>, model_variables: Variables, vocabulary: Vocabulary) -> Self {
        let support = TemplateSupport::assumed(template.as_ref().map_or("", ChatTemplate::source));
        let syntax = Arc::default();
        let mut renderer =
            Self { template, model_variables, syntax, support, stand_ins: StandIns::new(), for_tools: None };
        renderer.probe(vocabulary);
        renderer
    }

    /// The renderer whose template suits `chat`.
    pub fn for_chat(&self, chat: &TextMessages) -> &Self {
        self.for_tools.as_deref().filter(|_| !chat.offered_tools().is_empty()).unwrap_or(self)
    }

    /// Renders a chat. If the template refuses it or loses a system message, the nearest form of the chat that the
    /// template takes whole is rendered instead.
    pub fn render(&self, chat: &TextMessages) -> Result<RenderedPrompt> {
        validate(chat)?;
        let template = self.template()?;
        let messages = history::adapt_messages(self, chat);
        let has_calls = messages.iter().any(|message| !message.tool_calls.is_empty());
        let arguments_forms: &[_] =
            if has_calls { &[ArgumentsForm::Object, ArgumentsForm::Text] } else { &[ArgumentsForm::Object] };

        let mut variables = self.request_variables(chat);
        let mut first_lossy_prompt = None;
        let mut first_error = None;
        let mut last_tried = Vec::new();
        for system_turns in [SystemTurns::AsGiven, SystemTurns::OneLeading, SystemTurns::None] {
            let arranged = system_turns.arrange(&messages);
            if arranged == last_tried {
                continue;
            }
            for &arguments_form in arguments_forms {
                variables.insert("messages".into(), self.messages_variable(chat, &arranged, arguments_form));
                match self.render_variables(template, &variables) {
                    Ok(text) if shows_instructions(&text, &messages) => {
                        return Ok(RenderedPrompt { text, variables });
                    }
                    Ok(text) => {
                        first_lossy_prompt
                            .get_or_insert_with(|| RenderedPrompt { text, variables: variables.clone() });
                    }
                    Err(error) => {
                        first_error.get_or_insert(error);
                    }
                }
            }
            last_tried = arranged;
        }
        first_lossy_prompt.ok_or_else(|| first_error.unwrap_or_else(ChatTemplate::missing_error))
    }

    /// Tokenizes a rendered chat, and expands the markers of its images and audio.
    ///
    /// Control tokens that the messages only quote stay text, unless the chat sets `parse_control_tokens`.
    pub fn encode(
        &self,
        chat: &TextMessages,
        prompt: &RenderedPrompt,
        tokenizer: &Tokenizer,
        modalities: &[PlaceholderExpansions],
    ) -> Result<EncodedPrompt> {
        let template = self.template()?;
        let marker = unused_character(&prompt.text)?;
        let mut has_quotes = false;
        let mut mark_quotes = |text: &mut String| {
            if !chat.parse_control_tokens && tokenizer.has_control_token(text) {
                *text = tokenizer.mark_control_tokens(text, marker);
                has_quotes = true;
            }
            for modality in modalities {
                has_quotes |= modality.format.mark_quoted(text, marker);
            }
        };
        let mut variables = prompt.variables.clone();
        for (name, value) in &mut variables {
            if !self.model_variables.contains_key(name) {
                for_each_string(value, &mut mark_quotes);
            }
        }

        let marked_text = if has_quotes { Some(self.render_variables(template, &variables)?) } else { None };
        let text = marked_text.as_ref().unwrap_or(&prompt.text);
        let marker = has_quotes.then_some(marker);
        if !modalities.is_empty() {
            return placeholders::encode(text, modalities, marker, tokenizer);
        }
        let mut tokens = tokenizer.encode_marked(text, marker)?;
        if template.is_builtin() || tokenizer.always_adds_bos() {
            tokenizer.ensure_bos(&mut tokens);
        }
        Ok((tokens, Vec::new()))
    }

    fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(Error::clone)
    }

    /// Every template variable but `messages`.
    fn request_variables(&self, chat: &TextMessages) -> Variables {
        let tools = chat.offered_tools();
        let lists_tools = self.support.tool_listing == ToolListing::Variable && !tools.is_empty();
        let tools = if lists_tools { tools.iter().map(Tool::to_json).collect() } else { Value::Null };

        let mut variables = self.model_variables.clone();
        variables.insert("tools".into(), tools);
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), (!chat.continue_final_message).into());
        if let Some(effort) = chat.reasoning_effort {
            variables.insert("reasoning_effort".into(), format!("{effort:?}").to_lowercase().into());
        }
        // Asking for any effort turns thinking on.
        if let Some(enable) = chat.enable_thinking.or(chat.reasoning_effort.map(|_| true)) {
            variables.insert("enable_thinking".into(), enable.into());
            // DeepSeek's name for the same switch.
            variables.insert("thinking".into(), enable.into());
        }
        variables.extend(chat.template_variables.clone());
        variables
    }

    fn messages_variable(&self, chat: &TextMessages, messages: &[Message], form: ArgumentsForm) -> Value {
        let to_json = |message| message_json::to_json(message, form, self.support.needs_content_parts);
        let mut json: Value = messages.iter().map(to_json).collect();
        if self.support.tool_listing == ToolListing::SystemField && !chat.offered_tools().is_empty() {
            let functions: Value = chat.offered_tools().iter().map(message_json::function_json).collect();
            json[0]["tools"] = functions.to_string().into();
        }
        json
    }

    /// Runs the template, and resolves the stand-ins in its output.
    fn render_variables(&self, template: &ChatTemplate, variables: &Variables) -> Result<String> {
        let mut prompt = match &self.support.inline_markers {
            Some(markers) => template.render(&flatten_content_parts(variables, markers))?,
            None => template.render(variables)?,
        };
        let continues_message = variables["add_generation_prompt"] == false;
        if continues_message {
            prompt = self.stand_ins.cut_at_end_of_message(prompt)?;
        }
        Ok(self.stand_ins.spell_calls(prompt))
    }
}

/// Joins each message's content parts into one text, with `markers` standing for images and audio.
fn flatten_content_parts(variables: &Variables, markers: &[String; 2]) -> Variables {
    let mut variables = variables.clone();
    for message in variables["messages"].as_array_mut().into_iter().flatten() {
        let Some(parts) = message["content"].as_array() else { continue };
        let mut text = String::new();
        for part in parts {
            text += match Attachment::MODALITY_NAMES.iter().position(|name| part["type"] == *name) {
                Some(modality) => &markers[modality],
                None => part["text"].as_str().unwrap_or_default(),
            };
        }
        message["content"] = text.into();
    }
    variables
}

/// Whether the prompt has kept the system and developer messages.
///
/// Only the start of each is looked for, since templates trim them and take out switches such as `/no_think`.
fn shows_instructions(prompt: &str, messages: &[Message]) -> bool {
    let instructions = messages.iter().rev().filter(|message| message.is_instruction());
    instructions.take(MAX_CHECKED_INSTRUCTIONS).all(|message| {
        let start = message.text.trim_start().split(['/', '\n']).next().unwrap_or_default();
        prompt.contains(start.trim_end())
    })
}

/// Visits every string in `value`, including the keys of objects.
fn for_each_string(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => {
            for item in items {
                for_each_string(item, visit);
            }
        }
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
