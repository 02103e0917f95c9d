//! `/ui`: the chat page, whose files are compiled in. `app.js` is its entry point.

mod markdown;

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::{get, post};

use super::AppState;

/// A second line of defence: even if a model's text became markup, it could run and load nothing.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' data:; media-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The path, the content type and the text of each file.
const FILES: [(&str, &str, &str); 16] = [
    ("/ui/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/ui/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/ui/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/ui/answers.js", "text/javascript; charset=utf-8", include_str!("answers.js")),
    ("/ui/api.js", "text/javascript; charset=utf-8", include_str!("api.js")),
    ("/ui/app.js", "text/javascript; charset=utf-8", include_str!("app.js")),
    ("/ui/chats.js", "text/javascript; charset=utf-8", include_str!("chats.js")),
    ("/ui/database.js", "text/javascript; charset=utf-8", include_str!("database.js")),
    ("/ui/dom.js", "text/javascript; charset=utf-8", include_str!("dom.js")),
    ("/ui/export.js", "text/javascript; charset=utf-8", include_str!("export.js")),
    ("/ui/images.js", "text/javascript; charset=utf-8", include_str!("images.js")),
    ("/ui/markdown.js", "text/javascript; charset=utf-8", include_str!("markdown.js")),
    ("/ui/messages.js", "text/javascript; charset=utf-8", include_str!("messages.js")),
    ("/ui/migrate.js", "text/javascript; charset=utf-8", include_str!("migrate.js")),
    ("/ui/sound.js", "text/javascript; charset=utf-8", include_str!("sound.js")),
    ("/ui/store.js", "text/javascript; charset=utf-8", include_str!("store.js")),
];

/// Links are relative, so that the router can be nested.
pub(super) fn routes() -> Router<Arc<AppState>> {
    let mut router = Router::new()
        .route("/ui", get(async || Redirect::temporary("ui/")))
        .route("/ui/markdown", post(markdown::render));
    for (path, content_type, text) in FILES {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(path, get(move || std::future::ready((headers.clone(), text))));
    }
    router
}
