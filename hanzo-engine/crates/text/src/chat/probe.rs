//! Finds out what a chat template supports, by rendering sample chats and looking for their text in the prompt.

use hanzo_engine_core::{AudioInput, Image, Message, TextMessageRole, TextMessages, Tool, ToolCallResponse};

use super::ChatRenderer;
use super::placeholders::PlaceholderFormat;
use crate::tool_parser::{CallBody, HERMES};

pub(super) struct TemplateSupport {
    pub tool_listing: ToolListing,
    /// Whether the template shows earlier tool calls. If not, they are written into the messages' text.
    pub shows_calls: bool,
    /// Whether the template has a turn for a tool's result. If not, the result becomes a user turn.
    pub shows_results: bool,
    pub knows_developer_role: bool,
    /// Whether the template takes even plain text as a list of content parts.
    pub needs_content_parts: bool,
    /// For a template that takes only text, the text that stands for an image and for audio.
    pub inline_markers: Option<[String; 2]>,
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
            knows_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            needs_content_parts: false,
            inline_markers: None,
        }
    }
}

impl ChatRenderer {
    pub(super) fn probe_content_parts(&mut self) {
        let chat = TextMessages::new().add_message(TextMessageRole::User, "probe_text");
        if self.shows(&chat, "probe_text") {
            return;
        }
        self.support.needs_content_parts = true;
        if !self.shows(&chat, "probe_text") {
            self.support.needs_content_parts = false;
        }
    }

    /// A template's own handling of tools is used only if its format `is_known`, since the calls that it leads to
    /// must be parsed.
    pub(super) fn probe_tools(&mut self, is_known: bool) {
        if !is_known {
            return self.fall_back_to_hermes();
        }
        let mut chat = TextMessages::new().add_message(TextMessageRole::User, "?");
        chat.tools.push(Tool::new("probe_tool").with_description("probe_text"));
        if !self.shows(&chat, "probe_text") {
            self.support.tool_listing = ToolListing::SystemField;
            if !self.shows(&chat, "probe_text") {
                self.support.tool_listing = ToolListing::SystemText;
            }
        }

        let call = ToolCallResponse::new("call00001", "probe_tool", r#"{"probe_key": 1}"#);
        let chat = chat
            .push(Message::new(TextMessageRole::Assistant, "").with_tool_calls(vec![call]))
            .push(Message::new(TextMessageRole::Tool, "probe_result").with_tool_call_id("call00001"));
        self.support.shows_calls = self.shows(&chat, "probe_key") && self.shows(&chat, "probe_result");
        // This renders again, since a template may accept the result once the call before it has become text.
        self.support.shows_results = self.shows(&chat, "probe_result");

        // The engine can write only the formats whose arguments are JSON.
        let must_write_calls =
            self.support.tool_listing == ToolListing::SystemText || !self.support.shows_calls;
        if must_write_calls && matches!(self.syntax.tool_calls.body, CallBody::Tagged(_)) {
            self.fall_back_to_hermes();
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

    /// Has the engine write tools, calls and results into the messages' text, in the Hermes format.
    fn fall_back_to_hermes(&mut self) {
        self.syntax.tool_calls = &HERMES;
        self.support.tool_listing = ToolListing::SystemText;
        self.support.shows_calls = false;
        self.support.shows_results = false;
    }

    fn shows(&self, chat: &TextMessages, text: &str) -> bool {
        self.render(chat).is_ok_and(|prompt| prompt.text.contains(text))
    }
}
