//! The responses to chats and completions, whole and as the chunks of a stream. The shapes follow OpenAI's API.

mod pooling;

use hanzo_engine_core::{
    Citation, Delta, Error, FinishReason, Message, TextMessageRole, TokenLogprobs, ToolCallResponse, ToolRun,
    Usage,
};
pub use pooling::{
    ClassificationResponse, EmbeddingResponse, InputUsage, LabelScore, Ranking, RerankResponse,
};

/// A whole answer to a chat.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatCompletionResponse {
    /// The answers, one unless more were asked for.
    pub choices: Vec<Choice>,
    /// Token counts and times.
    pub usage: Usage,
}

/// One answer to a chat.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// What the model said.
    pub message: ResponseMessage,
    /// Why it stopped.
    pub finish_reason: FinishReason,
    /// The stop string that ended it.
    pub stop_sequence: Option<String>,
    /// The generated tokens, including any that ended the answer.
    pub token_ids: Vec<u32>,
    /// An entry for each token, if the request asked for logprobs.
    pub logprobs: Option<Vec<TokenLogprobs>>,
}

/// A message from the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ResponseMessage {
    /// Always `assistant`.
    pub role: String,
    /// The text, without control tokens or stop strings. `None` only if there are tool calls and no text.
    pub content: Option<String>,
    /// What a reasoning model thought before it answered.
    pub reasoning_content: Option<String>,
    /// The tools that the model wants run.
    pub tool_calls: Option<Vec<ToolCallResponse>>,
    /// The calls that the engine made on the way to this answer.
    pub tool_runs: Vec<ToolRun>,
    /// The pages that it draws on.
    pub citations: Vec<Citation>,
}

/// A model's answer, as the next message of the chat.
impl From<ResponseMessage> for Message {
    fn from(answer: ResponseMessage) -> Self {
        let mut message = Self::new(TextMessageRole::Assistant, answer.content.unwrap_or_default());
        message.reasoning = answer.reasoning_content;
        message.with_tool_calls(answer.tool_calls.unwrap_or_default())
    }
}

/// A whole continuation of a raw prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionResponse {
    /// The continuations, one unless more were asked for.
    pub choices: Vec<CompletionChoice>,
    /// The tokens that the model was given.
    pub prompt_token_ids: Vec<u32>,
    /// An entry for each of those after the first, if the request asked for that.
    pub prompt_logprobs: Option<Vec<TokenLogprobs>>,
    /// Token counts and times.
    pub usage: Usage,
}

/// One continuation of a raw prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionChoice {
    /// The new text, without control tokens or stop strings.
    pub text: String,
    /// Why the model stopped.
    pub finish_reason: FinishReason,
    /// The generated tokens, including any that ended the text.
    pub token_ids: Vec<u32>,
    /// An entry for each token, if the request asked for logprobs.
    pub logprobs: Option<Vec<TokenLogprobs>>,
}

/// An item of a [`Stream`](crate::Stream).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Response {
    /// The next piece of a chat answer.
    Chunk(ChatCompletionChunkResponse),
    /// The next piece of a raw completion.
    CompletionChunk(CompletionChunkResponse),
    /// The request failed. Nothing follows.
    Error(Error),
}

impl Response {
    /// The text that this item adds, which may be empty.
    ///
    /// # Errors
    /// If the item is [`Response::Error`].
    pub fn text(&self) -> Result<&str, Error> {
        let text = match self {
            Self::Chunk(chunk) => chunk.choices.first().and_then(|choice| choice.delta.content.as_deref()),
            Self::CompletionChunk(chunk) => chunk.choices.first().map(|choice| choice.text.as_str()),
            Self::Error(error) => return Err(error.clone()),
        };
        Ok(text.unwrap_or_default())
    }
}

/// A piece of a chat answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatCompletionChunkResponse {
    /// A piece of one of the answers.
    pub choices: Vec<ChunkChoice>,
    /// Present on the last chunk.
    pub usage: Option<Usage>,
}

/// A piece of one answer to a chat.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChunkChoice {
    /// Which answer this belongs to.
    pub index: usize,
    /// What is added to the message.
    pub delta: Delta,
    /// Present on the last chunk.
    pub finish_reason: Option<FinishReason>,
    /// On the last chunk, the stop string that ended the answer.
    pub stop_sequence: Option<String>,
    /// The tokens generated since the previous chunk. Their text may come later.
    pub token_ids: Vec<u32>,
    /// An entry for each of those tokens, if the request asked for logprobs.
    pub logprobs: Option<Vec<TokenLogprobs>>,
}

/// A piece of a raw completion.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionChunkResponse {
    /// A piece of one of the continuations.
    pub choices: Vec<CompletionChunkChoice>,
    /// On each continuation's first chunk, if the request asked for them: the prompt's logprobs.
    pub prompt_logprobs: Option<Vec<TokenLogprobs>>,
    /// Present on the last chunk.
    pub usage: Option<Usage>,
}

/// A piece of one continuation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionChunkChoice {
    /// Which continuation this belongs to.
    pub index: usize,
    /// More text. It is empty while a character or a possible stop string is incomplete.
    pub text: String,
    /// Present on the last chunk.
    pub finish_reason: Option<FinishReason>,
    /// The tokens generated since the previous chunk. Their text may come later.
    pub token_ids: Vec<u32>,
    /// An entry for each of those tokens, if the request asked for logprobs.
    pub logprobs: Option<Vec<TokenLogprobs>>,
}
