//! Ollama's API in and out, with no HTTP. It shares [`parse`](crate::openai::parse), its replies and its errors with
//! [`openai`](crate::openai). A streamed reply's documents are sent one to a line.

mod embed;
mod generation;
mod messages;
mod models;
mod options;
mod output;

use std::time::SystemTime;

use chrono::{DateTime, SecondsFormat, Utc};
pub use embed::{EmbedRequest, EmbedResponse};
pub use generation::{GenerationRequest, Route};
use hanzo_engine_frontend::KeepAlive;
pub use models::{ModelDescription, ModelRequest};
use serde_json::{Value, json};

use crate::common::ApiError;

/// The release of Ollama whose API this follows. Clients compare it with the least that they need.
pub const API_VERSION: &str = "0.33.0";

/// An error in Ollama's shape.
pub fn error_json(error: &ApiError) -> Value {
    json!({"error": error.to_string()})
}

/// Reads `keep_alive`, which is seconds as a number, or a time as text.
fn parse_keep_alive(value: Option<&Value>) -> Result<Option<KeepAlive>, ApiError> {
    let text = match value {
        None => return Ok(None),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    };
    Ok(Some(text.parse()?))
}

fn rfc3339(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true)
}
