//! `tune`: times a model under several settings, one setting at a time.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hanzo_engine::{Error, SystemInfo};

use super::bench::generate;
use super::show;
use crate::cli::args::LoadArgs;
use crate::cli::config::VERSION;
use crate::model_settings::{Bytes, Isq, ModelSettings};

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
        if given.isq.is_none() && given.dtype.is_none() && given.topology.is_none() && !is_quantized {
            for (bits, gain) in [("8", MIN_GAIN), ("4", MIN_GAIN_FOR_FOUR_BITS)] {
                best = self.better(
                    best,
                    ModelSettings { isq: Some(bits.parse::<Isq>()?), ..given.clone() },
                    gain,
                )?;
            }
        }
        let mut best = best.context("the model does not fit in memory; use a smaller one")?;
        let (cores, logical) = (SystemInfo::detect()?.threads, std::thread::available_parallelism()?.get());
        let mut counts = vec![cores / 2, cores * 3 / 4, logical];
        counts.dedup();
        for threads in
            counts.into_iter().filter(|&count| count > 0 && count != cores && given.threads.is_none())
        {
            let settings = ModelSettings { threads: Some(threads), ..best.settings.clone() };
            best = self.better(Some(best.clone()), settings, MIN_GAIN)?.unwrap_or(best);
        }
        for chunk in
            [72, 288].into_iter().filter(|&chunk| chunk <= self.prefill && given.prefill_chunk.is_none())
        {
            let settings = ModelSettings { prefill_chunk: Some(chunk), ..best.settings.clone() };
            best = self.better(Some(best.clone()), settings, MIN_GAIN)?.unwrap_or(best);
        }

        let config = to_config(&best.settings);
        show(&format!("\nRecommended:\n\n{config}"))?;
        if let Some(path) = &self.emit_config {
            let written =
                std::fs::File::create_new(path).and_then(|mut file| file.write_all(config.as_bytes()));
            written.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    fn better(&self, best: Option<Trial>, settings: ModelSettings, gain: f64) -> Result<Option<Trial>> {
        let wins = |trial: &Trial| best.as_ref().is_none_or(|best| trial.time.mul_f64(gain) < best.time);
        Ok(self.time(settings)?.filter(wins).or(best))
    }

    /// `None` if the model does not fit in memory.
    fn time(&self, settings: ModelSettings) -> Result<Option<Trial>> {
        let or_default = |value: Option<String>| value.unwrap_or_else(|| "default".into());
        let (isq, chunk) =
            (settings.isq.map_or("none".into(), |isq| isq.to_string()), settings.prefill_chunk);
        let threads = or_default(settings.threads.map(|count| count.to_string()));
        show(&format!("{isq:<8} {threads:>7} {:>8} ", or_default(chunk.map(|tokens| tokens.to_string()))))?;
        let model = match settings.clone().for_timing().builder()?.build_blocking() {
            Err(Error::OutOfMemory(_)) => return Ok(show(" does not fit in memory\n").map(|()| None)?),
            model => model?,
        };
        let context = model.context_length();
        ensure!(
            self.prefill.saturating_add(self.decode) < context,
            "--prefill and --decode do not fit in the context of {context}"
        );
        let (mut prefill, mut decode) = (Duration::MAX, Duration::MAX);
        for _ in 0..RUNS {
            let usage = generate(&model, self.prefill, self.decode + 1, 1)?[0];
            (prefill, decode) = (prefill.min(usage.time_to_first_token), decode.min(usage.decode_time));
        }
        let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64();
        show(&format!("{:>10.1} {:>9.1}\n", rate(self.prefill, prefill), rate(self.decode, decode)))?;
        Ok(Some(Trial { settings, time: prefill + decode }))
    }
}

/// Local paths are made absolute, so that the file works from anywhere.
fn to_config(settings: &ModelSettings) -> String {
    let located = |name: &String| {
        Path::new(name).canonicalize().map_or(name.clone(), |path| path.display().to_string())
    };
    let texts = [
        ("model_id", Some(located(&settings.model_id))),
        ("file", settings.file.clone()),
        ("revision", settings.revision.clone()),
        ("tokenizer_json", settings.tokenizer_json.as_ref().map(located)),
        ("draft_model", settings.draft_model.as_ref().map(located)),
        ("topology", settings.topology.as_ref().map(located)),
        ("imatrix", settings.imatrix.as_ref().map(located)),
        ("calibration_file", settings.calibration_file.as_ref().map(located)),
        ("lora", settings.lora.as_ref().map(located)),
        ("xlora", settings.xlora.as_ref().map(located)),
        ("gate", settings.gate.as_ref().map(located)),
        ("speculative", settings.speculative.map(|mode| format!("{mode:?}").to_lowercase())),
        ("isq", settings.isq.map(|isq| isq.to_string())),
        ("dtype", settings.dtype.map(|dtype| format!("{dtype:?}").to_lowercase())),
    ];
    let numbers = [
        ("gamma", settings.gamma),
        ("threads", settings.threads),
        ("context_length", settings.context_length),
        ("prefill_chunk", settings.prefill_chunk),
    ];
    let mut table = toml::Table::new();
    table.extend(texts.into_iter().filter_map(|(key, text)| Some((key.into(), text?.into()))));
    table.extend(numbers.into_iter().filter_map(|(key, number)| Some((key.into(), (number? as i64).into()))));
    let merged = Vec::from_iter(settings.merge_lora.iter().map(located));
    table.extend((!merged.is_empty()).then(|| ("merge_lora".into(), merged.into())));
    let adapters = toml::Table::from_iter(
        settings.adapters.iter().map(|(name, source)| (name.clone(), located(source).into())),
    );
    let adapters =
        if adapters.is_empty() { String::new() } else { format!("\n[model.adapters]\n{adapters}") };
    format!("version = {VERSION}\n\n[model]\n{table}{adapters}")
}
