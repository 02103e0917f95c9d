//! `/metrics`, for Prometheus. The server counts its own requests, and each model's figures are read from its
//! [`ModelStats`] at every scrape.

use std::sync::atomic::AtomicU64;
use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hanzo_engine::{ModelStats, Usage};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::{AppState, State};

type Labels = Vec<(&'static str, String)>;
type Getter = fn(&ModelStats) -> u64;

/// The name, the help text and the value of each gauge that a model has.
const GAUGES: [(&str, &str, Getter); 6] = [
    ("requests_running", "Answers being computed", |stats| stats.running as u64),
    ("requests_waiting", "Answers queued for their turn", |stats| stats.waiting as u64),
    ("cache_used_bytes", "The cache that running answers hold", |stats| stats.cache_used_bytes),
    ("cache_allocated_bytes", "The size that the cache has grown to", |stats| stats.cache_allocated_bytes),
    ("cache_limit_bytes", "The size that the cache may grow to", |stats| stats.cache_limit_bytes),
    ("bytes_to_repack", "Weights that are yet to be repacked into memory", |stats| stats.bytes_to_repack),
];
/// The name, the help text and the value of each counter that a model has.
const COUNTERS: [(&str, &str, Getter); 7] = [
    ("computed_tokens", "Tokens put through the model", |stats| stats.computed_tokens),
    ("generated_tokens", "Tokens generated", |stats| stats.generated_tokens),
    ("guessed_tokens", "Draft tokens proposed and verified", |stats| stats.guessed_tokens),
    ("accepted_guesses", "Draft tokens accepted", |stats| stats.accepted_guesses),
    ("preemptions", "Answers put back in the queue, to be computed again", |stats| stats.preemptions),
    ("encoded_tiles", "Tiles of images put through the encoder", |stats| stats.encoded_tiles),
    ("parallel_jobs", "Jobs that the CPU's threads could share", |stats| stats.parallel_jobs),
];

pub(super) struct Metrics {
    responses: Family<Labels, Counter>,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    time_to_first_token: Histogram,
    tokens_per_second: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            responses: Family::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            time_to_first_token: Histogram::new(exponential_buckets(0.01, 2.0, 15)),
            tokens_per_second: Histogram::new(exponential_buckets(1.0, 2.0, 12)),
        }
    }

    pub fn record(&self, usage: &Usage) {
        self.prompt_tokens.inc_by(usage.prompt_tokens as u64);
        self.cached_tokens.inc_by(usage.cached_tokens as u64);
        self.time_to_first_token.observe(usage.time_to_first_token.as_secs_f64());
        if let Some(rate) = usage.decode_tokens_per_second() {
            self.tokens_per_second.observe(rate);
        }
    }
}

/// Middleware that logs each response, and counts it by route and status.
pub(super) async fn count_responses(app: State, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let method = request.method().clone();
    let started = Instant::now();
    let response = next.run(request).await;
    tracing::debug!("{method} {route}: {} after {:.1?}", response.status(), started.elapsed());
    let labels = vec![("route", route), ("status", response.status().as_str().into())];
    app.metrics.responses.get_or_create(&labels).inc();
    response
}

pub(super) async fn report(app: State) -> impl IntoResponse {
    let mut registry = Registry::with_prefix("engine");
    register_server_metrics(&mut registry, &app);
    register_model_metrics(&mut registry, &app);
    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to a string cannot fail");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

fn register_server_metrics(registry: &mut Registry, app: &AppState) {
    let metrics = &app.metrics;
    let in_flight = ConstGauge::new(app.admission.in_flight() as i64);
    registry.register("requests_in_flight", "Answers running or waiting", in_flight);
    let memory = ConstGauge::new(app.admission.memory_in_use() as i64);
    registry.register("request_memory_bytes", "The memory set aside for the bodies of requests", memory);
    registry.register("responses", "HTTP responses", metrics.responses.clone());
    registry.register("prompt_tokens", "Prompt tokens of finished requests", metrics.prompt_tokens.clone());
    registry.register(
        "cached_tokens",
        "Prompt tokens found in the prefix cache",
        metrics.cached_tokens.clone(),
    );
    registry.register(
        "time_to_first_token_seconds",
        "From submission, waiting included",
        metrics.time_to_first_token.clone(),
    );
    registry.register(
        "tokens_per_second",
        "A request's rate after its first token",
        metrics.tokens_per_second.clone(),
    );
}

fn register_model_metrics(registry: &mut Registry, app: &AppState) {
    let mut models: Vec<(Labels, ModelStats)> = Vec::new();
    for loaded in app.loaded_models() {
        models.push((vec![("model", escape_label(&loaded.name))], loaded.model.stats()));
    }
    for (name, help, get) in GAUGES {
        let family = Family::<Labels, Gauge>::default();
        for (labels, stats) in &models {
            family.get_or_create(labels).set(get(stats) as i64);
        }
        registry.register(name, help, family);
    }
    for (name, help, get) in COUNTERS {
        let family = Family::<Labels, Counter>::default();
        for (labels, stats) in &models {
            family.get_or_create(labels).inc_by(get(stats));
        }
        registry.register(name, help, family);
    }
    let step_seconds = Family::<Labels, Counter<f64, AtomicU64>>::default();
    for (labels, stats) in &models {
        for (phase, seconds) in [
            ("computing", stats.computing_seconds),
            ("sampling", stats.sampling_seconds),
            ("scheduling", stats.scheduling_seconds),
        ] {
            let mut labels = labels.clone();
            labels.push(("phase", phase.into()));
            step_seconds.get_or_create(&labels).inc_by(seconds);
        }
    }
    registry.register("step_seconds", "Where the engine's time has gone", step_seconds);

    let parallel_seconds = Family::<Labels, Counter<f64, AtomicU64>>::default();
    for (labels, stats) in &models {
        parallel_seconds.get_or_create(labels).inc_by(stats.parallel_seconds);
    }
    registry.register(
        "parallel_seconds",
        "Time in jobs that the CPU's threads could share",
        parallel_seconds,
    );
}

/// Escapes a label's value, which `prometheus_client` would write as it is.
fn escape_label(value: &str) -> String {
    value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}
