//! Deserializers for the sampling options whose JSON form differs from their type in `SamplingParams`.

use std::collections::HashMap;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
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

/// Reads a number of tokens, in which -1 is no limit, as llama.cpp's and vLLM's clients write it.
pub(super) fn token_budget<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    match Option::<i64>::deserialize(deserializer)? {
        None | Some(-1) => Ok(None),
        Some(tokens) => match usize::try_from(tokens) {
            Ok(tokens) => Ok(Some(tokens)),
            Err(_) => Err(Error::custom("it must be a number of tokens, or -1 for no limit")),
        },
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
#[serde(tag = "type", content = "value", rename_all = "snake_case")]
pub(super) enum Grammar {
    Regex(String),
    Lark(String),
    Gbnf(String),
    JsonSchema(Value),
    Llguidance(Value),
}

/// The two forms of `grammar`, for its schema. [`GrammarVisitor`] reads them, which keeps each form's own errors.
#[cfg(feature = "schema")]
#[derive(schemars::JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
pub(super) enum GrammarField {
    Gbnf(String),
    Typed(Grammar),
}

/// Reads `grammar`.
pub(super) fn grammar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Constraint, D::Error> {
    deserializer.deserialize_any(GrammarVisitor)
}

struct GrammarVisitor;

impl<'de> Visitor<'de> for GrammarVisitor {
    type Value = Constraint;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a string of GBNF, or an object with `type` and `value`")
    }

    /// As in llama.cpp, an empty string is no grammar, and one that starts with `%llguidance` is Lark.
    fn visit_str<E: Error>(self, source: &str) -> Result<Constraint, E> {
        Ok(match source {
            "" => Constraint::None,
            _ if source.starts_with("%llguidance") => Constraint::Lark(source.into()),
            _ => Constraint::Gbnf(source.into()),
        })
    }

    fn visit_map<Fields: MapAccess<'de>>(self, fields: Fields) -> Result<Constraint, Fields::Error> {
        Ok(match Grammar::deserialize(MapAccessDeserializer::new(fields))? {
            Grammar::Regex(pattern) => Constraint::Regex(pattern),
            Grammar::Lark(source) => Constraint::Lark(source),
            Grammar::Gbnf(source) => Constraint::Gbnf(source),
            Grammar::JsonSchema(schema) => Constraint::JsonSchema(schema),
            Grammar::Llguidance(grammars) => Constraint::Llguidance(grammars),
        })
    }
}
