//! Finds out what a chat template supports, by rendering sample chats and looking for their text in the prompt.

use std::sync::Arc;

use hanzo_engine_core::{AudioInput, Image, Message, TextMessageRole, TextMessages, Tool, ToolCallResponse};

use super::ChatRenderer;
use super::placeholders::PlaceholderFormat;
use crate::chat_template::ChatTemplate;
use crate::tool_parser::markup::{INDEX, NAME};
use crate::tool_parser::{Origin, Vocabulary, assumed_syntax, derive_syntax};

pub(super) struct TemplateSupport {
    pub tool_listing: ToolListing,
    /// Whether the template shows earlier tool calls. If not, they are written into the messages' text.
    pub shows_calls: bool,
    /// Whether the template has a turn for a tool's result. If not, the result becomes a user turn.
    pub shows_results: bool,
    pub call_ids: CallIds,
    pub knows_developer_role: bool,
    /// Whether the template refuses a message of the assistant that has no field for reasoning.
    pub needs_reasoning: bool,
    /// Whether the template takes even plain text as a list of content parts.
    pub needs_content_parts: bool,
    /// For a template that takes only text, the text that stands for an image and for audio.
    pub inline_markers: Option<[String; 2]>,
}

/// The form of the ids of earlier calls that a model was trained on.
#[derive(Clone, Copy)]
pub(super) enum CallIds {
    Any,
    /// Nine letters and digits, as Mistral's are.
    NineCharacters,
    /// `functions.NAME:NUMBER`, as Kimi's are.
    NameAndNumber,
}

/// How the model is shown its tools.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolListing {
    /// The template reads the variable `tools`.
    Variable,
    /// The template reads the field `tools` of the system message, as Phi 4 Mini's does.
    SystemField,
    /// The template has no tools, so the engine lists them in the system message's text.
    SystemText,
}

impl TemplateSupport {
    /// The starting point for probing, under which messages reach the template unchanged.
    pub fn assumed(source: &str) -> Self {
        Self {
            tool_listing: ToolListing::Variable,
            shows_calls: true,
            shows_results: true,
            call_ids: CallIds::Any,
            knows_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            needs_reasoning: false,
            needs_content_parts: false,
            inline_markers: None,
        }
    }
}

fn chat_with_tool() -> TextMessages {
    let mut chat = TextMessages::new().add_message(TextMessageRole::User, "probe_question");
    chat.tools.push(Tool::new("probe_tool").with_description("probe_text"));
    chat
}

impl ChatRenderer {
    pub(super) fn probe(&mut self, vocabulary: Vocabulary) {
        if self.probe_content_parts() || self.shows(&chat_with_tool(), "probe_question") {
            self.probe_reasoning_field();
            self.probe_tools(vocabulary);
        } else {
            // More probes would learn nothing, and each may run until the template is out of fuel.
            let source = self.template.as_ref().map_or("", ChatTemplate::source);
            self.syntax = Arc::new(assumed_syntax(source, vocabulary));
            self.write_tools_as_text();
        }
    }

    /// Returns whether the template shows a message at all.
    fn probe_content_parts(&mut self) -> bool {
        let chat = TextMessages::new().add_message(TextMessageRole::User, "probe_text");
        if self.shows(&chat, "probe_text") {
            return true;
        }
        self.support.needs_content_parts = true;
        self.support.needs_content_parts = self.shows(&chat, "probe_text");
        self.support.needs_content_parts
    }

    fn probe_reasoning_field(&mut self) {
        let chat = TextMessages::new()
            .add_message(TextMessageRole::User, "?")
            .add_message(TextMessageRole::Assistant, "probe_text");
        if !self.shows(&chat, "probe_text") {
            self.support.needs_reasoning = true;
            self.support.needs_reasoning = self.shows(&chat, "probe_text");
        }
    }

    /// Derives the syntax of replies, and finds out how much of tools, calls and results the template shows.
    fn probe_tools(&mut self, vocabulary: Vocabulary) {
        let chat = chat_with_tool();
        if !self.shows(&chat, "probe_text") {
            self.support.tool_listing = ToolListing::SystemField;
            if !self.shows(&chat, "probe_text") {
                self.support.tool_listing = ToolListing::SystemText;
            }
        }

        let Ok(template) = &self.template else { return };
        let lists_tools = self.support.tool_listing != ToolListing::SystemText;
        let needs_content_parts = self.support.needs_content_parts;
        self.syntax = Arc::new(derive_syntax(
            template,
            &self.model_variables,
            vocabulary,
            needs_content_parts,
            lists_tools,
        ));
        let format = self.syntax.tool_calls.clone().ok();
        if format.as_ref().is_some_and(|format| format.origin == Origin::Fallback) {
            return self.write_tools_as_text();
        }

        let with_call = |id: &str| {
            let call = ToolCallResponse::new(id, "probe_tool", r#"{"probe_key": 1}"#);
            chat.clone()
                .push(Message::new(TextMessageRole::Assistant, "").with_tool_calls(vec![call]))
                .push(Message::new(TextMessageRole::Tool, "probe_result").with_tool_call_id(id))
        };
        let chat = with_call("call00001");
        self.support.shows_calls = self.shows(&chat, "probe_key") && self.shows(&chat, "probe_result");
        // This renders again, since a template may accept the result once the call before it has become text.
        self.support.shows_results = self.shows(&chat, "probe_result");

        let opening =
            format.map(|format| format!("{}{}", format.spelling.before_calls, format.spelling.head));
        let opening = opening.unwrap_or_default();
        let refuses_long_ids =
            self.support.shows_calls && self.render(&with_call("call_0123456789abcdef")).is_err();
        if refuses_long_ids || opening.contains("[TOOL_CALLS]") {
            self.support.call_ids = CallIds::NineCharacters;
        } else if opening.contains(&format!("functions.{NAME}:{INDEX}")) {
            self.support.call_ids = CallIds::NameAndNumber;
        }
    }

    /// Finds out whether the markers for images and audio, whose `formats` are given in that order, must be written
    /// into the messages' text.
    pub fn probe_modalities(&mut self, formats: [Option<&PlaceholderFormat>; 2]) {
        let message = Message::new(TextMessageRole::User, "?");
        let (format, message) = match formats {
            [Some(format), _] => (format, message.add_image(Image::from_bytes([]))),
            [None, Some(format)] => (format, message.add_audio(AudioInput::from_bytes([]))),
            [None, None] => return,
        };
        if format.inline_suffix.is_none() {
            return;
        }
        if !self.shows(&TextMessages::new().push(message), format.marker) {
            let markers =
                formats.map(|format| format.map(PlaceholderFormat::inline_marker).unwrap_or_default());
            self.support.inline_markers = Some(markers);
        }
    }

    /// Has the engine write tools, calls and results into the messages' text.
    fn write_tools_as_text(&mut self) {
        self.support.tool_listing = ToolListing::SystemText;
        self.support.shows_calls = false;
        self.support.shows_results = false;
    }

    fn shows(&self, chat: &TextMessages, text: &str) -> bool {
        self.render(chat).is_ok_and(|prompt| prompt.text.contains(text))
    }
}
