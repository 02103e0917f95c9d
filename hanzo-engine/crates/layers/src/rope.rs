//! Rotary position embeddings (RoPE), and the scalings that stretch them over longer contexts.
//!
//! A [`Rope`] holds a frequency for each pair of a head's elements. The kernels always pair element `i` with element
//! `i + rotary_dim / 2`. A checkpoint that pairs neighbours has its query and key rows reordered as it loads.
//!
//! The arithmetic is f32 throughout, as in transformers, because far positions magnify any difference.

use std::f32::consts::TAU;

use hanzo_engine_core::batch::{Batch, ScheduledSequence};
use hanzo_engine_core::{Error, Result};
use serde::Deserialize;

/// transformers' `rope_parameters`, or its older `rope_scaling`.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct RopeConfig {
    pub rope_theta: Option<f32>,
    pub partial_rotary_factor: Option<f64>,
    rope_type: Option<String>,
    /// The older name of `rope_type`. A config may have both.
    #[serde(rename = "type")]
    older_type: Option<String>,
    factor: Option<f32>,
    pub original_max_position_embeddings: Option<f32>,
    attention_factor: Option<f32>,

    // The `llama3` scaling.
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    /// A divisor for each frequency, which is how GGUF stores that scaling.
    frequency_divisors: Option<Vec<f32>>,

    // YaRN.
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    truncate: Option<bool>,

    // LongRoPE's divisors and amplitudes, for sequences within the original context and beyond it.
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
    short_mscale: Option<f32>,
    long_mscale: Option<f32>,

    /// In M-RoPE, how many pairs rotate with a token's time, with its row in an image, and with its column.
    mrope_section: Option<Vec<u16>>,
    mrope_interleaved: Option<bool>,
}

impl RopeConfig {
    fn scaling_type(&self) -> &str {
        // Early configs with LongRoPE's factors give it other names.
        if self.long_factor.is_some() {
            return "longrope";
        }
        self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default")
    }

    /// Whether the rope spans whole heads, and `partial_rotary_factor` says how many of its pairs turn.
    pub fn is_proportional(&self) -> bool {
        self.scaling_type() == "proportional"
    }

    /// See [`Rope::mrope_axes`].
    fn mrope_axes(&self, pairs: usize) -> Result<Vec<usize>> {
        let Some(sections) = &self.mrope_section else { return Ok(Vec::new()) };
        let sections: Vec<_> = sections.iter().take(3).map(|&len| usize::from(len)).collect();
        if sections.len() != 3 || sections.iter().sum::<usize>() != pairs {
            return Err(Error::InvalidModel(
                "its rope sections do not add up to half of its head size".into(),
            ));
        }
        if self.mrope_interleaved == Some(true) {
            // The axes take turns. Once an axis has had its share, time takes its turns.
            let axis_of = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
            Ok((0..pairs).map(axis_of).collect())
        } else {
            Ok((0..3).flat_map(|axis| std::iter::repeat_n(axis, sections[axis])).collect())
        }
    }
}

#[derive(Clone)]
pub struct Rope {
    /// Radians per position, for each pair of a head's elements.
    frequencies: Vec<f32>,
    /// For each pair, which of a token's time (0), row (1) and column (2) it rotates with. Empty without M-RoPE.
    mrope_axes: Vec<usize>,
    /// Multiplies the cosines and sines. It is transformers' `attention_factor`.
    amplitude: f32,
    /// The number of positions that the scaling reaches.
    pub context_length: usize,
    /// What YaRN multiplies the scores of latent attention by.
    pub(crate) score_scale: f32,
    long: Option<Box<LongRope>>,
}

/// The rope that LongRoPE uses for all the positions of a sequence, once that has more than `threshold` tokens.
#[derive(Clone)]
struct LongRope {
    threshold: usize,
    rope: Rope,
}

