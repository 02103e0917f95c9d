//! Sorts a model's output, as it arrives, into reasoning, content and tool calls.
//!
//! The result does not depend on how the text is cut into pieces.

mod call;
mod dialect;
mod surrogates;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

#[cfg(feature = "grammar")]
pub use call::allowed_types;
pub use dialect::*;
use hanzo_engine_core::{Delta, TextMessages, Tool, ToolCallDelta};
pub use surrogates::replace_lone_surrogates;

/// What may stand between calls, or close a list of them.
const GLUE: [char; 4] = [',', ';', ']', '`'];
/// A Harmony header names a channel and perhaps a tool. Anything longer is prose.
const MAX_HEADER: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Section {
    Reasoning,
    Content,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// The model may yet open its reasoning.
    Start,
    /// Before a Harmony message.
    Header,
    Text(Section),
    /// The pending text follows an opener. Once the call has been announced, `sent` is how much of its
    /// arguments has been.
    Call {
        within: Section,
        opener: &'static str,
        sent: Option<usize>,
    },
    AfterCall,
}

#[derive(Clone)]
pub struct OutputParser {
    dialect: ChatSyntax,
    tools: Arc<[Tool]>,
    /// A model may leave its reasoning unclosed and go straight to a call, unless a grammar is waiting
    /// for that close.
    calls_in_reasoning: bool,
    one_call_only: bool,
    continues_message: bool,
    state: State,
    pending: String,
    /// White space that is dropped if markup follows it. `None` just after markup, where it is dropped anyway.
    space: Option<String>,
    calls: usize,
}

impl OutputParser {
    /// `prompt` is the rendered prompt, whose end may have opened or closed the reasoning.
    pub fn new(dialect: ChatSyntax, chat: &TextMessages, prompt: &str) -> Self {
        let continued = chat.messages.last().filter(|_| chat.continue_final_message);
        let begun = continued.map(|message| message.text.trim()).filter(|text| !text.is_empty());
        let leaves_open = |tags: ReasoningTags, text: &str| text.rfind(tags.open) > text.rfind(tags.close);
        let state = match dialect.reasoning {
            Some(tags) if begun.is_some_and(|text| leaves_open(tags, text)) => {
                State::Text(Section::Reasoning)
            }
            _ if begun.is_some() => State::Text(Section::Content),
            _ if dialect.is_harmony() && continued.is_some() => State::Text(Section::Content),
            _ if dialect.is_harmony() => State::Header,
            Some(tags) if prompt.trim_end().ends_with(tags.open) => State::Text(Section::Reasoning),
            Some(tags) if !prompt.trim_end().ends_with(tags.close) => State::Start,
            _ => State::Text(Section::Content),
        };
        Self {
            dialect,
            tools: chat.offered_tools().into(),
            calls_in_reasoning: !chat.requires_tool_call()
                && !dialect.tool_calls.is_bare()
                && !dialect.is_harmony(),
            one_call_only: chat.single_tool_call,
            continues_message: chat.continue_final_message,
            state,
            pending: String::new(),
            space: (begun.is_some() || state != State::Text(Section::Reasoning)).then(String::new),
            calls: 0,
        }
    }

    /// The tags of the reasoning that is still to come, and whether it has been opened.
    pub fn pending_reasoning(&self) -> Option<(ReasoningTags, bool)> {
        let tags = self.dialect.reasoning.filter(|_| self.state != State::Text(Section::Content))?;
        Some((tags, self.state == State::Text(Section::Reasoning)))
    }

    /// Whether there is any markup to look for.
    pub fn expects_markup(&self) -> bool {
        self.state != State::Text(Section::Content) || !self.tools.is_empty() || self.dialect.is_harmony()
    }

    /// Whether the output goes on with the prompt's last message, so that a leading space is part of it.
    pub fn continues_message(&self) -> bool {
        self.continues_message
    }

    pub fn has_tool_calls(&self) -> bool {
        self.calls > 0
    }

