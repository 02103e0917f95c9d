//! Ends an editor's completion at a line break: when the code leaves its block, or when the time is up.

use std::time::Duration;

pub(super) struct LineLimits {
    min_indent: usize,
    time_limit: Option<Duration>,
    /// The white space at the start of a new line, held back until it is known to be enough. `None` within a line.
    indent: Option<String>,
}

impl LineLimits {
    pub fn new(min_indent: usize, time_limit: Option<Duration>) -> Self {
        Self { min_indent, time_limit, indent: None }
    }

    /// Adds text that came `elapsed` after the first token. Returns what to send, and whether the completion ends there.
    pub fn push(&mut self, text: &str, elapsed: Duration) -> (String, bool) {
        let mut kept = String::new();
        for character in text.chars() {
            if let Some(indent) = &mut self.indent {
                if matches!(character, ' ' | '\t') {
                    indent.push(character);
                    continue;
                }
                let is_blank_line = matches!(character, '\r' | '\n');
                if indent.len() < self.min_indent && !is_blank_line {
                    self.indent = None;
                    return (kept, true);
                }
                kept.extend(self.indent.take());
            }
            kept.push(character);
            if character == '\n' {
                if self.time_limit.is_some_and(|limit| elapsed > limit) {
                    return (kept, true);
                }
                self.indent = Some(String::new());
            }
        }
        (kept, false)
    }

    /// The white space that is still held back.
    pub fn finish(&mut self) -> String {
        self.indent.take().unwrap_or_default()
    }
}
