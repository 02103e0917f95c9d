//! What the routes that generate text share: sampling options, response formats and switches for the template.

use hanzo_engine_core::request::{SamplingParams, check_range};
use hanzo_engine_core::{Constraint, Error, ReasoningEffort};
use hanzo_engine_frontend::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::value::MapDeserializer;
use serde_json::{Map, Value, json};

use super::ApiError;
use super::foreign::{self, ForeignField};
use super::parse::field_error;

pub(crate) const MAX_TOP_LOGPROBS: usize = 20;
pub(crate) const MAX_CHOICES: usize = 128;
/// The largest `logit_bias` in OpenAI's API. Its negative forbids a token.
const MAX_LOGIT_BIAS: f32 = 100.0;

/// The top-level fields that a generation request's own struct does not declare: its sampling options, and any others.
///
/// A request holds this under `#[serde(flatten)]`, with `SamplingParams` as its schema. It stays JSON until the request
/// is converted, because an error inside a flattened struct would lose the name of its field.
#[derive(Deserialize)]
pub(crate) struct SamplingFields(Map<String, Value>);

impl SamplingFields {
    /// Refuses the fields of other servers. `route_fields` is looked at before the table for all of these routes.
    pub fn refuse_foreign(&self, route_fields: &[ForeignField]) -> Result<(), ApiError> {
        foreign::refuse(&self.0, &[route_fields, foreign::GENERATION])
    }

    /// Reads the sampling options, and checks OpenAI's ranges. The library checks the rest when the request is sent.
    pub fn to_params(&self, response_format: Option<&ResponseFormat>) -> Result<SamplingParams, ApiError> {
        // Clients send null for an option that is not set.
        let given = self.0.iter().filter(|(_, value)| !value.is_null());
        let deserializer = MapDeserializer::new(given.map(|(name, value)| (name.as_str(), value)));
        let mut params: SamplingParams =
            serde_path_to_error::deserialize(deserializer).map_err(|error| field_error("", error))?;

        check_range("temperature", params.temperature, 0.0..=2.0)?;
        check_range("frequency_penalty", Some(params.frequency_penalty), -2.0..=2.0)?;
        check_range("presence_penalty", Some(params.presence_penalty), -2.0..=2.0)?;
        for bias in params.logit_bias.values_mut() {
            check_range("logit_bias", Some(*bias), -MAX_LOGIT_BIAS..=MAX_LOGIT_BIAS)?;
            if *bias == -MAX_LOGIT_BIAS {
                *bias = f32::NEG_INFINITY;
            }
        }
        if let Some(schema) = response_format.and_then(ResponseFormat::schema) {
            if self.has_grammar() {
                return Err(ApiError::invalid("grammar", "it cannot be given with `response_format`"));
            }
            params.constraint = Constraint::JsonSchema(schema);
        }
        Ok(params)
    }

    pub fn has_grammar(&self) -> bool {
        self.0.get("grammar").is_some_and(|grammar| !grammar.is_null() && grammar != "")
    }

    /// Selects an adapter, unless the request lists its own.
    pub fn set_default_adapter(&mut self, name: String) {
        let adapters = self.0.entry("adapters").or_insert(Value::Null);
        if adapters.is_null() {
            *adapters = json!([name]);
        }
    }

    /// Returns a function that converts the library's errors for this request, and can outlive it.
    ///
    /// The library calls every constraint `grammar`, but the client may have sent it as `response_format`.
    pub fn error_converter(&self) -> impl Fn(Error) -> ApiError + Copy + Send + use<> {
        let constraint_field = if self.has_grammar() { "grammar" } else { "response_format" };
        move |error| ApiError::from(error).renaming("grammar", constraint_field)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
pub(crate) enum ResponseFormat {
    Text,
    JsonObject {
        /// Enforced too, as in llama.cpp.
        schema: Option<Value>,
    },
    JsonSchema {
        json_schema: NamedSchema,
    },
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct NamedSchema {
    /// It is always enforced, whatever `strict` says.
    schema: Value,
}

impl ResponseFormat {
    /// The JSON schema to enforce, or `None` for free text.
    fn schema(&self) -> Option<Value> {
        match self {
            Self::Text => None,
            Self::JsonObject { schema } => Some(json_object_schema(schema.clone())),
            Self::JsonSchema { json_schema } => Some(json_schema.schema.clone()),
        }
    }
}

/// The schema of the format `json_object`, which is any object unless the client gave one.
pub(crate) fn json_object_schema(given: Option<Value>) -> Value {
    match given {
        Some(schema) if schema != json!({}) => schema,
        _ => json!({"type": "object"}),
    }
}

/// Reads vLLM's two switches for continuing the last message. Each must be the opposite of the other.
pub(crate) fn continues_final_message(
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
) -> Result<bool, ApiError> {
    let continues = continue_final_message == Some(true);
    if add_generation_prompt == Some(continues) {
        let advice = "it can be false only with `continue_final_message`, and true only without it";
        return Err(ApiError::unsupported("add_generation_prompt", advice));
    }
    Ok(continues)
}

/// Applies `chat_template_kwargs`.
pub(crate) fn set_template_variables(
    mut chat: RequestBuilder,
    variables: Option<&Map<String, Value>>,
) -> RequestBuilder {
    for (name, value) in variables.into_iter().flatten() {
        chat = chat.set_template_variable(name, value.clone());
    }
    chat
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Effort {
    None,
    #[serde(alias = "minimal")]
    Low,
    Medium,
    #[serde(alias = "xhigh", alias = "max")]
    High,
}

pub(crate) fn set_effort(chat: RequestBuilder, effort: Effort) -> RequestBuilder {
    match effort {
        Effort::None => chat.enable_thinking(false),
        Effort::Low => chat.set_reasoning_effort(ReasoningEffort::Low),
        Effort::Medium => chat.set_reasoning_effort(ReasoningEffort::Medium),
        Effort::High => chat.set_reasoning_effort(ReasoningEffort::High),
    }
}
