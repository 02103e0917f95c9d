//! One module for each command.

pub mod bench;
pub mod complete;
pub mod info;
pub mod run;
pub mod tokenize;

use std::io::{IsTerminal, Write};

/// Writes generated text at once. On a terminal, control characters are left out, so that a model
/// cannot move the cursor or send it commands.
fn show(text: &str) -> std::io::Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.is_terminal() {
        true => stdout
            .write_all(text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "").as_bytes())?,
        false => stdout.write_all(text.as_bytes())?,
    }
    stdout.flush()
}
