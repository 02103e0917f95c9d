//! The parts of a response that the engine produces. The frontend gathers them into whole responses.
//!
//! These types are `#[non_exhaustive]`, so the engine's other crates make them with hidden constructors.

mod tools;

use std::time::Duration;

pub use tools::{Citation, Source, ToolRun};

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCallResponse {
    /// Names this call in the message that answers it.
    pub id: String,
    /// What to run.
    pub function: CalledFunction,
}

/// A function and its arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CalledFunction {
    /// The tool's name. Unless the call was enforced, the model may have made it up.
    pub name: String,
    /// A JSON object as the model wrote it. It may be invalid unless the call was enforced and not cut short.
    pub arguments: String,
}

impl ToolCallResponse {
    /// A call for a chat's history. `arguments` is JSON text.
    pub fn new(id: impl ToString, name: impl ToString, arguments: impl ToString) -> Self {
        Self {
            id: id.to_string(),
            function: CalledFunction { name: name.to_string(), arguments: arguments.to_string() },
        }
    }
}

/// An addition to a message.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Delta {
    /// More text. There is none while a character, a tag or a possible stop string is incomplete.
    pub content: Option<String>,
    /// More reasoning.
    pub reasoning_content: Option<String>,
    /// New calls, and more of their arguments.
    pub tool_calls: Vec<ToolCallDelta>,
    /// A call that the engine has just made.
    pub tool_run: Option<ToolRun>,
    /// On the last chunk, the pages that the answer draws on.
    pub citations: Vec<Citation>,
}

/// An addition to a tool call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolCallDelta {
    /// Which of the answer's calls this belongs to.
    pub index: usize,
    /// Present when the call is new.
    pub id: Option<String>,
    /// Present when the call is new.
    pub name: Option<String>,
    /// More of the arguments' JSON.
    pub arguments: String,
}

impl ToolCallDelta {
    #[doc(hidden)]
    pub fn new(index: usize, id: Option<String>, name: Option<String>, arguments: String) -> Self {
        Self { index, id, name, arguments }
    }

    #[doc(hidden)]
    pub fn append_to(self, calls: &mut Vec<ToolCallResponse>) {
        calls.extend(self.id.zip(self.name).map(|(id, name)| ToolCallResponse::new(id, name, "")));
        if let Some(call) = calls.last_mut() {
            call.function.arguments += &self.arguments;
        }
    }
}

/// Why generation ended. It displays as OpenAI's `stop`, `length` or `tool_calls`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, or a stop string or stop token appeared.
    Stop,
    /// The request's token limit or the end of the context was reached.
    Length,
    /// The model ended its turn after calling tools.
    ToolCalls,
}

impl std::fmt::Display for FinishReason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        })
    }
}

/// The logprobs of a generated token and of the likeliest alternatives, before temperature, penalties and biases.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The token that was generated.
    pub chosen: Logprob,
    /// The likeliest tokens at that position, best first.
    pub top: Vec<Logprob>,
}

impl TokenLogprobs {
    #[doc(hidden)]
    pub fn new(chosen: Logprob, top: Vec<Logprob>) -> Self {
        Self { chosen, top }
    }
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

impl Logprob {
    #[doc(hidden)]
    pub fn new(token: u32, logprob: f32, bytes: Vec<u8>) -> Self {
        Self { token, logprob, bytes }
    }
}

/// What a request cost. If the engine ran tools for it, that is the sum over its rounds.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Prompt tokens that were found in the prefix cache.
    pub cached_tokens: usize,
    /// Tokens generated, over all the answers.
    pub completion_tokens: usize,
    /// Prompt and generated tokens together.
    pub total_tokens: usize,
    /// From submitting the request to its first token, waiting included.
    pub time_to_first_token: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
}

impl Usage {
    /// Generated tokens a second, after the first. `None` if there were too few to time.
    pub fn decode_tokens_per_second(&self) -> Option<f64> {
        let is_timed = self.completion_tokens > 1 && !self.decode_time.is_zero();
        is_timed.then(|| (self.completion_tokens - 1) as f64 / self.decode_time.as_secs_f64())
    }

    /// Adds the usage of the next round of the agent loop. The time to the first token stays that of the first round.
    #[doc(hidden)]
    pub fn add_round(self, next: Self) -> Self {
        Self {
            prompt_tokens: self.prompt_tokens + next.prompt_tokens,
            cached_tokens: self.cached_tokens + next.cached_tokens,
            completion_tokens: self.completion_tokens + next.completion_tokens,
            total_tokens: self.total_tokens + next.total_tokens,
            time_to_first_token: self.time_to_first_token,
            decode_time: self.decode_time + next.decode_time,
        }
    }

    /// Adds the usage of another choice of the same request. Their shared prompt is counted once.
    #[doc(hidden)]
    pub fn add_choice(self, other: Self) -> Self {
        let first_token = self.time_to_first_token.min(other.time_to_first_token);
        let last_token =
            (self.time_to_first_token + self.decode_time).max(other.time_to_first_token + other.decode_time);
        Self {
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens.min(other.cached_tokens),
            completion_tokens: self.completion_tokens + other.completion_tokens,
            total_tokens: self.total_tokens + other.completion_tokens,
            time_to_first_token: first_token,
            decode_time: last_token - first_token,
        }
    }
}

/// What a model is doing, as of its latest step.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct ModelStats {
    /// Sequences that are running. A request has one for each choice.
    pub running: usize,
    /// Sequences that are waiting to be scheduled.
    pub waiting: usize,
    /// The bytes of KV cache that running sequences hold.
    pub cache_used_bytes: u64,
    /// The size that the KV cache has grown to. The part that is not in use is the prefix cache.
    pub cache_allocated_bytes: u64,
    /// The size that the KV cache may grow to.
    pub cache_limit_bytes: u64,
    /// The weights that are still read from their files, and are yet to be repacked into memory. At zero the model has its
    /// full speed.
    pub bytes_to_repack: u64,
    /// Tokens put through the model since it was loaded.
    pub computed_tokens: u64,
    /// Tokens generated since it was loaded.
    pub generated_tokens: u64,
    /// Draft tokens that speculative decoding proposed and verified.
    pub guessed_tokens: u64,
    /// Draft tokens that were accepted. Each saved a step.
    pub accepted_guesses: u64,
    /// Times that a running sequence was preempted, to free KV cache or to let another request run.
    pub preemptions: u64,
    /// Image tiles put through the vision encoder. A tile that is in the encoder cache is not encoded again.
    pub encoded_tiles: u64,
    /// CUDA graphs that have been captured, one for each shape of batch.
    pub recorded_steps: usize,
    /// Time spent in the model since it was loaded, with the vision encoder and the draft model.
    pub computing_seconds: f64,
    /// Time spent going from logits to text: penalties, grammars, sampling and stop strings.
    pub sampling_seconds: f64,
    /// The rest of the steps' time: scheduling batches, and handing out their results.
    pub scheduling_seconds: f64,
    /// Times that a draft head or a draft model was run for draft tokens.
    pub drafter_steps: u64,
    /// Time spent proposing draft tokens. It is part of `computing_seconds`.
    pub drafting_seconds: f64,
    /// All the time that speculative decoding has added: drafting, and making steps longer than plain ones.
    pub speculation_cost_seconds: f64,
    /// The time that the accepted draft tokens would have taken in plain steps.
    pub speculation_saved_seconds: f64,
    /// Jobs that the CPU's threads could share, those of loading included. The threads wait for each other after each.
    pub parallel_jobs: u64,
    /// The time of those jobs. More threads would shorten nothing else.
    pub parallel_seconds: f64,
}
