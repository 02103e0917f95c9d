//! The messages of a chat.

/// Who a message is from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TextMessageRole {
    /// The person.
    User,
    /// The model.
    Assistant,
    /// Instructions for the whole chat.
    System,
    /// The result of a tool.
    Tool,
    /// Any other role that the model's template knows.
    Custom(String),
}

impl std::fmt::Display for TextMessageRole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::System => "system",
            Self::Tool => "tool",
            Self::Custom(role) => role,
        })
    }
}

/// A chat. Convert it to a [`RequestBuilder`](crate::RequestBuilder) to set sampling options.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TextMessages {
    pub(crate) messages: Vec<(TextMessageRole, String)>,
    pub(crate) enable_thinking: Option<bool>,
    pub(crate) parse_control_tokens: bool,
}

impl TextMessages {
    /// A chat with no messages yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a message.
    pub fn add_message(mut self, role: TextMessageRole, text: impl ToString) -> Self {
        self.messages.push((role, text.to_string()));
        self
    }

    /// Sets `enable_thinking` for the chat template. Models such as Qwen 3 read it.
    pub fn enable_thinking(mut self, enable: bool) -> Self {
        self.enable_thinking = Some(enable);
        self
    }

    /// Lets text such as `<|im_end|>` inside a message become a control token, as it does in transformers.
    ///
    /// By default it stays text, so that a message cannot end its own turn and pose as another.
    pub fn parse_control_tokens(mut self, parse: bool) -> Self {
        self.parse_control_tokens = parse;
        self
    }

    /// Removes all the messages, and keeps the options.
    pub fn clear(mut self) -> Self {
        self.messages.clear();
        self
    }
}