impl Rope {
    pub fn new(config: &RopeConfig, theta: f32, rotary_dim: usize, context_length: usize) -> Result<Self> {
        let mut rope = Self {
            frequencies: inverse_frequencies(theta, rotary_dim / 2),
            mrope_axes: config.mrope_axes(rotary_dim / 2)?,
            amplitude: 1.0,
            context_length,
            score_scale: 1.0,
            long: None,
        };
        let original_length = config.original_max_position_embeddings.unwrap_or(context_length as f32);
        match config.scaling_type() {
            // Dynamic scaling starts only beyond the trained context, which is never passed.
            "default" | "none" | "mrope" | "dynamic" => {}
            "linear" => rope.interpolate(required(config.factor, "factor")?, |_, _| 1.0),
            "proportional" => rope.interpolate(config.factor.unwrap_or(1.0), |_, _| 1.0),
            "llama3" => rope.apply_llama3(config, original_length)?,
            "yarn" => rope.apply_yarn(config, theta, original_length),
            "longrope" => rope.apply_longrope(config, original_length)?,
            other => {
                return Err(Error::Unsupported(format!(
                    "the rope scaling `{other}` is not supported; use a model with linear, dynamic, yarn, longrope or llama3"
                )));
            }
        }
        if let Some(divisors) = &config.frequency_divisors {
            rope.divide_frequencies(divisors)?;
        }
        rope.validate()?;
        rope.stop_unrotated_pairs(config);
        Ok(rope)
    }

    /// A proportional rope turns only its fastest pairs. GGUF says so by giving each of the others a huge divisor.
    fn stop_unrotated_pairs(&mut self, config: &RopeConfig) {
        const STOPPING_DIVISOR: f32 = 1e20;
        if config.is_proportional() {
            let turning = config.partial_rotary_factor.unwrap_or(1.0) * self.frequencies.len() as f64;
            for frequency in self.frequencies.iter_mut().skip(turning as usize) {
                *frequency = 0.0;
            }
        }
        for (frequency, &divisor) in
            self.frequencies.iter_mut().zip(config.frequency_divisors.iter().flatten())
        {
            if divisor >= STOPPING_DIVISOR {
                *frequency = 0.0;
            }
        }
    }

    /// How many elements of each head are rotated.
    pub fn rotary_dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// A sequence of more tokens than this uses LongRoPE's long factors.
    pub fn long_rope_threshold(&self) -> usize {
        self.long.as_ref().map_or(usize::MAX, |long| long.threshold)
    }

    /// A row for each token of the batch: the cosine of each pair's angle, and then the sine of each.
    pub fn table(&self, batch: &Batch) -> Vec<f32> {
        let sequences = batch.sequences.iter();
        self.table_at(
            sequences.flat_map(|sequence| sequence.positions().map(move |position| (sequence, position))),
        )
    }

    /// Such a row for each of these positions, which need not be in the batch.
    pub fn table_at<'a>(
        &self,
        positions: impl IntoIterator<Item = (&'a ScheduledSequence, usize)>,
    ) -> Vec<f32> {
        let mut table = Vec::new();
        for (sequence, position) in positions {
            let rope = match &self.long {
                Some(long) if sequence.uses_long_rope => &long.rope,
                _ => self,
            };
            let position_by_axis = if self.mrope_axes.is_empty() {
                [position; 3]
            } else {
                sequence.metadata.mrope_position(position)
            };
            rope.push_row(position_by_axis, &mut table);
        }
        table
    }

    fn push_row(&self, position_by_axis: [usize; 3], table: &mut Vec<f32>) {
        for cos_or_sin in [f32::cos, f32::sin] {
            table.extend(self.frequencies.iter().enumerate().map(|(pair, frequency)| {
                let axis = self.mrope_axes.get(pair).copied().unwrap_or(0);
                cos_or_sin(position_by_axis[axis] as f32 * frequency) * self.amplitude
            }));
        }
    }

    /// Interpolates the pairs that rotate few times within the original context, keeps those that rotate often, and
    /// blends those between.
    fn apply_llama3(&mut self, config: &RopeConfig, original_length: f32) -> Result<()> {
        let low = required(config.low_freq_factor, "low_freq_factor")?;
        let high = required(config.high_freq_factor, "high_freq_factor")?;
        self.interpolate(required(config.factor, "factor")?, |_, frequency| {
            let rotations = original_length * frequency / TAU;
            if rotations <= low { 1.0 } else { (high - rotations) / (high - low) }
        });
        Ok(())
    }

