//! The parts of Python, and of transformers' Jinja setup, that templates rely on.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

const MAX_JSON_DEPTH: usize = 128;
const MAX_INDENT: usize = 1024;
/// The limit on the white space that one use of `indent` adds.
const MAX_INDENTATION_BYTES: usize = 16 << 20;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_filter("indent", indent);
    for name in ["fromjson", "from_json"] {
        environment.add_filter(name, from_json);
    }
    // minijinja can iterate over `none`, but in Jinja2 that is not iterable.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format)).map_err(|_| invalid("bad date format"))?;
        Ok::<_, Error>(text)
    });
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Jinja2's `indent`. Unlike minijinja's, it keeps a last newline.
fn indent(
    text: String,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let width = width.or(options.get("width")?).unwrap_or(4.into());
    let indents_first = first.or(options.get("first")?).unwrap_or(false);
    let indents_blank = blank.or(options.get("blank")?).unwrap_or(false);
    options.assert_all_used()?;

    let indentation = indentation(&width);
    if text.split('\n').count().saturating_mul(indentation.len()) > MAX_INDENTATION_BYTES {
        return Err(invalid("indent: the text has too many lines"));
    }
    let lines = text.split('\n').enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { indents_first } else { indents_blank || !line.is_empty() };
        format!("{}{line}", if is_indented { &indentation } else { "" })
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

/// An indentation that is given as text, or as a number of spaces.
fn indentation(width: &Value) -> String {
    match width.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(width.as_usize().unwrap_or(0).min(MAX_INDENT)),
    }
}

/// `json.loads`. A value that is not a string has been parsed already, and is returned as it is.
fn from_json(value: Value) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return Ok(value) };
    let parsed: serde_json::Value =
        serde_json::from_str(text).map_err(|error| invalid(format!("fromjson: {error}")))?;
    Ok(Value::from(minijinja::value::Serde(parsed)))
}

/// `json.dumps`, with transformers' default of `ensure_ascii=False`.
fn to_json(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| Ok::<_, Error>(options.get::<Option<Value>>(name)?.filter(|value| !value.is_none()));
    let indent = option("indent")?.as_ref().map(indentation);
    let (item_separator, key_separator) = match option("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None if indent.is_some() => (",".into(), ": ".into()),
        None => (", ".into(), ": ".into()),
    };
    let mut writer = JsonWriter {
        output: String::new(),
        ensure_ascii: option("ensure_ascii")?.or(ensure_ascii).is_some_and(|value| value.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|value| value.is_true()),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    writer.write_value(value, 0)?;
    Ok(writer.output)
}

/// Writes JSON byte for byte as Python does, since the text ends up in the prompt.
struct JsonWriter {
    output: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl JsonWriter {
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default()),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => {
                return self.write_container(value, depth);
            }
            _ => self.output += &scalar_json(value)?,
        }
        Ok(())
    }

    fn write_container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth == MAX_JSON_DEPTH {
            return Err(invalid(format!("tojson: the value is nested more than {MAX_JSON_DEPTH} deep")));
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.output.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.output += &self.item_separator;
            }
            self.write_new_line(depth + 1);
            if is_map {
                match item.as_str() {
                    Some(key) => self.write_string(key),
                    None => self.write_string(&scalar_json(item)?),
                }
                self.output += &self.key_separator;
                self.write_value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.write_value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.write_new_line(depth);
        }
        self.output.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.output += &format!("\n{}", indent.repeat(depth));
        }
    }

    fn write_string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    self.output += &format!("\\u{unit:04x}");
                }
            } else {
                self.output.push(character);
            }
        }
    }
}

fn scalar_json(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number if value.is_integer() => value.to_string(),
        ValueKind::Number => python_float(f64::try_from(value.clone())?),
        kind => return Err(invalid(format!("tojson: a value that is {kind} cannot be written"))),
    })
}

/// Python switches to an exponent where Rust's `Debug` does, but gives it a sign and two digits.
fn python_float(value: f64) -> String {
    let text = format!("{value:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
