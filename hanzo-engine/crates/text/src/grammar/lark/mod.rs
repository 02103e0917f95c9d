//! Lark, the notation of llguidance's grammars: writing our own rules, and checking the cost of a client's.

mod measure;
mod reader;
mod writer;

pub(super) use writer::{ANY_TEXT, LarkWriter, Member, quoted, spelt};

use super::cost::{self, Budget};

/// Checks a client's grammar against `budget`, and returns its source with each `%json` schema rewritten.
pub(super) fn prepare(source: &str, budget: &mut Budget) -> Result<String, String> {
    cost::check_size(source.len())?;
    let grammar = reader::read(source, budget)?;
    measure::check(&grammar.definitions, budget)?;
    Ok(grammar.source)
}
