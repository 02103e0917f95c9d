//! The fields that all requests to generate share.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use hanzo_engine_core::{Constraint, ReasoningEffort};
use hanzo_engine_frontend::{Request, RequestBuilder, StopTokens};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{ApiError, set};

pub(crate) const MAX_TOP_LOGPROBS: usize = 20;
pub(crate) const MAX_ANSWERS: usize = 128;

/// Defines a request with the shared fields after its own. `serde(flatten)` would do it, but would lose
/// the name of a field that is wrong. Its route must check `other_fields`.
macro_rules! request {
    ($(#[$about:meta])* struct $name:ident { $($own:tt)* }) => {
        $(#[$about])*
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        pub struct $name {
            /// `default`, or a name from `/v1/models`. A lone model answers to any name.
            model: Option<String>,
            $($own)*
            /// The most tokens in each answer.
            max_tokens: Option<usize>,
            /// The fewest tokens in each answer: until then, the model cannot end it.
            min_tokens: Option<usize>,
            /// From 0 to 2.
            temperature: Option<f64>,
            top_p: Option<f64>,
            /// 0 or -1 keeps all tokens.
            top_k: Option<i64>,
            min_p: Option<f64>,
            /// From -2 to 2.
            frequency_penalty: Option<f32>,
            /// From -2 to 2.
            presence_penalty: Option<f32>,
            /// Above 0; 1 changes nothing.
            repetition_penalty: Option<f32>,
            /// From token ids to biases between -100 and 100. -100 forbids a token.
            logit_bias: Option<std::collections::HashMap<String, f32>>,
            seed: Option<i128>,
            stop: Option<$crate::openai::fields::Stop>,
            /// Tokens that end the answer, as the model's own end tokens do.
            stop_token_ids: Option<Vec<u32>>,
            /// Go on past the model's end tokens.
            ignore_eos: Option<bool>,
            grammar: Option<$crate::openai::fields::Grammar>,
            response_format: Option<$crate::openai::fields::ResponseFormat>,
            /// Drop the start of a prompt that is too long, instead of refusing it.
            truncate_sequence: Option<bool>,
            /// The loaded adapters to use, in the place of the model's default. An empty list is the model with none.
            adapters: Option<Vec<String>>,
            stream: Option<bool>,
            #[serde(flatten)]
            #[schemars(skip)]
            other_fields: $crate::openai::foreign::OtherFields,
        }

        impl $name {
            /// The model that it names.
            pub fn model(&self) -> Option<&str> {
                self.model.as_deref()
            }

            /// Uses this adapter, unless the request lists its own.
            #[must_use]
            pub fn with_default_adapter(mut self, name: impl ToString) -> Self {
                self.adapters.get_or_insert_with(|| vec![name.to_string()]);
                self
            }

            fn sampling(&self) -> $crate::openai::fields::Sampling<'_> {
                $crate::openai::fields::Sampling {
                    temperature: self.temperature,
                    top_p: self.top_p,
                    top_k: self.top_k,
                    min_p: self.min_p,
                    frequency_penalty: self.frequency_penalty,
                    presence_penalty: self.presence_penalty,
                    repetition_penalty: self.repetition_penalty,
                    logit_bias: self.logit_bias.as_ref(),
                    seed: self.seed,
                    min_tokens: self.min_tokens,
                    stop: self.stop.as_ref(),
                    stop_token_ids: self.stop_token_ids.as_ref(),
                    ignore_eos: self.ignore_eos,
                    grammar: self.grammar.as_ref(),
                    response_format: self.response_format.as_ref(),
                    truncate_sequence: self.truncate_sequence,
                    adapters: self.adapters.as_ref(),
                }
            }

            /// Returns what turns the library's errors into this request's. It outlives the request.
            fn explainer(&self) -> impl Fn(hanzo_engine_core::Error) -> $crate::openai::ApiError + Copy + Send + use<> {
                // The library has one name for both ways to give a grammar.
                let grammar_field = if self.grammar.is_some() { "grammar" } else { "response_format" };
                move |error| $crate::openai::ApiError::from(error).renaming("grammar", grammar_field)
            }
        }
    };
}
pub(crate) use request;

/// Gives a request of messages the setters of its `media_access` and its `toolbox`, which no client can set.
macro_rules! hosted {
    ($name:ident) => {
        impl $name {
            /// Says where its images and recordings may come from. By default no file is read, and no private address fetched.
            #[must_use]
            pub fn with_media_access(self, media_access: $crate::openai::MediaAccess) -> Self {
                Self { media_access, ..self }
            }

            /// Gives it tools for the engine to run, beside the model's own.
            #[must_use]
            pub fn with_toolbox(self, toolbox: hanzo_engine_agent::Toolbox) -> Self {
                Self { toolbox, ..self }
            }
        }
    };
}
pub(crate) use hosted;

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
pub(crate) enum Stop {
    One(String),
    Several(Vec<String>),
}

/// A form that the output must have. It cannot be given with `response_format`.
#[derive(Deserialize, JsonSchema)]
#[serde(
    tag = "type",
    content = "value",
    rename_all = "snake_case",
    expecting = "an object with `type` and `value`"
)]
pub(crate) enum Grammar {
    Regex(String),
    Lark(String),
    JsonSchema(Value),
    Llguidance(Value),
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
    pub schema: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(crate) struct StreamOptions {
    /// End with a chunk that has no choices and holds the usage.
    pub include_usage: Option<bool>,
}

pub(crate) struct Sampling<'a> {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<i64>,
    pub min_p: Option<f64>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub logit_bias: Option<&'a HashMap<String, f32>>,
    pub seed: Option<i128>,
    pub min_tokens: Option<usize>,
    pub stop: Option<&'a Stop>,
    pub stop_token_ids: Option<&'a Vec<u32>>,
    pub ignore_eos: Option<bool>,
    pub grammar: Option<&'a Grammar>,
    pub response_format: Option<&'a ResponseFormat>,
    pub truncate_sequence: Option<bool>,
    pub adapters: Option<&'a Vec<String>>,
}

