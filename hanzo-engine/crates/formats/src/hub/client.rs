//! A blocking HTTP client for the Hub, with timeouts, retries and cancellation.
//!
//! It drives async requests on a private runtime, on the loading thread. So the host needs no runtime, and a request
//! can be abandoned as soon as the caller leaves.

use std::time::Duration;

use hanzo_engine_core::Error;
use hanzo_engine_core::http::innermost;
use hanzo_engine_core::reporter::Reporter;
use reqwest::header::{LOCATION, RANGE, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;
/// The wait before the first retry. It doubles with each one, unless the Hub says how long to wait.
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
/// Twice the window of the Hub's rate limits. A request that is told to wait longer fails instead.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

/// How long to keep trying a Hub that is slow or failing.
#[derive(Clone, Copy)]
pub(super) struct RetryPolicy {
    /// The longest wait for a response, or for the next bytes of its body.
    pub timeout: Duration,
    pub retries: u32,
}

impl RetryPolicy {
    /// For a request that the cache can stand in for.
    pub const QUICK: Self = Self { timeout: Duration::from_secs(3), retries: 0 };
    /// For a request that only the Hub can answer. A mirror may fetch a whole file before it answers.
    pub const PATIENT: Self = Self { timeout: Duration::from_secs(300), retries: 4 };
}

#[derive(Debug, thiserror::Error)]
pub(super) enum HubError {
    /// Trying again may help.
    #[error("{reason}")]
    Transient { reason: String, retry_after: Option<Duration> },
    /// Trying again will not help. `code` is the Hub's `X-Error-Code`, such as `GatedRepo`.
    #[error("the Hub answered {status}")]
    Refused { status: StatusCode, code: String },
    /// The fault is on this machine, or the caller has left.
    #[error(transparent)]
    Local(#[from] Error),
}

impl HubError {
    pub fn transient(reason: impl ToString) -> Self {
        Self::Transient { reason: reason.to_string(), retry_after: None }
    }
}

pub(super) struct Client {
    http: reqwest::Client,
    endpoint: Url,
    token: Option<String>,
    pub reporter: Reporter,
    /// `None` only while the client is being dropped.
    runtime: Option<Runtime>,
}

impl Client {
    pub fn new(token: Option<String>, reporter: &Reporter) -> Result<Self, Error> {
        let endpoint = endpoint()?;
        let http = hanzo_engine_core::http::client()
            .map_err(Error::Hub)?
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(Policy::none())
            .build()
            .map_err(|error| Error::Hub(innermost(error)))?;
        let runtime = Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| Error::Hub(innermost(error)))?;
        let token = token.map(|token| token.trim().to_owned());
        Ok(Self { http, endpoint, token, reporter: reporter.clone(), runtime: Some(runtime) })
    }

    /// A URL on the Hub. Each segment is escaped, slashes included.
    pub fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    pub fn get_json<T: DeserializeOwned>(&self, url: &Url, policy: RetryPolicy) -> Result<T, HubError> {
        self.with_retries(policy, || {
            let response = self.send(&Method::GET, url, 0, policy)?;
            let body = self.with_timeout(policy, response.bytes())?;
            serde_json::from_slice(&body)
                .map_err(|error| HubError::transient(format!("the Hub's answer is not understood: {error}")))
        })
    }

    /// Sends one request for the bytes from `offset` on, and follows its redirects.
    ///
    /// A `HEAD` stops at the redirect to a large file's storage, since that is the response which describes the file.
    pub fn send(
        &self,
        method: &Method,
        url: &Url,
        offset: u64,
        policy: RetryPolicy,
    ) -> Result<Response, HubError> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let request = self.request(method, &url, offset);
            // `send` needs the runtime, so it is called inside the future.
            let response = self.with_timeout(policy, async { request.send().await })?;
            if !response.status().is_redirection() {
                return check_status(response);
            }
            if method == Method::HEAD && header(&response, "x-linked-etag").is_some() {
                return Ok(response);
            }
            let target = header(&response, LOCATION.as_str()).and_then(|target| url.join(target).ok());
            url = target.ok_or_else(|| HubError::transient("the Hub redirects to a bad URL"))?;
        }
        Err(HubError::transient(format!("the Hub redirects more than {MAX_REDIRECTS} times")))
    }

    fn request(&self, method: &Method, url: &Url, offset: u64) -> RequestBuilder {
        let mut request = self.http.request(method.clone(), url.clone());
        // The token goes only to the Hub itself, and not to the storage that it redirects to.
        if let Some(token) = &self.token
            && url.origin() == self.endpoint.origin()
        {
            request = request.bearer_auth(token);
        }
        if offset > 0 {
            request = request.header(RANGE, format!("bytes={offset}-"));
        }
        request
    }

    /// Repeats `attempt`, with backoff, while its error is transient.
    pub fn with_retries<T>(
        &self,
        policy: RetryPolicy,
        mut attempt: impl FnMut() -> Result<T, HubError>,
    ) -> Result<T, HubError> {
        for retry in 0..policy.retries {
            match attempt() {
                Err(HubError::Transient { reason, retry_after })
                    if retry_after.is_none_or(|wait| wait <= MAX_RETRY_AFTER) =>
                {
                    let wait = retry_after.unwrap_or(FIRST_BACKOFF * 2u32.pow(retry));
                    self.reporter.warn(format_args!("{reason}; trying again in {} s", wait.as_secs_f32()));
                    self.sleep(wait)?;
                }
                outcome => return outcome,
            }
        }
        attempt()
    }

    /// Waits for one exchange with the network, for no longer than the policy's timeout.
    pub fn with_timeout<T>(
        &self,
        policy: RetryPolicy,
        exchange: impl Future<Output = reqwest::Result<T>>,
    ) -> Result<T, HubError> {
        match self.block_on(async { tokio::time::timeout(policy.timeout, exchange).await })? {
            Ok(outcome) => outcome.map_err(|error| HubError::transient(innermost(error.without_url()))),
            Err(_) => {
                Err(HubError::transient(format!("the Hub was silent for {} s", policy.timeout.as_secs())))
            }
        }
    }

    pub fn sleep(&self, time: Duration) -> Result<(), Error> {
        self.block_on(async { tokio::time::sleep(time).await })
    }

    /// Runs `future` to its end, or fails as soon as the caller leaves.
    fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T, Error> {
        let caller_left = async { Some(self.reporter.caller.as_ref()?.recv_async().await) };
        self.runtime.as_ref().expect("the client has not been dropped").block_on(async {
            tokio::select! {
                outcome = future => Ok(outcome),
                Some(_) = caller_left => Err(Error::Internal("the download was cancelled".into())),
            }
        })
    }
}

