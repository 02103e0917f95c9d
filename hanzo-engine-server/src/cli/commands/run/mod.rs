//! `run`: a chat in the terminal.

mod input;
mod saved_chat;

use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hanzo_engine::{
    BlockingModel, Delta, FinishReason, Message, RequestBuilder, Response, TextMessageRole, ToolRun, Usage,
    WebSearchOptions,
};
use input::{Entry, EntryReader, Terminal};

use super::lines::Lines;
use super::{note, show};
use crate::cli::args::{LoadArgs, MAX_PROMPT_MIB, SamplingArgs, read_input};
use crate::cli::attachment::{Attachment, path_of};
use crate::cli::cluster::lead_or_follow;
use crate::cli::option_flags::{Chatting, OptionFlags};
use crate::cli::tools::ToolSettings;
use crate::cli::values::set;

const SIGNAL_CHECK: Duration = Duration::from_millis(50);
const HELP: &str = r#""""             begin and end a message of several lines
/clear          forget the conversation
/image FILE     attach an image, or its URL, to the next message
/audio FILE     attach a recording in the same way
/system TEXT    set the system prompt, or remove it
/temp VALUE     set the temperature, from 0 to 2
/stats          show, or stop showing, speeds after each answer
/save FILE      save the conversation as JSON
/load FILE      go on with a saved conversation instead of this one
/quit           leave (or Ctrl-D); Ctrl-C stops an answer"#;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    /// The first message. Text that is piped in is added to it, and there is then one answer
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// An image for the first message, as a file or a URL; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<String>,
    /// A recording for the first message, as a file or a URL; may be repeated
    #[arg(long, value_name = "FILE")]
    audio: Vec<String>,
    /// The system prompt
    #[arg(long, allow_hyphen_values = true)]
    system: Option<String>,
    /// Close a model's reasoning after this many tokens, so that the answer follows
    #[arg(long, value_name = "COUNT")]
    thinking_budget_tokens: Option<usize>,
    /// Show token counts and speeds after each answer
    #[arg(long, visible_alias = "verbose")]
    stats: bool,
    /// Do not keep what is typed for the arrow keys of later chats
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    chatting: OptionFlags<Chatting>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    tools: ToolSettings,
}

struct Chat {
    model: BlockingModel,
    search: Option<WebSearchOptions>,
    sampling: SamplingArgs,
    thinking_budget_tokens: Option<usize>,
    shows_stats: bool,
    system: Option<String>,
    turns: Vec<Message>,
    /// The images and recordings that will go with the next message.
    attached: Vec<Attachment>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let Some(builder) = lead_or_follow(self.load.builder()?)? else { return Ok(()) };
        let interactive = std::io::stdin().is_terminal();
        let prompt = match self.prompt {
            Some(prompt) if !interactive => Some(with_piped_document(prompt)?),
            prompt => prompt,
        };
        let model =
            self.chatting.settings.apply(builder)?.with_toolbox(self.tools.start(false)?).build_blocking()?;
        ensure!(
            model.kind().generates(),
            "{} models cannot chat; use `embed`, `rerank`, `classify`, `transcribe`, `speak` or `draw`",
            model.kind()
        );
        let images = self.image.iter().map(|name| Attachment::image(name, &model));
        let recordings = self.audio.iter().map(|name| Attachment::audio(name, &model));
        let attached = images.chain(recordings).collect::<Result<_>>()?;
        let search = self.tools.search.map(|_| WebSearchOptions::new());
        let mut chat = Chat {
            model,
            search,
            sampling: self.sampling,
            thinking_budget_tokens: self.thinking_budget_tokens,
            shows_stats: self.stats,
            system: self.system,
            turns: Vec::new(),
            attached,
        };
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
        if interactive {
            if !self.load.source.model.quiet {
                note("Type a message, or /help.");
            }
            return chat.follow_terminal(Terminal::new(!self.no_history)?, prompt);
        }
        let Some(prompt) = prompt else { return chat.follow_script() };
        chat.answer(prompt)?;
        ensure!(!INTERRUPTED.load(Ordering::Relaxed), "the answer was interrupted");
        Ok(())
    }
}

