//! Builds a chat from blocks, which is how the Responses and Messages APIs have one.

use hanzo_engine_core::request::Attachment;
use hanzo_engine_core::{Image, Message, TextMessageRole, ToolCallResponse};
use hanzo_engine_frontend::RequestBuilder;

#[derive(Default)]
pub(crate) struct History(Vec<Message>);

impl History {
    /// Begins a message, which what follows is added to.
    pub fn begin(&mut self, role: &TextMessageRole) {
        self.0.push(Message::new(role.clone(), ""));
    }

    /// The same, unless the last message is of that role.
    pub fn continue_as(&mut self, role: &TextMessageRole) {
        if self.0.last().is_none_or(|last| last.role != role.to_string()) {
            self.begin(role);
        }
    }

    pub fn begin_result(&mut self, call_id: &str) {
        self.0.push(Message::new(TextMessageRole::Tool, "").with_tool_call_id(call_id));
    }

    /// Neighbouring texts get a line each.
    pub fn add_text(&mut self, text: &str) {
        let Message { text: own, attachments, .. } = self.last();
        if attachments.last().map_or(0, |(at, _)| *at) < own.len() {
            own.push('\n');
        }
        own.push_str(text);
    }

    pub fn add_image(&mut self, image: Image) {
        let Message { text, attachments, .. } = self.last();
        attachments.push((text.len(), Attachment::Image(image)));
    }

    pub fn add_reasoning(&mut self, text: &str) {
        self.continue_as(&TextMessageRole::Assistant);
        self.last().reasoning.get_or_insert_default().push_str(text);
    }

    pub fn add_call(&mut self, call: ToolCallResponse) {
        self.continue_as(&TextMessageRole::Assistant);
        self.last().tool_calls.push(call);
    }

    pub fn into_chat(self) -> RequestBuilder {
        self.0.into_iter().fold(RequestBuilder::new(), RequestBuilder::push)
    }

    fn last(&mut self) -> &mut Message {
        self.0.last_mut().expect("a message is begun before it is added to")
    }
}
