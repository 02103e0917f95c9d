//! Who may use the server: the API key, the checks of `Host` and `Origin` that keep web pages out, and the stricter
//! rule for the routes that load models.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, Version, header};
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
/// With an API key, that is anyone who has the key. Without one, it is only a program on this machine that connects directly.
pub(super) struct Operator;

impl FromRequestParts<Arc<AppState>> for Operator {
    type Rejection = HttpError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<AppState>) -> Result<Self, HttpError> {
        Caller::of(request, app).require_operator()
    }
}

/// Any caller, who may or may not be an [`Operator`].
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub is_operator: bool,
}

impl Caller {
    pub fn of(request: &Parts, app: &AppState) -> Self {
        // `require_key` has already checked a key.
        Self { is_operator: app.config.api_key.is_some() || !app.config.may_be_remote(request) }
    }

    pub fn require_operator(self) -> Result<Operator, HttpError> {
        if self.is_operator {
            return Ok(Operator);
        }
        let rule = "models and adapters can be loaded and unloaded only with an API key, or directly on a loopback \
                    address with no proxy in front; start the server with --api-key";
        Err(HttpError::new(StatusCode::FORBIDDEN, rule))
    }
}

pub(super) async fn require_key(app: State, request: Request, next: Next) -> Response {
    let Some(key) = &app.config.api_key else { return next.run(request).await };
    let headers = request.headers();
    let given_keys = [bearer_token(headers), headers.get("x-api-key").map(HeaderValue::as_bytes)];
    if given_keys.into_iter().flatten().any(|given| given.ct_eq(key.as_bytes()).into()) {
        return next.run(request).await;
    }
    let error = ApiError::new(
        StatusCode::UNAUTHORIZED,
        "send the API key as `Authorization: Bearer KEY` or in `x-api-key`",
    );
    ([(header::WWW_AUTHENTICATE, "Bearer")], HttpError(error.with_code("invalid_api_key"))).into_response()
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"bearer ";
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then(|| token.trim_ascii())
}

/// Keeps web pages from using the server through their visitor's browser.
///
/// A page can send some requests to any address with no CORS preflight, which shows in `Origin`. It can also point its
/// own host name at this machine (DNS rebinding), which shows in `Host`.
pub(super) async fn check_host_and_origin(app: State, request: Request, next: Next) -> Response {
    let host = requested_host(request.headers(), request.uri());
    let refusal = match (host, header_text(request.headers(), header::ORIGIN)) {
        (Some(host), _) if !app.config.answers_to(host) => {
            "this server does not answer to that `Host`; allow it with --allowed-host"
        }
        (_, Some(origin)) if !app.config.accepts_pages_from(origin, host) => {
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
        let host = requested_host(headers, &request.uri);
        // A host name is allowed for the sake of a proxy, whose clients can then send any `Host`.
        let expects_proxy = !self.hosts.is_empty();
        let is_proxy_header = |name: &str| name.starts_with("x-forwarded-") || PROXY_HEADERS.contains(&name);
        // A bare `proxy_pass` of nginx adds no header, but by default speaks HTTP/1.0, which clients do not.
        let is_proxied =
            headers.keys().any(|name| is_proxy_header(name.as_str())) || request.version < Version::HTTP_11;
        let is_from_other_site =
            header_text(headers, header::ORIGIN).is_some_and(|origin| !is_own_origin(origin, host));
        self.is_exposed
            || expects_proxy
            || is_proxied
            || is_from_other_site
            || !host.is_none_or(is_loopback_host)
    }

    /// Whether requests for this `Host` are served. An address and `localhost` always are, since no page can rebind them.
    fn answers_to(&self, host: &str) -> bool {
        let is_known = |name: &str| {
            name.eq_ignore_ascii_case("localhost")
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || self.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
        };
        (self.is_exposed && self.hosts.is_empty())
            || host.parse::<Authority>().is_ok_and(|host| is_known(host.host()))
    }

    fn accepts_pages_from(&self, origin: &str, host: Option<&str>) -> bool {
        is_own_origin(origin, host) || self.origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    }
}

/// A header's value. One that is not visible ASCII is empty, so it matches nothing.
fn header_text(headers: &HeaderMap, name: header::HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn requested_host<'a>(headers: &'a HeaderMap, uri: &'a Uri) -> Option<&'a str> {
    header_text(headers, header::HOST).or(uri.authority().map(Authority::as_str))
}

/// Whether a page from `origin` was served by this server, as the chat page is.
fn is_own_origin(origin: &str, host: Option<&str>) -> bool {
    let Some((_scheme, origin_host)) = origin.split_once("://") else { return false };
    host.is_some_and(|host| origin_host.eq_ignore_ascii_case(host))
}

fn is_loopback_host(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
    authority.host().eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

/// Allows every origin, because [`check_host_and_origin`] has already refused those that are not listed.
pub(super) fn cors() -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .expose_headers([header::RETRY_AFTER])
}
