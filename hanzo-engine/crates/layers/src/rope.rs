//! Rotary position embeddings, and the scalings that stretch them over longer contexts.

use std::f32::consts::TAU;

use hanzo_engine_core::batch::Batch;
use hanzo_engine_core::{Error, Result};
use serde::Deserialize;

/// transformers' `rope_parameters`, or its older `rope_scaling`.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct RopeConfig {
    pub rope_theta: Option<f32>,
    pub partial_rotary_factor: Option<f64>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    factor: Option<f32>,
    pub original_max_position_embeddings: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    attention_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    truncate: Option<bool>,
    /// LongRoPE's divisors and amplitudes, for sequences within the original context and beyond it.
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
    short_mscale: Option<f32>,
    long_mscale: Option<f32>,
    /// A divisor for each frequency, which is how GGUF stores Llama 3's scaling.
    frequency_divisors: Option<Vec<f32>>,
    /// How many pairs turn with a token's time, with its row in an image, and with its column.
    mrope_section: Option<Vec<u16>>,
    mrope_interleaved: Option<bool>,
}

#[derive(Clone)]
pub struct Rope {
    /// Radians per position, for each pair of a head's elements.
    frequencies: Vec<f32>,
    /// For each pair, which of a token's time, row and column it turns with. Empty if there is only time.
    axes: Vec<usize>,
    amplitude: f32,
    /// The number of positions that the scaling reaches.
    pub context_length: usize,
    /// What YaRN multiplies the scores of latent attention by.
    pub score_scale: f32,
    /// The rope of sequences that have more than this many tokens.
    long: Option<(usize, Box<Self>)>,
}

impl RopeConfig {
    fn axes(&self, pairs: usize) -> Result<Vec<usize>> {
        let Some(sections) = &self.mrope_section else { return Ok(Vec::new()) };
        let sections: Vec<_> = sections.iter().take(3).map(|&len| usize::from(len)).collect();
        if sections.len() != 3 || sections.iter().sum::<usize>() != pairs {
            return Err(Error::InvalidModel(
                "its rope sections do not add up to half of its head size".into(),
            ));
        }
        Ok(match self.mrope_interleaved {
            Some(true) => {
                (0..pairs).map(|pair| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 }).collect()
            }
            _ => (0..3).flat_map(|axis| std::iter::repeat_n(axis, sections[axis])).collect(),
        })
    }
}

impl Rope {
    /// The arithmetic is f32 throughout, as in transformers: far positions magnify any difference.
    pub fn new(config: &RopeConfig, theta: f32, turned: usize, context_length: usize) -> Result<Self> {
        let mut rope = Self {
            frequencies: inverse_frequencies(theta, turned / 2),
            axes: config.axes(turned / 2)?,
            amplitude: 1.0,
            context_length,
            score_scale: 1.0,
            long: None,
        };
        let original = config.original_max_position_embeddings.unwrap_or(context_length as f32);
        match config.rope_type.as_deref().or(config.older_type.as_deref()).unwrap_or("default") {
            // Early Phi 3 configs have other names for it.
            name if name == "longrope" || config.long_factor.is_some() => {
                let factor = config.factor.unwrap_or(context_length as f32 / original).max(1.0);
                let amplitude = config.attention_factor.unwrap_or((1.0 + factor.ln() / original.ln()).sqrt());
                let mut long = Self { amplitude: config.long_mscale.unwrap_or(amplitude), ..rope.clone() };
                long.divide(required(config.long_factor.as_deref(), "long_factor")?)?;
                rope.divide(required(config.short_factor.as_deref(), "short_factor")?)?;
                (rope.amplitude, rope.long) = (
                    config.short_mscale.unwrap_or(amplitude),
                    Some((original as usize, Box::new(long.checked()?))),
                );
            }
            // Dynamic scaling starts only beyond the trained context, which is never passed.
            "default" | "none" | "mrope" | "dynamic" => {}
            "linear" => rope.slow_down(required(config.factor, "factor")?, |_, _| 1.0),
            "llama3" => {
                let (low, high) = (
                    required(config.low_freq_factor, "low_freq_factor")?,
                    required(config.high_freq_factor, "high_freq_factor")?,
                );
                rope.slow_down(required(config.factor, "factor")?, |_, frequency| {
                    match original * frequency / TAU {
                        turns if turns <= low => 1.0,
                        turns => (high - turns) / (high - low),
                    }
                });
            }
            "yarn" => rope.yarn(config, theta, original),
            other => {
                return Err(Error::Unsupported(format!(
                    "the rope scaling `{other}` is not supported; use a model with linear, dynamic, yarn, longrope or llama3"
                )));
            }
        }
        config.frequency_divisors.iter().try_for_each(|divisors| rope.divide(divisors))?;
        rope.checked()
    }

