//! The parts that several routes share. Those that are public are exported from `openai`.

pub(crate) mod blocks;
mod error;
pub(crate) mod foreign;
#[cfg(feature = "audio")]
pub(crate) mod foreign_audio;
pub(crate) mod generation;
pub(crate) mod history;
mod media;
pub(crate) mod parse;
pub(crate) mod reply;

pub use error::ApiError;
pub(crate) use error::{BAD_REQUEST, CONTEXT_LENGTH_EXCEEDED, at_least_one, required};
pub use media::MediaAccess;
pub(crate) use parse::deserialize_at;
pub use reply::{Event, Reply};
use serde_json::Value;

/// Calls a builder's method if the request gave a value for it.
pub(crate) fn set_optional<B, T>(builder: B, value: Option<T>, method: fn(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

/// Adds the fields of the JSON object `more` to `object`, replacing those of the same name.
pub(crate) fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}
