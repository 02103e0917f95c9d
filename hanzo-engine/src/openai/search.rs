//! Web search, as OpenAI's clients ask for it.

use schemars::JsonSchema;
use serde::Deserialize;

use super::set;
use crate::WebSearchOptions;

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct SearchFields {
    /// 1,024, 2,048 or 4,096 tokens of pages for each search.
    search_context_size: Option<Size>,
    filters: Option<Filters>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Size {
    Low = 1024,
    Medium = 2048,
    High = 4096,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Filters {
    allowed_domains: Option<Vec<String>>,
}

impl SearchFields {
    pub fn to_options(&self) -> WebSearchOptions {
        let domains = self.filters.as_ref().and_then(|filters| filters.allowed_domains.clone());
        let options = WebSearchOptions::new().with_allowed_domains(domains.unwrap_or_default());
        set(options, self.search_context_size.map(|size| size as usize), WebSearchOptions::with_max_tokens)
    }
}
