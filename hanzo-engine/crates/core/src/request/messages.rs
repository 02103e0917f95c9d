//! The messages of a chat.

use serde_json::{Map, Value};

use crate::{AudioInput, Image, ReasoningEffort, Tool, ToolCallResponse, ToolChoice};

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
    /// Any other role that the model's template knows. `developer` works with every template.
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

/// One message, with all that it can carry. [`TextMessages::add_message`] is enough for plain text.
///
/// It serializes as a message of OpenAI's API, with its files inside it as `data:` URIs. Deserializing takes only those
/// and [public URLs](Image::from_public_url), so a stored message cannot have a file or a private address read.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Message {
    #[doc(hidden)]
    pub role: String,
    #[doc(hidden)]
    pub text: String,
    /// The images and recordings in order, each with its byte offset in `text`.
    #[doc(hidden)]
    pub attachments: Vec<(usize, Attachment)>,
    #[doc(hidden)]
    pub name: Option<String>,
    #[doc(hidden)]
    pub reasoning: Option<String>,
    #[doc(hidden)]
    pub tool_calls: Vec<ToolCallResponse>,
    #[doc(hidden)]
    pub tool_call_id: Option<String>,
}

/// An image or a recording in a message.
#[derive(Clone, Debug, PartialEq)]
pub enum Attachment {
    Image(Image),
    Audio(AudioInput),
}

impl Attachment {
    /// The `type` that chat templates expect on a content part of each modality, by [`Self::modality_index`].
    pub const MODALITY_NAMES: [&str; 2] = ["image", "audio"];

    /// The index of this attachment's modality in arrays that have an entry for each.
    pub fn modality_index(&self) -> usize {
        match self {
            Self::Image(_) => 0,
            Self::Audio(_) => 1,
        }
    }

    /// Whether the two are clones of one attachment. Their contents are not compared.
    pub fn shares_data_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Image(this), Self::Image(other)) => std::sync::Arc::ptr_eq(&this.0, &other.0),
            (Self::Audio(this), Self::Audio(other)) => std::sync::Arc::ptr_eq(&this.0, &other.0),
            _ => false,
        }
    }
}

impl Message {
    /// A message of plain text.
    pub fn new(role: TextMessageRole, text: impl ToString) -> Self {
        Self {
            role: role.to_string(),
            text: text.to_string(),
            attachments: Vec::new(),
            name: None,
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    /// Who it is from, such as `user`.
    pub fn role(&self) -> &str {
        &self.role
    }

    /// Its text, without its reasoning, calls, images and recordings.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Puts an image after what the message has so far.
    pub fn add_image(mut self, image: impl Into<Image>) -> Self {
        self.attachments.push((self.text.len(), Attachment::Image(image.into())));
        self
    }

    /// Puts a recording of up to 30 minutes after what the message has so far.
    pub fn add_audio(mut self, audio: AudioInput) -> Self {
        self.attachments.push((self.text.len(), Attachment::Audio(audio)));
        self
    }

    /// Puts text after what the message has so far.
    pub fn add_text(mut self, text: impl AsRef<str>) -> Self {
        self.text += text.as_ref();
        self
    }

    /// Names the speaker, for the templates that show it.
    pub fn with_name(self, name: impl ToString) -> Self {
        Self { name: Some(name.to_string()), ..self }
    }

    /// Gives the reasoning that led to an assistant's message, for the templates that show it.
    pub fn with_reasoning(self, reasoning: impl ToString) -> Self {
        Self { reasoning: Some(reasoning.to_string()), ..self }
    }

    /// Gives the calls that an assistant's message made.
    pub fn with_tool_calls(self, tool_calls: Vec<ToolCallResponse>) -> Self {
        Self { tool_calls, ..self }
    }

    /// Says which call a tool's message answers.
    pub fn with_tool_call_id(self, id: impl ToString) -> Self {
        Self { tool_call_id: Some(id.to_string()), ..self }
    }

    /// Whether this is a system or developer message.
    #[doc(hidden)]
    pub fn is_instruction(&self) -> bool {
        self.role == "system" || self.role == "developer"
    }
}

/// A chat. Convert it to a `RequestBuilder` to set tools and sampling options.
///
/// It serializes as the list of its [`Message`]s. Options such as [`enable_thinking`](Self::enable_thinking) belong to
/// a request, and are not part of that.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TextMessages {
    #[doc(hidden)]
    pub messages: Vec<Message>,
    #[doc(hidden)]
    pub enable_thinking: Option<bool>,
    #[doc(hidden)]
    pub reasoning_effort: Option<ReasoningEffort>,
    #[doc(hidden)]
    pub template_variables: Map<String, Value>,
    #[doc(hidden)]
    pub parse_control_tokens: bool,
    #[doc(hidden)]
    pub continue_final_message: bool,
    #[doc(hidden)]
    pub tools: Vec<Tool>,
    #[doc(hidden)]
    pub tool_choice: ToolChoice,
    #[doc(hidden)]
    pub single_tool_call: bool,
}

/// A chat with images or sound is the same type as one without.
pub type VisionMessages = TextMessages;

impl TextMessages {
    /// A chat with no messages yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The messages so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Appends a message of plain text.
    pub fn add_message(self, role: TextMessageRole, text: impl ToString) -> Self {
        self.push(Message::new(role, text))
    }

