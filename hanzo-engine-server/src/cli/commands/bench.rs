//! `bench`: times the model through the public API, with the prefix cache off, and speculation too unless asked for.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use hanzo_engine::{BlockingModel, CompletionRequest, Usage};
use serde::Serialize;

use super::show;
use crate::cli::args::LoadArgs;
use crate::cli::cluster::lead_or_follow;

#[derive(clap::Args)]
pub struct Args {
    /// Prompt lengths to time, separated by commas; 0 for none
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', default_value = "512")]
    prefill: Vec<usize>,
    /// Tokens to decode in each stream; 0 for none
    #[arg(long, value_name = "TOKENS", default_value_t = 128)]
    decode: usize,
    /// Tokens already in the context when decoding starts, separated by commas
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Numbers of streams that decode at once, separated by commas
    #[arg(long, value_name = "STREAMS", value_delimiter = ',', default_value = "1", value_parser = count())]
    concurrency: Vec<usize>,
    /// Runs of each test; the median is reported
    #[arg(long, default_value_t = 3, value_parser = count())]
    repetitions: usize,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=4096)
}

#[derive(Serialize)]
struct Report {
    threads: usize,
    load_seconds: f64,
    /// Known only on Linux.
    peak_memory_bytes: Option<u64>,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    test: &'static str,
    tokens: usize,
    depth: usize,
    concurrency: usize,
    /// Over all the streams.
    tokens_per_second: f64,
    time_to_first_token_ms: f64,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let most_streams = self.concurrency.iter().copied().max().unwrap_or(1);
        let started = Instant::now();
        let builder = self.load.source.model.builder_of(&self.load.settings()?.for_timing())?;
        let Some(builder) = lead_or_follow(builder.with_max_num_seqs(most_streams))? else { return Ok(()) };
        let model = builder.build_blocking()?;
        let load_seconds = started.elapsed().as_secs_f64();
        let depths = self.depth.iter().filter(|_| self.decode > 0);
        let needs = self
            .prefill
            .iter()
            .copied()
            .chain(depths.clone().map(|&depth| depth.max(1).saturating_add(self.decode)));
        let longest = needs.max().unwrap_or(0);
        let context = model.context_length();
        ensure!(
            longest < context,
            "a test of {longest} tokens does not fit in the context of {context}; shorten it"
        );
        warm_up(&model)?;

        let mut results = Vec::new();
        for &tokens in self.prefill.iter().filter(|&&tokens| tokens > 0) {
            let (tokens_per_second, time_to_first_token_ms) = self.median(|| {
                let wait = generate(&model, tokens, 1, 1)?[0].time_to_first_token;
                Ok((tokens as f64 / wait.as_secs_f64(), wait))
            })?;
            results.push(Row {
                test: "prefill",
                tokens,
                depth: 0,
                concurrency: 1,
                tokens_per_second,
                time_to_first_token_ms,
            });
        }
        for &depth in depths {
            for &concurrency in &self.concurrency {
                let (tokens_per_second, time_to_first_token_ms) =
                    self.median(|| decode(&model, depth, self.decode, concurrency))?;
                results.push(Row {
                    test: "decode",
                    tokens: self.decode,
                    depth,
                    concurrency,
                    tokens_per_second,
                    time_to_first_token_ms,
                });
            }
        }
        let report =
            Report { threads: model.threads(), load_seconds, peak_memory_bytes: peak_memory(), results };
        Ok(show(&if self.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.table() })?)
    }

    /// The rate, and the milliseconds to the first token, of the run whose rate is the median.
    fn median(&self, run: impl Fn() -> Result<(f64, Duration)>) -> Result<(f64, f64)> {
        let mut runs = (0..self.repetitions).map(|_| run()).collect::<Result<Vec<_>>>()?;
        runs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (rate, wait) = runs[(runs.len() - 1) / 2];
        Ok((rate, wait.as_secs_f64() * 1e3))
    }
}

/// Runs a short request, and waits until the weights have been repacked.
pub(super) fn warm_up(model: &BlockingModel) -> Result<()> {
    generate(model, 8.min(model.context_length() - 1), 2, 1)?;
    while model.stats().bytes_to_repack > 0 {
        model.check_health()?;
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// The clock runs from the earliest first token to the latest last one. With several deep streams, that
/// includes the later streams' prompts.
fn decode(model: &BlockingModel, depth: usize, tokens: usize, streams: usize) -> Result<(f64, Duration)> {
    let usages = generate(model, depth.max(1), tokens + 1, streams)?;
    let first = usages.iter().map(|usage| usage.time_to_first_token).min().unwrap_or_default();
    let last =
        usages.iter().map(|usage| usage.time_to_first_token + usage.decode_time).max().unwrap_or_default();
    Ok(((tokens * streams) as f64 / (last - first).as_secs_f64(), first))
}

/// Runs `streams` requests at once, each with a made-up prompt of `prompt` tokens and an answer of `tokens`.
pub(super) fn generate(
    model: &BlockingModel,
    prompt: usize,
    tokens: usize,
    streams: usize,
) -> Result<Vec<Usage>> {
    let vocab_size = model.info().vocab_size.unwrap_or(1);
    let requests = (0..streams).map(|stream| {
        let prompt: Vec<u32> = (0..prompt)
            .map(|at| ((at + 1) * 7919 + stream * 104_729) % vocab_size)
            .map(|id| id as u32)
            .collect();
        CompletionRequest::from_tokens(prompt)
            .set_sampler_max_len(tokens)
            .set_sampler_ignore_eos(true)
            .set_sampler_seed(0)
    });
    model.send_completion_batch(requests).into_iter().map(|response| Ok(response?.usage)).collect()
}

fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

impl Report {
    fn table(&self) -> String {
        let mut text = String::from("test     tokens  depth  streams  tokens/s  first token\n");
        for Row { test, tokens, depth, concurrency, tokens_per_second: rate, time_to_first_token_ms: wait } in
            &self.results
        {
            text +=
                &format!("{test:<8} {tokens:>6} {depth:>6} {concurrency:>8} {rate:>9.1} {wait:>9.0} ms\n");
        }
        text += &format!("{} threads, loaded in {:.2} s", self.threads, self.load_seconds);
        text.extend(self.peak_memory_bytes.map(|bytes| format!(", peak memory {} MB", bytes / 1_000_000)));
        text + "\n"
    }
}
