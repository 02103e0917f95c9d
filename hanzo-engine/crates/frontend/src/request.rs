//! A chat or a prompt, with the options for continuing it.

use hanzo_engine_agent::{Toolbox, WebSearchOptions};
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{
    AudioInput, Image, Message, ReasoningEffort, TextMessageRole, TextMessages, Tool, ToolCallResponse,
    ToolChoice,
};
use hanzo_engine_text::Infill;

/// A chat with options: `RequestBuilder::new().add_message(..).set_sampler_temperature(0.2)`.
pub type RequestBuilder = Request<TextMessages>;

/// A raw prompt with options: `CompletionRequest::new("Once upon a time").set_sampler_max_len(50)`.
pub type CompletionRequest = Request<Prompt>;

/// An input and the options for continuing it. Use it as [`RequestBuilder`] or [`CompletionRequest`].
///
/// Sampling options that are not set come from the model's generation config, and failing that are a
/// temperature of 0.7, a top-p of 0.9 and a top-k of 50. Values are checked when the request is sent.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Request<Input> {
    #[doc(hidden)]
    pub input: Input,
    #[doc(hidden)]
    pub sampling: SamplingParams,
    /// The tools that the engine runs for a chat, besides the model's own.
    pub(crate) toolbox: Toolbox,
    pub(crate) web_search: Option<WebSearchOptions>,
}

/// Text or token ids for the model to continue, with no chat template.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Control tokens in the text are parsed, and a start token is added if the tokenizer has one.
    Text(String),
    /// Used exactly as given.
    Tokens(Vec<u32>),
    /// The text on both sides of a gap. [`CompletionRequest::infill`] makes it.
    #[doc(hidden)]
    Infill(Infill),
}

/// What ends an output early. The stop itself is left out of the text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum StopTokens {
    /// Up to 256 strings of up to 1,024 bytes.
    Seqs(Vec<String>),
    /// Token ids.
    Ids(Vec<u32>),
}

impl RequestBuilder {
    /// A chat with no messages yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// See [`TextMessages::add_message`].
    pub fn add_message(self, role: TextMessageRole, text: impl ToString) -> Self {
        Self { input: self.input.add_message(role, text), ..self }
    }

    /// See [`TextMessages::add_image_message`].
    pub fn add_image_message(
        self,
        role: TextMessageRole,
        text: impl ToString,
        images: impl IntoIterator<Item = impl Into<Image>>,
    ) -> Self {
        Self { input: self.input.add_image_message(role, text, images), ..self }
    }

    /// See [`TextMessages::add_audio_message`].
    pub fn add_audio_message(
        self,
        role: TextMessageRole,
        text: impl ToString,
        audios: impl IntoIterator<Item = AudioInput>,
    ) -> Self {
        Self { input: self.input.add_audio_message(role, text, audios), ..self }
    }

    /// See [`TextMessages::add_multimodal_message`].
    pub fn add_multimodal_message(
        self,
        role: TextMessageRole,
        text: impl ToString,
        images: impl IntoIterator<Item = impl Into<Image>>,
        audios: impl IntoIterator<Item = AudioInput>,
    ) -> Self {
        Self { input: self.input.add_multimodal_message(role, text, images, audios), ..self }
    }

    /// See [`TextMessages::push`].
    pub fn push(self, message: impl Into<Message>) -> Self {
        Self { input: self.input.push(message), ..self }
    }

    /// Appends a message that made tool calls.
    pub fn add_message_with_tool_call(
        self,
        role: TextMessageRole,
        text: impl ToString,
        calls: Vec<ToolCallResponse>,
    ) -> Self {
        self.push(Message::new(role, text).with_tool_calls(calls))
    }

    /// Appends the result of the tool call that had this id.
    pub fn add_tool_message(self, content: impl ToString, id: impl ToString) -> Self {
        self.push(Message::new(TextMessageRole::Tool, content).with_tool_call_id(id))
    }

    /// Offers the model up to 1,024 tools. If its template knows nothing of tools, it is told how to call them.
    pub fn set_tools(mut self, tools: Vec<Tool>) -> Self {
        self.input.tools = tools;
        self
    }

    /// Adds tools that the engine runs itself, to any that the model was built with.
    ///
    /// If the model calls one of those from [`set_tools`](Self::set_tools), the answer ends there and nothing else of that turn runs.
    pub fn with_toolbox(mut self, toolbox: Toolbox) -> Self {
        self.toolbox = self.toolbox.merge(toolbox);
        self
    }

