//! Deserializers for the sampling options whose JSON form differs from their type in `SamplingParams`.

use std::collections::HashMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Number, Value};

use crate::Constraint;

/// Reads `top_k`. vLLM's clients send -1 to keep all tokens, which is 0 here.
pub(super) fn top_k<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    const MAX_TOP_K: i64 = i32::MAX as i64;
    match Option::<i64>::deserialize(deserializer)? {
        None => Ok(None),
        Some(-1) => Ok(Some(0)),
        Some(k @ 0..=MAX_TOP_K) => Ok(Some(k as usize)),
        Some(_) => Err(Error::custom(format!("it must be between -1 and {MAX_TOP_K}"))),
    }
}

/// Reads a seed. Clients send both signed and unsigned 64-bit seeds, and a negative one is taken as its bits.
pub fn deserialize_seed<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let Some(number) = Option::<Number>::deserialize(deserializer)? else { return Ok(None) };
    match number.as_u64().or(number.as_i64().map(i64::cast_unsigned)) {
        Some(seed) => Ok(Some(seed)),
        None => Err(Error::custom(format!("it must be an integer between {} and {}", i64::MIN, u64::MAX))),
    }
}

/// Reads `logit_bias`, whose keys are token ids written as strings.
pub(super) fn logit_bias<'de, D: Deserializer<'de>>(deserializer: D) -> Result<HashMap<u32, f32>, D::Error> {
    let mut biases = HashMap::new();
    for (key, bias) in HashMap::<String, f32>::deserialize(deserializer)? {
        let token = key.parse().map_err(|_| Error::custom(format!("`{key:.50}` is not a token id")))?;
        biases.insert(token, bias);
    }
    Ok(biases)
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
pub(super) enum Stop {
    One(String),
    Several(Vec<String>),
}

/// Reads `stop`. Empty strings are dropped, since some clients send one to mean no stop.
pub(super) fn stop_strings<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let mut stops = match Stop::deserialize(deserializer)? {
        Stop::One(stop) => vec![stop],
        Stop::Several(stops) => stops,
    };
    stops.retain(|stop| !stop.is_empty());
    Ok(stops)
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    tag = "type",
    content = "value",
    rename_all = "snake_case",
    expecting = "an object with `type` and `value`"
)]
pub(super) enum Grammar {
    Regex(String),
    Lark(String),
    JsonSchema(Value),
    Llguidance(Value),
}

/// Reads `grammar`.
pub(super) fn grammar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Constraint, D::Error> {
    Ok(match Grammar::deserialize(deserializer)? {
        Grammar::Regex(pattern) => Constraint::Regex(pattern),
        Grammar::Lark(source) => Constraint::Lark(source),
        Grammar::JsonSchema(schema) => Constraint::JsonSchema(schema),
        Grammar::Llguidance(grammars) => Constraint::Llguidance(grammars),
    })
}
