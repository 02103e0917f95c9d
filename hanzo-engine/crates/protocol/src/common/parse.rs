//! Parses a request's JSON within limits, and names the field that is wrong.
//!
//! A body is measured, then parsed to a [`Value`], and only then deserialized into its request type. So the JSON parser
//! is compiled once, instead of once for each type.

use hanzo_engine_text::tool_parser::replace_lone_surrogates;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{ApiError, BAD_REQUEST};

const BYTE_ORDER_MARK: char = '\u{feff}';
const MAX_NESTING: usize = 64;
const MAX_VALUES: usize = 512 << 10;
const MAX_CONTAINERS: usize = 128 << 10;
/// A body's text is held as it arrived, as it was parsed, and in the library's request.
const COPIES_OF_TEXT: usize = 3;
/// What a value takes once it is parsed, though it can be written in two bytes.
const BYTES_PER_VALUE: usize = 128;
/// What an object or an array takes besides, since it allocates room for several entries.
const BYTES_PER_CONTAINER: usize = 512;

/// Reads a JSON object that is nested at most 64 deep, and has at most 524,288 values and 131,072 objects and arrays.
///
/// Half of a surrogate pair, such as `\ud83d` alone, is read as U+FFFD.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ApiError> {
    deserialize_at("", parse_object(bytes)?)
}

fn parse_object(bytes: &[u8]) -> Result<Value, ApiError> {
    let bad_body = |message: String| ApiError::new(BAD_REQUEST, message);
    let text = str::from_utf8(bytes).map_err(|error| bad_body(format!("the body is not UTF-8: {error}")))?;
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    if !text.trim_start().starts_with('{') {
        return Err(bad_body("the body must be a JSON object".into()));
    }
    JsonSize::measure(bytes).check_limits()?;
    let text = replace_lone_surrogates(text);
    let mut parser = serde_json::Deserializer::from_str(&text);
    let object = serde_path_to_error::deserialize(&mut parser).map_err(|error| field_error("", error))?;
    parser.end().map_err(|error| bad_body(format!("the body is not valid JSON: {error}")))?;
    Ok(object)
}

/// Estimates the bytes of memory that a body takes while it is parsed and run, so that a server can bound their sum.
///
/// Within the limits of [`parse`], which are checked here too, that is at most 128 MiB more than three times its length.
pub fn memory_needed(bytes: &[u8]) -> Result<usize, ApiError> {
    let size = JsonSize::measure(bytes);
    size.check_limits()?;
    Ok(size.memory_needed())
}

/// Deserializes the part of a body that is at `path`, such as `input[2]`. The whole body's path is empty.
pub(crate) fn deserialize_at<T: DeserializeOwned>(path: &str, json: Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(json).map_err(|error| field_error(path, error))
}

/// Turns serde's error, which arose under the path `parent`, into one that names the field.
pub(super) fn field_error(parent: &str, error: serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    let path = format!("{parent}.{}", error.path());
    let path = path.trim_matches('.');
    let reason = error.inner().to_string();
    // serde reports a missing field at the object that lacks it.
    if let Some(quoted) = reason.strip_prefix("missing field `") {
        let path = format!("{path}.{}", quoted.trim_end_matches('`'));
        return ApiError::invalid(path.trim_start_matches('.'), "it is required");
    }
    // The path is `?` if the error came while a key was being read.
    if path.is_empty() || path == "?" {
        ApiError::new(BAD_REQUEST, format!("the body is not valid JSON: {reason:.300}"))
    } else if error.inner().is_data() {
        ApiError::invalid(path, format!("{reason:.600}"))
    } else {
        ApiError::invalid(path, format!("it is not valid JSON: {reason}"))
    }
}

/// The size of a JSON text, measured in one pass that allocates nothing.
#[derive(Default)]
pub(crate) struct JsonSize {
    bytes: usize,
    max_depth: usize,
    /// Counted by commas and opening brackets, so an empty container counts as holding one.
    values: usize,
    /// Objects and arrays.
    containers: usize,
}

impl JsonSize {
    pub fn measure(json: &[u8]) -> Self {
        let mut size = Self { bytes: json.len(), ..Self::default() };
        let mut depth = 0usize;
        let mut in_string = false;
        let mut escaped = false;
        for &byte in json {
            match byte {
                _ if escaped => escaped = false,
                b'"' => in_string = !in_string,
                _ if in_string => escaped = byte == b'\\',
                b'{' | b'[' => {
                    depth += 1;
                    size.max_depth = size.max_depth.max(depth);
                    size.containers += 1;
                    size.values += 1;
                }
                b'}' | b']' => depth = depth.saturating_sub(1),
                b',' => size.values += 1,
                _ => {}
            }
        }
        size
    }

    /// See [`memory_needed`].
    pub fn memory_needed(&self) -> usize {
        self.bytes * COPIES_OF_TEXT + self.values * BYTES_PER_VALUE + self.containers * BYTES_PER_CONTAINER
    }

    fn check_limits(&self) -> Result<(), ApiError> {
        let message = if self.max_depth > MAX_NESTING {
            format!("the body is nested more than {MAX_NESTING} deep")
        } else if self.values > MAX_VALUES {
            format!("the body has more than {MAX_VALUES} values")
        } else if self.containers > MAX_CONTAINERS {
            format!("the body has more than {MAX_CONTAINERS} objects and arrays")
        } else {
            return Ok(());
        };
        Err(ApiError::new(BAD_REQUEST, message))
    }
}
