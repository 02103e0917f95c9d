//! `doctor`: what the engine finds here.

use std::env::consts::{ARCH, OS};

use anyhow::{Result, ensure};
use hanzo_engine::{Device, HubAccount, HubCache, SystemInfo};

use super::{show, wait_for};
use crate::cli::values::Bytes;

#[derive(clap::Args)]
pub struct Args {
    /// Instead, check each kernel of a GPU such as cuda:0 against the plain form of its operation, and list the fast kernels in use
    #[arg(long, value_name = "DEVICE")]
    check: Option<Device>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.check.map_or_else(describe, check)
    }
}

fn check(device: Device) -> Result<()> {
    let checks = SystemInfo::check_kernels(device)?;
    for check in &checks {
        let verdict = if check.passed() { "ok" } else { "WRONG" };
        show(&format!("{verdict:<6}{:<45}{:.1e}, within {:.0e}\n", check.name, check.error, check.bound))?;
    }
    let fast_kernels = Vec::from_iter(checks.iter().flat_map(|check| &check.fast_kernels));
    show(if fast_kernels.is_empty() {
        "\nOnly the portable kernels are in use.\n"
    } else {
        "\nFast kernels (all other operations use portable ones):\n"
    })?;
    for kernel in fast_kernels {
        match &kernel.failure {
            None => show(&format!("in use    {}\n", kernel.name))?,
            Some(failure) => show(&format!("not used  {}: {failure}\n", kernel.name))?,
        }
    }
    ensure!(checks.iter().all(|check| check.passed()), "{device} gives wrong results; please report this");
    Ok(())
}

fn describe() -> Result<()> {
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
    let gpus = SystemInfo::gpus();
    if gpus.is_empty() {
        let is_built = cfg!(any(feature = "cuda", feature = "wgpu", feature = "metal"));
        row(
            "GPU",
            if is_built {
                "none that has a driver"
            } else {
                "none; that needs a build with the `cuda`, `wgpu` or `metal` feature"
            },
        )?;
    }
    for gpu in gpus {
        let memory = gpu.free_memory.map(|bytes| format!(", {} free", Bytes(bytes))).unwrap_or_default();
        let caution = if gpu.is_software { " (software, so `auto` does not take it)" } else { "" };
        row(
            "GPU",
            &format!(
                "{}: {}{memory}{caution}",
                gpu.device,
                gpu.name.unwrap_or_else(|error| error.to_string())
            ),
        )?;
    }
    if cfg!(feature = "nccl") {
        let version =
            SystemInfo::nccl_version().map(|[major, minor, patch]| format!("{major}.{minor}.{patch}"));
        row("NCCL", version.as_deref().unwrap_or("not installed, so several GPUs take turns at the layers"))?;
    }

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
