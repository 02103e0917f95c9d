//! `/v1/chat/completions`.

use futures_util::{StreamExt, stream};
use hanzo_engine_agent::Toolbox;
use hanzo_engine_frontend::{Model, Request, RequestBuilder, Response};
use serde_json::{Map, Value};

use super::chat_response::{ChatChoice, ChunkChoice};
use super::fields::{
    Effort, MAX_ANSWERS, MAX_TOP_LOGPROBS, StreamOptions, at_least_one, continues_final_message, hosted,
    request, set_effort, set_template_variables, unsupported, within,
};
use super::messages::{ChatMessage, ChatTool, ChatToolChoice};
use super::reply::{Delivery, Item, Reply, unexpected};
use super::search::SearchFields;
use super::{ApiError, MediaAccess, foreign, set};

request! {
    /// The body of `/v1/chat/completions`. Unknown fields are ignored, unless they change the output in other servers.
    struct ChatRequest {
        messages: Vec<ChatMessage>,
        tools: Option<Vec<ChatTool>>,
        tool_choice: Option<ChatToolChoice>,
        parallel_tool_calls: Option<bool>,
        /// Turns reasoning on or off, where the model's template has that switch.
        enable_thinking: Option<bool>,
        reasoning_effort: Option<Effort>,
        /// More variables for the chat template.
        chat_template_kwargs: Option<Map<String, Value>>,
        /// Go on with the last message, which is the assistant's, instead of starting a new one.
        continue_final_message: Option<bool>,
        #[schemars(skip)]
        add_generation_prompt: Option<bool>,
        logprobs: Option<bool>,
        /// Up to 20.
        top_logprobs: Option<usize>,
        /// Takes the place of `max_tokens` if both are given.
        max_completion_tokens: Option<usize>,
        #[schemars(skip)]
        functions: Option<Vec<Value>>,
        #[schemars(skip)]
        modalities: Option<Vec<String>>,
        #[schemars(skip)]
        audio: Option<Value>,
        /// Searches for the last message, and lets the model search again. The operator must have named a provider.
        web_search_options: Option<SearchFields>,
        /// The number of answers, up to 128.
        n: Option<usize>,
        /// Add `token_ids` to each choice.
        return_token_ids: Option<bool>,
        stream_options: Option<StreamOptions>,
        #[serde(skip)]
        media_access: MediaAccess,
        #[serde(skip)]
        toolbox: Toolbox,
    }
}

hosted!(ChatRequest);

impl ChatRequest {
    /// How many answers it would generate.
    pub fn answers(&self) -> Result<usize, ApiError> {
        Ok(within("n", self.n, 1..=MAX_ANSWERS)?.unwrap_or(1))
    }

    /// The same request in the library's own terms.
    pub fn to_chat(&self) -> Result<RequestBuilder, ApiError> {
        self.other_fields.refuse(&[foreign::GENERATION])?;
        unsupported([
            ("functions", self.functions.as_ref().is_some_and(|all| !all.is_empty()), "give them as `tools`"),
            (
                "modalities",
                self.modalities.iter().flatten().any(|kind| kind != "text"),
                "this model writes only text",
            ),
            ("audio", self.audio.is_some(), "this model writes only text"),
        ])?;
        let mut chat =
            RequestBuilder::new().set_tools(self.tools.iter().flatten().map(ChatTool::to_tool).collect());
        for (index, message) in self.messages.iter().enumerate() {
            chat = chat.push(message.to_message(index, &self.media_access)?);
        }
        chat = set(
            chat,
            self.tool_choice.as_ref().map(ChatToolChoice::to_choice),
            RequestBuilder::set_tool_choice,
        );
        chat = set(chat, self.parallel_tool_calls, RequestBuilder::set_parallel_tool_calls);
        let search = self.web_search_options.as_ref().map(|fields| fields.to_options().searching_first());
        chat = set(chat.with_toolbox(self.toolbox.clone()), search, RequestBuilder::with_web_search_options);
        chat = set(chat, self.reasoning_effort, set_effort);
        chat = set(chat, self.enable_thinking, RequestBuilder::enable_thinking);
        chat = set_template_variables(chat, self.chat_template_kwargs.as_ref());
        let continues = continues_final_message(self.continue_final_message, self.add_generation_prompt)?;
        chat = chat.continue_final_message(continues);

        let limit = at_least_one("max_completion_tokens", self.max_completion_tokens)?;
        chat =
            set(chat, limit.or(at_least_one("max_tokens", self.max_tokens)?), Request::set_sampler_max_len);
        let top_logprobs = within("top_logprobs", self.top_logprobs, 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
        if self.logprobs == Some(true) {
            chat = chat.set_sampler_topn_logprobs(top_logprobs);
        } else if top_logprobs > 0 {
            return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        self.sampling().apply(chat.set_sampler_n_choices(self.answers()?))
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    pub async fn send(self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        let delivery = Delivery::new(self.stream, self.stream_options.as_ref());
        let (chat, with_ids) = (self.to_chat()?, self.return_token_ids == Some(true));
        let answers = self.answers()?;
        let explain = self.explainer();
        drop(self);
        let chunks = model
            .stream_chat_request(chat)
            .await
            .map_err(|error| explain(error).renaming("prompt", "messages"))?;
        if delivery == Delivery::Whole {
            let whole = stream::once(async move {
                let response = chunks.into_chat_response().await.map_err(explain)?;
                let choices = response
                    .choices
                    .into_iter()
                    .enumerate()
                    .map(|(index, choice)| ChatChoice::new(index, choice, with_ids));
                Ok(Item { choices: choices.collect(), usage: Some(response.usage) })
            });
            return Ok(Reply::new(("chatcmpl", "chat.completion"), name, delivery, whole.boxed()));
        }
        let openings = Item { choices: (0..answers).map(ChunkChoice::opening).collect(), usage: None };
        let items = chunks.map(move |item| {
            let Response::Chunk(chunk) = item else { return Err(explain(unexpected(item))) };
            let choices = chunk.choices.into_iter().flat_map(|choice| ChunkChoice::all_of(choice, with_ids));
            Ok(Item { choices: choices.collect(), usage: chunk.usage })
        });
        Ok(Reply::new(
            ("chatcmpl", "chat.completion.chunk"),
            name,
            delivery,
            stream::iter([Ok(openings)]).chain(items).boxed(),
        ))
    }
}
