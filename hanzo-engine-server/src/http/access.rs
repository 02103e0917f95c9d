//! Who may use the server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, Version, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hanzo_engine::openai::ApiError;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::{AppState, HttpError, Server, State};

/// Proxies and tunnels add one of these, or one that starts with `x-forwarded-`.
const PROXY_HEADERS: [&str; 6] =
    ["forwarded", "via", "x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip"];

/// A caller who may load and unload models and adapters, and so have the server read its files.
///
/// That is one who has the API key. Where there is no key, it is a program on this machine that connects directly.
pub(super) struct Operator;

impl FromRequestParts<Arc<AppState>> for Operator {
    type Rejection = HttpError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<AppState>) -> Result<Self, HttpError> {
        let server = &app.options;
        // `require_key` has already checked a key.
        if server.api_key.is_some() || !server.may_be_remote(request) {
            return Ok(Self);
        }
        let rule = "models and adapters can be loaded and unloaded only with an API key, or directly on a loopback \
                    address with no proxy in front; start the server with --api-key";
        Err(HttpError::new(StatusCode::FORBIDDEN, rule))
    }
}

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
    ([(header::WWW_AUTHENTICATE, "Bearer")], HttpError(error.with_code("invalid_api_key"))).into_response()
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
    HttpError::new(StatusCode::FORBIDDEN, refusal).into_response()
}

impl Server {
    /// Whether a request could be from anyone but a program on this machine.
    fn may_be_remote(&self, request: &Parts) -> bool {
        let headers = &request.headers;
        let text = |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
        let host = text(header::HOST).or(request.uri.authority().map(Authority::as_str));
        // A host name is allowed for the sake of a proxy, whose clients can then send any `Host`.
        let expects_proxy = !self.hosts.is_empty();
        let names_proxy = |name: &str| name.starts_with("x-forwarded-") || PROXY_HEADERS.contains(&name);
        // A bare `proxy_pass` of nginx adds no header, but has long spoken HTTP/1.0, which clients do not.
        let is_proxied =
            headers.keys().any(|name| names_proxy(name.as_str())) || request.version < Version::HTTP_11;
        let is_from_other_site = text(header::ORIGIN).is_some_and(|origin| !is_own_origin(origin, host));
        self.exposed
            || expects_proxy
            || is_proxied
            || is_from_other_site
            || !host.is_none_or(is_loopback_host)
    }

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
        is_own_origin(origin, host) || self.origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    }
}

fn is_own_origin(origin: &str, host: Option<&str>) -> bool {
    origin.split_once("://").zip(host).is_some_and(|((_, own), host)| own.eq_ignore_ascii_case(host))
}

fn is_loopback_host(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
    authority.host().eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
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
