//! The choices of a chat's response, whole and streamed.

use hanzo_engine_core::{Citation, Logprob, TokenLogprobs, ToolCallDelta, ToolCallResponse, ToolRun};
use schemars::JsonSchema;
use serde::Serialize;

use super::envelope::Envelope;
use super::legacy_logprobs::token_text;

/// The JSON schema of a chat's whole response.
#[derive(Serialize, JsonSchema)]
pub struct ChatResponse(Envelope<ChatChoice>);

/// The JSON schema of a chunk of a chat's response.
#[derive(Serialize, JsonSchema)]
pub struct ChatChunk(Envelope<ChunkChoice>);

#[derive(Serialize, JsonSchema)]
pub(super) struct ChatChoice {
    index: usize,
    message: AssistantMessage,
    logprobs: Option<Logprobs>,
    /// `stop`, `length` or `tool_calls`.
    finish_reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize, JsonSchema)]
struct AssistantMessage {
    role: String,
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<ToolCall>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    annotations: Vec<Annotation>,
    /// The calls that the engine made itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tool_runs: Vec<ToolRunEntry>,
}

#[derive(Default, Serialize, JsonSchema)]
pub(super) struct ChunkChoice {
    index: usize,
    delta: Delta,
    logprobs: Option<Logprobs>,
    finish_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Default, Serialize, JsonSchema)]
struct Delta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<ToolCall>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    annotations: Vec<Annotation>,
    /// The calls that the engine made itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tool_runs: Vec<ToolRunEntry>,
}

/// A tool call, or in a stream a piece of one.
#[derive(Serialize, JsonSchema)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: CalledFunction,
}

#[derive(Serialize, JsonSchema)]
struct CalledFunction {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Annotation {
    UrlCitation { url_citation: UrlCitation },
}

#[derive(Serialize, JsonSchema)]
pub(super) struct UrlCitation {
    url: String,
    title: String,
    start_index: usize,
    end_index: usize,
}

#[derive(Serialize, JsonSchema)]
struct ToolRunEntry {
    id: String,
    name: String,
    arguments: String,
    output: String,
    is_error: bool,
}

#[derive(Serialize, JsonSchema)]
struct Logprobs {
    content: Vec<TokenLogprob>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct TokenLogprob {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<TokenLogprob>>,
}

impl ChatChoice {
    pub(super) fn new(index: usize, choice: hanzo_engine_frontend::Choice, with_token_ids: bool) -> Self {
        let hanzo_engine_frontend::ResponseMessage {
            role,
            content,
            reasoning_content,
            tool_calls,
            tool_runs,
            citations,
            ..
        } = choice.message;

        Self {
            index,
            message: AssistantMessage {
                role,
                content,
                reasoning_content,
                tool_calls: tool_calls.map(|calls| calls.into_iter().map(ToolCall::from).collect()),
                annotations: citations.into_iter().map(Annotation::from).collect(),
                tool_runs: tool_runs.into_iter().map(ToolRunEntry::from).collect(),
            },
            logprobs: choice.logprobs.map(Logprobs::new),
            finish_reason: choice.finish_reason.to_string(),
            token_ids: with_token_ids.then_some(choice.token_ids),
        }
    }
}

impl ChunkChoice {
    /// The first chunk of a choice, which only gives its role.
    pub(super) fn role_chunk(index: usize) -> Self {
        let delta = Delta { role: Some("assistant"), content: Some(String::new()), ..Delta::default() };
        Self { index, delta, ..Self::default() }
    }

    /// Splits one of the library's chunks into OpenAI's, where a chunk holds at most one tool call, and the finish reason
    /// has a chunk to itself.
    pub(super) fn split(choice: hanzo_engine_frontend::ChunkChoice, with_token_ids: bool) -> Vec<Self> {
        let index = choice.index;
        let hanzo_engine_core::Delta { content, reasoning_content, tool_calls, tool_run, citations, .. } =
            choice.delta;
        let mut chunks = Vec::new();
        if content.is_some() || reasoning_content.is_some() || choice.logprobs.is_some() || with_token_ids {
            chunks.push(Self {
                index,
                delta: Delta { content, reasoning_content, ..Delta::default() },
                logprobs: choice.logprobs.map(Logprobs::new),
                finish_reason: None,
                token_ids: with_token_ids.then_some(choice.token_ids),
            });
        }
        for call in tool_calls {
            let delta = Delta { tool_calls: Some(vec![call.into()]), ..Delta::default() };
            chunks.push(Self { index, delta, ..Self::default() });
        }
        if tool_run.is_some() || !citations.is_empty() {
            let annotations = citations.into_iter().map(Annotation::from).collect();
            let tool_runs = tool_run.into_iter().map(ToolRunEntry::from).collect();
            let delta = Delta { annotations, tool_runs, ..Delta::default() };
            chunks.push(Self { index, delta, ..Self::default() });
        }
        if let Some(reason) = choice.finish_reason {
            chunks.push(Self { index, finish_reason: Some(reason.to_string()), ..Self::default() });
        }
        chunks
    }
}

impl From<ToolCallResponse> for ToolCall {
    fn from(ToolCallResponse { id, function, .. }: ToolCallResponse) -> Self {
        let function = CalledFunction { name: Some(function.name), arguments: function.arguments };
        Self { index: None, id: Some(id), r#type: Some("function"), function }
    }
}

impl From<ToolCallDelta> for ToolCall {
    fn from(ToolCallDelta { index, id, name, arguments, .. }: ToolCallDelta) -> Self {
        // Only a call's first piece has its id, type and name.
        let r#type = id.is_some().then_some("function");
        Self { index: Some(index), id, r#type, function: CalledFunction { name, arguments } }
    }
}

impl From<Citation> for UrlCitation {
    fn from(Citation { source, characters, .. }: Citation) -> Self {
        Self {
            url: source.url,
            title: source.title,
            start_index: characters.start,
            end_index: characters.end,
        }
    }
}

impl From<Citation> for Annotation {
    fn from(citation: Citation) -> Self {
        Self::UrlCitation { url_citation: citation.into() }
    }
}

impl From<ToolRun> for ToolRunEntry {
    fn from(ToolRun { call, output, is_error, .. }: ToolRun) -> Self {
        Self { id: call.id, name: call.function.name, arguments: call.function.arguments, output, is_error }
    }
}

impl Logprobs {
    fn new(entries: Vec<TokenLogprobs>) -> Self {
        Self { content: token_logprobs(entries) }
    }
}

/// Ollama's API has these entries too.
pub(crate) fn token_logprobs(entries: Vec<TokenLogprobs>) -> Vec<TokenLogprob> {
    let mut converted = Vec::new();
    for entry in entries {
        let top_logprobs = entry.top.into_iter().map(TokenLogprob::from).collect();
        converted.push(TokenLogprob { top_logprobs: Some(top_logprobs), ..entry.chosen.into() });
    }
    converted
}

impl From<Logprob> for TokenLogprob {
    fn from(Logprob { logprob, bytes, .. }: Logprob) -> Self {
        Self { token: token_text(&bytes), logprob, bytes, top_logprobs: None }
    }
}
