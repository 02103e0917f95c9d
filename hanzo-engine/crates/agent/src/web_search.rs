//! Where web searches go, and what a request asks of them.

use std::str::FromStr;
use std::sync::Arc;

use hanzo_engine_core::Error;

use crate::ToolError;

const BRAVE_ENDPOINT: &str = "https://api.search.brave.com/res/v1/web/search";
const BRAVE_KEY_VARIABLE: &str = "BRAVE_API_KEY";

/// A provider of web search. Using one needs the `search` feature.
///
/// It parses from `searxng:URL`, or from `brave` or `brave:URL` with the key in `BRAVE_API_KEY`.
#[derive(Clone)]
#[must_use]
#[cfg_attr(not(feature = "search"), expect(dead_code))]
pub struct WebSearch {
    pub(crate) provider: SearchProvider,
    pub(crate) allow_private_urls: bool,
}

type SearchCallback = dyn Fn(&str) -> Result<Vec<SearchResult>, ToolError> + Send + Sync;

#[derive(Clone)]
#[cfg_attr(not(feature = "search"), expect(dead_code))]
pub(crate) enum SearchProvider {
    Searxng { url: String },
    Brave { url: String, key: String },
    Callback(Arc<SearchCallback>),
}

impl WebSearch {
    /// A SearXNG instance that has `json` among its formats.
    pub fn searxng(url: impl ToString) -> Self {
        Self::with_provider(SearchProvider::Searxng { url: url.to_string() })
    }

    /// Brave's Search API.
    pub fn brave(api_key: impl ToString) -> Self {
        Self::brave_at(BRAVE_ENDPOINT, api_key)
    }

    /// The same API at another address, such as a gateway's.
    pub fn brave_at(url: impl ToString, api_key: impl ToString) -> Self {
        Self::with_provider(SearchProvider::Brave { url: url.to_string(), key: api_key.to_string() })
    }

    /// A function from a query to results, the best first.
    pub fn callback(
        search: impl Fn(&str) -> Result<Vec<SearchResult>, ToolError> + Send + Sync + 'static,
    ) -> Self {
        Self::with_provider(SearchProvider::Callback(Arc::new(search)))
    }

    /// Fetches results' pages from this machine and from private networks too. The provider may always be on one.
    pub fn with_private_urls(self) -> Self {
        Self { allow_private_urls: true, ..self }
    }

    fn with_provider(provider: SearchProvider) -> Self {
        Self { provider, allow_private_urls: false }
    }
}

impl FromStr for WebSearch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_url = |url: &str| url.starts_with("http://") || url.starts_with("https://");
        match text.split_once(':').unwrap_or((text, "")) {
            ("searxng", url) if is_url(url) => Ok(Self::searxng(url)),
            ("brave", "") => Ok(Self::brave(brave_key_from_environment()?)),
            ("brave", url) if is_url(url) => Ok(Self::brave_at(url, brave_key_from_environment()?)),
            _ => {
                Err(Error::argument("search", "it must be `brave`, or like `searxng:http://localhost:8080`"))
            }
        }
    }
}

fn brave_key_from_environment() -> Result<String, Error> {
    let key = std::env::var(BRAVE_KEY_VARIABLE).unwrap_or_default();
    if key.trim().is_empty() {
        return Err(Error::argument("search", format!("Brave needs its key in {BRAVE_KEY_VARIABLE}")));
    }
    Ok(key.trim().into())
}

/// The provider is left out, since it may hold a key.
impl std::fmt::Debug for WebSearch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WebSearch").finish_non_exhaustive()
    }
}

/// A page that a search found.
#[derive(Clone, Debug)]
#[must_use]
#[cfg_attr(not(feature = "search"), expect(dead_code))]
pub struct SearchResult {
    pub(crate) url: String,
    pub(crate) title: String,
    pub(crate) snippet: String,
    pub(crate) text: Option<String>,
}

impl SearchResult {
    /// A result whose page will be fetched. If that fails, the model is shown `snippet` instead.
    pub fn new(url: impl ToString, title: impl ToString, snippet: impl ToString) -> Self {
        Self { url: url.to_string(), title: title.to_string(), snippet: snippet.to_string(), text: None }
    }

    /// Gives the page's text, so that nothing is fetched.
    pub fn with_text(self, text: impl ToString) -> Self {
        Self { text: Some(text.to_string()), ..self }
    }
}

/// Offers a request's model the tool `web_search`.
#[derive(Clone, Debug, Default)]
#[must_use]
#[cfg_attr(not(feature = "search"), expect(dead_code, reason = "only a search reads them"))]
pub struct WebSearchOptions {
    #[doc(hidden)]
    pub search_first: bool,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) max_searches: Option<usize>,
    pub(crate) allowed_domains: Vec<String>,
    pub(crate) blocked_domains: Vec<String>,
}

impl WebSearchOptions {
    /// The model decides whether to search.
    pub fn new() -> Self {
        Self::default()
    }

    /// Searches for the last user message before the model is asked anything.
    pub fn searching_first(self) -> Self {
        Self { search_first: true, ..self }
    }

    /// Sets how many tokens of pages a search gives. The default is 2,048, and the most is a quarter of the context.
    pub fn with_max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Limits the number of searches.
    pub fn with_max_searches(self, searches: usize) -> Self {
        Self { max_searches: Some(searches), ..self }
    }

    /// Keeps only the results from these domains and their subdomains.
    pub fn with_allowed_domains(self, domains: Vec<String>) -> Self {
        Self { allowed_domains: domains, ..self }
    }

    /// Drops the results from these domains and their subdomains.
    pub fn with_blocked_domains(self, domains: Vec<String>) -> Self {
        Self { blocked_domains: domains, ..self }
    }
}
