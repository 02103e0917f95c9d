//! The state machine that splits a streamed reply into reasoning, content and tool calls.
//!
//! Text is appended to a `pending` buffer, and leaves it only once its meaning is certain. So the start of any markup
//! is held back, and so is white space, which is dropped if markup turns out to follow it.

use std::sync::Arc;

use hanzo_engine_core::{Delta, Result, TextMessages, Tool, ToolCallDelta};

use super::call::CallParser;
use super::formats::{HARMONY_END, HARMONY_MESSAGE, HARMONY_RECIPIENT};
use super::landmarks::Place;
use super::markup::{self, Halt, first_match};
use super::{ChatSyntax, ReasoningTags, new_call_id};

/// A Harmony header names a channel and perhaps a tool. Anything longer than this is prose.
const MAX_HEADER_BYTES: usize = 300;

/// Parses one reply.
#[derive(Clone)]
pub struct OutputParser {
    syntax: Arc<ChatSyntax>,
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
    /// Where the model has yet to show what it writes next: reasoning, an answer or a call.
    Start {
        may_reason: bool,
    },
    /// The header of a Harmony message.
    Header,
    Text(Section),
    /// The pending text starts with a call. `sent_len` counts the bytes of its arguments that have been sent, and is
    /// `None` until its name has been.
    Call {
        place: Place,
        sent_len: Option<usize>,
    },
    AfterCall,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Section {
    Reasoning,
    Content,
}

/// The state that some markup leads to, and how many bytes to drop on the way.
type Transition = Result<(State, usize), Halt>;

#[derive(PartialEq)]
enum Progress {
    /// The state has changed, so more of the pending text may be parsed.
    Continue,
    NeedsMoreText,
}

impl State {
    /// The state at the end of a rendered prompt.
    fn after_prompt(syntax: &ChatSyntax, prompt: &str) -> Self {
        let ends_with = |markup: &str| prompt.trim_end().ends_with(markup.trim());
        match &syntax.reasoning {
            _ if syntax.is_harmony() => Self::Header,
            Some(tags) if ends_with(&tags.close) => Self::after_reasoning(syntax),
            Some(tags) if ends_with(&tags.open) => Self::Text(Section::Reasoning),
            _ if syntax.answer_starts.iter().any(|start| ends_with(start)) => Self::Text(Section::Content),
            tags => Self::Start { may_reason: tags.is_some() },
        }
    }

    /// Where an answer has markup of its own, a reply is a series of messages, and any of them may be reasoning.
    fn after_reasoning(syntax: &ChatSyntax) -> Self {
        Self::Start { may_reason: !syntax.answer_starts.is_empty() }
    }
}

impl OutputParser {
    /// `prompt` is the rendered prompt, whose end may have opened or closed the reasoning.
    ///
    /// It fails if the chat has tools and their calls could not be parsed.
    pub fn new(syntax: &Arc<ChatSyntax>, chat: &TextMessages, prompt: &str) -> Result<Self> {
        let tools = chat.offered_tools();
        let has_tagged_calls = !tools.is_empty() && !syntax.tool_call_format()?.landmarks.is_bare;
        let prefill = match chat.messages.last() {
            Some(last) if chat.continue_final_message => last.text.trim(),
            _ => "",
        };
        let state = if syntax.reasoning.as_ref().is_some_and(|tags| tags.is_left_open_by(prefill)) {
            State::Text(Section::Reasoning)
        } else if !prefill.is_empty() || (chat.continue_final_message && syntax.is_harmony()) {
            State::Text(Section::Content)
        } else {
            State::after_prompt(syntax, prompt)
        };
        let follows_markup = prefill.is_empty() && state == State::Text(Section::Reasoning);
        Ok(Self {
            syntax: Arc::clone(syntax),
            tools: tools.into(),
            allows_calls_in_reasoning: has_tagged_calls && !chat.requires_tool_call(),
            single_tool_call: chat.single_tool_call,
            continues_message: chat.continue_final_message,
            state,
            pending: String::new(),
            held_space: if follows_markup { None } else { Some(String::new()) },
            call_count: 0,
        })
    }

    pub fn syntax(&self) -> &ChatSyntax {
        &self.syntax
    }

