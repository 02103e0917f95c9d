//! Web search: from a query to the passages of web pages that answer it.
//!
//! A provider gives results, their pages are fetched and reduced to text, and BM25 picks the passages that fit the
//! token budget.

mod page;
mod providers;
mod rank;

use std::time::Duration;

use hanzo_engine_core::Source;
use hanzo_engine_media::fetch::{FetchLimits, download};
use hanzo_engine_text::Tokenizer;
use reqwest::Url;

use crate::sources::Quote;
use crate::{SearchResult, WebSearch, WebSearchOptions};

const DEFAULT_MAX_TOKENS: usize = 2048;
const MAX_PAGES: usize = 5;
/// Brave refuses a query with more characters or words than these.
const MAX_QUERY_CHARACTERS: usize = 400;
const MAX_QUERY_WORDS: usize = 50;
/// The time allowed for the provider, and again for the pages, so that both fit in a call's default timeout.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TITLE_CHARACTERS: usize = 200;
const MAX_URL_BYTES: usize = 2048;

/// The best passages of each page, in the provider's order. They have at most `max_tokens` tokens in all.
pub(crate) fn find_quotes(
    query: &str,
    search: &WebSearch,
    options: &WebSearchOptions,
    tokenizer: &Tokenizer,
    max_tokens: usize,
) -> Result<Vec<Quote>, String> {
    let words: Vec<_> = query.split_whitespace().take(MAX_QUERY_WORDS).collect();
    let query = format!("{:.MAX_QUERY_CHARACTERS$}", words.join(" "));

    let mut results = Vec::<SearchResult>::new();
    for result in providers::search(&search.provider, &query)? {
        let is_new = results.iter().all(|known| known.url != result.url);
        if results.len() < MAX_PAGES && is_new && is_allowed(&result.url, options) {
            results.push(result);
        }
    }
    let limits = FetchLimits {
        public_only: !search.allow_private_urls,
        timeout: FETCH_TIMEOUT,
        ..FetchLimits::default()
    };
    let pages = read_pages(&results, limits);

    // The extra token is for the newline after each text.
    let count_tokens =
        |text: &str| tokenizer.encode_plain(text).map_or(text.len(), |tokens| tokens.len()) + 1;
    let budget = options.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS).min(max_tokens);
    Ok(rank::best_passages(&query, &pages, budget, count_tokens))
}

/// Whether a result passes the request's lists of allowed and blocked domains.
fn is_allowed(url: &str, options: &WebSearchOptions) -> bool {
    let parsed = Url::parse(url).ok();
    let host = parsed.as_ref().and_then(Url::host_str).map(|host| host.trim_end_matches('.'));
    let is_listed =
        |domains: &[String]| host.is_some_and(|host| domains.iter().any(|domain| is_in_domain(host, domain)));
    url.len() <= MAX_URL_BYTES
        && !is_listed(&options.blocked_domains)
        && (options.allowed_domains.is_empty() || is_listed(&options.allowed_domains))
}

/// Whether `host` is `domain` or one of its subdomains.
fn is_in_domain(host: &str, domain: &str) -> bool {
    let subdomain = host.strip_suffix(&domain.trim().to_ascii_lowercase());
    subdomain.is_some_and(|subdomain| subdomain.is_empty() || subdomain.ends_with('.'))
}

/// Gets the whole text of each result's page, fetching them all at once.
fn read_pages(results: &[SearchResult], limits: FetchLimits) -> Vec<Quote> {
    std::thread::scope(|scope| {
        let fetches: Vec<_> =
            results.iter().map(|result| scope.spawn(move || page_text(result, limits))).collect();
        let mut pages = Vec::new();
        for (result, fetch) in results.iter().zip(fetches) {
            let title = format!("{:.MAX_TITLE_CHARACTERS$}", page::collapse_whitespace(&result.title));
            let source = Source::new(result.url.clone(), title);
            pages.push(Quote { source, text: fetch.join().unwrap_or_default() });
        }
        pages
    })
}

/// The text that the provider gave, or else that of the fetched page, or else the snippet.
fn page_text(result: &SearchResult, limits: FetchLimits) -> String {
    let text = result.text.clone().or_else(|| match download(&result.url, limits, None) {
        Ok(download) => page::to_text(&download),
        Err(reason) => {
            tracing::debug!("cannot fetch {}: {reason}", result.url);
            None
        }
    });
    text.filter(|text| !text.trim().is_empty()).unwrap_or_else(|| result.snippet.clone())
}
