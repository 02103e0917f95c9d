//! From a query to the passages of web pages that answer it.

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

const DEFAULT_TOKENS: usize = 2048;
const MAX_PAGES: usize = 5;
/// Brave refuses a longer query.
const QUERY_CHARACTERS: usize = 400;
const QUERY_WORDS: usize = 50;
/// For the provider, and again for the pages, so that both fit in a call's default time.
const FETCH_TIME: Duration = Duration::from_secs(10);
const MAX_TITLE_CHARACTERS: usize = 200;
const MAX_URL_BYTES: usize = 2048;

/// The pages are in the provider's order, and have at most `room` tokens between them.
pub(super) fn quotes(
    query: &str,
    search: &WebSearch,
    options: &WebSearchOptions,
    tokenizer: &Tokenizer,
    room: usize,
) -> Result<Vec<Quote>, String> {
    let words = Vec::from_iter(query.split_whitespace().take(QUERY_WORDS));
    let (query, mut results) =
        (format!("{:.QUERY_CHARACTERS$}", words.join(" ")), Vec::<SearchResult>::new());
    for result in providers::ask(&search.provider, &query)? {
        if results.len() < MAX_PAGES
            && is_allowed(&result.url, options)
            && results.iter().all(|known| known.url != result.url)
        {
            results.push(result);
        }
    }
    let rules = FetchLimits {
        public_only: !search.allow_private_urls,
        timeout: FETCH_TIME,
        ..FetchLimits::default()
    };
    let texts: Vec<_> = std::thread::scope(|scope| {
        let fetches =
            Vec::from_iter(results.iter().map(|result| scope.spawn(move || text_of(result, rules))));
        fetches.into_iter().map(|fetch| fetch.join().unwrap_or_default()).collect()
    });
    let sources = results.into_iter().map(|SearchResult { url, title, .. }| {
        let title = Vec::from_iter(title.split_whitespace()).join(" ");
        Source::new(url, format!("{title:.MAX_TITLE_CHARACTERS$}"))
    });
    let count = |text: &str| tokenizer.encode_plain(text).map_or(text.len(), |tokens| tokens.len()) + 1;
    let budget = options.max_tokens.unwrap_or(DEFAULT_TOKENS).min(room);
    Ok(rank::best_passages(&query, sources.zip(texts).collect(), budget, count))
}

fn is_allowed(url: &str, options: &WebSearchOptions) -> bool {
    let host = Url::parse(url).ok().and_then(|url| Some(url.host_str()?.trim_end_matches('.').to_owned()));
    let is_under = |domain: &String| {
        let domain = domain.trim().to_ascii_lowercase();
        let front = host.as_ref().and_then(|host| host.strip_suffix(&domain));
        front.is_some_and(|front| front.is_empty() || front.ends_with('.'))
    };
    url.len() <= MAX_URL_BYTES
        && !options.blocked_domains.iter().any(is_under)
        && (options.allowed_domains.is_empty() || options.allowed_domains.iter().any(is_under))
}

fn text_of(result: &SearchResult, rules: FetchLimits) -> String {
    let fetch = || {
        let fetched = download(&result.url, rules, None);
        page::text_of(
            &fetched.inspect_err(|reason| tracing::debug!("cannot fetch {}: {reason}", result.url)).ok()?,
        )
    };
    let text = result.text.clone().or_else(fetch).filter(|text| !text.trim().is_empty());
    text.unwrap_or_else(|| result.snippet.clone())
}