    /// The tags of any reasoning that is still to come, and whether it has been opened.
    pub fn pending_reasoning(&self) -> Option<(&ReasoningTags, bool)> {
        let is_open = self.state == State::Text(Section::Reasoning);
        let is_pending = is_open || self.state == State::Start { may_reason: true };
        self.syntax.reasoning.as_ref().filter(|_| is_pending).map(|tags| (tags, is_open))
    }

    /// The markup that the model has yet to write before its answer.
    pub fn pending_answer_start(&self) -> &str {
        let has_started = self.state == State::Text(Section::Content);
        self.syntax.answer_starts.first().filter(|_| !has_started).map_or("", String::as_str)
    }

    /// Whether the model is in the middle of its reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.state == State::Text(Section::Reasoning)
    }

    /// Whether the output ends in what may be the start of a tag or a call.
    pub fn is_inside_markup(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether any markup can still occur in the output.
    pub fn expects_markup(&self) -> bool {
        self.pending_reasoning().is_some() || self.has_markup_in_content()
    }

    fn has_markup_in_content(&self) -> bool {
        !self.tools.is_empty() || !self.syntax.answer_starts.is_empty() || !self.syntax.answer_end.is_empty()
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
                State::Start { may_reason } => self.parse_start(may_reason, is_last),
                State::Header => self.parse_header(is_last),
                State::Text(section) => self.parse_text(section, is_last, &mut delta),
                State::Call { place, sent_len } => self.parse_call(place, sent_len, is_last, &mut delta),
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

    /// Follows `transition`, or goes to the state `otherwise` if there is no markup.
    fn follow(&mut self, transition: Transition, otherwise: State) -> Progress {
        match transition {
            Ok((state, markup_len)) => self.enter(state, markup_len),
            Err(Halt::NeedsMoreText) => Progress::NeedsMoreText,
            Err(Halt::Mismatch) => {
                self.state = otherwise;
                Progress::Continue
            }
        }
    }

    fn call_parser(&self, is_last: bool) -> Result<CallParser<'_>, Halt> {
        let format = self.syntax.tool_calls.as_ref().ok().filter(|_| !self.tools.is_empty());
        Ok(CallParser { format: format.ok_or(Halt::Mismatch)?, tools: &self.tools, is_last })
    }

    fn on_call(&self, text: &str, place: Place, is_last: bool) -> Transition {
        self.call_parser(is_last)?.parse(text, place)?;
        Ok((State::Call { place, sent_len: None }, 0))
    }

    fn parse_start(&mut self, may_reason: bool, is_last: bool) -> Progress {
        let text = &self.pending;
        let mut transitions = vec![self.on_call(text, Place::AtStart, is_last)];
        if let Some(tags) = self.syntax.reasoning.as_ref().filter(|_| may_reason) {
            transitions.push(on_markup(&tags.open, text, State::Text(Section::Reasoning), is_last));
            // Some models decline to think by closing what they never opened.
            transitions.push(on_markup(&tags.close, text, State::after_reasoning(&self.syntax), is_last));
        }
        let starts = self.syntax.answer_starts.iter();
        transitions
            .extend(starts.map(|start| on_markup(start, text, State::Text(Section::Content), is_last)));
        self.follow(first_match(transitions), State::Text(Section::Content))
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
        if !self.tools.is_empty()
            && let Some(start) = header.find(HARMONY_RECIPIENT)
        {
            return self.enter(State::Call { place: Place::AtStart, sent_len: None }, start);
        }
        let section = if header.contains("analysis") { Section::Reasoning } else { Section::Content };
        self.enter(State::Text(section), header_len + HARMONY_MESSAGE.len())
    }

    /// The transition that `text` starts with, if it is markup that can interrupt `section`.
    fn on_markup_in(&self, section: Section, text: &str, is_last: bool) -> Transition {
        let syntax = &*self.syntax;
        if syntax.is_harmony() {
            return on_markup(HARMONY_END, text, State::Header, is_last);
        }
        let is_content = section == Section::Content;
        let mut transitions = [Err(Halt::Mismatch); 3];
        if is_content || self.allows_calls_in_reasoning {
            transitions[0] = self.on_call(text, Place::InText, is_last);
        }
        if let Some(tags) = &syntax.reasoning
            && (!is_content || !syntax.answer_starts.is_empty())
        {
            transitions[1] = on_markup(&tags.close, text, State::after_reasoning(syntax), is_last);
        }
        if is_content {
            transitions[2] = on_markup(&syntax.answer_end, text, State::Start { may_reason: false }, is_last);
        }
        first_match(transitions)
    }

    fn parse_text(&mut self, section: Section, is_last: bool, delta: &mut Delta) -> Progress {
        let first_markup = self.pending.char_indices().find_map(|(start, character)| {
            if character.is_whitespace() {
                return None;
            }
            let transition = self.on_markup_in(section, &self.pending[start..], is_last);
            (transition != Err(Halt::Mismatch)).then_some((start, transition))
        });
        let (text_len, transition) = first_markup.unwrap_or((self.pending.len(), Err(Halt::NeedsMoreText)));
        let text: String = self.pending.drain(..text_len).collect();
        self.emit_text(section, &text, delta);
        self.follow(transition, self.state)
    }

    /// Adds text to `delta`, but holds back the white space at its end if markup may follow.
    fn emit_text(&mut self, section: Section, text: &str, delta: &mut Delta) {
        let follows_markup = self.held_space.is_none();
        let text = if follows_markup { text.trim_start() } else { text };
        let may_meet_markup = section == Section::Reasoning || self.has_markup_in_content();
        let words = if may_meet_markup { text.trim_end() } else { text };
        if !words.is_empty() {
            let field = match section {
                Section::Content => &mut delta.content,
                Section::Reasoning => &mut delta.reasoning_content,
            };
            let earlier_space = self.held_space.replace(String::new()).unwrap_or_default();
            append(field, &earlier_space);
            append(field, words);
        }
        if let Some(held_space) = &mut self.held_space {
            *held_space += &text[words.len()..];
        }
    }

    fn parse_call(
        &mut self,
        place: Place,
        sent_len: Option<usize>,
        is_last: bool,
        delta: &mut Delta,
    ) -> Progress {
        let call = match self.call_parser(is_last).and_then(|parser| parser.parse(&self.pending, place)) {
            Ok(call) => call,
            Err(halt) => return self.follow(Err(halt), State::Text(Section::Content)),
        };
        let new_arguments = call.arguments.get(sent_len.unwrap_or(0)..).unwrap_or_default().to_owned();
        if sent_len.is_none() {
            let id = Some(new_call_id());
            delta.tool_calls.push(ToolCallDelta::new(self.call_count, id, Some(call.name), new_arguments));
            self.call_count += 1;
        } else if !new_arguments.is_empty() {
            delta.tool_calls.push(ToolCallDelta::new(self.call_count - 1, None, None, new_arguments));
        }
        self.state = State::Call { place, sent_len: Some(call.arguments.len()) };
        match call.text_len {
            Some(len) => self.enter(State::AfterCall, len),
            None => Progress::NeedsMoreText,
        }
    }

    fn parse_after_call(&mut self, is_last: bool) -> Progress {
        let syntax = &*self.syntax;
        if syntax.is_harmony() {
            return self.enter(State::Header, 0);
        }
        let text = &self.pending;
        let closers = syntax.tool_calls.iter().flat_map(|format| &format.landmarks.closers);
        // A model that made its call inside its reasoning may close that now.
        let closers = closers.chain(syntax.reasoning.as_ref().map(|tags| &tags.close));
        let on_closers = closers.map(|closer| on_markup(closer, text, State::AfterCall, is_last));
        let on_call = self.on_call(text, Place::AfterCall, is_last);
        let transition = first_match([on_call].into_iter().chain(on_closers));
        self.follow(transition, State::after_reasoning(syntax))
    }
}

/// The transition to `state`, if `text` starts with `markup`.
fn on_markup(markup: &str, text: &str, state: State, is_last: bool) -> Transition {
    match markup::read(markup, text) {
        Ok(found) if found.rest.len() < text.len() => Ok((state, text.len() - found.rest.len())),
        Err(Halt::NeedsMoreText) if !is_last => Err(Halt::NeedsMoreText),
        _ => Err(Halt::Mismatch),
    }
}

/// Appends to a field of a delta, which stays `None` while it has no text.
fn append(field: &mut Option<String>, text: &str) {
    if !text.is_empty() {
        field.get_or_insert_default().push_str(text);
    }
}
