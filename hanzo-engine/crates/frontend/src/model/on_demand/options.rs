//! The settings of [`OnDemandModels`](super::OnDemandModels).

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::HubCache;

use crate::{ModelBuilder, ModelInfo};

/// The units of a duration, with their seconds. Each comes before any that it starts with.
const UNITS: [(&str, f64); 7] =
    [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
/// A longer time is the same as no limit, and could overflow the clock.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

/// How long a model stays in memory after its last request.
///
/// It parses as Ollama's `keep_alive` does: seconds, or a time such as `5m` or `1h30m`. A negative one is `Forever`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAlive {
    /// This long.
    For(Duration),
    /// Until another model needs its room.
    Forever,
}

impl KeepAlive {
    pub(super) fn duration(self) -> Option<Duration> {
        match self {
            Self::For(duration) if duration < CENTURY => Some(duration),
            _ => None,
        }
    }
}

impl FromStr for KeepAlive {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let magnitude = text.trim().strip_prefix('-');
        let seconds = parse_seconds(magnitude.unwrap_or(text.trim())).ok_or_else(|| {
            Error::argument(
                "keep_alive",
                format!("`{text:.50}` is not a time such as 300, 5m or 1h30m, or -1"),
            )
        })?;
        if magnitude.is_some() && seconds > 0.0 {
            return Ok(Self::Forever);
        }
        Ok(Duration::try_from_secs_f64(seconds).map_or(Self::Forever, Self::For))
    }
}

fn parse_seconds(mut text: &str) -> Option<f64> {
    if let Ok(seconds) = text.parse::<f64>() {
        return Some(seconds).filter(|seconds| *seconds >= 0.0);
    }
    let mut seconds = 0.0;
    loop {
        let (number, rest) = text.split_at(text.find(|next: char| !next.is_ascii_digit() && next != '.')?);
        let (unit, unit_seconds) = UNITS.iter().find(|(unit, _)| rest.starts_with(unit))?;
        seconds += number.parse::<f64>().ok()? * unit_seconds;
        text = &rest[unit.len()..];
        if text.is_empty() {
            return Some(seconds);
        }
    }
}

type Configure = dyn Fn(ModelBuilder, &ModelInfo) -> Result<ModelBuilder> + Send + Sync;

/// Where [`OnDemandModels`](crate::OnDemandModels) finds its models, how it loads them, and how long it keeps them.
#[derive(Clone)]
#[must_use]
pub struct OnDemandOptions {
    pub(super) cache: HubCache,
    pub(super) keep_alive: KeepAlive,
    pub(super) max_loaded: usize,
    pub(super) offline: bool,
    pub(super) configure: Arc<Configure>,
}

impl Default for OnDemandOptions {
    fn default() -> Self {
        Self {
            cache: HubCache::default(),
            keep_alive: KeepAlive::For(Duration::from_secs(5 * 60)),
            max_loaded: 3,
            offline: false,
            configure: Arc::new(|builder, _| Ok(builder)),
        }
    }
}

impl OnDemandOptions {
    /// Uses this cache instead of the default one.
    pub fn with_cache(self, cache: HubCache) -> Self {
        Self { cache, ..self }
    }

    /// Sets how long an idle model stays, unless a request says otherwise. The default is 5 minutes.
    pub fn with_keep_alive(self, keep_alive: KeepAlive) -> Self {
        Self { keep_alive, ..self }
    }

    /// Sets how many models may be in memory at once, if they fit. The default is 3, and one is always allowed.
    pub fn with_max_loaded(self, max_loaded: usize) -> Self {
        Self { max_loaded, ..self }
    }

    /// With `true`, even [`download`](crate::OnDemandModels::download) does not use the network.
    pub fn with_offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// Passes each model's builder through `configure`, with a description of the model, to set its load options.
    pub fn with_load_options(
        self,
        configure: impl Fn(ModelBuilder, &ModelInfo) -> Result<ModelBuilder> + Send + Sync + 'static,
    ) -> Self {
        Self { configure: Arc::new(configure), ..self }
    }
}

impl std::fmt::Debug for OnDemandOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OnDemandOptions")
            .field("cache", &self.cache)
            .field("keep_alive", &self.keep_alive)
            .field("max_loaded", &self.max_loaded)
            .finish_non_exhaustive()
    }
}
