//! A request's `options`, `format` and `think`.

use hanzo_engine_core::Constraint;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_frontend::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::common::ApiError;
use crate::common::generation::{Effort, json_object_schema, set_effort};

/// The values of `repeat_last_n` that ask for nothing special: the whole context, and Ollama's default.
const USUAL_PENALTY_WINDOWS: [f64; 2] = [-1.0, 64.0];

/// How to sample. The options that say how to load a model, such as `num_ctx`, are the operator's to set, and have no effect.
// Counts are floats, since Ollama takes `40.0` for one.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct Options {
    /// The most tokens to generate. Under 1 is no limit.
    num_predict: Option<f64>,
    temperature: Option<f64>,
    top_k: Option<f64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    /// A negative one is random.
    seed: Option<i64>,
    stop: Option<Vec<String>>,
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    /// 0 turns the penalties off. They have no window, so the only other values are -1 and 64.
    repeat_last_n: Option<f64>,
    /// Read only to be refused.
    #[schemars(skip)]
    typical_p: Option<f64>,
}

impl Options {
    pub fn to_params(&self) -> Result<SamplingParams, ApiError> {
        if self.typical_p.is_some_and(|probability| probability < 1.0) {
            return Err(ApiError::unsupported(
                "options.typical_p",
                "there is no such sampler; use `top_p` or `min_p`",
            ));
        }
        let mut params = SamplingParams {
            max_tokens: self.num_predict.filter(|&tokens| tokens >= 1.0).map(|tokens| tokens as usize),
            temperature: self.temperature,
            top_k: self.top_k.map(|count| count as usize),
            top_p: self.top_p,
            min_p: self.min_p,
            seed: self.seed.and_then(|seed| seed.try_into().ok()),
            stop_strings: self.stop.iter().flatten().filter(|stop| !stop.is_empty()).cloned().collect(),
            repetition_penalty: Some(1.0),
            ..SamplingParams::default()
        };
        if self.repeat_last_n == Some(0.0) {
            return Ok(params);
        }
        params.repetition_penalty = self.repeat_penalty;
        params.presence_penalty = self.presence_penalty.unwrap_or(0.0);
        params.frequency_penalty = self.frequency_penalty.unwrap_or(0.0);
        if self.repeat_last_n.is_some_and(|tokens| !USUAL_PENALTY_WINDOWS.contains(&tokens)) {
            return Err(ApiError::unsupported(
                "options.repeat_last_n",
                "the penalties have no window; use -1",
            ));
        }
        Ok(params)
    }
}

/// Reads `format`, which is `json` or a JSON schema.
pub(super) fn to_constraint(format: Option<&Value>) -> Result<Constraint, ApiError> {
    match format {
        None => Ok(Constraint::None),
        Some(format) if format == "" => Ok(Constraint::None),
        Some(format) if format == "json" => Ok(Constraint::JsonSchema(json_object_schema(None))),
        Some(schema @ Value::Object(_)) => {
            Ok(Constraint::JsonSchema(json_object_schema(Some(schema.clone()))))
        }
        Some(_) => Err(ApiError::invalid("format", r#"it must be "json" or a JSON schema"#)),
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(untagged, expecting = r#"it must be true, false, "low", "medium" or "high""#)]
pub(super) enum Think {
    Switch(bool),
    Level(Effort),
}

impl Think {
    pub fn apply(chat: RequestBuilder, think: Self) -> RequestBuilder {
        match think {
            Self::Switch(enable) => chat.enable_thinking(enable),
            Self::Level(effort) => set_effort(chat, effort),
        }
    }
}
