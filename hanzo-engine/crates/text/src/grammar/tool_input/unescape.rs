//! An automaton from the bytes that the model writes inside a tool call to the text that they stand for.

use llguidance::toktrie::TokTrie;

use crate::grammar::pairs;
use crate::tool_parser::{Arguments, ToolCallFormat};

/// The byte that is output at the end of the text. To llguidance it is the start of a special token, which the
/// input's grammar allows exactly where it may end.
const END_OF_INPUT: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

/// A Lark terminal for a JSON string after its opening quote, with only the escapes that [`Unescaper`] knows.
pub const JSON_STRING_REST: &str = r#"/([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u00[01][0-9a-f])*"/"#;

/// Each state stands for some *pending* bytes: the start of an escape or of the closing tag.
pub struct Unescaper {
    /// The first is [`Self::START`], and the last follows the end of the text.
    states: Vec<State>,
}

struct State {
    /// Indexed by the next byte. `None` means that the byte is not allowed.
    transitions: Vec<Option<Transition>>,
    /// Each output that the pending bytes can still turn into.
    possible_outputs: Vec<Vec<u8>>,
}

#[derive(Clone)]
pub struct Transition {
    pub output: Vec<u8>,
    pub next_state: usize,
}

/// Bytes that the model writes to mean one byte of output.
struct Escape {
    written: Vec<u8>,
    output: u8,
}

impl Unescaper {
    /// The state in which nothing is pending.
    pub const START: usize = 0;

    /// For text that is bare before a closing tag, or escaped in a JSON string, as the format of calls has it.
    pub fn new(format: &ToolCallFormat) -> Self {
        let Arguments::Pairs(spelling) = &format.spelling.arguments else { return Self::json_string() };
        match pairs::raw_input(spelling) {
            Some(string) => Self::until_tag(string.closing_text(), string.closing_padding()),
            None => Self::json_string(),
        }
    }

    fn json_string() -> Self {
        let mut escapes = Vec::new();
        for (&letter, &output) in b"\"\\/bfnrt".iter().zip(b"\"\\/\x08\x0c\n\r\t") {
            escapes.push(Escape { written: vec![b'\\', letter], output });
        }
        for output in 0..b' ' {
            escapes.push(Escape { written: format!("\\u{output:04x}").into_bytes(), output });
        }
        escapes.push(Escape { written: b"\"".to_vec(), output: END_OF_INPUT });
        Builder::new(&escapes, |byte| byte >= b' ' && byte != b'\\').build()
    }

    /// Any `padding` just before the tag is not part of the text.
    fn until_tag(closing_tag: &str, padding: &str) -> Self {
        let endings = [format!("{padding}{closing_tag}"), closing_tag.into()];
        let escapes = endings.map(|ending| Escape { written: ending.into_bytes(), output: END_OF_INPUT });
        Builder::new(&escapes, |_| true).build()
    }

    pub fn transition(&self, state: usize, byte: u8) -> Option<&Transition> {
        self.states[state].transitions[usize::from(byte)].as_ref()
    }

    pub fn possible_outputs(&self, state: usize) -> &[Vec<u8>] {
        &self.states[state].possible_outputs
    }

    pub fn has_ended(&self, state: usize) -> bool {
        state == self.states.len() - 1
    }
}

struct Builder<'a> {
    escapes: &'a [Escape],
    /// Whether a byte outside any escape is allowed, and stands for itself.
    is_literal: fn(u8) -> bool,
    /// Every proper prefix of an escape, sorted. A prefix's index is its state.
    prefixes: Vec<&'a [u8]>,
}

impl<'a> Builder<'a> {
    fn new(escapes: &'a [Escape], is_literal: fn(u8) -> bool) -> Self {
        let mut prefixes = Vec::new();
        for Escape { written, .. } in escapes {
            prefixes.extend((0..written.len()).map(|len| &written[..len]));
        }
        prefixes.sort_unstable();
        prefixes.dedup();
        Self { escapes, is_literal, prefixes }
    }

    fn build(self) -> Unescaper {
        let mut states: Vec<_> = self.prefixes.iter().map(|pending| self.state(pending)).collect();
        // Any byte may follow the end of the text, since the grammar of the call takes over there.
        let stay = Transition { output: Vec::new(), next_state: self.end_state() };
        states.push(State { transitions: vec![Some(stay); 256], possible_outputs: vec![Vec::new()] });
        Unescaper { states }
    }

    fn end_state(&self) -> usize {
        self.prefixes.len()
    }

    fn state(&self, pending: &[u8]) -> State {
        let transitions = (0..=u8::MAX).map(|byte| self.transition(&[pending, &[byte]].concat())).collect();
        let mut possible_outputs = Vec::new();
        if pending.iter().all(|&byte| (self.is_literal)(byte)) {
            possible_outputs.push(pending.to_vec());
        }
        for escape in self.escapes.iter().filter(|escape| escape.written.starts_with(pending)) {
            possible_outputs.push(vec![escape.output]);
        }
        State { transitions, possible_outputs }
    }

    /// Outputs the first bytes of `written` as they are, until the rest is an escape or the prefix of one.
    fn transition(&self, mut written: &[u8]) -> Option<Transition> {
        let mut output = Vec::new();
        loop {
            if let Some(escape) = self.escapes.iter().find(|escape| escape.written == written) {
                output.push(escape.output);
                let next_state =
                    if escape.output == END_OF_INPUT { self.end_state() } else { Unescaper::START };
                return Some(Transition { output, next_state });
            }
            if let Ok(next_state) = self.prefixes.binary_search(&written) {
                return Some(Transition { output, next_state });
            }
            let byte = *written.split_off_first()?;
            if byte == END_OF_INPUT || !(self.is_literal)(byte) {
                return None;
            }
            output.push(byte);
        }
    }
}
