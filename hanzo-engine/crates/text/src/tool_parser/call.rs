//! Reads one tool call from text that may not all have arrived.
//!
//! The call is read again from its start whenever its text grows. More text only ever extends the arguments that
//! were read before, which is what lets them be streamed.

use hanzo_engine_core::Tool;
use hanzo_engine_core::request::is_valid_tool_name;
use serde_json::Value;

use super::argument_types::{allowed_types, text_to_json};
use super::formats::KIMI;
use super::syntax::{ArgumentTags, CallBody, ToolCallFormat};
use crate::detokenizer::strip_partial_marker;

/// The most bytes between a name and its JSON, where there is only a little punctuation and perhaps an id.
const MAX_PUNCTUATION_BYTES: usize = 100;

#[derive(Debug, Default)]
pub(super) struct ParsedCall {
    /// The tool's name, once it is certain that this is a call.
    pub name: Option<String>,
    /// The JSON of the arguments, as far as it is certain.
    pub arguments: String,
    /// How many bytes of the text the call takes, once it has ended.
    pub text_len: Option<usize>,
}

/// Why reading stopped before the end of a call.
#[derive(PartialEq)]
enum Halt {
    NeedsMoreText,
    Malformed,
}

/// Reads the text that follows a format's opener. It returns `None` if that is not a call after all.
pub(super) fn parse(format: &ToolCallFormat, tools: &[Tool], text: &str) -> Option<ParsedCall> {
    let mut reader = CallReader { rest: text, call: ParsedCall::default(), tools };
    let outcome = match &format.body {
        CallBody::Object => reader.read_object(format.is_bare()),
        CallBody::NameThenJson => reader.read_name_then_json(*format == KIMI),
        CallBody::Tagged(tags) => reader.read_tagged(tags),
    };
    let CallReader { rest, mut call, .. } = reader;
    if outcome == Err(Halt::NeedsMoreText) {
        return Some(call);
    }
    // A call that goes wrong after its name has been sent cannot be taken back, so it ends there.
    call.text_len = Some(text.len() - rest.len());
    if call.arguments.is_empty() {
        call.arguments = "{}".into();
    }
    call.name.is_some().then_some(call)
}

struct CallReader<'a> {
    /// The text that has not been read.
    rest: &'a str,
    call: ParsedCall,
    tools: &'a [Tool],
}

impl<'a> CallReader<'a> {
    /// Reads `{"name": .., "arguments": ..}`, with its keys in any order. A bare object's brace was its opener.
    fn read_object(&mut self, is_bare: bool) -> Result<(), Halt> {
        if !is_bare && self.take_one_of(&["{", "["])? == "[" {
            self.take_one_of(&["{"])?;
        }
        let mut name = None;
        let mut has_arguments = false;
        loop {
            let key = self.take_json_string()?;
            self.take_one_of(&[":"])?;
            match key.as_str() {
                "name" if name.is_none() => name = Some(self.take_json_name(is_bare)?),
                "arguments" | "parameters" if !has_arguments => {
                    has_arguments = true;
                    self.call.name.clone_from(&name);
                    self.read_json_arguments()?;
                }
                other if is_bare && other != "type" && !has_arguments => return Err(Halt::Malformed),
                _ => {
                    self.take_json()?;
                }
            }
            // Bare JSON with only a name may be prose, so it becomes a call only with its arguments.
            if has_arguments || !is_bare {
                self.call.name.clone_from(&name);
            }
            if self.take_one_of(&[",", "}"])? == "}" {
                return Ok(());
            }
        }
    }

    /// If the name `is_numbered`, it ends with a colon and the number of the call, which are dropped.
    fn read_name_then_json(&mut self, is_numbered: bool) -> Result<(), Halt> {
        let mut name = self.take_name()?;
        if is_numbered && let Some((before_number, _)) = name.rsplit_once(':') {
            name = before_number;
        }
        match self.rest.find('{') {
            Some(len) if len <= MAX_PUNCTUATION_BYTES => self.take(len),
            None if self.rest.len() <= MAX_PUNCTUATION_BYTES => return Err(Halt::NeedsMoreText),
            _ => return Err(Halt::Malformed),
        };
        self.call.name = Some(name.into());
        self.read_json_arguments()
    }

    fn read_json_arguments(&mut self) -> Result<(), Halt> {
        self.rest = self.rest.trim_start();
        if self.rest.starts_with('"') {
            // Some models write the arguments as a string of JSON, as OpenAI's API shows them.
            self.call.arguments = self.take_json_string()?;
            return Ok(());
        }
        if self.rest.starts_with('{') {
            let len_so_far = json_len(self.rest).unwrap_or(self.rest.len());
            self.call.arguments = self.rest[..len_so_far].into();
        }
        self.take_json()?;
        Ok(())
    }

