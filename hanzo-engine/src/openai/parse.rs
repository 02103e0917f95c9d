//! Reads JSON within limits, and names the field that is wrong.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::ApiError;
use super::error::BAD_REQUEST;

const MAX_NESTING: usize = 64;
/// A value takes far more memory than the two bytes that it can be written in.
const MAX_VALUES: usize = 2 << 20;

/// Reads a JSON object that is nested at most 64 deep and has at most 2,097,152 values.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ApiError> {
    let bad = |message: String| ApiError::new(BAD_REQUEST, message);
    let text = str::from_utf8(bytes).map_err(|error| bad(format!("the body is not UTF-8: {error}")))?;
    let text = text.trim_start_matches('\u{feff}');
    if !text.trim_start().starts_with('{') {
        return Err(bad("the body must be a JSON object".into()));
    }
    check_shape(text).map_err(bad)?;
    let mut json = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| explain("", error))?;
    json.end().map_err(|error| bad(format!("the body is not valid JSON: {error}")))?;
    Ok(value)
}

/// Reads the part of a body that is at `place`.
pub(crate) fn read<T: DeserializeOwned>(place: &str, json: &Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(json).map_err(|error| explain(place, error))
}

/// A field that only some types of item need.
pub(crate) fn required<T>(value: Option<T>, place: &str, field: &str) -> Result<T, ApiError> {
    value.ok_or_else(|| ApiError::invalid(&format!("{place}.{field}"), "it is required"))
}

fn explain(place: &str, error: serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    let (path, error) = (format!("{place}.{}", error.path()), error.into_inner());
    let reason = error.to_string();
    let reason =
        reason.rsplit_once(" at line ").filter(|_| error.is_data()).map_or(&*reason, |(reason, _)| reason);
    match (
        reason.strip_prefix("missing field `").map(|rest| rest.trim_end_matches('`')),
        path.trim_matches('.'),
    ) {
        (Some(field), "") => ApiError::invalid(field, "it is required"),
        (Some(field), path) => ApiError::invalid(&format!("{path}.{field}"), "it is required"),
        (None, "" | "?") => ApiError::new(BAD_REQUEST, format!("the body is not valid JSON: {reason:.300}")),
        (None, path) if error.is_data() => ApiError::invalid(path, format!("{reason:.600}")),
        (None, path) => ApiError::invalid(path, format!("it is not valid JSON: {reason}")),
    }
}

fn check_shape(json: &str) -> Result<(), String> {
    let (mut depth, mut values, mut quoted, mut escaped) = (0usize, 0, false, false);
    for byte in json.bytes() {
        match byte {
            _ if escaped => escaped = false,
            b'"' => quoted = !quoted,
            _ if quoted => escaped = byte == b'\\',
            b'{' | b'[' => (depth, values) = (depth + 1, values + 1),
            b'}' | b']' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > MAX_NESTING {
            return Err(format!("the body is nested more than {MAX_NESTING} deep"));
        }
        if values > MAX_VALUES {
            return Err(format!("the body has more than {MAX_VALUES} values"));
        }
    }
    Ok(())
}
