//! The flags for quantization and for adapters.

use hanzo_engine::ModelDType;

use crate::model_settings::{Isq, ModelSettings};

/// What the weights are made into.
#[derive(clap::Args)]
#[command(next_help_heading = "Weights")]
pub struct QuantizationArgs {
    /// Quantize: a mix for 2, 3, 4, 5, 6 or 8 bits, or one type such as Q4K or Q8_0
    #[arg(long)]
    isq: Option<Isq>,
    /// auto (as stored), bf16, f16, or f32, which also keeps the cache in f32 [default: auto]
    #[arg(long)]
    dtype: Option<ModelDType>,
    /// A TOML or YAML file that sets the quantization and the device of layers and matrices
    #[arg(long, value_name = "FILE")]
    topology: Option<String>,
    /// An importance matrix from llama.cpp, to guide quantization
    #[arg(long, value_name = "FILE")]
    imatrix: Option<String>,
    /// A text to measure importance on first, to guide quantization
    #[arg(long, value_name = "FILE")]
    calibration_file: Option<String>,
    /// Add a LoRA to the weights, so that it costs no time; may be repeated
    #[arg(long, value_name = "ADAPTER")]
    merge_lora: Vec<String>,
}

/// The adapters that are kept apart from the weights.
#[derive(clap::Args)]
#[command(next_help_heading = "Adapters")]
pub struct AdapterArgs {
    /// A LoRA for the requests that name no other: a PEFT folder, a GGUF file or a Hub id
    #[arg(long, value_name = "ADAPTER")]
    lora: Option<String>,
    /// A LoRA or a fine-tune, for a gate or for the requests that name it; may be repeated
    #[arg(long, value_name = "NAME=ADAPTER", value_parser = named)]
    adapter: Vec<(String, String)>,
    /// An X-LoRA that peft saved
    #[arg(long, value_name = "ADAPTER")]
    xlora: Option<String>,
    /// An AnyMoE gate from train-gate, which chooses among the named adapters
    #[arg(long, value_name = "FILE")]
    gate: Option<String>,
}

fn named(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(name, source)| (name.into(), source.into()))
        .ok_or_else(|| "it must be like sql=adapters/sql".into())
}

impl QuantizationArgs {
    pub fn apply(&self, settings: ModelSettings) -> ModelSettings {
        ModelSettings {
            isq: self.isq,
            dtype: self.dtype,
            topology: self.topology.clone(),
            imatrix: self.imatrix.clone(),
            calibration_file: self.calibration_file.clone(),
            merge_lora: self.merge_lora.clone(),
            ..settings
        }
    }
}

impl AdapterArgs {
    pub fn apply(&self, settings: ModelSettings) -> ModelSettings {
        ModelSettings {
            lora: self.lora.clone(),
            adapters: self.adapter.clone(),
            xlora: self.xlora.clone(),
            gate: self.gate.clone(),
            ..settings
        }
    }
}
