//! llama.cpp's `/infill`, which editors such as llama.vim call, with no HTTP. It shares
//! [`parse`](crate::openai::parse), its replies and its errors with [`openai`](crate::openai).

mod line_limits;
mod output;

use std::time::Duration;

use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_frontend::{CompletionRequest, Model};
use line_limits::LineLimits;
use output::InfillWriter;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::common::generation::SamplingFields;
use crate::common::{ApiError, Reply, foreign};

/// The body of `/infill`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct InfillRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    /// The text before the cursor's line.
    input_prefix: String,
    /// The cursor's line, up to the cursor.
    prompt: Option<String>,
    /// The text after the cursor.
    input_suffix: String,
    /// Other files, as context. Those that do not fit are left out, the first ones first.
    input_extra: Option<Vec<ExtraFile>>,
    /// The most tokens to generate. -1 is no limit.
    n_predict: Option<i64>,
    /// Stop at a line that is indented by less than this.
    n_indent: Option<usize>,
    /// After this many milliseconds of generating, stop at the end of a line.
    t_max_predict_ms: Option<i64>,
    repeat_penalty: Option<f32>,
    /// Of `penalties`, `top_k`, `top_p`, `min_p` and `temperature`, those that are not listed are turned off.
    samplers: Option<Vec<String>>,
    /// Return only these fields, each a name or a path such as `timings/prompt_ms`.
    response_fields: Option<Vec<String>>,
    stream: Option<bool>,
    /// By default, text that does not fit in the context is left out, the furthest from the cursor first.
    truncate_sequence: Option<bool>,
    #[serde(flatten)]
    #[schemars(with = "SamplingParams")]
    sampling: SamplingFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `filename` and `text`")]
struct ExtraFile {
    filename: Option<String>,
    text: String,
}

impl InfillRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Uses this adapter, unless the request lists its own.
    #[must_use]
    pub fn with_default_adapter(mut self, name: impl ToString) -> Self {
        self.sampling.set_default_adapter(name.to_string());
        self
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    pub async fn send(self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        let prefix = [&self.input_prefix, self.prompt.as_deref().unwrap_or_default()].concat();
        let files = self.input_extra.iter().flatten();
        let files = files.map(|file| (file.filename.as_deref().unwrap_or("tmp"), &file.text));
        let mut request = CompletionRequest::infill_with_files(prefix, &self.input_suffix, files);
        request.sampling = self.sampling_params()?;

        let started = model.stream_completion_request(request).await;
        let chunks = started.map_err(|error| ApiError::from(error).renaming("suffix", "input_suffix"))?;
        let time_limit = self.t_max_predict_ms.filter(|&limit| limit > 0);
        let time_limit = time_limit.map(|limit| Duration::from_millis(limit.unsigned_abs()));
        let limits = LineLimits::new(self.n_indent.unwrap_or(0), time_limit);
        let writer = InfillWriter::new(name, limits, self.response_fields.unwrap_or_default());
        Ok(writer.into_reply(chunks, self.stream == Some(true)))
    }

    /// The shared sampling options, with those that this route spells in its own way.
    fn sampling_params(&self) -> Result<SamplingParams, ApiError> {
        self.sampling.refuse_foreign(foreign::INFILL)?;
        let mut params = self.sampling.to_params(None)?;
        let n_predict = self.n_predict.and_then(|tokens| usize::try_from(tokens).ok());
        params.max_tokens = n_predict.or(params.max_tokens);
        params.repetition_penalty = self.repeat_penalty.or(params.repetition_penalty);
        params.truncate_sequence = self.truncate_sequence != Some(false);

        let is_off =
            |name: &str| self.samplers.as_ref().is_some_and(|listed| listed.iter().all(|each| each != name));
        if is_off("penalties") {
            params.repetition_penalty = Some(1.0);
            params.frequency_penalty = 0.0;
            params.presence_penalty = 0.0;
        }
        if is_off("top_k") {
            params.top_k = Some(0);
        }
        if is_off("top_p") {
            params.top_p = Some(1.0);
        }
        if is_off("min_p") {
            params.min_p = Some(0.0);
        }
        // Editors list llama.cpp's `infill` sampler in its place. That one keeps only tokens with a probability of at
        // least 0.2, and so is nearest to greedy decoding.
        if is_off("temperature") {
            params.temperature = Some(if is_off("infill") { 1.0 } else { 0.0 });
        }
        Ok(params)
    }
}
