//! Reads JSON within limits, and names the field that is wrong.

use hanzo_engine_text::tool_parser::replace_lone_surrogates;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::ApiError;
use super::error::BAD_REQUEST;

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
    let bad = |message: String| ApiError::new(BAD_REQUEST, message);
    let text = str::from_utf8(bytes).map_err(|error| bad(format!("the body is not UTF-8: {error}")))?;
    let text = text.trim_start_matches('\u{feff}');
    if !text.trim_start().starts_with('{') {
        return Err(bad("the body must be a JSON object".into()));
    }
    Shape::of(bytes).check()?;
    let text = replace_lone_surrogates(text);
    let mut json = serde_json::Deserializer::from_str(&text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| explain("", error))?;
    json.end().map_err(|error| bad(format!("the body is not valid JSON: {error}")))?;
    Ok(value)
}

/// Estimates the bytes of memory that a body takes while it is parsed and run, so that a server can bound their sum.
///
/// Within the limits of [`parse`], which are checked here too, that is at most 128 MiB more than three times its length.
pub fn memory_needed(bytes: &[u8]) -> Result<usize, ApiError> {
    let shape = Shape::of(bytes);
    shape.check()?;
    Ok(shape.memory())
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

/// The measures of a JSON text, taken without parsing it.
#[derive(Default)]
pub(super) struct Shape {
    len: usize,
    nesting: usize,
    values: usize,
    containers: usize,
}

impl Shape {
    pub fn of(json: &[u8]) -> Self {
        let mut shape = Self { len: json.len(), ..Self::default() };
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
                    shape.nesting = shape.nesting.max(depth);
                    shape.containers += 1;
                    shape.values += 1;
                }
                b'}' | b']' => depth = depth.saturating_sub(1),
                b',' => shape.values += 1,
                _ => {}
            }
        }
        shape
    }

    /// See [`memory_needed`].
    pub fn memory(&self) -> usize {
        self.len * COPIES_OF_TEXT + self.values * BYTES_PER_VALUE + self.containers * BYTES_PER_CONTAINER
    }

    fn check(&self) -> Result<(), ApiError> {
        let fault = if self.nesting > MAX_NESTING {
            format!("the body is nested more than {MAX_NESTING} deep")
        } else if self.values > MAX_VALUES {
            format!("the body has more than {MAX_VALUES} values")
        } else if self.containers > MAX_CONTAINERS {
            format!("the body has more than {MAX_CONTAINERS} objects and arrays")
        } else {
            return Ok(());
        };
        Err(ApiError::new(BAD_REQUEST, fault))
    }
}
