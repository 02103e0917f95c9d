//! `tune`: times a model under several settings, one setting at a time.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hanzo_engine::{Error, SystemInfo};
use serde_json::Value;

use super::bench::{generate, warm_up};
use super::show;
use crate::cli::args::LoadArgs;
use crate::cli::config::VERSION;
use crate::cli::values::Bytes;
use crate::model_settings::ModelSettings;

const RUNS: usize = 2;
/// A change must beat the noise of a short run to be recommended.
const MIN_GAIN: f64 = 1.05;
/// Fewer bits cost accuracy, so they must buy much more than that.
const MIN_GAIN_FOR_FOUR_BITS: f64 = 1.4;

#[derive(clap::Args)]
pub struct Args {
    /// Write the recommendation as a new file for from-config
    #[arg(long, value_name = "FILE")]
    emit_config: Option<PathBuf>,
    /// Time nothing, and print a topology with as many bits as fit if the weights may take this much, such as 6GiB
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["emit_config", "prefill", "decode", "isq", "topology", "dtype"])]
    memory: Option<Bytes>,
    /// The length of a typical prompt
    #[arg(long, value_name = "TOKENS", default_value_t = 320)]
    prefill: usize,
    /// The length of a typical answer
    #[arg(long, value_name = "TOKENS", default_value_t = 48)]
    decode: usize,
    /// Settings that are given are kept, and the others are tried
    #[command(flatten)]
    load: LoadArgs,
}

#[derive(Clone)]
struct Trial {
    settings: ModelSettings,
    /// For one request of the typical lengths.
    time: Duration,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if let Some(Bytes(budget)) = self.memory {
            return Ok(show(&self.load.builder()?.propose_topology_blocking(budget)?)?);
        }
        ensure!(self.prefill > 0 && self.decode > 0, "--prefill and --decode must be at least 1");
        if let Some(path) = self.emit_config.as_ref().filter(|path| path.exists()) {
            bail!("{} exists; choose another name, or delete it first", path.display());
        }
        let given = self.load.settings()?;
        let info = self.load.builder()?.inspect_blocking()?;
        let is_quantized =
            info.parameters.keys().any(|dtype| ["Q", "FP4", "NF4"].iter().any(|mark| dtype.contains(mark)));
        show("isq      threads    chunk  prefill/s  decode/s\n")?;

        let mut best = self.time(given.clone())?;
        if !["isq", "dtype", "topology"].iter().any(|option| given.has(option)) && !is_quantized {
            for (bits, gain) in [("8", MIN_GAIN), ("4", MIN_GAIN_FOR_FOUR_BITS)] {
                best = self.better(best, given.with("isq", bits), gain)?;
            }
        }
        let mut best = best.context("the model does not fit in memory; use a smaller one")?;
        let cores = SystemInfo::detect()?.threads;
        let logical = std::thread::available_parallelism()?.get();
        let mut counts = vec![cores / 2, cores * 3 / 4, logical];
        counts.dedup();
        for threads in
            counts.into_iter().filter(|&count| count > 0 && count != cores && !given.has("threads"))
        {
            let settings = best.settings.with("threads", threads);
            best = self.better(Some(best.clone()), settings, MIN_GAIN)?.unwrap_or(best);
        }
        for chunk in
            [72, 288].into_iter().filter(|&chunk| chunk <= self.prefill && !given.has("prefill_chunk"))
        {
            let settings = best.settings.with("prefill_chunk", chunk);
            best = self.better(Some(best.clone()), settings, MIN_GAIN)?.unwrap_or(best);
        }

        let config = to_config(best.settings)?;
        show(&format!("\nRecommended:\n\n{config}"))?;
        if let Some(path) = &self.emit_config {
            let written =
                std::fs::File::create_new(path).and_then(|mut file| file.write_all(config.as_bytes()));
            written.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// Times `settings`, and returns that trial if it is `gain` times as fast as the `best` so far.
    fn better(&self, best: Option<Trial>, settings: ModelSettings, gain: f64) -> Result<Option<Trial>> {
        let wins = |trial: &Trial| best.as_ref().is_none_or(|best| trial.time.mul_f64(gain) < best.time);
        Ok(self.time(settings)?.filter(wins).or(best))
    }

    /// `None` if the model does not fit in memory.
    fn time(&self, settings: ModelSettings) -> Result<Option<Trial>> {
        let shown = |option, absent: &str| match settings.options.get(option) {
            Some(Value::String(text)) => text.clone(),
            Some(number) => number.to_string(),
            None => absent.into(),
        };
        show(&format!(
            "{:<8} {:>7} {:>8} ",
            shown("isq", "none"),
            shown("threads", "default"),
            shown("prefill_chunk", "default")
        ))?;
        let model = match settings.for_timing().builder()?.build_blocking() {
            Err(Error::OutOfMemory(_)) => return Ok(show(" does not fit in memory\n").map(|()| None)?),
            model => model?,
        };
        let context = model.context_length();
        ensure!(
            self.prefill.saturating_add(self.decode) < context,
            "--prefill and --decode do not fit in the context of {context}"
        );
        warm_up(&model)?;
        let mut prefill = Duration::MAX;
        let mut decode = Duration::MAX;
        for _ in 0..RUNS {
            let usage = generate(&model, self.prefill, self.decode + 1, 1)?[0];
            prefill = prefill.min(usage.time_to_first_token);
            decode = decode.min(usage.decode_time);
        }
        let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64();
        show(&format!("{:>10.1} {:>9.1}\n", rate(self.prefill, prefill), rate(self.decode, decode)))?;
        Ok(Some(Trial { settings, time: prefill + decode }))
    }
}

/// The TOML of a config file with these settings. Local paths are made absolute, so that it works from anywhere.
fn to_config(mut settings: ModelSettings) -> Result<String> {
    make_absolute(&mut settings.model_id);
    if let Some(pairs) = settings.options.get("adapter") {
        let pairs: Vec<(String, Value)> = serde_json::from_value(pairs.clone())?;
        settings.options.set("adapter", Value::from_iter(pairs));
    }
    settings.options.visit_paths(|option, path| {
        // A file is named within its model.
        if option.name != "file" {
            make_absolute(path);
        }
    });
    let mut model = toml::Table::new();
    model.insert("model_id".into(), settings.model_id.clone().into());
    for (option, value) in settings.options.iter() {
        if let Some(key) = option.toml_key {
            model.insert(key.into(), toml::Value::try_from(value)?);
        }
    }
    let tables = toml::Table::from_iter([("model".to_owned(), model.into())]);
    Ok(format!("version = {VERSION}\n\n{tables}"))
}

fn make_absolute(name: &mut String) {
    if let Ok(path) = Path::new(name).canonicalize() {
        *name = path.display().to_string();
    }
}