    fn apply_yarn(&mut self, config: &RopeConfig, theta: f32, original_length: f32) {
        let factor = config.factor.unwrap_or(self.context_length as f32 / original_length);
        let dim = self.rotary_dim() as f32;
        // The index of the pair that makes so many rotations within the original context.
        let pair_with =
            |rotations: f32| dim * (original_length / (rotations * TAU)).ln() / (2.0 * theta.ln());
        let mut ramp_start = pair_with(config.beta_fast.unwrap_or(32.0));
        let mut ramp_end = pair_with(config.beta_slow.unwrap_or(1.0));
        if config.truncate.unwrap_or(true) {
            ramp_start = ramp_start.floor();
            ramp_end = ramp_end.ceil();
        }
        let ramp_start = ramp_start.max(0.0);
        let ramp_end = ramp_end.min(dim - 1.0);
        self.interpolate(factor, |pair, _| (pair - ramp_start) / (ramp_end - ramp_start).max(0.001));

        let mscale = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let default_amplitude = match (config.mscale, config.mscale_all_dim) {
            (Some(rotary), Some(all)) if rotary != 0.0 && all != 0.0 => mscale(rotary) / mscale(all),
            _ => mscale(1.0),
        };
        self.amplitude = config.attention_factor.unwrap_or(default_amplitude);
        self.score_scale = mscale(config.mscale_all_dim.unwrap_or(0.0)).powi(2);
        self.context_length = self.context_length.max((original_length * factor) as usize);
    }

    fn apply_longrope(&mut self, config: &RopeConfig, original_length: f32) -> Result<()> {
        let factor = config.factor.unwrap_or(self.context_length as f32 / original_length).max(1.0);
        let amplitude = config.attention_factor.unwrap_or((1.0 + factor.ln() / original_length.ln()).sqrt());

        let mut long = self.clone();
        long.amplitude = config.long_mscale.unwrap_or(amplitude);
        long.divide_frequencies(required(config.long_factor.as_deref(), "long_factor")?)?;

        self.amplitude = config.short_mscale.unwrap_or(amplitude);
        self.divide_frequencies(required(config.short_factor.as_deref(), "short_factor")?)?;

        long.validate()?;
        self.long = Some(Box::new(LongRope { threshold: original_length as usize, rope: long }));
        Ok(())
    }

    /// Blends each frequency with itself divided by `factor`. `ramp` is given the pair's index and frequency, and
    /// returns the weight of the divided one, which is clamped to `0..=1`.
    fn interpolate(&mut self, factor: f32, ramp: impl Fn(f32, f32) -> f32) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let weight = ramp(pair as f32, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency / factor * weight + *frequency * (1.0 - weight);
        }
    }

    fn divide_frequencies(&mut self, divisors: &[f32]) -> Result<()> {
        if divisors.len() != self.frequencies.len() {
            return Err(Error::InvalidModel("its rope frequencies do not match its head size".into()));
        }
        for (frequency, divisor) in self.frequencies.iter_mut().zip(divisors) {
            *frequency /= divisor;
        }
        Ok(())
    }

    fn validate(&self) -> Result<()> {
        let is_positive = |value: &f32| value.is_finite() && *value > 0.0;
        if !self.frequencies.iter().all(is_positive) || !is_positive(&self.amplitude) {
            return Err(Error::InvalidModel(
                "its rope settings give frequencies that are not positive numbers".into(),
            ));
        }
        Ok(())
    }
}

fn required<T>(value: Option<T>, key: &str) -> Result<T> {
    value.ok_or_else(|| Error::InvalidModel(format!("its rope scaling has no `{key}`")))
}

/// transformers' `inv_freq`: the unscaled radians per position of each pair.
pub fn inverse_frequencies(theta: f32, pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| 1.0 / theta.powf(pair as f32 / pairs as f32)).collect()
}
