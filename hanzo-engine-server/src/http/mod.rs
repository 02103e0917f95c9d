//! The HTTP server: its options, its routes and the middleware around them.
//!
//! Handlers only convert. Each one reads a body within the memory budget (`body`), finds the model (`resolve`), takes
//! a slot in the queue (`admission`), and hands over to the request type in `hanzo_engine::openai` or its like.
//! `generate` sends the reply, whole or as server-sent events. When a client hangs up, its handler is dropped, which
//! cancels the request and frees its slot and its memory.

mod access;
mod adapters;
mod admission;
mod audio;
mod body;
mod connections;
mod docs;
mod error;
mod generate;
mod images;
mod mcp;
mod messages;
mod metrics;
mod models;
mod ollama;
mod pooling;
mod request_log;
mod resolve;
mod responses;
mod tokenize;
mod ui;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use admission::Admission;
use axum::Router;
use axum::http::StatusCode;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use error::HttpError;
use futures_util::FutureExt;
use hanzo_engine::openai::{MediaAccess, ResponseStore};
use hanzo_engine::{ModelRegistry, OnDemandModels, Toolbox};
use metrics::Metrics;
use tokio::net::TcpListener;
use tower_http::catch_panic::CatchPanicLayer;

/// A server of OpenAI's, Anthropic's and Ollama's APIs, over a set of models.
#[derive(Clone)]
#[must_use]
pub struct Server {
    models: ModelRegistry,
    on_demand: Option<OnDemandModels>,
    api_key: Option<String>,
    origins: Vec<String>,
    /// The host names that the server answers to, besides `localhost` and addresses.
    hosts: Vec<String>,
    media: MediaAccess,
    toolbox: Toolbox,
    /// Whether other machines may be able to connect.
    is_exposed: bool,
    ui: bool,
    max_requests: usize,
    keep_alive: Duration,
    request_timeout: Duration,
}

/// What the handlers share.
struct AppState {
    config: Server,
    admission: Admission,
    metrics: Metrics,
    responses: ResponseStore,
    images: images::ImageStore,
    started_at: SystemTime,
}

type State = axum::extract::State<Arc<AppState>>;

impl Server {
    /// Serves `models`, which may still change. Until there is one, `/health` answers 503.
    pub fn new(models: ModelRegistry) -> Self {
        Self {
            models,
            on_demand: None,
            api_key: None,
            origins: Vec::new(),
            hosts: Vec::new(),
            media: MediaAccess::default(),
            toolbox: Toolbox::new(),
            is_exposed: true,
            ui: false,
            max_requests: 256,
            keep_alive: Duration::from_secs(10),
            request_timeout: Duration::from_secs(30),
        }
    }

    /// Also serves these models, each loaded when a request names it. `/health` then answers 200 with none loaded.
    ///
    /// Only a caller who may load models causes a load: one with the API key, or with no key a program on this machine.
    pub fn with_on_demand(self, models: OnDemandModels) -> Self {
        Self { on_demand: Some(models), ..self }
    }

    /// Requires this key, as a bearer token or in `x-api-key`, for all but `/health`, `/docs`, the chat page
    /// and the URLs of generated images.
    pub fn with_api_key(self, key: impl ToString) -> Self {
        Self { api_key: Some(key.to_string()), ..self }
    }

    /// Lets pages from an origin such as `https://example.com` call the server. `*` lets any.
    pub fn with_cors_origin(mut self, origin: impl ToString) -> Self {
        self.origins.push(origin.to_string().trim_end_matches('/').to_ascii_lowercase());
        self
    }

    /// Lets a loopback server be reached by this host name too, as through a proxy. Loading models then needs a key.
    pub fn with_allowed_host(mut self, name: impl ToString) -> Self {
        self.hosts.push(name.to_string());
        self
    }

    /// Says that only this machine can connect, which [`serve`](Self::serve) finds out for itself.
    ///
    /// Models can then be loaded and unloaded without an API key, though not through a proxy, and requests for a
    /// foreign host name are refused, since that is how a web page would reach the server.
    pub fn with_loopback_only(self) -> Self {
        Self { is_exposed: false, ..self }
    }

    /// Says where requests' images and recordings may come from. By default no file is read, and no private address fetched.
    pub fn with_media_access(self, media: MediaAccess) -> Self {
        Self { media, ..self }
    }

    /// Offers these tools in every chat, with any model, and runs them when the model calls them.
    pub fn with_toolbox(self, toolbox: Toolbox) -> Self {
        Self { toolbox, ..self }
    }

    /// Serves a chat page at `/ui`.
    pub fn with_ui(self) -> Self {
        Self { ui: true, ..self }
    }

    /// Answers 429 while this many answers are running or waiting. The default is 256.
    pub fn with_max_requests(self, answers: usize) -> Self {
        Self { max_requests: answers, ..self }
    }

