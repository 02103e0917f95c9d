//! The noise that an image starts from, and how much of it is left at each step.

use std::f64::consts::TAU;

use hanzo_engine_core::random::splitmix64;
use hanzo_engine_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{parse, with_defaults};

#[derive(Deserialize)]
pub(super) struct Schedule {
    shift: f64,
    /// Whether the shift depends on the image's size, as the rest says.
    use_dynamic_shifting: bool,
    base_shift: f64,
    max_shift: f64,
    base_image_seq_len: f64,
    max_image_seq_len: f64,
}

impl Schedule {
    pub fn new(config: &Value) -> Result<Self> {
        let variants = [
            "use_karras_sigmas",
            "use_exponential_sigmas",
            "use_beta_sigmas",
            "invert_sigmas",
            "stochastic_sampling",
        ];
        let is_varied =
            variants.iter().any(|key| config[key] == true) || config["shift_terminal"].is_number();
        if config["_class_name"] != "FlowMatchEulerDiscreteScheduler" || is_varied {
            return Err(Error::Unsupported(
                "its scheduler must be plain flow matching with Euler's steps".into(),
            ));
        }
        let defaults = json!({
            "shift": 1, "use_dynamic_shifting": false, "base_shift": 0.5, "max_shift": 1.15, "base_image_seq_len": 256,
            "max_image_seq_len": 4096,
        });
        parse(&with_defaults(config, defaults))
    }

    /// The share of noise before each step, and after the last.
    pub fn levels(&self, steps: usize, tokens: usize) -> Vec<f32> {
        let along =
            (tokens as f64 - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len);
        let shift = if self.use_dynamic_shifting {
            (self.base_shift + along * (self.max_shift - self.base_shift)).exp()
        } else {
            self.shift
        };
        let even = (0..=steps).map(|step| 1.0 - step as f64 / steps as f64);
        even.map(|level| (shift * level / (1.0 + (shift - 1.0) * level)) as f32).collect()
    }
}

/// Standard normal values, each of which depends only on the seed and its place.
pub(super) fn noise(seed: u64, len: usize) -> Vec<f32> {
    let uniform =
        |at: u64| ((splitmix64(splitmix64(seed).wrapping_add(at)) >> 11) + 1) as f64 / (1_u64 << 53) as f64;
    (0..len as u64)
        .map(|at| ((-2.0 * uniform(2 * at).ln()).sqrt() * (TAU * uniform(2 * at + 1)).cos()) as f32)
        .collect()
}
