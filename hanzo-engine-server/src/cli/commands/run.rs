//! `run`: a chat in the terminal.

use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hanzo_engine::{
    BlockingModel, Delta, FinishReason, Message, RequestBuilder, Response, TextMessageRole, ToolRun,
    WebSearchOptions,
};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use super::lines::Lines;
use super::{note, show};
use crate::cli::args::{LoadArgs, MAX_PROMPT_MIB, SamplingArgs, read_input};
use crate::cli::attachment::Attachment;
use crate::cli::cluster::lead_or_follow;
use crate::cli::option_flags::{Chatting, OptionFlags};
use crate::cli::tools::ToolSettings;
use crate::cli::values::set;

const SAVED_CHAT_VERSION: u32 = 1;
const SIGNAL_CHECK: Duration = Duration::from_millis(50);
const HELP: &str = "\
/clear          forget the conversation
/image FILE     attach an image, or its URL, to the next message
/audio FILE     attach a recording in the same way
/system TEXT    set the system prompt, or remove it
/temp VALUE     set the temperature, from 0 to 2
/save FILE      save the conversation as JSON
/quit           leave (or Ctrl-D); Ctrl-C stops an answer";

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
    system: Option<String>,
    turns: Vec<Turn>,
    /// The images and recordings that will go with the next message.
    attached: Vec<Attachment>,
}

#[derive(Clone)]
struct Turn {
    role: TextMessageRole,
    text: String,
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
        let mut chat =
            Chat { model, search, sampling: self.sampling, system: self.system, turns: Vec::new(), attached };
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
        if interactive {
            if !self.load.source.model.quiet {
                note("Type a message, or /help.");
            }
            return chat.follow_terminal(prompt);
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
    fn follow_terminal(&mut self, first_message: Option<String>) -> Result<()> {
        let report = |error: anyhow::Error| note(&format!("error: {error:#}"));
        let mut editor = DefaultEditor::new()?;
        if let Some(message) = first_message {
            self.answer(message).unwrap_or_else(report);
        }
        loop {
            let line = match editor.readline("> ") {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(error).context("cannot read the next message"),
            };
            editor.add_history_entry(&line)?;
            match self.take_line(line) {
                Ok(ControlFlow::Break(())) => return Ok(()),
                Ok(ControlFlow::Continue(())) => {}
                Err(error) => report(error),
            }
        }
    }

    /// Takes each piped line as a message or a command, and stops at the first error.
    fn follow_script(&mut self) -> Result<()> {
        for line in Lines::new(std::io::stdin(), MAX_PROMPT_MIB) {
            if self.take_line(line.context("cannot read the next message")?)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Answers a message or runs a command. It breaks when the line asks to leave.
    fn take_line(&mut self, line: String) -> Result<ControlFlow<()>> {
        let (word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        match word.strip_prefix('/').filter(|name| name.chars().all(char::is_alphabetic)) {
            Some("quit" | "exit") => return Ok(ControlFlow::Break(())),
            Some(command) => self.run_command(command, rest.trim())?,
            None if word.is_empty() => {}
            None => self.answer(line)?,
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
            "save" if argument.is_empty() => bail!("/save takes a file name"),
            "save" => self.save(Path::new(argument))?,
            "help" => note(HELP),
            _ => bail!("there is no command /{command}; /help lists them"),
        }
        Ok(())
    }

    fn messages(&self) -> impl Iterator<Item = Turn> {
        let system = self.system.clone().map(|text| Turn::new(TextMessageRole::System, text));
        system.into_iter().chain(self.turns.iter().cloned())
    }

    /// An answer that is stopped stays in the conversation as far as it got.
    fn answer(&mut self, text: String) -> Result<()> {
        let question = Turn { role: TextMessageRole::User, text, attached: self.attached.clone() };
        let messages = self.messages().chain([question.clone()]).map(Turn::into_message);
        let request = self.sampling.apply(messages.fold(RequestBuilder::new(), RequestBuilder::push));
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
            }
            let text = response.text()?;
            if is_reasoning && !text.is_empty() {
                show_aside(
                    "

",
                );
                is_reasoning = false;
            }
            show(text)?;
            answer += text;
        }
        show("\n")?;
        if cut_off {
            note("(the answer reached --max-tokens or the end of the context)");
        }
        self.turns.extend([question, Turn::new(TextMessageRole::Assistant, answer)]);
        self.attached.clear();
        Ok(())
    }

    fn save(&self, path: &Path) -> Result<()> {
        let is_saved_chat = |bytes: Vec<u8>| {
            bytes.is_empty()
                || serde_json::from_slice::<Value>(&bytes)
                    .is_ok_and(|saved| saved["version"].is_u64() && saved["messages"].is_array())
        };
        if path.is_file() && !std::fs::read(path).is_ok_and(is_saved_chat) {
            bail!("{} exists and is not a saved chat; choose another name", path.display());
        }
        let messages: Vec<_> = self.messages().map(Turn::into_json).collect();
        let text =
            serde_json::to_string_pretty(&json!({"version": SAVED_CHAT_VERSION, "messages": messages}))?;
        std::fs::write(path, text + "\n").with_context(|| format!("cannot write {}", path.display()))?;
        note(&format!("saved {}", path.display()));
        Ok(())
    }
}

impl Turn {
    fn new(role: TextMessageRole, text: String) -> Self {
        Self { role, text, attached: Vec::new() }
    }

    fn into_message(self) -> Message {
        self.attached
            .into_iter()
            .fold(Message::new(self.role, ""), |message, part| part.add_to(message))
            .add_text(self.text)
    }

    /// The message, as OpenAI's API spells it.
    fn into_json(self) -> Value {
        let parts = self.attached.iter().map(Attachment::to_json);
        let content = if self.attached.is_empty() {
            json!(self.text)
        } else {
            parts.chain([json!({"type": "text", "text": self.text})]).collect()
        };
        json!({"role": self.role.to_string(), "content": content})
    }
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
        write!(stderr, "\x1b[2m{}\x1b[0m", super::printable(text))
    } else {
        write!(stderr, "{text}")
    };
}
