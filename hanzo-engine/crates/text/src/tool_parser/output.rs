//! The state machine that splits a streamed reply into reasoning, content and tool calls.
//!
//! Text is appended to a `pending` buffer, and leaves it only once its meaning is certain. So the start of a marker
//! is held back, and so is white space, which is dropped if markup turns out to follow it.

use std::sync::Arc;

use hanzo_engine_core::{Delta, TextMessages, Tool, ToolCallDelta};

use super::formats::{HARMONY_END, HARMONY_MESSAGE};
use super::{CallBody, ChatSyntax, ReasoningTags, call, new_call_id};
use crate::detokenizer::strip_partial_marker;

/// The punctuation that may stand between calls, or close a list of them.
const CALL_SEPARATORS: [char; 4] = [',', ';', ']', '`'];
/// A Harmony header names a channel and perhaps a tool. Anything longer than this is prose.
const MAX_HEADER_BYTES: usize = 300;

/// Parses one reply.
#[derive(Clone)]
pub struct OutputParser {
    syntax: ChatSyntax,
    tools: Arc<[Tool]>,
    /// A model may leave its reasoning unclosed and go straight to a call, unless a grammar is waiting for the
    /// closing tag.
    allows_calls_in_reasoning: bool,
    single_tool_call: bool,
    continues_message: bool,
    state: State,
    /// Text whose meaning is not yet certain.
    pending: String,
    /// Trailing white space, which is dropped if markup follows it. It is `None` just after markup, where white
    /// space is dropped at once.
    held_space: Option<String>,
    call_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// The start of a reply, where the model may yet open its reasoning.
    Start,
    /// The header of a Harmony message.
    Header,
    Text(Section),
    /// The pending text follows the opener of a call.
    Call(OpenCall),
    AfterCall,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Section {
    Reasoning,
    Content,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct OpenCall {
    /// The section that `opener` goes back to as text, if this turns out not to be a call.
    section: Section,
    opener: &'static str,
    /// How many bytes of the arguments have been sent. It is `None` until the name has been.
    sent_len: Option<usize>,
}

/// Markup that ends a stretch of text.
#[derive(Clone, Copy)]
struct Marker {
    text: &'static str,
    next_state: State,
}

#[derive(PartialEq)]
enum Progress {
    /// The state has changed, so more of the pending text may be parsed.
    Continue,
    NeedsMoreText,
}

impl State {
    fn call(section: Section, opener: &'static str) -> Self {
        Self::Call(OpenCall { section, opener, sent_len: None })
    }

    /// The state at the end of a rendered prompt.
    fn after_prompt(syntax: ChatSyntax, prompt: &str) -> Self {
        if syntax.is_harmony() {
            return Self::Header;
        }
        match syntax.reasoning {
            Some(tags) if prompt.trim_end().ends_with(tags.open) => Self::Text(Section::Reasoning),
            Some(tags) if !prompt.trim_end().ends_with(tags.close) => Self::Start,
            _ => Self::Text(Section::Content),
        }
    }
}

impl OutputParser {
    /// `prompt` is the rendered prompt, whose end may have opened or closed the reasoning.
    pub fn new(syntax: ChatSyntax, chat: &TextMessages, prompt: &str) -> Self {
        let prefill = match chat.messages.last() {
            Some(last) if chat.continue_final_message => last.text.trim(),
            _ => "",
        };
        let state = if syntax.reasoning.is_some_and(|tags| tags.is_left_open_by(prefill)) {
            State::Text(Section::Reasoning)
        } else if !prefill.is_empty() || (chat.continue_final_message && syntax.is_harmony()) {
            State::Text(Section::Content)
        } else {
            State::after_prompt(syntax, prompt)
        };
        let follows_markup = prefill.is_empty() && state == State::Text(Section::Reasoning);
        Self {
            syntax,
            tools: chat.offered_tools().into(),
            allows_calls_in_reasoning: !chat.requires_tool_call()
                && !syntax.tool_calls.is_bare()
                && !syntax.is_harmony(),
            single_tool_call: chat.single_tool_call,
            continues_message: chat.continue_final_message,
            state,
            pending: String::new(),
            held_space: if follows_markup { None } else { Some(String::new()) },
            call_count: 0,
        }
    }

    /// The tags of any reasoning that is still to come, and whether it has been opened.
    pub fn pending_reasoning(&self) -> Option<(ReasoningTags, bool)> {
        if self.state == State::Text(Section::Content) {
            return None;
        }
        Some((self.syntax.reasoning?, self.state == State::Text(Section::Reasoning)))
    }

    /// Whether any markup can still occur in the output.
    pub fn expects_markup(&self) -> bool {
        self.state != State::Text(Section::Content) || !self.tools.is_empty() || self.syntax.is_harmony()
    }

    /// Whether the output continues the prompt's last message, so that a leading space is part of it.
    pub fn continues_message(&self) -> bool {
        self.continues_message
    }

    pub fn has_tool_calls(&self) -> bool {
        self.call_count > 0
    }

    /// Whether the request allowed only one call, and that has been made.
    pub fn is_done(&self) -> bool {
        self.single_tool_call && self.state == State::AfterCall
    }

    /// Adds text, and returns what has become certain. If the text `is_last`, nothing is held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Delta {
        self.pending += text;
        let mut delta = Delta::default();
        while !self.is_done() {
            let progress = match self.state {
                State::Start => self.parse_start(is_last),
                State::Header => self.parse_header(is_last),
                State::Text(section) => self.parse_text(section, is_last, &mut delta),
                State::Call(call) => self.parse_call(call, is_last, &mut delta),
                State::AfterCall => self.parse_after_call(is_last),
            };
            if progress == Progress::NeedsMoreText {
                break;
            }
        }
        if is_last
            && self.state == State::Text(Section::Content)
            && self.call_count == 0
            && let Some(space) = self.held_space.take()
        {
            append(&mut delta.content, &space);
        }
        delta
    }

    /// Drops `markup_len` bytes of the pending text and any white space before them, and changes state.
    fn enter(&mut self, state: State, markup_len: usize) -> Progress {
        self.pending.drain(..markup_len);
        self.held_space = None;
        self.state = state;
        Progress::Continue
    }

    fn parse_start(&mut self, is_last: bool) -> Progress {
        let open_tag = self.syntax.reasoning.map_or("", |tags| tags.open);
        let text = self.pending.trim_start();
        if let Some(rest) = text.strip_prefix(open_tag) {
            return self.enter(State::Text(Section::Reasoning), self.pending.len() - rest.len());
        }
        if !is_last && open_tag.starts_with(text) {
            return Progress::NeedsMoreText;
        }
        self.state = State::Text(Section::Content);
        Progress::Continue
    }

    fn parse_header(&mut self, is_last: bool) -> Progress {
        let Some(header_len) = self.pending.find(HARMONY_MESSAGE).filter(|&len| len <= MAX_HEADER_BYTES)
        else {
            let is_prose = self.pending.len() > MAX_HEADER_BYTES + HARMONY_MESSAGE.len()
                || (is_last && !self.pending.contains("<|"));
            return if is_prose {
                self.enter(State::Text(Section::Content), 0)
            } else {
                Progress::NeedsMoreText
            };
        };
        let header = &self.pending[..header_len];
        let opener = self.syntax.tool_calls.opener;
        if !self.tools.is_empty()
            && let Some(start) = header.find(opener)
        {
            return self.enter(State::call(Section::Content, opener), start + opener.len());
        }
        let section = if header.contains("analysis") { Section::Reasoning } else { Section::Content };
        self.enter(State::Text(section), header_len + HARMONY_MESSAGE.len())
    }

    /// The markup that can end text in `section`.
    fn markers(&self, section: Section) -> Vec<Marker> {
        if self.syntax.is_harmony() {
            return vec![Marker { text: HARMONY_END, next_state: State::Header }];
        }
        let mut markers = Vec::new();
        if section == Section::Reasoning
            && let Some(tags) = self.syntax.reasoning
        {
            markers.push(Marker { text: tags.close, next_state: State::Text(Section::Content) });
        }
        if !self.tools.is_empty() && (section == Section::Content || self.allows_calls_in_reasoning) {
            let format = self.syntax.tool_calls;
            markers.push(Marker { text: format.opener, next_state: State::call(section, format.opener) });
            markers.extend(
                format.wrappers.iter().map(|&text| Marker { text, next_state: State::Text(section) }),
            );
        }
        markers
    }

    fn parse_text(&mut self, section: Section, is_last: bool, delta: &mut Delta) -> Progress {
        let markers = self.markers(section);
        let marker_texts: Vec<_> = markers.iter().map(|marker| marker.text).collect();
        let certain_len = if is_last {
            self.pending.len()
        } else {
            strip_partial_marker(&self.pending, &marker_texts).len()
        };
        let first_marker = markers
            .iter()
            .filter_map(|&marker| Some((self.pending.find(marker.text)?, marker)))
            .min_by_key(|&(start, _)| start)
            .filter(|&(start, _)| start < certain_len);

        let text_len = first_marker.map_or(certain_len, |(start, _)| start);
        let text: String = self.pending.drain(..text_len).collect();
        if markers.is_empty() && self.held_space.is_some() {
            append(&mut delta.content, &text);
        } else {
            self.emit_text(section, &text, delta);
        }

        let Some((_, marker)) = first_marker else { return Progress::NeedsMoreText };
        // The white space before a wrapper or an opener is still needed if no call comes of it.
        let keeps_space = matches!(marker.next_state, State::Call(_)) || marker.next_state == self.state;
        let space = if keeps_space { self.held_space.take() } else { None };
        self.enter(marker.next_state, marker.text.len());
        self.held_space = space;
        Progress::Continue
    }

    /// Adds text to `delta`, but holds back the white space at its end.
    fn emit_text(&mut self, section: Section, text: &str, delta: &mut Delta) {
        let follows_markup = self.held_space.is_none();
        let text = if follows_markup { text.trim_start() } else { text };
        let (words, trailing_space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            let field = match section {
                Section::Content => &mut delta.content,
                Section::Reasoning => &mut delta.reasoning_content,
            };
            let earlier_space = self.held_space.replace(String::new()).unwrap_or_default();
            append(field, &earlier_space);
            append(field, words);
        }
        let may_meet_markup = !self.markers(section).is_empty();
        if let Some(held_space) = &mut self.held_space {
            *held_space += trailing_space;
            if !may_meet_markup {
                append(&mut delta.content, &std::mem::take(held_space));
            }
        }
    }

    fn parse_call(&mut self, open: OpenCall, is_last: bool, delta: &mut Delta) -> Progress {
        let parsed = call::parse(self.syntax.tool_calls, &self.tools, &self.pending);
        let Some(parsed) = parsed.filter(|parsed| parsed.name.is_some() || !is_last) else {
            // This was no call, so its opener was text.
            self.emit_text(open.section, open.opener, delta);
            self.state = State::Text(open.section);
            return Progress::Continue;
        };
        let Some(name) = parsed.name else { return Progress::NeedsMoreText };

        let new_arguments = parsed.arguments[open.sent_len.unwrap_or(0)..].to_owned();
        if open.sent_len.is_none() {
            delta.tool_calls.push(ToolCallDelta::new(
                self.call_count,
                Some(new_call_id()),
                Some(name),
                new_arguments,
            ));
            self.call_count += 1;
        } else if !new_arguments.is_empty() {
            delta.tool_calls.push(ToolCallDelta::new(self.call_count - 1, None, None, new_arguments));
        }
        self.state = State::Call(OpenCall { sent_len: Some(parsed.arguments.len()), ..open });
        match parsed.text_len {
            Some(len) => self.enter(State::AfterCall, len),
            None => Progress::NeedsMoreText,
        }
    }

    fn parse_after_call(&mut self, is_last: bool) -> Progress {
        if self.syntax.is_harmony() {
            return self.enter(State::Header, 0);
        }
        let format = self.syntax.tool_calls;
        let text =
            self.pending.trim_start_matches(|c: char| c.is_whitespace() || CALL_SEPARATORS.contains(&c));
        let separator_len = self.pending.len() - text.len();

        // A model that made its call inside its reasoning may close that now.
        let mut ignored = format.wrappers.to_vec();
        ignored.extend(self.syntax.reasoning.map(|tags| tags.close));
        if let Some(markup) = ignored.iter().find(|&markup| text.starts_with(markup)) {
            return self.enter(State::AfterCall, separator_len + markup.len());
        }
        // The next object of a list has no opener of its own.
        if format.body == CallBody::Object && !format.is_bare() && text.starts_with('{') {
            return self.enter(State::call(Section::Content, ""), separator_len);
        }
        let may_become_markup = !is_last && ignored.iter().any(|markup| markup.starts_with(text));
        if text.is_empty() || may_become_markup {
            return Progress::NeedsMoreText;
        }
        self.enter(State::Text(Section::Content), separator_len)
    }
}

/// Appends to a field of a delta, which stays `None` while it has no text.
fn append(field: &mut Option<String>, text: &str) {
    if !text.is_empty() {
        field.get_or_insert_default().push_str(text);
    }
}
