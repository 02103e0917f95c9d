//! Reads one tool call from text that may not all have arrived.
//!
//! The call is read again from its start whenever its text grows. More text only ever extends the arguments that
//! were read before, which is what lets them be streamed.

use hanzo_engine_core::Tool;
use hanzo_engine_core::request::is_valid_tool_name;

use super::landmarks::{Envelope, Opener, Place};
use super::literal::{self, json_len};
use super::markup::{self, Halt, NAME, first_match};
use super::pairs::PairReader;
use super::syntax::{Arguments, PairSpelling, ToolCallFormat};

/// The most bytes between a name and its JSON, where there is only a little punctuation and perhaps an id.
const MAX_PUNCTUATION_BYTES: usize = 100;

pub(super) struct ParsedCall {
    pub name: String,
    /// The JSON of the arguments, as far as it is certain.
    pub arguments: String,
    /// How many bytes of the text the call takes up to the end of its arguments, once those have ended.
    pub text_len: Option<usize>,
}

/// Finds calls of some tools in one format.
#[derive(Clone, Copy)]
pub(super) struct CallParser<'a> {
    pub format: &'a ToolCallFormat,
    pub tools: &'a [Tool],
    /// Whether the reply has ended, so that no more text will come.
    pub is_last: bool,
}

impl CallParser<'_> {
    /// Reads the call that `text` starts with. It succeeds as soon as it is certain that there is one.
    pub fn parse(self, text: &str, place: Place) -> Result<ParsedCall, Halt> {
        let openers = self.format.landmarks.openers.iter().filter(|opener| opener.place <= place);
        first_match(openers.map(|opener| self.parse_from(opener, text)))
    }

    fn parse_from(self, opener: &Opener, text: &str) -> Result<ParsedCall, Halt> {
        let mut reader = CallReader { parser: self, rest: text, name: None, arguments: String::new() };
        let needs_more_text = reader.read(opener) == Err(Halt::NeedsMoreText);
        let CallReader { rest, name, mut arguments, .. } = reader;
        let Some(name) = name else {
            return Err(if needs_more_text && !self.is_last { Halt::NeedsMoreText } else { Halt::Mismatch });
        };
        if needs_more_text {
            return Ok(ParsedCall { name, arguments, text_len: None });
        }
        // A call that goes wrong after its name has been sent cannot be taken back, so it ends there.
        if arguments.is_empty() {
            arguments = "{}".into();
        }
        Ok(ParsedCall { name, arguments, text_len: Some(text.len() - rest.len()) })
    }
}

struct CallReader<'a> {
    parser: CallParser<'a>,
    /// The text that has not been read.
    rest: &'a str,
    /// The tool's name, once it is certain that this is a call.
    name: Option<String>,
    arguments: String,
}

impl<'a> CallReader<'a> {
    fn read(&mut self, opener: &Opener) -> Result<(), Halt> {
        let format = self.parser.format;
        if opener.is_whole_call {
            self.name = Some(self.take_name(&opener.markup)?);
            return Ok(());
        }
        if let Some(envelope) = &format.landmarks.envelope {
            self.rest = markup::read(&opener.markup, self.rest)?.rest;
            return self.read_envelope(envelope);
        }
        match &format.spelling.arguments {
            Arguments::Json => self.read_name_then_json(&opener.markup),
            Arguments::Pairs(pairs) => self.read_name_then_pairs(&opener.markup, pairs),
        }
    }

    /// Reads an object like `{"name": .., "arguments": ..}`, with its keys in any order.
    fn read_envelope(&mut self, envelope: &Envelope) -> Result<(), Halt> {
        let is_bare = self.parser.format.landmarks.is_bare;
        let starts: &[_] = if is_bare { &['{'] } else { &['{', '['] };
        if self.take_one_of(starts)? == '[' {
            self.take_one_of(&['{'])?;
        }
        let mut name = None;
        let mut has_arguments = false;
        loop {
            let key = self.take_json_string()?;
            self.take_one_of(&[':'])?;
            let is_arguments_key = key == envelope.arguments_key || key == "arguments" || key == "parameters";
            if key == envelope.name_key && name.is_none() {
                let given = self.take_json_string()?;
                name = Some(self.accept_name(&given)?);
            } else if is_arguments_key && !has_arguments {
                has_arguments = true;
                self.name.clone_from(&name);
                self.read_json_arguments()?;
            } else if is_bare && !has_arguments && key != "type" && !envelope.keys.contains(&key) {
                return Err(Halt::Mismatch);
            } else {
                self.take_json()?;
            }
            // Bare JSON with only a name may be prose, so it becomes a call only with its arguments.
            if has_arguments || !is_bare {
                self.name.clone_from(&name);
            }
            if self.take_one_of(&[',', '}'])? == '}' {
                return Ok(());
            }
        }
    }

