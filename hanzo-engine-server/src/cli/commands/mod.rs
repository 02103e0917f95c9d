//! One module for each command.

pub mod bench;
pub mod cache;
pub mod complete;
pub mod doctor;
pub mod draw;
pub mod info;
mod lines;
pub mod login;
pub mod perplexity;
pub mod pooling;
pub mod pull;
pub mod quantize;
pub mod run;
pub mod serve;
pub mod speech;
pub mod tokenize;
pub mod train_gate;
pub mod tune;

use std::io::{IsTerminal, Write};
use std::path::Path;

use anyhow::Context;

/// Writes a command's output to standard output, and flushes it.
fn show(text: &str) -> std::io::Result<()> {
    let mut stdout = std::io::stdout().lock();
    if stdout.is_terminal() {
        stdout.write_all(printable(text).as_bytes())?;
    } else {
        stdout.write_all(text.as_bytes())?;
    }
    stdout.flush()
}

/// The text without control characters, so that a model cannot move a terminal's cursor or send it commands.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}

/// Writes a line that is not part of the output to standard error.
fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

fn wait_for<T>(future: impl Future<Output = T>) -> std::io::Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread().build()?.block_on(future))
}

/// Counts steps on one line of a terminal.
fn step_counter(quiet: bool) -> impl Fn(usize, usize) + Send + Sync {
    let is_shown = !quiet && std::io::stderr().is_terminal();
    move |done, total| {
        if is_shown {
            let _ = write!(std::io::stderr(), "step {done} of {total}\r");
        }
    }
}

/// Fails if a file cannot be written, so that a slow job is not done for nothing. It leaves the file as it was.
fn check_writable(path: &Path) -> anyhow::Result<()> {
    let is_new = path.symlink_metadata().is_err();
    let opened = std::fs::OpenOptions::new().append(true).create(true).open(path);
    opened.with_context(|| format!("cannot write {}", path.display()))?;
    if is_new {
        std::fs::remove_file(path)?;
    }
    Ok(())
}

fn save(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    std::fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}