    /// Sets how long a stream may be silent before a heartbeat or a comment is sent. The default is 10 seconds.
    pub fn with_keep_alive_interval(self, interval: Duration) -> Self {
        Self { keep_alive: interval.max(Duration::from_millis(1)), ..self }
    }

    /// Sets how long a client has to send its headers, and again its body. The default is 30 seconds.
    pub fn with_request_timeout(self, timeout: Duration) -> Self {
        Self { request_timeout: timeout, ..self }
    }

    /// The routes, to be served by the caller or nested in a larger application.
    pub fn router(self) -> Router {
        self.into_app().api()
    }

    /// Serves until `shutdown` completes, and then until the running requests have.
    pub async fn serve(self, listener: TcpListener, shutdown: impl Future<Output = ()>) {
        let timeout = self.request_timeout;
        let router = self.listening_on(&listener).router();
        connections::serve(listener, router, timeout, shutdown).await;
    }

    /// Also offers the models as MCP tools, at `/mcp` on a second listener, with the same key, origins and queue.
    pub async fn serve_with_mcp(
        self,
        listener: TcpListener,
        mcp: TcpListener,
        shutdown: impl Future<Output = ()>,
    ) {
        let timeout = self.request_timeout;
        let shutdown = shutdown.shared();
        let app = self.listening_on(&listener).into_app();
        let mcp_router = app.with_middleware(mcp::routes(&app), Router::new());
        tokio::join!(
            connections::serve(listener, app.api(), timeout, shutdown.clone()),
            connections::serve(mcp, mcp_router, timeout, shutdown)
        );
    }

    fn listening_on(mut self, listener: &TcpListener) -> Self {
        if listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback()) {
            self.is_exposed = false;
        }
        self
    }

    fn into_app(self) -> Arc<AppState> {
        Arc::new(AppState {
            admission: Admission::new(self.max_requests),
            metrics: Metrics::new(),
            responses: ResponseStore::default(),
            images: images::ImageStore::default(),
            started_at: SystemTime::now(),
            config: self,
        })
    }
}

impl AppState {
    fn api(self: &Arc<Self>) -> Router {
        let keyed = Router::new()
            .route("/v1/chat/completions", post(generate::chat))
            .route("/v1/chat/labels", post(generate::labels))
            .route("/v1/completions", post(generate::completions))
            .route("/infill", post(generate::infill))
            .route("/v1/responses", post(responses::create))
            .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
            .route(messages::ROUTE, post(messages::create))
            .route("/v1/messages/count_tokens", post(messages::count_tokens))
            .route("/v1/embeddings", post(pooling::embeddings))
            .route("/v1/rerank", post(pooling::rerank))
            .route("/v1/classify", post(pooling::classify))
            .route("/v1/audio/transcriptions", post(audio::transcribe))
            .route("/v1/audio/translations", post(audio::translate))
            .route("/v1/audio/speech", post(audio::speak))
            .route("/v1/images/generations", post(images::generate))
            .route("/v1/models", get(models::list))
            .route("/v1/models/load", post(models::load))
            .route("/v1/models/unload", post(models::unload))
            .route("/v1/models/{*name}", get(models::describe))
            .route("/v1/load_lora_adapter", post(adapters::load))
            .route("/v1/unload_lora_adapter", post(adapters::unload))
            .route("/tokenize", post(tokenize::tokenize))
            .route("/detokenize", post(tokenize::detokenize))
            .route("/apply-template", post(tokenize::apply_template))
            .route("/metrics", get(metrics::report))
            .merge(ollama::routes());
        let mut public = docs::routes()
            .route("/health", get(models::health))
            // Ollama's clients ask for this to see whether the server is there.
            .route("/", get(async || "hanzo-engine is running"))
            .route("/v1/images/files/{name}", get(images::file));
        if self.config.ui {
            public = public.merge(ui::routes());
        }
        self.with_middleware(keyed, public)
    }

    /// Joins the routes that need the API key to those that do not, and wraps them. The layer that is added last sees a
    /// request first.
    fn with_middleware(self: &Arc<Self>, keyed: Router<Arc<Self>>, public: Router<Arc<Self>>) -> Router {
        let mut router = keyed
            .route_layer(from_fn_with_state(Arc::clone(self), access::require_key))
            .merge(public)
            .fallback(async || {
                HttpError::new(StatusCode::NOT_FOUND, "there is no such route; /docs lists them")
            })
            .method_not_allowed_fallback(async || {
                HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method; see /docs")
            })
            .layer(CatchPanicLayer::custom(error::after_panic));
        if !self.config.origins.is_empty() {
            router = router.layer(access::cors());
        }
        router
            .layer(from_fn_with_state(Arc::clone(self), access::check_host_and_origin))
            .layer(from_fn(error::reshape_for_route))
            .layer(from_fn_with_state(Arc::clone(self), metrics::count_responses))
            .with_state(Arc::clone(self))
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").field("models", &self.models).finish_non_exhaustive()
    }
}
