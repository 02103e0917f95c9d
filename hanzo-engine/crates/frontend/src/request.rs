//! A chat or a prompt, with the options for continuing it.

use std::collections::HashMap;
use std::sync::Arc;

use hanzo_engine_agent::{Toolbox, WebSearchOptions};
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{
    AudioInput, Constraint, Image, LogitsProcessor, Message, ReasoningEffort, TextMessageRole, TextMessages,
    Tool, ToolCallResponse, ToolChoice,
};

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

    /// Names the adapters to use, in the place of the model's default or its gate's choice. None, or `base`, is the model as it is.
    pub fn set_adapters(mut self, names: Vec<String>) -> Self {
        self.sampling.adapters = Some(names);
        self
    }

    /// Divides the logits. Zero always takes the likeliest token.
    pub fn set_sampler_temperature(mut self, temperature: f64) -> Self {
        self.sampling.temperature = Some(temperature);
        self
    }

    /// Always takes the likeliest token: a temperature of zero.
    pub fn set_deterministic_sampler(self) -> Self {
        self.set_sampler_temperature(0.0)
    }

    /// Keeps only the `k` likeliest tokens. Zero keeps all.
    pub fn set_sampler_topk(mut self, k: usize) -> Self {
        self.sampling.top_k = Some(k);
        self
    }

    /// Keeps the fewest likeliest tokens whose probabilities add up to `p`. One keeps all.
    pub fn set_sampler_topp(mut self, p: f64) -> Self {
        self.sampling.top_p = Some(p);
        self
    }

    /// Drops tokens less than `p` times as likely as the likeliest. Zero keeps all.
    pub fn set_sampler_minp(mut self, p: f64) -> Self {
        self.sampling.min_p = Some(p);
        self
    }

    /// Scales down the logit of each token that is in the prompt or the output. One changes nothing.
    pub fn set_sampler_repetition_penalty(mut self, penalty: f32) -> Self {
        self.sampling.repetition_penalty = Some(penalty);
        self
    }

    /// Subtracted from a token's logit once for each time that it was generated.
    pub fn set_sampler_frequency_penalty(mut self, penalty: f32) -> Self {
        self.sampling.frequency_penalty = penalty;
        self
    }

    /// Subtracted from a token's logit if it was generated at all.
    pub fn set_sampler_presence_penalty(mut self, penalty: f32) -> Self {
        self.sampling.presence_penalty = penalty;
        self
    }

    /// Added to the logits of these token ids. Negative infinity forbids a token.
    pub fn set_sampler_logits_bias(mut self, bias: HashMap<u32, f32>) -> Self {
        self.sampling.logit_bias = bias;
        self
    }

    /// Fixes the random draws: on one machine, the same request and seed give the same output.
    pub fn set_sampler_seed(mut self, seed: u64) -> Self {
        self.sampling.seed = Some(seed);
        self
    }

    /// The most tokens to generate. By default the context is the only limit.
    pub fn set_sampler_max_len(mut self, tokens: usize) -> Self {
        self.sampling.max_tokens = Some(tokens);
        self
    }

    /// The fewest tokens to generate. Until then end tokens and stop tokens cannot be drawn, and stop strings
    /// are ordinary text. A grammar that is complete, or the end of the context, still ends the output.
    pub fn set_sampler_min_len(mut self, tokens: usize) -> Self {
        self.sampling.min_tokens = tokens;
        self
    }

    /// Generates up to 128 answers to the one input.
    pub fn set_sampler_n_choices(mut self, n: usize) -> Self {
        self.sampling.n = Some(n);
        self
    }

    /// Holds the output to a grammar. It can still be cut short by the token limit.
    pub fn set_constraint(mut self, constraint: Constraint) -> Self {
        self.sampling.constraint = constraint;
        self
    }

    /// Shortens a prompt that does not fit in the context, instead of refusing it.
    ///
    /// A chat loses its oldest exchanges and keeps its instructions. If that is not enough, and for a raw
    /// prompt, tokens are cut from the start, unless there are images. That leaves room for the token limit, up to half of the
    /// context, or for a quarter of it if there is no limit.
    pub fn with_truncate_sequence(mut self, truncate: bool) -> Self {
        self.sampling.truncate_sequence = truncate;
        self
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

    /// Goes on past the model's end-of-sequence tokens.
    pub fn set_sampler_ignore_eos(mut self, ignore: bool) -> Self {
        self.sampling.ignore_eos = ignore;
        self
    }

    /// Returns the logprob of each generated token.
    pub fn return_logprobs(mut self, wanted: bool) -> Self {
        self.sampling.top_logprobs = wanted.then(|| self.sampling.top_logprobs.unwrap_or(0));
        self
    }

    /// Returns logprobs, with those of the `n` likeliest tokens at each position.
    pub fn set_sampler_topn_logprobs(mut self, n: usize) -> Self {
        self.sampling.top_logprobs = Some(n);
        self
    }

    /// Lets `processor` change the logits before each token is drawn. Processors run in the order added.
    pub fn add_logits_processor(mut self, processor: Arc<dyn LogitsProcessor>) -> Self {
        self.sampling.logits_processors.push(processor);
        self
    }
}