    fn read_name_then_json(&mut self, opener: &str) -> Result<(), Halt> {
        let text = self.rest;
        let mut name = self.take_name(opener);
        if name.is_ok() {
            name = markup::read("{", self.rest).and(name);
        }
        // After a tag and a name, any punctuation will do.
        if name == Err(Halt::Mismatch) && !self.parser.format.landmarks.is_bare && !opener.starts_with(NAME) {
            self.rest = text;
            let name_end = opener.rfind(NAME).map_or(0, |start| start + NAME.len_utf8());
            name = Ok(self.take_name(&opener[..name_end])?);
            self.skip_punctuation()?;
        }
        self.name = Some(name?);
        self.read_json_arguments()
    }

    fn skip_punctuation(&mut self) -> Result<(), Halt> {
        match self.rest.find('{') {
            Some(len) if len <= MAX_PUNCTUATION_BYTES => self.rest = &self.rest[len..],
            None if self.rest.len() <= MAX_PUNCTUATION_BYTES => return Err(Halt::NeedsMoreText),
            _ => return Err(Halt::Mismatch),
        }
        Ok(())
    }

    fn read_json_arguments(&mut self) -> Result<(), Halt> {
        self.rest = self.rest.trim_start();
        if self.rest.starts_with('"') {
            // Some models write the arguments as a string of JSON, as OpenAI's API shows them.
            self.arguments = self.take_json_string()?;
            return Ok(());
        }
        if let Some(inside) = self.rest.strip_prefix('{') {
            // A template that prints the arguments as they are shows them as Python does.
            if inside.trim_start().chars().next().ok_or(Halt::NeedsMoreText)? == '\'' {
                (self.arguments, self.rest) = literal::read(self.rest, None)?;
                return Ok(());
            }
            let len_so_far = json_len(self.rest).unwrap_or(self.rest.len());
            self.arguments = self.rest[..len_so_far].into();
        }
        self.take_json()?;
        Ok(())
    }

    fn read_name_then_pairs(&mut self, opener: &str, pairs: &PairSpelling) -> Result<(), Halt> {
        let name = self.take_name(opener)?;
        let CallParser { format, tools, is_last } = self.parser;
        let tool = tools.iter().find(|tool| tool.name == name);
        let reader = PairReader { pairs, call_ends: &format.landmarks.call_ends, tool, is_last };
        reader.check_start(self.rest)?;
        self.name = Some(name);
        self.rest = reader.read_all(self.rest, &mut self.arguments)?;
        Ok(())
    }

    /// Takes some markup, and returns the tool's name in it.
    fn take_name(&mut self, markup: &str) -> Result<String, Halt> {
        let found = markup::read(markup, self.rest)?;
        self.rest = found.rest;
        self.accept_name(found.name)
    }

    fn accept_name(&self, name: &str) -> Result<String, Halt> {
        let is_accepted = if self.parser.format.landmarks.is_bare {
            self.parser.tools.iter().any(|tool| tool.name == name)
        } else {
            is_valid_tool_name(name)
        };
        if is_accepted { Ok(name.into()) } else { Err(Halt::Mismatch) }
    }

    /// Skips white space, and takes whichever of `choices` comes next.
    fn take_one_of(&mut self, choices: &[char]) -> Result<char, Halt> {
        let text = self.rest.trim_start();
        let next = text.chars().next().ok_or(Halt::NeedsMoreText)?;
        self.rest = text.strip_prefix(choices).ok_or(Halt::Mismatch)?;
        Ok(next)
    }

    fn take_json_string(&mut self) -> Result<String, Halt> {
        match self.rest.trim_start().chars().next() {
            None | Some('"') => serde_json::from_str(self.take_json()?).or(Err(Halt::Mismatch)),
            Some(_) => Err(Halt::Mismatch),
        }
    }

    fn take_json(&mut self) -> Result<&'a str, Halt> {
        let text = self.rest.trim_start();
        let (json, rest) = text.split_at(json_len(text).ok_or(Halt::NeedsMoreText)?);
        self.rest = rest;
        Ok(json)
    }
}
