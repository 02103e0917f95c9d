//! `doctor`: what the engine finds here.

use std::env::consts::{ARCH, OS};

use anyhow::Result;
use hanzo_engine::{HubAccount, HubCache, SystemInfo};

use super::{show, wait_for};
use crate::model_settings::Bytes;

pub fn run() -> Result<()> {
    let row = |name: &str, value: &str| show(&format!("{name:<13}{value}\n"));
    row("Version", &format!("{} for {ARCH} {OS}", env!("CARGO_PKG_VERSION")))?;
    let system = SystemInfo::detect()?;
    let caution = match system.kernels.as_str() {
        _ if cfg!(debug_assertions) => " (this is a debug build; use --release)",
        "portable" | "burn" => " (slow: they are not tuned for this processor)",
        _ => "",
    };
    row("Kernels", &format!("{}{caution}", system.kernels))?;
    row("Threads", &system.threads.to_string())?;
    row("Free memory", &system.available_memory.map_or("unknown".into(), |bytes| Bytes(bytes).to_string()))?;

    let cache = HubCache::default();
    let contents = match cache.list() {
        Ok(models) => {
            format!("{} models, {}", models.len(), Bytes(models.iter().map(|model| model.bytes).sum()))
        }
        Err(error) => error.to_string(),
    };
    row("Model cache", &format!("{} ({contents})", cache.path().display()))?;
    let hub = match wait_for(HubAccount::current())? {
        Ok(Some(account)) => format!("logged in as {}", account.name),
        Ok(None) => "reachable, and not logged in; gated models need `hanzo-engine login`".into(),
        Err(error) => format!("{error}; local and cached models still load"),
    };
    Ok(row("Hub", &hub)?)
}
