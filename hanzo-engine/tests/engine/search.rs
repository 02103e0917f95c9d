//! Choosing passages from a search's pages, and citing them. The Python tests have the providers.

use hanzo_engine::{Choice, SearchResult, Toolbox, WebSearch, WebSearchOptions};
use serde_json::json;

use super::agents::{answer, call, chat_that_says, model_with_long_context};
use super::support::{Tiny, assert_fails};

fn searched(options: WebSearchOptions, turns: &[&str]) -> Choice {
    let filler = |topic: &str| format!("{}\n", format!("Some words on {topic}. ").repeat(4)).repeat(50);
    let tides = format!("{}High tide in Brest is at 16:40.\n{}", filler("boats"), filler("gulls"));
    let pages = [("https://sea.example/", tides), ("https://www.land.example/", "Brest is a port.".into())];
    let pages = pages.map(|(url, text)| SearchResult::new(url, "A page", "").with_text(text));
    let toolbox = Toolbox::new().with_search(WebSearch::callback(move |_| Ok(pages.to_vec())));
    answer(
        &model_with_long_context(),
        chat_that_says(turns).with_toolbox(toolbox).with_web_search_options(options),
    )
}

fn cited(choice: &Choice) -> Vec<(&str, usize, usize)> {
    let citations = choice.message.citations.iter();
    citations
        .map(|citation| (&*citation.source.url, citation.characters.start, citation.characters.end))
        .collect()
}

#[test]
fn the_passages_that_answer_fit_the_budget_and_are_cited_by_character() {
    let query = call("web_search", json!({"query": "high tide Brest"}));
    let choice =
        searched(WebSearchOptions::new().with_max_tokens(800), &[&query, "Thé port [2] at 16:40 [1][7]."]);
    let output = &choice.message.tool_runs[0].output;
    assert!(output.contains("is at 16:40") && output.contains("is a port") && output.len() < 900, "{output}");
    assert!(output.ends_with("is a port.\n\nCite a page by its number, like [1]."), "{output}");
    assert_eq!(cited(&choice), [("https://www.land.example/", 9, 12), ("https://sea.example/", 22, 25)]);
}

#[test]
fn domains_and_the_number_of_searches_can_be_limited() {
    let options = WebSearchOptions::new().searching_first();
    let domains = |name: &str| vec![name.to_owned()];
    for options in [
        options.clone().with_allowed_domains(domains("land.example")),
        options.clone().with_blocked_domains(domains("sea.example")),
    ] {
        assert_eq!(cited(&searched(options, &["So."])), [("https://www.land.example/", 3, 3)]);
    }
    let options = options.with_allowed_domains(domains("and.example")).with_max_searches(1);
    let choice = searched(options, &[&call("web_search", json!({"query": "tide"})), "So."]);
    let outputs = Vec::from_iter(choice.message.tool_runs.iter().map(|run| &*run.output));
    assert_eq!(outputs, ["The search found nothing.", "Error: no more searches are allowed"]);
}

#[test]
fn search_is_off_without_a_provider() {
    let request = chat_that_says(&["So."]).with_web_search_options(WebSearchOptions::new());
    assert_fails(Tiny::model().send_chat_request(request), "no search provider has been named");
}