impl Sampling<'_> {
    /// Checks OpenAI's ranges. The library checks the rest.
    pub fn apply<Input>(&self, mut request: Request<Input>) -> Result<Request<Input>, ApiError> {
        request = set(
            request,
            within("temperature", self.temperature, 0.0..=2.0)?,
            Request::set_sampler_temperature,
        );
        request = set(request, self.top_p, Request::set_sampler_topp);
        request = set(request, self.min_p, Request::set_sampler_minp);
        let top_k = within("top_k", self.top_k, -1..=i32::MAX.into())?;
        request = set(request, top_k.map(|k| k.max(0) as usize), Request::set_sampler_topk);
        let frequency = within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        request = set(request, frequency, Request::set_sampler_frequency_penalty);
        let presence = within("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        request = set(request, presence, Request::set_sampler_presence_penalty);
        request = set(request, self.repetition_penalty, Request::set_sampler_repetition_penalty);
        request = set(request, seed(self.seed)?, Request::set_sampler_seed);
        request = set(request, self.ignore_eos, Request::set_sampler_ignore_eos);
        request = set(request, self.truncate_sequence, Request::with_truncate_sequence);
        request = set(request, self.adapters.cloned(), Request::set_adapters);
        request = set(request, self.min_tokens, Request::set_sampler_min_len);
        request =
            set(request, self.stop_token_ids.cloned().map(StopTokens::Ids), Request::set_sampler_stop_toks);
        let stops = match self.stop {
            Some(Stop::One(stop)) => std::slice::from_ref(stop),
            Some(Stop::Several(stops)) => stops,
            None => &[],
        };
        // Some clients send an empty string to mean no stop.
        let stops = StopTokens::Seqs(stops.iter().filter(|stop| !stop.is_empty()).cloned().collect());
        Ok(request
            .set_sampler_stop_toks(stops)
            .set_sampler_logits_bias(self.biases()?)
            .set_constraint(self.constraint()?))
    }

    fn biases(&self) -> Result<HashMap<u32, f32>, ApiError> {
        let bias = |(token, &bias): (&String, &f32)| {
            let token = token
                .parse()
                .map_err(|_| ApiError::invalid("logit_bias", format!("`{token:.50}` is not a token id")))?;
            within("logit_bias", Some(bias), -100.0..=100.0)?;
            Ok((token, if bias == -100.0 { f32::NEG_INFINITY } else { bias }))
        };
        self.logit_bias.into_iter().flatten().map(bias).collect()
    }

    fn constraint(&self) -> Result<Constraint, ApiError> {
        Ok(match (self.grammar, self.response_format) {
            (None, None | Some(ResponseFormat::Text)) => Constraint::None,
            (None, Some(ResponseFormat::JsonObject { schema })) => {
                Constraint::JsonSchema(json_object_schema(schema.clone()))
            }
            (None, Some(ResponseFormat::JsonSchema { json_schema })) => {
                Constraint::JsonSchema(json_schema.schema.clone())
            }
            (Some(grammar), None | Some(ResponseFormat::Text)) => match grammar {
                Grammar::Regex(pattern) => Constraint::Regex(pattern.clone()),
                Grammar::Lark(source) => Constraint::Lark(source.clone()),
                Grammar::JsonSchema(schema) => Constraint::JsonSchema(schema.clone()),
                Grammar::Llguidance(grammars) => Constraint::Llguidance(grammars.clone()),
            },
            (Some(_), Some(_)) => {
                return Err(ApiError::invalid("grammar", "it cannot be given with `response_format`"));
            }
        })
    }
}

/// The schema of the format `json_object`, which is any object unless the client gave one.
pub(crate) fn json_object_schema(given: Option<Value>) -> Value {
    let given = given.filter(|schema| *schema != serde_json::json!({}));
    given.unwrap_or_else(|| serde_json::json!({"type": "object"}))
}

/// Reads vLLM's two switches for going on with the last message. Each is the opposite of the other.
pub(crate) fn continues_final_message(
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
) -> Result<bool, ApiError> {
    let continues = continue_final_message == Some(true);
    let advice = "it can be false only with `continue_final_message`, and true only without it";
    unsupported([("add_generation_prompt", add_generation_prompt == Some(continues), advice)])?;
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

pub(crate) fn within<T: PartialOrd + std::fmt::Display>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<Option<T>, ApiError> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(ApiError::invalid(field, format!("it must be between {} and {}", range.start(), range.end())))
        }
        value => Ok(value),
    }
}

/// Clients send signed seeds and unsigned ones.
pub(super) fn seed(seed: Option<i128>) -> Result<Option<u64>, ApiError> {
    Ok(within("seed", seed, i64::MIN.into()..=u64::MAX.into())?.map(|seed| seed as u64))
}

pub(crate) fn at_least_one(field: &str, value: Option<usize>) -> Result<Option<usize>, ApiError> {
    if value == Some(0) { Err(ApiError::invalid(field, "it must be at least 1")) } else { Ok(value) }
}

/// Refuses the first of these fields that was given, rather than seem to honour it.
pub(crate) fn unsupported<const N: usize>(fields: [(&str, bool, &str); N]) -> Result<(), ApiError> {
    let given = fields.into_iter().find(|&(_, given, _)| given);
    given.map_or(Ok(()), |(field, _, why)| {
        Err(ApiError::invalid(field, why).with_code("unsupported_parameter"))
    })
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
