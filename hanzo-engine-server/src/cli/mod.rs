//! The `hanzo-engine` command: a thin layer over the library.

mod args;
mod attachment;
mod cluster;
mod commands;
mod config;
mod option_flags;
mod signals;
mod tools;
mod values;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::thread;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{
    bench, cache, complete, doctor, draw, info, login, perplexity, pooling, pull, quantize, run, serve,
    speech, tokenize, train_gate, tune,
};

const UNIX_MAIN_STACK_BYTES: usize = 8 << 20;

/// Runs open language models on this machine.
#[derive(Parser)]
#[command(name = "hanzo-engine", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Chat with a model
    #[command(visible_alias = "chat")]
    Run(run::Args),
    /// Serve a model over HTTP, or with none named, any that has been downloaded
    Serve(serve::Args),
    /// Serve the models of a TOML file
    FromConfig(serve::FromConfig),
    /// Continue a text, and print only what the model adds
    #[command(visible_alias = "infer")]
    Complete(complete::Args),
    /// Print a vector for each text
    Embed(pooling::Embed),
    /// Put texts in order of how well they answer a query
    Rerank(pooling::Rerank),
    /// Print the scores of a classifier's labels, or of your own, for each text
    Classify(pooling::Classify),
    /// Write down a recording
    Transcribe(speech::Transcribe),
    /// Speak a text into a WAV file
    Speak(speech::Speak),
    /// Make images as PNG files
    Draw(draw::Args),
    /// Download a model, so that it later runs with no network
    Pull(pull::Args),
    /// Write a model, quantized, as one UQFF or GGUF file
    #[command(visible_alias = "convert")]
    Quantize(quantize::Args),
    /// Measure how well a model predicts a text, and how far it is from a base model
    Perplexity(perplexity::Args),
    /// Train an AnyMoE gate to choose among a model's adapters
    TrainGate(train_gate::Args),
    /// Describe a model without loading it
    Info(info::Args),
    /// Print a text's token ids as a JSON array, with no special tokens added
    Tokenize(tokenize::Args),
    /// Measure speed and memory
    Bench(bench::Args),
    /// Time a model under several settings, and recommend the best for this machine
    Tune(tune::Args),
    /// Check the processor, the GPUs, the memory, the model cache and the Hub
    Doctor(doctor::Args),
    /// Save a Hugging Face token, for gated and private models
    Login(login::Args),
    /// List or delete downloaded models
    #[command(subcommand)]
    Cache(cache::Action),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Runs the `hanzo-engine` command on these arguments, the first of which is its name. Returns the exit status.
pub fn run_command(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
    // macOS starts a process with a limit of 256 open files, and each shard of a model and each connection takes one.
    #[cfg(target_os = "macos")]
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    if !cfg!(windows) {
        return parse_and_run(&arguments);
    }
    // The main thread has a stack of only 1 MiB on Windows.
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("command".into()).stack_size(UNIX_MAIN_STACK_BYTES);
        match builder.spawn_scoped(scope, || parse_and_run(&arguments)) {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(_) => parse_and_run(&arguments),
        }
    })
}

fn parse_and_run(arguments: &[OsString]) -> u8 {
    let command = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli.command,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    let Err(error) = command.run() else { return 0 };
    // The reader has all it wants, as with `| head`.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return 0;
    }
    let _ = writeln!(std::io::stderr(), "error: {}", format!("{error:#}").trim_end());
    1
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Run(args) => args.run(),
            Self::Serve(args) => args.run(),
            Self::FromConfig(args) => args.run(),
            Self::Complete(args) => args.run(),
            Self::Embed(args) => args.run(),
            Self::Rerank(args) => args.run(),
            Self::Classify(args) => args.run(),
            Self::Transcribe(args) => args.run(),
            Self::Speak(args) => args.run(),
            Self::Draw(args) => args.run(),
            Self::Pull(args) => args.run(),
            Self::Quantize(args) => args.run(),
            Self::Perplexity(args) => args.run(),
            Self::TrainGate(args) => args.run(),
            Self::Info(args) => args.run(),
            Self::Tokenize(args) => args.run(),
            Self::Bench(args) => args.run(),
            Self::Tune(args) => args.run(),
            Self::Doctor(args) => args.run(),
            Self::Login(args) => args.run(),
            Self::Cache(action) => action.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "hanzo-engine", &mut script);
                Ok(std::io::stdout().write_all(&script)?)
            }
        }
    }
}
