//! What a model returns. The shapes follow OpenAI's API.

use std::time::Duration;

use crate::Error;

/// A whole answer to a chat.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatCompletionResponse {
    /// The answers. There is one.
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
    /// The text, without control tokens or stop strings.
    pub content: Option<String>,
}

/// A whole continuation of a raw prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionResponse {
    /// The continuations. There is one.
    pub choices: Vec<CompletionChoice>,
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
    /// The pieces of each answer. There is one.
    pub choices: Vec<ChunkChoice>,
    /// Present on the last chunk.
    pub usage: Option<Usage>,
}

/// A piece of one answer to a chat.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChunkChoice {
    /// What is added to the message.
    pub delta: Delta,
    /// Present on the last chunk.
    pub finish_reason: Option<FinishReason>,
    /// The tokens generated since the previous chunk. Their text may come later.
    pub token_ids: Vec<u32>,
    /// An entry for each of those tokens, if the request asked for logprobs.
    pub logprobs: Option<Vec<TokenLogprobs>>,
}

/// An addition to a message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delta {
    /// More text. It is empty while a character or a possible stop string is incomplete.
    pub content: Option<String>,
}

/// A piece of a raw completion.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionChunkResponse {
    /// The pieces of each continuation. There is one.
    pub choices: Vec<CompletionChunkChoice>,
    /// Present on the last chunk.
    pub usage: Option<Usage>,
}

/// A piece of one continuation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionChunkChoice {
    /// More text. It is empty while a character or a possible stop string is incomplete.
    pub text: String,
    /// Present on the last chunk.
    pub finish_reason: Option<FinishReason>,
    /// The tokens generated since the previous chunk. Their text may come later.
    pub token_ids: Vec<u32>,
    /// An entry for each of those tokens, if the request asked for logprobs.
    pub logprobs: Option<Vec<TokenLogprobs>>,
}

/// Why generation ended. It displays as OpenAI's `stop` or `length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, or a stop string or stop token appeared.
    Stop,
    /// The request's token limit or the end of the context was reached.
    Length,
}

impl std::fmt::Display for FinishReason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Stop => "stop",
            Self::Length => "length",
        })
    }
}

/// A generated token and its rivals, as the model rated them before temperature, penalties and biases.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The token that was generated.
    pub chosen: Logprob,
    /// The likeliest tokens at that position, best first.
    pub top: Vec<Logprob>,
}

/// A token and its likelihood.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// The token's id.
    pub token: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// Its text, which may be only part of a UTF-8 character.
    pub bytes: Vec<u8>,
}

/// What a request cost.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// How many of those were found in the prefix cache.
    pub cached_tokens: usize,
    /// Tokens generated.
    pub completion_tokens: usize,
    /// Prompt and generated tokens together.
    pub total_tokens: usize,
    /// From submitting the request to its first token, waiting included.
    pub time_to_first_token: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
}
