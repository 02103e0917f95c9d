//! What the tools that the engine ran gave.

use std::ops::Range;

use crate::ToolCallResponse;

/// A call that the engine made for the model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolRun {
    /// What the model asked for.
    pub call: ToolCallResponse,
    /// What the model was told.
    pub output: String,
    /// Whether the call failed, was late or was vetoed.
    pub is_error: bool,
    /// The MCP server that has the tool.
    pub server: Option<String>,
    /// For a web search, the pages that the output quotes.
    pub sources: Option<Vec<Source>>,
}

impl ToolRun {
    #[doc(hidden)]
    pub fn new(
        call: ToolCallResponse,
        output: String,
        is_error: bool,
        server: Option<String>,
        sources: Option<Vec<Source>>,
    ) -> Self {
        Self { call, output, is_error, server, sources }
    }
}

/// A page from a web search.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// Its address.
    pub url: String,
    /// Its title.
    pub title: String,
}

impl Source {
    #[doc(hidden)]
    pub fn new(url: String, title: String) -> Self {
        Self { url, title }
    }
}

/// Ties part of an answer to a page.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Citation {
    /// The page.
    pub source: Source,
    /// Where the content has its mark, such as `[1]`, in characters. If the model marked nothing, each page
    /// that it was shown is cited with an empty range at the end.
    pub characters: Range<usize>,
}

impl Citation {
    #[doc(hidden)]
    pub fn new(source: Source, characters: Range<usize>) -> Self {
        Self { source, characters }
    }
}
