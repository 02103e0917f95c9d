//! Web search, as OpenAI's clients ask for it.

use hanzo_engine_agent::WebSearchOptions;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::common::set_optional;

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct SearchFields {
    /// 1,024, 2,048 or 4,096 tokens of pages for each search.
    search_context_size: Option<SearchContextSize>,
    filters: Option<Filters>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum SearchContextSize {
    Low = 1024,
    Medium = 2048,
    High = 4096,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Filters {
    allowed_domains: Option<Vec<String>>,
    blocked_domains: Option<Vec<String>>,
}

impl SearchFields {
    pub fn to_options(&self) -> WebSearchOptions {
        let mut options = WebSearchOptions::new();
        if let Some(filters) = &self.filters {
            options = options
                .with_allowed_domains(filters.allowed_domains.clone().unwrap_or_default())
                .with_blocked_domains(filters.blocked_domains.clone().unwrap_or_default());
        }
        let max_tokens = self.search_context_size.map(|size| size as usize);
        set_optional(options, max_tokens, WebSearchOptions::with_max_tokens)
    }
}