    /// Lets the model search the web. Its toolbox, or the request's, must have a provider.
    pub fn with_web_search_options(mut self, options: WebSearchOptions) -> Self {
        self.web_search = Some(options);
        self
    }

    /// Says whether the model must call a tool. By default it decides.
    pub fn set_tool_choice(mut self, choice: ToolChoice) -> Self {
        self.input.tool_choice = choice;
        self
    }

    /// With `false`, the answer ends after its first tool call.
    pub fn set_parallel_tool_calls(mut self, parallel: bool) -> Self {
        self.input.single_tool_call = !parallel;
        self
    }

    /// Turns reasoning on, and sets its length in models such as GPT-OSS whose templates have that setting.
    pub fn set_reasoning_effort(mut self, effort: ReasoningEffort) -> Self {
        self.input.reasoning_effort = Some(effort);
        self
    }

    /// Gives the chat template a variable of its own, as `chat_template_kwargs` does in transformers.
    pub fn set_template_variable(mut self, name: impl ToString, value: impl Into<serde_json::Value>) -> Self {
        self.input.template_variables.insert(name.to_string(), value.into());
        self
    }

    /// See [`TextMessages::enable_thinking`].
    pub fn enable_thinking(self, enable: bool) -> Self {
        Self { input: self.input.enable_thinking(enable), ..self }
    }

    /// See [`TextMessages::continue_final_message`].
    pub fn continue_final_message(self, continues: bool) -> Self {
        Self { input: self.input.continue_final_message(continues), ..self }
    }

    /// See [`TextMessages::parse_control_tokens`].
    pub fn parse_control_tokens(self, parse: bool) -> Self {
        Self { input: self.input.parse_control_tokens(parse), ..self }
    }
}

impl From<TextMessages> for RequestBuilder {
    fn from(input: TextMessages) -> Self {
        Self::with_input(input)
    }
}

impl CompletionRequest {
    /// Continues a text.
    pub fn new(text: impl ToString) -> Self {
        Self::with_input(Prompt::Text(text.to_string()))
    }

    /// Continues token ids.
    pub fn from_tokens(tokens: impl Into<Vec<u32>>) -> Self {
        Self::with_input(Prompt::Tokens(tokens.into()))
    }

    /// Writes what belongs between `prefix` and `suffix`, as an editor's completion does.
    ///
    /// The model must have tokens for fill-in-the-middle. Any that the texts quote stay text.
    pub fn infill(prefix: impl ToString, suffix: impl ToString) -> Self {
        Self::infill_with_files(prefix, suffix, None::<(String, String)>)
    }

    /// The same, after other files of the project, each a name and a text.
    pub fn infill_with_files(
        prefix: impl ToString,
        suffix: impl ToString,
        files: impl IntoIterator<Item = (impl ToString, impl ToString)>,
    ) -> Self {
        let files = files.into_iter().map(|(name, text)| (name.to_string(), text.to_string())).collect();
        Self::with_input(Prompt::Infill(Infill {
            prefix: prefix.to_string(),
            suffix: suffix.to_string(),
            files,
        }))
    }

    /// Scores the prompt: returns the logprob of each of its tokens after the first. No prefix is reused.
    pub fn return_prompt_logprobs(mut self, wanted: bool) -> Self {
        self.sampling.prompt_logprobs = wanted;
        self
    }
}

impl From<&str> for CompletionRequest {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<String> for CompletionRequest {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl<Input> Request<Input> {
    fn with_input(input: Input) -> Self {
        Self { input, sampling: SamplingParams::default(), toolbox: Toolbox::new(), web_search: None }
    }

    /// Ends the output before any of these strings or tokens. Call it twice to give both.
    ///
    /// In a chat, the strings are looked for in the answer's text, and not in its reasoning or its tool calls.
    /// One that has the tag that closes the reasoning, such as `</think>`, is looked for in all of the output.
    pub fn set_sampler_stop_toks(mut self, stop: StopTokens) -> Self {
        match stop {
            StopTokens::Seqs(strings) => self.sampling.stop_strings = strings,
            StopTokens::Ids(tokens) => self.sampling.stop_token_ids = tokens,
        }
        self
    }

    // Defined beside `SamplingParams`, so that an option and its method are in one file.
    hanzo_engine_core::sampling_builder_methods!();
}