impl Drop for Client {
    /// An abandoned request may have left a thread waiting for a name server, which must not hold up the caller.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// `HF_ENDPOINT`, or else the Hub itself.
fn endpoint() -> Result<Url, Error> {
    let configured = std::env::var("HF_ENDPOINT").unwrap_or_default();
    match Url::parse(if configured.is_empty() { DEFAULT_ENDPOINT } else { &configured }) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(Error::argument("HF_ENDPOINT", "it must be an `http:` or `https:` URL")),
    }
}

/// A response's header, if it is there and is text.
pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn check_status(response: Response) -> Result<Response, HubError> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    if status.is_server_error()
        || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
    {
        let reason = format!("the Hub answered {status}");
        return Err(HubError::Transient { reason, retry_after: retry_after(&response) });
    }
    Err(HubError::Refused { status, code: header(&response, "x-error-code").unwrap_or_default().into() })
}

/// The wait that a response asks for: the standard header's seconds, or the `t` of `RateLimit: "api";r=0;t=55`.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = match header(response, RETRY_AFTER.as_str()) {
        Some(seconds) => seconds,
        None if response.status() == StatusCode::TOO_MANY_REQUESTS => {
            header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="))?
        }
        None => return None,
    };
    seconds.trim().parse().ok().map(Duration::from_secs)
}
