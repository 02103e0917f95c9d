//! `/ui/markdown`: turns an answer's CommonMark, with GitHub's tables and strikethrough, into HTML for the chat page.
//!
//! The text comes from a model, so the HTML has only the elements that Markdown's own syntax makes. Typed HTML stays
//! text, an image is a link to it, and a link that is not to the web or to mail is only its label.

use axum::extract::Request;
use axum::http::StatusCode;
use hanzo_engine::preprocess;
use pulldown_cmark::{Event, LinkType, Options, Parser, Tag, TagEnd, html};

use crate::http::{HttpError, State};

const MAX_BYTES: usize = 1 << 20;
/// A table's short rows are padded, so a small text can have a great many cells. Beyond this, tables stay text.
const MAX_TABLE_CELLS: usize = 1 << 20;
const LINK_SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];

/// The response is plain text, so that no browser can be led to show it as a page.
pub(super) async fn render(app: State, request: Request) -> Result<String, HttpError> {
    let reading = axum::body::to_bytes(request.into_body(), MAX_BYTES);
    let Ok(Ok(bytes)) = tokio::time::timeout(app.config.request_timeout, reading).await else {
        return Err(HttpError::new(
            StatusCode::BAD_REQUEST,
            "the text must arrive in time, and be at most 1 MiB",
        ));
    };
    Ok(preprocess(move || to_html(&String::from_utf8_lossy(&bytes))).await?)
}

fn to_html(markdown: &str) -> String {
    let widest_row = markdown.lines().map(|line| line.matches('|').count()).max().unwrap_or(0);
    let num_lines = markdown.matches(['\r', '\n']).count();
    let mut options = Options::ENABLE_STRIKETHROUGH;
    options.set(Options::ENABLE_TABLES, widest_row.saturating_mul(num_lines) <= MAX_TABLE_CELLS);

    // For each link or image that is open, whether it is written as a link. Links cannot be inside each other.
    let mut open_links = Vec::new();
    let events = Parser::new_ext(markdown, options).filter_map(|event| match event {
        Event::Html(text) | Event::InlineHtml(text) => Some(Event::Text(text)),
        Event::Start(Tag::HtmlBlock) => Some(Event::Start(Tag::Paragraph)),
        Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::Paragraph)),
        Event::Start(
            Tag::Link { link_type, dest_url, title, id } | Tag::Image { link_type, dest_url, title, id },
        ) => {
            let is_written = is_safe(link_type, &dest_url) && !open_links.contains(&true);
            open_links.push(is_written);
            is_written.then_some(Event::Start(Tag::Link { link_type, dest_url, title, id }))
        }
        Event::End(TagEnd::Link | TagEnd::Image) => open_links.pop()?.then_some(Event::End(TagEnd::Link)),
        other => Some(other),
    });
    let mut output = String::new();
    html::push_html(&mut output, events);
    output
}

fn is_safe(link_type: LinkType, url: &str) -> bool {
    let has_scheme =
        |scheme: &str| url.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    link_type == LinkType::Email || LINK_SCHEMES.into_iter().any(has_scheme)
}