    /// Reads a name and then tagged arguments, which it writes out as a JSON object.
    fn read_tagged(&mut self, tags: &ArgumentTags) -> Result<(), Halt> {
        let name = self.take_name()?;
        self.rest = self.rest.trim_start_matches(['"', '>']);
        let followers = [tags.key_start, tags.call_end, "</tool_call>"];
        let mut next = self.take_one_of(&followers)?;
        self.call.name = Some(name.into());
        self.call.arguments = "{".into();

        let tool = self.tools.iter().find(|tool| tool.name == name);
        while next == tags.key_start {
            match self.read_tagged_argument(tags, tool).and_then(|()| self.take_one_of(&followers)) {
                Ok(follower) => next = follower,
                Err(Halt::Malformed) => break,
                Err(Halt::NeedsMoreText) => return Err(Halt::NeedsMoreText),
            }
        }
        self.call.arguments.push('}');
        Ok(())
    }

    fn read_tagged_argument(&mut self, tags: &ArgumentTags, tool: Option<&Tool>) -> Result<(), Halt> {
        let key = self.take_until(tags.key_end)?.trim();
        if !tags.string_start.is_empty() {
            self.take_one_of(&[tags.string_start.trim_start(), tags.json_start.trim_start()])?;
        }
        let separator = if self.call.arguments == "{" { "" } else { ", " };
        self.call.arguments += &format!("{separator}{}: ", Value::from(key));

        let types = tool.map_or_else(Vec::new, |tool| allowed_types(tool, tool.parameter_schema(key)));
        if let Ok(text) = self.take_until(tags.value_end) {
            self.call.arguments += &text_to_json(strip_padding(text, tags), &types);
            return Ok(());
        }
        // A value that can only be a string is streamed as it comes, without its closing quote.
        if types == ["string"] {
            let text = strip_padding(strip_partial_marker(self.rest, &[tags.value_end]), tags);
            self.call.arguments += &Value::from(text).to_string();
            self.call.arguments.pop();
        }
        Err(Halt::NeedsMoreText)
    }

    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    /// Skips white space, and takes whichever of `choices` comes next.
    fn take_one_of(&mut self, choices: &[&'static str]) -> Result<&'static str, Halt> {
        let text = self.rest.trim_start();
        for &choice in choices {
            if let Some(rest) = text.strip_prefix(choice) {
                self.rest = rest;
                return Ok(choice);
            }
        }
        let may_come = choices.iter().any(|choice| choice.starts_with(text));
        Err(if may_come { Halt::NeedsMoreText } else { Halt::Malformed })
    }

    /// Takes the text before the next `end`, and skips that.
    fn take_until(&mut self, end: &str) -> Result<&'a str, Halt> {
        let (before, rest) = self.rest.split_once(end).ok_or(Halt::NeedsMoreText)?;
        self.rest = rest;
        Ok(before)
    }

    /// Takes a tool's name that is not quoted.
    fn take_name(&mut self) -> Result<&'a str, Halt> {
        self.rest = self.rest.trim_start();
        let ends_name = |character: char| !is_valid_tool_name(character.encode_utf8(&mut [0; 4]));
        let len = self.rest.find(ends_name).ok_or(Halt::NeedsMoreText)?;
        let name = self.take(len);
        if is_valid_tool_name(name) { Ok(name) } else { Err(Halt::Malformed) }
    }

    /// Takes a tool's name that is a JSON string.
    fn take_json_name(&mut self, must_be_known: bool) -> Result<String, Halt> {
        let name = self.take_json_string()?;
        let is_accepted = if must_be_known {
            self.tools.iter().any(|tool| tool.name == name)
        } else {
            is_valid_tool_name(&name)
        };
        if is_accepted { Ok(name) } else { Err(Halt::Malformed) }
    }

    fn take_json_string(&mut self) -> Result<String, Halt> {
        match self.rest.trim_start().chars().next() {
            None | Some('"') => serde_json::from_str(self.take_json()?).or(Err(Halt::Malformed)),
            Some(_) => Err(Halt::Malformed),
        }
    }

    fn take_json(&mut self) -> Result<&'a str, Halt> {
        self.rest = self.rest.trim_start();
        let len = json_len(self.rest).ok_or(Halt::NeedsMoreText)?;
        Ok(self.take(len))
    }
}

fn strip_padding<'a>(text: &'a str, tags: &ArgumentTags) -> &'a str {
    let text = text.strip_prefix(tags.padding()).unwrap_or(text);
    text.strip_suffix(tags.padding()).unwrap_or(text)
}

/// The length of the JSON value that `text` starts with, or `None` if it has not ended.
///
/// The value is not validated, since a client is given the arguments as the model wrote them.
fn json_len(text: &str) -> Option<usize> {
    if !text.starts_with(['{', '[', '"']) {
        return text.find([',', '}', ']']);
    }
    let mut depth = 0_usize;
    let mut is_in_string = false;
    let mut is_escaped = false;
    for (index, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' if is_in_string => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            b'{' | b'[' if !is_in_string => depth += 1,
            b'}' | b']' if !is_in_string => depth -= 1,
            _ => {}
        }
        if depth == 0 && !is_in_string {
            return Some(index + 1);
        }
    }
    None
}