    fn divide(&mut self, divisors: &[f32]) -> Result<()> {
        if divisors.len() != self.frequencies.len() {
            return Err(Error::InvalidModel("its rope frequencies do not match its head size".into()));
        }
        self.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        Ok(())
    }

    fn checked(self) -> Result<Self> {
        if !self.frequencies.iter().chain([&self.amplitude]).all(|value| value.is_finite() && *value > 0.0) {
            return Err(Error::InvalidModel(
                "its rope settings give frequencies that are not positive numbers".into(),
            ));
        }
        Ok(self)
    }

    /// Blends each frequency with itself over `factor`. `share` is the slower one's part, clamped to 0..=1.
    fn slow_down(&mut self, factor: f32, share: impl Fn(f32, f32) -> f32) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair as f32, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency / factor * share + *frequency * (1.0 - share);
        }
    }

    fn yarn(&mut self, config: &RopeConfig, theta: f32, original: f32) {
        let factor = config.factor.unwrap_or(self.context_length as f32 / original);
        let dim = self.rotary_dim() as f32;
        let pair_that_turns = |turns: f32| dim * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (mut low, mut high) = (
            pair_that_turns(config.beta_fast.unwrap_or(32.0)),
            pair_that_turns(config.beta_slow.unwrap_or(1.0)),
        );
        if config.truncate.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim - 1.0));
        self.slow_down(factor, |pair, _| (pair - low) / (high - low).max(0.001));

        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        self.amplitude = config.attention_factor.unwrap_or(match (config.mscale, config.mscale_all_dim) {
            (Some(rotary), Some(all)) if rotary != 0.0 && all != 0.0 => gain(rotary) / gain(all),
            _ => gain(1.0),
        });
        self.score_scale = gain(config.mscale_all_dim.unwrap_or(0.0)).powi(2);
        self.context_length = self.context_length.max((original * factor) as usize);
    }

    /// How many values of each head it rotates.
    pub fn rotary_dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub fn long_rope_threshold(&self) -> usize {
        self.long.as_ref().map_or(usize::MAX, |(tokens, _)| *tokens)
    }

    /// For each token, the cosine of each pair's angle and then the sine of each.
    pub fn table(&self, step: &Batch) -> Vec<f32> {
        let mut table = Vec::with_capacity(step.tokens.len() * self.rotary_dim());
        for span in &step.sequences {
            let rope = self.long.as_ref().filter(|_| span.uses_long_rope).map_or(self, |(_, long)| long);
            for position in span.positions() {
                let place =
                    if self.axes.is_empty() { [position; 3] } else { span.metadata.mrope_position(position) };
                for function in [f32::cos, f32::sin] {
                    table.extend(rope.frequencies.iter().enumerate().map(|(pair, frequency)| {
                        let position = place[self.axes.get(pair).copied().unwrap_or(0)];
                        function(position as f32 * frequency) * rope.amplitude
                    }));
                }
            }
        }
        table
    }
}

fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| Error::InvalidModel(format!("its rope scaling has no `{name}`")))
}

/// Radians per position, for each of so many pairs.
pub fn inverse_frequencies(theta: f32, pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| 1.0 / theta.powf(pair as f32 / pairs as f32)).collect()
}