/// Appends all of standard input to the prompt, as text in which no line is a command.
fn with_piped_document(prompt: String) -> Result<String> {
    let document = read_input("-".as_ref(), MAX_PROMPT_MIB)?;
    if document.trim().is_empty() {
        return Ok(prompt);
    }
    Ok(format!("{prompt}\n\n{document}"))
}

impl Chat {
    /// Takes messages and commands from a person, who can try again after an error.
    fn follow_terminal(&mut self, mut terminal: Terminal, first_message: Option<String>) -> Result<()> {
        let report = |error: anyhow::Error| note(&format!("error: {error:#}"));
        if let Some(message) = first_message {
            self.answer(message).unwrap_or_else(report);
        }
        while let Some(entry) = terminal.next_entry()? {
            match self.take_entry(entry) {
                Ok(ControlFlow::Break(())) => break,
                Ok(ControlFlow::Continue(())) => {}
                Err(error) => report(error),
            }
        }
        Ok(())
    }

    /// Takes piped lines as messages and commands, and stops at the first error.
    fn follow_script(&mut self) -> Result<()> {
        let mut reader = EntryReader::default();
        for line in Lines::new(std::io::stdin(), MAX_PROMPT_MIB) {
            if let Some(entry) = reader.push(&line.context("cannot read the next message")?)
                && self.take_entry(entry)?.is_break()
            {
                break;
            }
        }
        ensure!(!reader.is_inside_quotes(), r#"the input ended inside a message that """ began"#);
        Ok(())
    }

    /// Answers a message or runs a command. It breaks when the entry asks to leave.
    fn take_entry(&mut self, entry: Entry) -> Result<ControlFlow<()>> {
        match entry {
            Entry::Command { name, .. } if name == "quit" || name == "exit" => {
                return Ok(ControlFlow::Break(()));
            }
            Entry::Command { name, argument } => self.run_command(&name, &argument)?,
            Entry::Message(text) => self.answer(text)?,
        }
        Ok(ControlFlow::Continue(()))
    }

    fn run_command(&mut self, command: &str, argument: &str) -> Result<()> {
        match command {
            "clear" => (self.turns, self.attached) = Default::default(),
            "image" | "audio" if argument.is_empty() => bail!("/{command} takes a file name or a URL"),
            "image" => self.attached.push(Attachment::image(argument, &self.model)?),
            "audio" => self.attached.push(Attachment::audio(argument, &self.model)?),
            "system" => self.system = Some(argument.to_owned()).filter(|text| !text.is_empty()),
            "temp" => match argument.parse() {
                Ok(temperature @ 0.0..=2.0) => self.sampling.temperature = Some(temperature),
                _ => bail!("/temp takes a number from 0 to 2"),
            },
            "stats" => {
                self.shows_stats = !self.shows_stats;
                note(if self.shows_stats { "speeds will be shown" } else { "speeds will not be shown" });
            }
            "save" | "load" if argument.is_empty() => bail!("/{command} takes a file name"),
            "save" => {
                saved_chat::save(&path_of(argument), self.messages().collect())?;
                note(&format!("saved {argument}"));
            }
            "load" => self.load(argument)?,
            "help" => note(HELP),
            _ => bail!("there is no command /{command}; /help lists them"),
        }
        Ok(())
    }

    fn messages(&self) -> impl Iterator<Item = Message> {
        let system = self.system.as_ref().map(|text| Message::new(TextMessageRole::System, text));
        system.into_iter().chain(self.turns.iter().cloned())
    }

    /// Replaces the conversation and its system prompt. After an error, they are as they were.
    fn load(&mut self, file: &str) -> Result<()> {
        let mut messages = saved_chat::load(&path_of(file))?;
        note(&format!("loaded {} messages", messages.len()));
        let has_system = messages.first().is_some_and(|first| first.role() == "system");
        self.system = has_system.then(|| messages.remove(0).text().to_owned());
        self.turns = messages;
        Ok(())
    }

    /// An answer that is stopped stays in the conversation as far as it got.
    fn answer(&mut self, text: String) -> Result<()> {
        let empty = Message::new(TextMessageRole::User, "");
        let question =
            self.attached.iter().fold(empty, |message, part| part.clone().add_to(message)).add_text(text);
        let messages = self.messages().chain([question.clone()]);
        let request = self.sampling.apply(messages.fold(RequestBuilder::new(), RequestBuilder::push));
        let request = set(request, self.thinking_budget_tokens, RequestBuilder::set_thinking_budget_tokens);
        let request = set(request, self.search.clone(), RequestBuilder::with_web_search_options);
        let mut stream = match self.model.stream_chat_request(request) {
            Err(error @ hanzo_engine::Error::PromptTooLong { .. })
                if !self.turns.is_empty() || !self.attached.is_empty() =>
            {
                bail!("{error}, or use /clear")
            }
            stream => stream?,
        };
        let mut answer = String::new();
        let mut cut_off = false;
        let mut usage = None;
        let mut is_reasoning = false;
        INTERRUPTED.store(false, Ordering::Relaxed);
        while !INTERRUPTED.load(Ordering::Relaxed) {
            let Poll::Ready(response) = stream.next_timeout(SIGNAL_CHECK) else { continue };
            let Some(response) = response else { break };
            if let Response::Chunk(chunk) = &response {
                let choice = &chunk.choices[0];
                if let Some(reasoning) = &choice.delta.reasoning_content {
                    show_aside(reasoning);
                    is_reasoning = true;
                }
                show_tools(&choice.delta);
                cut_off = choice.finish_reason == Some(FinishReason::Length);
                usage = chunk.usage;
            }
            let text = response.text()?;
            if is_reasoning && !text.is_empty() {
                show_aside("\n\n");
                is_reasoning = false;
            }
            show(text)?;
            answer += text;
        }
        show("\n")?;
        if cut_off {
            note("(the answer reached --max-tokens or the end of the context)");
        }
        if let Some(usage) = usage.filter(|_| self.shows_stats) {
            note(&describe_speeds(&usage));
        }
        self.turns.extend([question, Message::new(TextMessageRole::Assistant, answer)]);
        self.attached.clear();
        Ok(())
    }
}

fn describe_speeds(usage: &Usage) -> String {
    let Usage { prompt_tokens, cached_tokens, completion_tokens, time_to_first_token, .. } = usage;
    let prompt_rate = (prompt_tokens - cached_tokens) as f64 / time_to_first_token.as_secs_f64();
    let rate = usage.decode_tokens_per_second().map_or(String::new(), |rate| format!(", {rate:.1} tokens/s"));
    format!(
        "(prompt: {prompt_tokens} tokens, {cached_tokens} cached, {prompt_rate:.1} tokens/s; \
         first token after {time_to_first_token:.1?}; answer: {completion_tokens} tokens{rate})"
    )
}

fn show_tools(delta: &Delta) {
    if let Some(ToolRun { call, output, is_error, .. }) = &delta.tool_run {
        let outcome = if *is_error { output } else { "done" };
        show_aside(&format!("{} {}: {outcome}\n", call.function.name, call.function.arguments));
    }
    for citation in &delta.citations {
        show_aside(&format!("\n{}", citation.source.url));
    }
}

/// Reasoning and tools go to standard error, dimmed on a terminal, so that only answers are piped on.
fn show_aside(text: &str) {
    let mut stderr = std::io::stderr();
    let _ = if stderr.is_terminal() {
        // A Windows console prints escape sequences as they are, until this stream turns them on.
        write!(anstream::AutoStream::always(stderr), "\x1b[2m{}\x1b[0m", super::printable(text))
    } else {
        write!(stderr, "{text}")
    };
}