    /// Whether the one call that was allowed has been made.
    pub fn is_done(&self) -> bool {
        self.one_call_only && self.state == State::AfterCall
    }

    /// Adds text, and returns what has become certain. After the `last` text, that is all of it.
    pub fn push(&mut self, text: &str, last: bool) -> Delta {
        self.pending += text;
        let mut delta = Delta::default();
        while !self.is_done() && self.advance(last, &mut delta) {}
        if last && self.state == State::Text(Section::Content) && self.calls == 0 {
            append(&mut delta.content, &self.space.take().unwrap_or_default());
        }
        delta
    }

    /// Returns whether there may be more to do with the pending text.
    fn advance(&mut self, last: bool, delta: &mut Delta) -> bool {
        match self.state {
            State::Start => self.start(last),
            State::Header => self.header(last),
            State::Text(section) => self.text(section, last, delta),
            State::Call { within, opener, sent } => self.call(within, opener, sent, last, delta),
            State::AfterCall => self.after_call(last),
        }
    }

    /// Drops `len` bytes of markup.
    fn enter(&mut self, state: State, len: usize) -> bool {
        self.pending.drain(..len);
        (self.state, self.space) = (state, None);
        true
    }

    fn start(&mut self, last: bool) -> bool {
        let (open, text) = (self.dialect.reasoning.map_or("", |tags| tags.open), self.pending.trim_start());
        if let Some(rest) = text.strip_prefix(open) {
            return self.enter(State::Text(Section::Reasoning), self.pending.len() - rest.len());
        }
        if last || !open.starts_with(text) {
            self.state = State::Text(Section::Content);
        }
        self.state != State::Start
    }

    fn header(&mut self, last: bool) -> bool {
        let Some(len) = self.pending.find(HARMONY_MESSAGE).filter(|&len| len <= MAX_HEADER) else {
            let is_prose = self.pending.len() > MAX_HEADER + HARMONY_MESSAGE.len()
                || (last && !self.pending.contains("<|"));
            return is_prose && self.enter(State::Text(Section::Content), 0);
        };
        let (header, opener) = (&self.pending[..len], self.dialect.tool_calls.opener);
        match header.find(opener).filter(|_| !self.tools.is_empty()) {
            Some(at) => {
                self.enter(State::Call { within: Section::Content, opener, sent: None }, at + opener.len())
            }
            None if header.contains("analysis") => {
                self.enter(State::Text(Section::Reasoning), len + HARMONY_MESSAGE.len())
            }
            None => self.enter(State::Text(Section::Content), len + HARMONY_MESSAGE.len()),
        }
    }

    /// The markup that can end a stretch of text, each with the state that it leads to.
    fn markers(&self, section: Section) -> Vec<(&'static str, State)> {
        if self.dialect.is_harmony() {
            return vec![(HARMONY_END, State::Header)];
        }
        let (mut markers, calls) = (Vec::new(), self.dialect.tool_calls);
        if section == Section::Reasoning {
            markers.extend(self.dialect.reasoning.map(|tags| (tags.close, State::Text(Section::Content))));
        }
        if !self.tools.is_empty() && (section == Section::Content || self.calls_in_reasoning) {
            markers.push((calls.opener, State::Call { within: section, opener: calls.opener, sent: None }));
            markers.extend(calls.wrappers.iter().map(|&wrapper| (wrapper, State::Text(section))));
        }
        markers
    }

    fn text(&mut self, section: Section, last: bool, delta: &mut Delta) -> bool {
        let markers = self.markers(section);
        let names: Vec<_> = markers.iter().map(|&(marker, _)| marker).collect();
        let certain =
            if last { self.pending.len() } else { strip_partial_marker(&self.pending, &names).len() };
        let found =
            markers.iter().filter_map(|&(marker, next)| Some((self.pending.find(marker)?, marker, next)));
        let found = found.min_by_key(|&(at, ..)| at).filter(|&(at, ..)| at < certain);

        let text: String = self.pending.drain(..found.map_or(certain, |(at, ..)| at)).collect();
        if names.is_empty() && self.space.is_some() {
            append(&mut delta.content, &text);
        } else {
            self.emit(section, &text, delta);
        }
        let Some((_, marker, next)) = found else { return false };
        // If this turns out not to be a call, the space before it is still needed.
        let space = self.space.take().filter(|_| matches!(next, State::Call { .. }) || next == self.state);
        self.enter(next, marker.len());
        self.space = space;
        true
    }

