//! Who may use the server.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hanzo_engine::openai::ApiError;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::{Refusal, Server, State};

pub(super) async fn require_key(app: State, request: Request, next: Next) -> Response {
    let Some(key) = &app.options.api_key else { return next.run(request).await };
    let headers = request.headers();
    let header = |name| headers.get(name).map(HeaderValue::as_bytes);
    let bearer = header("authorization").and_then(|value| value.split_at_checked("bearer ".len()));
    let bearer = bearer
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        .map(|(_, token)| token.trim_ascii());
    if bearer.into_iter().chain(header("x-api-key")).any(|given| given.ct_eq(key.as_bytes()).into()) {
        return next.run(request).await;
    }
    let error = ApiError::new(
        StatusCode::UNAUTHORIZED,
        "send the API key as `Authorization: Bearer KEY` or in `x-api-key`",
    );
    ([(header::WWW_AUTHENTICATE, "Bearer")], Refusal(error.with_code("invalid_api_key"))).into_response()
}

/// A page can send some requests to any address without asking, and can point its own name at this
/// machine. The first shows in `Origin`, and the second in `Host`.
pub(super) async fn refuse_foreign_pages(app: State, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let text = |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    let host = text(header::HOST).or(request.uri().authority().map(Authority::as_str));
    let refusal = match (host, text(header::ORIGIN)) {
        (Some(host), _) if !app.options.answers_to(host) => {
            "this server does not answer to that `Host`; allow it with --allowed-host"
        }
        (_, Some(origin)) if !app.options.accepts_pages_from(origin, host) => {
            "pages from that `Origin` may not use this server; allow it with --cors-origin"
        }
        _ => return next.run(request).await,
    };
    Refusal::new(StatusCode::FORBIDDEN, refusal).into_response()
}

impl Server {
    /// No page can have an address or `localhost` as a name of its own.
    fn answers_to(&self, host: &str) -> bool {
        let is_known = |name: &str| {
            name.eq_ignore_ascii_case("localhost")
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || self.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
        };
        (self.exposed && self.hosts.is_empty())
            || host.parse::<Authority>().is_ok_and(|host| is_known(host.host()))
    }

    fn accepts_pages_from(&self, origin: &str, host: Option<&str>) -> bool {
        let is_own =
            origin.split_once("://").zip(host).is_some_and(|((_, own), host)| own.eq_ignore_ascii_case(host));
        is_own || self.origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    }
}

/// Other origins have been refused by the time that this layer sees a request.
pub(super) fn cors(origins: &[String]) -> Option<CorsLayer> {
    let layer = CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .expose_headers([header::RETRY_AFTER]);
    (!origins.is_empty()).then_some(layer)
}