    /// Appends a message of images, each an [`Image`] or a `DynamicImage`, and then text.
    ///
    /// A chat can have up to 128 images and recordings. [`Message::add_image`] puts one anywhere in a text.
    pub fn add_image_message(
        self,
        role: TextMessageRole,
        text: impl ToString,
        images: impl IntoIterator<Item = impl Into<Image>>,
    ) -> Self {
        self.add_multimodal_message(role, text, images, [])
    }

    /// Appends a message of recordings, and then text.
    pub fn add_audio_message(
        self,
        role: TextMessageRole,
        text: impl ToString,
        audios: impl IntoIterator<Item = AudioInput>,
    ) -> Self {
        self.add_multimodal_message(role, text, None::<Image>, audios)
    }

    /// Appends a message of images, then recordings, and then text.
    pub fn add_multimodal_message(
        self,
        role: TextMessageRole,
        text: impl ToString,
        images: impl IntoIterator<Item = impl Into<Image>>,
        audios: impl IntoIterator<Item = AudioInput>,
    ) -> Self {
        let mut message = Message::new(role, "");
        for image in images {
            message = message.add_image(image);
        }
        for audio in audios {
            message = message.add_audio(audio);
        }
        self.push(message.add_text(text.to_string()))
    }

    /// Appends a [`Message`], or a model's answer.
    pub fn push(mut self, message: impl Into<Message>) -> Self {
        self.messages.push(message.into());
        self
    }

    /// Turns reasoning on or off, in models such as Qwen 3 whose templates have that switch.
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

    /// Has the model go on with the last message, which must be the assistant's, instead of starting a new one.
    ///
    /// The answer holds only the text that follows.
    pub fn continue_final_message(mut self, continues: bool) -> Self {
        self.continue_final_message = continues;
        self
    }

    /// Appends what the model said, joining it to the last message if that one was being continued.
    #[doc(hidden)]
    pub fn push_completion(&mut self, mut completion: Message) {
        let was_continued = std::mem::take(&mut self.continue_final_message);
        if was_continued && let Some(prefix) = self.messages.pop() {
            completion.text.insert_str(0, &prefix.text);
            if let Some(reasoning) = &prefix.reasoning {
                completion.reasoning.get_or_insert_default().insert_str(0, reasoning);
            }
        }
        self.messages.push(completion);
    }

    /// Removes all the messages, and keeps the options.
    pub fn clear(mut self) -> Self {
        self.messages.clear();
        self
    }

    #[doc(hidden)]
    pub fn attachments(&self) -> impl DoubleEndedIterator<Item = &Attachment> {
        self.messages.iter().flat_map(|message| &message.attachments).map(|(_, attachment)| attachment)
    }

    /// The tools that the model is shown.
    #[doc(hidden)]
    pub fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    #[doc(hidden)]
    pub fn requires_tool_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }
}
