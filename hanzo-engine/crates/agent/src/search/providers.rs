//! Asks a provider for results.

use hanzo_engine_media::fetch::{FetchLimits, download};
use reqwest::Url;
use serde_json::Value;

use super::{FETCH_TIME, page};
use crate::SearchResult;
use crate::web_search::SearchProvider;

pub(super) fn ask(provider: &SearchProvider, query: &str) -> Result<Vec<SearchResult>, String> {
    match provider {
        SearchProvider::Callback(search) => search(query).map_err(|error| error.to_string()),
        SearchProvider::Searxng { url } => {
            let url = format!("{}/search", url.trim_end_matches('/').trim_end_matches("/search"));
            let reply = get(&url, &[("q", query), ("format", "json")], None).map_err(|reason| {
                let hint = if reason.contains("403") {
                    "; add `json` to `search.formats` in its settings"
                } else {
                    ""
                };
                format!("SearXNG failed: {reason}{hint}")
            })?;
            Ok(results_in(&reply["results"], "content", str::to_owned))
        }
        SearchProvider::Brave { url, key } => {
            let reply = get(url, &[("q", query)], Some(("x-subscription-token", key)));
            let reply = reply.map_err(|reason| format!("Brave failed: {reason}"))?;
            // It marks the query's words with tags, and escapes the rest.
            Ok(results_in(&reply["web"]["results"], "description", page::visible_text))
        }
    }
}

/// The operator chose this address, so it may be a private one.
fn get(url: &str, parameters: &[(&str, &str)], secret: Option<(&str, &str)>) -> Result<Value, String> {
    let url =
        Url::parse_with_params(url, parameters).map_err(|error| format!("its URL is wrong ({error})"))?;
    let reply = download(
        url.as_str(),
        FetchLimits { public_only: false, timeout: FETCH_TIME, ..FetchLimits::default() },
        secret,
    )?;
    serde_json::from_slice(&reply.bytes).map_err(|error| format!("its reply is not JSON ({error})"))
}

fn results_in(list: &Value, snippet: &str, as_text: fn(&str) -> String) -> Vec<SearchResult> {
    let result = |item: &Value| {
        let text = |key| as_text(item[key].as_str().unwrap_or_default());
        Some(SearchResult::new(item["url"].as_str()?, text("title"), text(snippet)))
    };
    list.as_array().into_iter().flatten().filter_map(result).collect()
}
