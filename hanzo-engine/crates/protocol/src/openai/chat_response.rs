//! The choices of a chat's response, whole and streamed.

use hanzo_engine_core::{Citation, Logprob, TokenLogprobs, ToolCallDelta, ToolCallResponse, ToolRun};
use schemars::JsonSchema;
use serde::Serialize;

use super::reply::Envelope;

/// The JSON schema of a chat's whole response.
#[derive(Serialize, JsonSchema)]
pub struct ChatResponse(Envelope<ChatChoice>);

/// The JSON schema of a chunk of a chat's response.
#[derive(Serialize, JsonSchema)]
pub struct ChatChunk(Envelope<ChunkChoice>);

#[derive(Serialize, JsonSchema)]
pub(super) struct ChatChoice {
    index: usize,
    message: Answer,
    logprobs: Option<Logprobs>,
    /// `stop`, `length` or `tool_calls`.
    finish_reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize, JsonSchema)]
struct Answer {
    role: String,
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<Call>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    annotations: Vec<Annotation>,
    /// The calls that the engine made itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tool_runs: Vec<Run>,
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
    tool_calls: Option<Vec<Call>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    annotations: Vec<Annotation>,
    /// The calls that the engine made itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tool_runs: Vec<Run>,
}

/// A tool call, or in a stream a piece of one.
#[derive(Serialize, JsonSchema)]
struct Call {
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
struct Run {
    id: String,
    name: String,
    arguments: String,
    output: String,
    is_error: bool,
}

#[derive(Serialize, JsonSchema)]
struct Logprobs {
    content: Vec<Scored>,
}

#[derive(Serialize, JsonSchema)]
struct Scored {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Scored>>,
}

impl ChatChoice {
    pub(super) fn new(index: usize, choice: hanzo_engine_frontend::Choice, with_ids: bool) -> Self {
        let hanzo_engine_frontend::ResponseMessage {
            role,
            content,
            reasoning_content,
            tool_calls,
            tool_runs,
            citations,
            ..
        } = choice.message;
        let call = |ToolCallResponse { id, function, .. }| {
            Call::new(None, Some(id), Some(function.name), function.arguments)
        };
        Self {
            index,
            message: Answer {
                role,
                content,
                reasoning_content,
                tool_calls: tool_calls.map(|calls| calls.into_iter().map(call).collect()),
                annotations: citations.into_iter().map(Annotation::from).collect(),
                tool_runs: tool_runs.into_iter().map(Run::from).collect(),
            },
            logprobs: choice.logprobs.map(Logprobs::new),
            finish_reason: choice.finish_reason.to_string(),
            token_ids: with_ids.then_some(choice.token_ids),
        }
    }
}

impl ChunkChoice {
    pub(super) fn opening(index: usize) -> Self {
        let delta = Delta { role: Some("assistant"), content: Some(String::new()), ..Delta::default() };
        Self { index, delta, ..Self::default() }
    }

    /// As in OpenAI's streams, a chunk holds at most one call, and the finish reason has a chunk to itself.
    pub(super) fn all_of(choice: hanzo_engine_frontend::ChunkChoice, with_ids: bool) -> Vec<Self> {
        let (
            index,
            hanzo_engine_core::Delta { content, reasoning_content, tool_calls, tool_run, citations, .. },
        ) = (choice.index, choice.delta);
        let mut chunks = Vec::new();
        if content.is_some() || reasoning_content.is_some() || choice.logprobs.is_some() || with_ids {
            chunks.push(Self {
                index,
                delta: Delta { content, reasoning_content, ..Delta::default() },
                logprobs: choice.logprobs.map(Logprobs::new),
                finish_reason: None,
                token_ids: with_ids.then_some(choice.token_ids),
            });
        }
        chunks.extend(tool_calls.into_iter().map(
            |ToolCallDelta { index: call, id, name, arguments, .. }| {
                let tool_calls = Some(vec![Call::new(Some(call), id, name, arguments)]);
                Self { index, delta: Delta { tool_calls, ..Delta::default() }, ..Self::default() }
            },
        ));
        if tool_run.is_some() || !citations.is_empty() {
            let annotations = citations.into_iter().map(Annotation::from).collect();
            let delta =
                Delta { annotations, tool_runs: Vec::from_iter(tool_run.map(Run::from)), ..Delta::default() };
            chunks.push(Self { index, delta, ..Self::default() });
        }
        chunks.extend(choice.finish_reason.map(|reason| Self {
            index,
            finish_reason: Some(reason.to_string()),
            ..Self::default()
        }));
        chunks
    }
}

impl Call {
    fn new(index: Option<usize>, id: Option<String>, name: Option<String>, arguments: String) -> Self {
        Self {
            index,
            r#type: id.as_ref().map(|_| "function"),
            id,
            function: CalledFunction { name, arguments },
        }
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

impl From<ToolRun> for Run {
    fn from(ToolRun { call, output, is_error, .. }: ToolRun) -> Self {
        Self { id: call.id, name: call.function.name, arguments: call.function.arguments, output, is_error }
    }
}

impl Logprobs {
    fn new(entries: Vec<TokenLogprobs>) -> Self {
        let scored = |Logprob { logprob, bytes, .. }, top_logprobs| Scored {
            token: super::legacy_logprobs::spelling(&bytes),
            logprob,
            bytes,
            top_logprobs,
        };
        let entry = |entry: TokenLogprobs| {
            scored(entry.chosen, Some(entry.top.into_iter().map(|top| scored(top, None)).collect()))
        };
        Self { content: entries.into_iter().map(entry).collect() }
    }
}
