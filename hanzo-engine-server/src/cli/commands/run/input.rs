//! Reads what a person types, with line editing and a history, and tells messages from commands.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use crate::cli::commands::note;

/// Opens and closes a message of several lines.
const QUOTES: &str = "\"\"\"";
const MAX_HISTORY_ENTRIES: usize = 1000;

/// One thing that was typed.
#[derive(Debug, PartialEq)]
pub enum Entry {
    Message(String),
    Command { name: String, argument: String },
}

/// Gathers lines into entries. A line is one entry, unless it starts with `"""`, or is `/system """`.
#[derive(Default)]
pub struct EntryReader {
    /// The entry whose quotes are open, with its text so far.
    open: Option<Entry>,
}

impl EntryReader {
    pub fn is_inside_quotes(&self) -> bool {
        self.open.is_some()
    }

    /// Adds a line, which has several if it was pasted, and returns the entry that it completes.
    pub fn push(&mut self, line: &str) -> Option<Entry> {
        let mut entry = match self.open.take() {
            Some(mut entry) => {
                *entry.text() += &format!("\n{line}");
                entry
            }
            None => {
                let mut entry = Entry::parse(line)?;
                let Some(quoted) = entry.text().trim_start().strip_prefix(QUOTES) else { return Some(entry) };
                // Text after a second pair of quotes shows that they are part of the message, as a docstring's are.
                if quoted.contains(QUOTES) && !quoted.trim_end().ends_with(QUOTES) {
                    return Some(entry);
                }
                *entry.text() = quoted.into();
                entry
            }
        };
        let Some(text) = entry.text().trim_end().strip_suffix(QUOTES) else {
            self.open = Some(entry);
            return None;
        };
        *entry.text() = text.trim_matches('\n').into();
        Some(entry)
    }
}

impl Entry {
    /// `None` for a blank line. Pasted text is a message even if it starts with a slash, unless it sets the system prompt.
    fn parse(line: &str) -> Option<Self> {
        let trimmed = line.trim();
        let (word, rest) = trimmed.split_once(char::is_whitespace).unwrap_or((trimmed, ""));
        match word.strip_prefix('/').filter(|name| name.chars().all(char::is_alphabetic)) {
            Some(name) if name == "system" || !trimmed.contains('\n') => {
                Some(Self::Command { name: name.into(), argument: rest.trim().into() })
            }
            _ => (!trimmed.is_empty()).then(|| Self::Message(line.into())),
        }
    }

    fn text(&mut self) -> &mut String {
        let (Self::Message(text) | Self::Command { argument: text, .. }) = self;
        text
    }
}

/// A person at a terminal.
pub struct Terminal {
    editor: DefaultEditor,
    /// `None` if the history is not kept after this chat.
    history_file: Option<PathBuf>,
}

impl Terminal {
    pub fn new(keeps_history: bool) -> Result<Self> {
        let config =
            Config::builder().max_history_size(MAX_HISTORY_ENTRIES)?.history_ignore_space(true).build();
        let mut editor = DefaultEditor::with_config(config)?;
        let history_file = history_file().filter(|_| keeps_history);
        if let Some(file) = history_file.as_ref().filter(|file| file.exists())
            && let Err(error) = editor.load_history(file)
        {
            note(&format!("warning: cannot read the history in {}: {error}", file.display()));
        }
        Ok(Self { editor, history_file })
    }

    /// `None` after Ctrl-D. Ctrl-C drops what has been typed.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut reader = EntryReader::default();
        let mut typed = Vec::new();
        loop {
            match self.editor.readline(if reader.is_inside_quotes() { "... " } else { "> " }) {
                Ok(line) => {
                    let entry = reader.push(&line);
                    typed.push(line);
                    if entry.is_some() {
                        self.remember(typed.join("\n"))?;
                        return Ok(entry);
                    }
                }
                Err(ReadlineError::Interrupted) => reader = EntryReader::default(),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(error).context("cannot read the next message"),
            }
            if !reader.is_inside_quotes() {
                typed.clear();
            }
        }
    }

    fn remember(&mut self, entry: String) -> Result<()> {
        self.editor.add_history_entry(entry)?;
        let Some(file) = &self.history_file else { return Ok(()) };
        let created = std::fs::create_dir_all(file.parent().unwrap_or(file)).map_err(ReadlineError::from);
        if let Err(error) = created.and_then(|()| self.editor.append_history(file)) {
            note(&format!("warning: cannot keep the history in {}: {error}", file.display()));
            self.history_file = None;
        }
        Ok(())
    }
}

fn history_file() -> Option<PathBuf> {
    let named = env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let state = named.or_else(|| Some(env::home_dir()?.join(".local").join("state")))?;
    Some(state.join("hanzo-engine").join("history"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(lines: &[&str]) -> Vec<Entry> {
        let mut reader = EntryReader::default();
        lines.iter().filter_map(|line| reader.push(line)).collect()
    }

    #[test]
    fn quotes_and_pastes_make_one_message_of_several_lines() {
        let message = |text: &str| Entry::Message(text.into());
        let command =
            |name: &str, argument: &str| Entry::Command { name: name.into(), argument: argument.into() };
        assert_eq!(
            entries(&["\"\"\"", "  a", "", "/quit", "\"\"\"", " ", "/quit"]),
            [message("  a\n\n/quit"), command("quit", "")]
        );
        assert_eq!(entries(&["\"\"\"/a\"\"\"", "\"\"\"b", "c\"\"\" "]), [message("/a"), message("b\nc")]);
        assert_eq!(entries(&["/system \"\"\"Be", "brief.\"\"\""]), [command("system", "Be\nbrief.")]);
        for pasted in ["/clear\nis a command", "\"\"\"Adds.\"\"\"\nreturn a + b", "/usr/bin is where?"] {
            assert_eq!(entries(&[pasted]), [message(pasted)]);
        }
    }
}
