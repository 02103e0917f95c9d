//! Measures which weights matter most, by running the model on a text before it is quantized.

use hanzo_engine_agent::Toolbox;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use hanzo_engine_layers::weights::{Calibration, IsqType, Topology};

use super::load_and_start;
use crate::CompletionRequest;
use crate::config::{EngineConfig, SpeculationConfig};

const CHUNK_TOKENS: usize = 512;
const MAX_TOKENS: usize = 128 * CHUNK_TOKENS;
/// More text than this is not even tokenized.
const MAX_BYTES: usize = 16 * MAX_TOKENS;

/// The same config, with the importance matrix that its calibration file gives, if it names one.
pub(crate) fn calibrate(config: &EngineConfig) -> Result<EngineConfig> {
    config.validate()?;
    let Some(path) = &config.quantization.calibration_file else { return Ok(config.clone()) };
    let text = read_text(path)?;
    if text.trim().is_empty() {
        return Err(Error::file(path, "it has no text to calibrate on"));
    }
    let calibration = Calibration::default();
    let model = load_and_start(&measuring_config(config, &calibration), Toolbox::new())?;
    if !model.kind().generates() {
        return Err(Error::argument(
            "calibration_file",
            format!("{} models cannot be calibrated; use `imatrix`", model.kind()),
        ));
    }

    let mut tokens = model.tokenizer().encode_plain(&text[..text.floor_char_boundary(MAX_BYTES)])?;
    tokens.truncate(MAX_TOKENS);
    config.reporter.info(format_args!("calibrating on {} tokens", tokens.len()));
    // The context must also hold a start token, and a place for an answer.
    let chunk_tokens = model.context_length().saturating_sub(2).clamp(1, CHUNK_TOKENS);
    for chunk in tokens.chunks(chunk_tokens) {
        config.reporter.check_cancelled()?;
        let mut prompt = chunk.to_vec();
        model.tokenizer().ensure_bos(&mut prompt);
        // Prompt logprobs make the head run on every token, so that it is measured too.
        let request =
            CompletionRequest::from_tokens(prompt).return_prompt_logprobs(true).set_sampler_max_len(0);
        pollster::block_on(model.send_completion_request(request))?;
    }
    let mut calibrated = config.clone();
    calibrated.quantization.importance = calibration.importance();
    Ok(calibrated)
}

/// Loads the model at eight bits with nothing that could skip or add work, and has it report to `calibration`.
fn measuring_config(config: &EngineConfig, calibration: &Calibration) -> EngineConfig {
    let mut measuring = config.clone();
    measuring.quantization.isq = Some(IsqType::Q8_0.into());
    measuring.quantization.topology = Topology::default();
    measuring.quantization.calibration = Some(calibration.clone());
    measuring.adapters = config.adapters.merged_only();
    measuring.speculation = SpeculationConfig::OFF;
    measuring.cache.disk_folder = None;
    measuring.cache.max_disk_bytes = None;
    measuring
}
