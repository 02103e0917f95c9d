//! Reads one tool call from text that may not all have arrived.
//!
//! More text only ever extends what was read, which is what lets the arguments be streamed.

use hanzo_engine_core::Tool;
use hanzo_engine_core::request::is_valid_tool_name;
use serde_json::Value;

use super::dialect::{ArgumentTags, CallBody, KIMI, ToolCallFormat};
use super::strip_partial_marker;

/// Between a name and its JSON there is only a little punctuation, and perhaps an id.
const MAX_PUNCTUATION: usize = 100;

#[derive(Debug, Default)]
pub(super) struct ParsedCall {
    pub name: Option<String>,
    /// JSON, as far as it is certain.
    pub arguments: String,
    /// How much of the text the call takes, once it has ended.
    pub len: Option<usize>,
}

/// Why reading stopped before the end of a call.
enum Halt {
    NeedsMore,
    Malformed,
}

/// Reads what follows an opener. `None` means that it is not a call after all.
pub(super) fn read(format: &ToolCallFormat, tools: &[Tool], text: &str) -> Option<ParsedCall> {
    let mut reader = CallReader { rest: text, call: ParsedCall::default(), tools };
    let outcome = match &format.body {
        CallBody::Object => reader.object(format.is_bare()),
        CallBody::NameThenJson => reader.name_then_json(*format == KIMI),
        CallBody::Tagged(tags) => reader.tagged(tags),
    };
    let CallReader { rest, mut call, .. } = reader;
    if !matches!(outcome, Err(Halt::NeedsMore)) {
        // A call that went wrong after its name was sent cannot be taken back, so it ends there.
        call.name.as_ref()?;
        call.len = Some(text.len() - rest.len());
        if call.arguments.is_empty() {
            call.arguments = "{}".into();
        }
    }
    Some(call)
}

struct CallReader<'a> {
    rest: &'a str,
    call: ParsedCall,
    tools: &'a [Tool],
}

impl<'a> CallReader<'a> {
    fn take(&mut self, len: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(len);
        taken
    }

    /// Skips white space, and takes whichever of `choices` comes next.
    fn one_of(&mut self, choices: &[&str]) -> Result<usize, Halt> {
        let rest = self.rest.trim_start();
        let Some(index) = choices.iter().position(|choice| rest.starts_with(choice)) else {
            return Err(if choices.iter().any(|choice| choice.starts_with(rest)) {
                Halt::NeedsMore
            } else {
                Halt::Malformed
            });
        };
        self.rest = &rest[choices[index].len()..];
        Ok(index)
    }

