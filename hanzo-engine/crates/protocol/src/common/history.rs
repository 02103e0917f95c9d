//! Builds a chat's messages from a flat run of content blocks, which is how the Responses and Messages APIs send them.

use hanzo_engine_core::request::Attachment;
use hanzo_engine_core::{Image, Message, TextMessageRole, ToolCallResponse};
use hanzo_engine_frontend::RequestBuilder;

/// The messages so far. Each `add_` method adds to the last one.
#[derive(Default)]
pub(crate) struct History {
    messages: Vec<Message>,
}

impl History {
    pub fn begin_message(&mut self, role: &TextMessageRole) {
        self.messages.push(Message::new(role.clone(), ""));
    }

    /// Begins a message, unless the last one already has this role.
    pub fn continue_message(&mut self, role: &TextMessageRole) {
        if self.messages.last().is_none_or(|last| last.role != role.to_string()) {
            self.begin_message(role);
        }
    }

    pub fn begin_tool_result(&mut self, call_id: &str) {
        self.messages.push(Message::new(TextMessageRole::Tool, "").with_tool_call_id(call_id));
    }

    /// Adds text, on a new line if it directly follows other text.
    pub fn add_text(&mut self, text: &str) {
        let message = self.last_message();
        let last_attachment_offset = message.attachments.last().map_or(0, |(offset, _)| *offset);
        if last_attachment_offset < message.text.len() {
            message.text.push('\n');
        }
        message.text.push_str(text);
    }

    pub fn add_image(&mut self, image: Image) {
        let message = self.last_message();
        message.attachments.push((message.text.len(), Attachment::Image(image)));
    }

    pub fn add_reasoning(&mut self, text: &str) {
        self.continue_message(&TextMessageRole::Assistant);
        self.last_message().reasoning.get_or_insert_default().push_str(text);
    }

    pub fn add_tool_call(&mut self, call: ToolCallResponse) {
        self.continue_message(&TextMessageRole::Assistant);
        self.last_message().tool_calls.push(call);
    }

    pub fn into_chat(self) -> RequestBuilder {
        let mut chat = RequestBuilder::new();
        chat.input.messages = self.messages;
        chat
    }

    fn last_message(&mut self) -> &mut Message {
        self.messages.last_mut().expect("a message is begun before it is added to")
    }
}
