//! The clients for search providers: SearXNG, Brave, and a caller's own function.

use hanzo_engine_media::fetch::{FetchLimits, download};
use reqwest::Url;
use serde_json::Value;

use super::{FETCH_TIMEOUT, page};
use crate::SearchResult;
use crate::web_search::SearchProvider;

pub(super) fn search(provider: &SearchProvider, query: &str) -> Result<Vec<SearchResult>, String> {
    match provider {
        SearchProvider::Callback(search) => search(query).map_err(|error| error.to_string()),
        SearchProvider::Searxng { url } => search_searxng(url, query),
        SearchProvider::Brave { url, key } => search_brave(url, key, query),
    }
}

fn search_searxng(url: &str, query: &str) -> Result<Vec<SearchResult>, String> {
    let url = format!("{}/search", url.trim_end_matches('/').trim_end_matches("/search"));
    let reply = get_json(&url, &[("q", query), ("format", "json")], None).map_err(|reason| {
        let hint =
            if reason.contains("403") { "; add `json` to `search.formats` in its settings" } else { "" };
        format!("SearXNG failed: {reason}{hint}")
    })?;
    Ok(parse_results(&reply["results"], "content", str::to_owned))
}

fn search_brave(url: &str, key: &str, query: &str) -> Result<Vec<SearchResult>, String> {
    let reply = get_json(url, &[("q", query)], Some(("x-subscription-token", key)))
        .map_err(|reason| format!("Brave failed: {reason}"))?;
    // Brave's texts are HTML: it marks the query's words with tags, and escapes the rest.
    Ok(parse_results(&reply["web"]["results"], "description", page::visible_text))
}

fn get_json(
    url: &str,
    parameters: &[(&str, &str)],
    secret_header: Option<(&str, &str)>,
) -> Result<Value, String> {
    let url =
        Url::parse_with_params(url, parameters).map_err(|error| format!("its URL is wrong ({error})"))?;
    // The operator chose the provider's address, so it may be a private one.
    let limits = FetchLimits { public_only: false, timeout: FETCH_TIMEOUT, ..FetchLimits::default() };
    let reply = download(url.as_str(), limits, secret_header)?;
    serde_json::from_slice(&reply.bytes).map_err(|error| format!("its reply is not JSON ({error})"))
}

/// Reads a provider's list of results, skipping any that has no URL.
fn parse_results(list: &Value, snippet_key: &str, to_plain_text: fn(&str) -> String) -> Vec<SearchResult> {
    let mut results = Vec::new();
    for item in list.as_array().into_iter().flatten() {
        let Some(url) = item["url"].as_str() else { continue };
        let text = |key| to_plain_text(item[key].as_str().unwrap_or_default());
        results.push(SearchResult::new(url, text("title"), text(snippet_key)));
    }
    results
}