    fn until(&mut self, end: &str) -> Result<&'a str, Halt> {
        let before;
        (before, self.rest) = self.rest.split_once(end).ok_or(Halt::NeedsMore)?;
        Ok(before)
    }

    fn name(&mut self) -> Result<&'a str, Halt> {
        self.rest = self.rest.trim_start();
        let len = self
            .rest
            .find(|c: char| !is_valid_tool_name(c.encode_utf8(&mut [0; 4])))
            .ok_or(Halt::NeedsMore)?;
        Some(self.take(len)).filter(|name| is_valid_tool_name(name)).ok_or(Halt::Malformed)
    }

    fn json(&mut self) -> Result<&'a str, Halt> {
        self.rest = self.rest.trim_start();
        Ok(self.take(json_len(self.rest).ok_or(Halt::NeedsMore)?))
    }

    fn json_string(&mut self) -> Result<String, Halt> {
        match self.rest.trim_start().chars().next() {
            None | Some('"') => serde_json::from_str(self.json()?).or(Err(Halt::Malformed)),
            _ => Err(Halt::Malformed),
        }
    }

    fn json_arguments(&mut self) -> Result<(), Halt> {
        self.rest = self.rest.trim_start();
        if self.rest.starts_with('"') {
            self.call.arguments = self.json_string()?;
        } else if self.rest.starts_with('{') {
            self.call.arguments = self.rest[..json_len(self.rest).unwrap_or(self.rest.len())].into();
            self.json()?;
        } else {
            self.json()?;
        }
        Ok(())
    }

    /// A bare object's brace was its opener.
    fn object(&mut self, bare: bool) -> Result<(), Halt> {
        if !bare && self.one_of(&["{", "["])? == 1 {
            self.one_of(&["{"])?;
        }
        let (mut name, mut has_arguments) = (None, false);
        loop {
            let key = self.json_string()?;
            self.one_of(&[":"])?;
            match key.as_str() {
                "name" if name.is_none() => {
                    let known = |name: &String| self.tools.iter().any(|tool| tool.name == *name);
                    let found = self.json_string()?;
                    name = Some(
                        Some(found)
                            .filter(|name| if bare { known(name) } else { is_valid_tool_name(name) })
                            .ok_or(Halt::Malformed)?,
                    );
                }
                "arguments" | "parameters" if !has_arguments => {
                    (self.call.name, has_arguments) = (name.clone(), true);
                    self.json_arguments()?;
                }
                other if bare && other != "type" && !has_arguments => return Err(Halt::Malformed),
                _ => _ = self.json()?,
            }
            if has_arguments || !bare {
                self.call.name.clone_from(&name);
            }
            if self.one_of(&[",", "}"])? == 1 {
                return Ok(());
            }
        }
    }

    /// A `numbered` name ends with a colon and the number of the call.
    fn name_then_json(&mut self, numbered: bool) -> Result<(), Halt> {
        let mut name = self.name()?;
        if let Some((own, _)) = name.rsplit_once(':').filter(|_| numbered) {
            name = own;
        }
        match self.rest.find('{') {
            Some(len @ ..=MAX_PUNCTUATION) => self.take(len),
            None if self.rest.len() <= MAX_PUNCTUATION => return Err(Halt::NeedsMore),
            _ => return Err(Halt::Malformed),
        };
        self.call.name = Some(name.into());
        self.json_arguments()
    }

    fn tagged(&mut self, tags: &ArgumentTags) -> Result<(), Halt> {
        let name = self.name()?;
        self.rest = self.rest.trim_start_matches(['"', '>']);
        let ends = [tags.key, tags.call_end, "</tool_call>"];
        let mut has_argument = self.one_of(&ends)? == 0;
        (self.call.name, self.call.arguments) = (Some(name.into()), "{".into());
        let tool = self.tools.iter().find(|tool| tool.name == name);
        while has_argument {
            match self.tagged_argument(tags, tool).and_then(|()| self.one_of(&ends)) {
                Ok(next) => has_argument = next == 0,
                Err(Halt::Malformed) => break,
                Err(halt) => return Err(halt),
            }
        }
        self.call.arguments.push('}');
        Ok(())
    }

    fn tagged_argument(&mut self, tags: &ArgumentTags, tool: Option<&Tool>) -> Result<(), Halt> {
        let key = self.until(tags.key_end)?.trim();
        if !tags.value[0].is_empty() {
            self.one_of(&tags.value.map(str::trim_start))?;
        }
        let types = tool.map_or_else(Vec::new, |tool| allowed_types(tool, tool.parameter_schema(key), 0));
        let padding = if tags.padded { tags.newline } else { "" };
        let unpadded = |text: &'a str| {
            let text = text.strip_prefix(padding).unwrap_or(text);
            text.strip_suffix(padding).unwrap_or(text)
        };
        let separator = if self.call.arguments.len() > 1 { ", " } else { "" };
        self.call.arguments += &format!("{separator}{}: ", Value::from(key));
        match self.until(tags.value_end) {
            Ok(text) => self.call.arguments += &text_to_json(unpadded(text), &types),
            Err(halt) => {
                if types == ["string"] {
                    self.call.arguments +=
                        &Value::from(unpadded(strip_partial_marker(self.rest, &[tags.value_end])))
                            .to_string();
                    self.call.arguments.pop();
                }
                return Err(halt);
            }
        }
        Ok(())
    }
}

/// The JSON types that a parameter's schema allows. Empty if it does not say.
pub fn allowed_types<'a>(tool: &'a Tool, schema: &'a Value, depth: usize) -> Vec<&'a str> {
    let mut types = match &schema["type"] {
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        name => Vec::from_iter(name.as_str()),
    };
    if types.is_empty() && depth < 3 {
        let values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        types.extend(values.map(type_of));
        let target = schema["$ref"]
            .as_str()
            .and_then(|path| tool.parameters.as_ref()?.pointer(path.strip_prefix('#')?));
        let branches = ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
        types.extend(
            branches.take(16).chain(target).flat_map(|branch| allowed_types(tool, branch, depth + 1)),
        );
    }
    types.dedup();
    types
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Text between tags as JSON: the value that it spells if the schema allows that, and otherwise a string.
fn text_to_json(text: &str, types: &[&str]) -> String {
    // Templates show the model its earlier calls through Python's `str`.
    let spelled = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let allowed = |value: Value| match type_of(&value) {
        "string" => false,
        "number" if types.contains(&"integer") => true,
        kind => types.is_empty() || types.contains(&kind),
    };
    if serde_json::from_str(spelled).is_ok_and(allowed) {
        spelled.into()
    } else {
        Value::from(text).to_string()
    }
}

/// The length of the JSON value that `text` starts with, once it has ended. It is not validated.
fn json_len(text: &str) -> Option<usize> {
    if !text.starts_with(['{', '[', '"']) {
        return text.find([',', '}', ']']);
    }
    let (mut depth, mut quoted, mut escaped) = (0usize, false, false);
    let last = text.bytes().position(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            b'"' => quoted = !quoted,
            b'{' | b'[' if !quoted => depth += 1,
            b'}' | b']' if !quoted => depth -= 1,
            _ => {}
        }
        depth == 0 && !quoted
    });
    last.map(|last| last + 1)
}