    fn emit(&mut self, section: Section, text: &str, delta: &mut Delta) {
        let text = if self.space.is_some() { text } else { text.trim_start() };
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            let field =
                if section == Section::Content { &mut delta.content } else { &mut delta.reasoning_content };
            append(field, &(self.space.replace(String::new()).unwrap_or_default() + words));
        }
        if let Some(held) = &mut self.space {
            *held += space;
        }
        // With no markup left to wait for, nothing needs holding back.
        if self.markers(section).is_empty() {
            append(&mut delta.content, &self.space.as_mut().map(std::mem::take).unwrap_or_default());
        }
    }

    fn call(
        &mut self,
        within: Section,
        opener: &'static str,
        sent: Option<usize>,
        last: bool,
        delta: &mut Delta,
    ) -> bool {
        let call = call::read(self.dialect.tool_calls, &self.tools, &self.pending);
        let Some(call) = call.filter(|call| call.name.is_some() || !last) else {
            self.emit(within, opener, delta);
            self.state = State::Text(within);
            return true;
        };
        let Some(name) = call.name else { return false };
        let arguments = call.arguments[sent.unwrap_or(0)..].to_owned();
        if sent.is_none() {
            let id = new_call_id();
            delta.tool_calls.push(ToolCallDelta::new(self.calls, Some(id), Some(name), arguments));
            self.calls += 1;
        } else if !arguments.is_empty() {
            delta.tool_calls.push(ToolCallDelta::new(self.calls - 1, None, None, arguments));
        }
        self.state = State::Call { within, opener, sent: Some(call.arguments.len()) };
        call.len.is_some_and(|len| self.enter(State::AfterCall, len))
    }

    fn after_call(&mut self, last: bool) -> bool {
        let calls = self.dialect.tool_calls;
        let text = self.pending.trim_start_matches(|c: char| c.is_whitespace() || GLUE.contains(&c));
        let glue = self.pending.len() - text.len();
        if self.dialect.is_harmony() {
            return self.enter(State::Header, 0);
        }
        let close = self.dialect.reasoning.map(|tags| tags.close);
        let mut wrappers = calls.wrappers.iter().copied().chain(close);
        if let Some(wrapper) = wrappers.clone().find(|wrapper| text.starts_with(wrapper)) {
            return self.enter(State::AfterCall, glue + wrapper.len());
        }
        // The next object of a list has no opener of its own.
        if calls.body == CallBody::Object && !calls.is_bare() && text.starts_with('{') {
            return self.enter(State::Call { within: Section::Content, opener: "", sent: None }, glue);
        }
        let undecided = text.is_empty() || (!last && wrappers.any(|wrapper| wrapper.starts_with(text)));
        !undecided && self.enter(State::Text(Section::Content), glue)
    }
}

fn append(field: &mut Option<String>, text: &str) {
    if !text.is_empty() {
        field.get_or_insert_default().push_str(text);
    }
}

/// `text`, less an end that may grow into one of `markers`.
fn strip_partial_marker<'a>(text: &'a str, markers: &[&str]) -> &'a str {
    let longest = markers.iter().map(|marker| marker.len()).max().unwrap_or(0);
    let may_grow =
        |end: &str| markers.iter().any(|marker| marker.len() > end.len() && marker.starts_with(end));
    let mut starts = (text.len().saturating_sub(longest)..text.len()).filter(|&at| text.is_char_boundary(at));
    &text[..starts.find(|&at| may_grow(&text[at..])).unwrap_or(text.len())]
}

pub fn new_call_id() -> String {
    format!("call_{:016x}", RandomState::new().hash_one(0))
}
