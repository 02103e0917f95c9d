//! The noise that denoising starts from, and the noise level at each step, as in diffusers'
//! `FlowMatchEulerDiscreteScheduler`.

use std::f64::consts::TAU;

use hanzo_engine_core::random::splitmix64;
use hanzo_engine_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{parse, with_defaults};
use crate::multimodal::keys::check_strictly;
use crate::settings::KeySet;

/// The variants of the schedule, such as `use_karras_sigmas`, are not listed, and so are refused when they are on.
const KEYS: KeySet = KeySet {
    read: "shift use_dynamic_shifting base_shift max_shift base_image_seq_len max_image_seq_len",
    fixed: r#"num_train_timesteps=1000 time_shift_type="exponential""#,
    ..KeySet::NONE
};

#[derive(Deserialize)]
pub(super) struct Scheduler {
    shift: f64,
    /// Whether `shift` is replaced by one that grows with the image's tokens, as the fields below say.
    use_dynamic_shifting: bool,
    base_shift: f64,
    max_shift: f64,
    base_image_seq_len: f64,
    max_image_seq_len: f64,
}

impl Scheduler {
    pub fn new(config: &Value) -> Result<Self> {
        if config["_class_name"] != "FlowMatchEulerDiscreteScheduler" {
            return Err(Error::Unsupported(
                "its scheduler must be plain flow matching with Euler's steps".into(),
            ));
        }
        check_strictly("scheduler", config, &[&KEYS])?;
        let defaults = json!({
            "shift": 1, "use_dynamic_shifting": false, "base_shift": 0.5, "max_shift": 1.15, "base_image_seq_len": 256,
            "max_image_seq_len": 4096,
        });
        parse(&with_defaults(config, defaults))
    }

    /// The noise level before each step and after the last, from 1 down to 0. A larger shift keeps it high for longer.
    pub fn sigmas(&self, num_steps: usize, num_tokens: usize) -> Vec<f32> {
        let shift = self.shift_for(num_tokens);
        let linear = (0..=num_steps).map(|step| 1.0 - step as f64 / num_steps as f64);
        linear.map(|sigma| (shift * sigma / (1.0 + (shift - 1.0) * sigma)) as f32).collect()
    }

    fn shift_for(&self, num_tokens: usize) -> f64 {
        if !self.use_dynamic_shifting {
            return self.shift;
        }
        let fraction = (num_tokens as f64 - self.base_image_seq_len)
            / (self.max_image_seq_len - self.base_image_seq_len);
        (self.base_shift + fraction * (self.max_shift - self.base_shift)).exp()
    }
}

/// Standard normal values, by the Box-Muller transform. Each depends only on the seed and its index.
pub(super) fn gaussian_noise(seed: u64, len: usize) -> Vec<f32> {
    // In (0, 1], so that its logarithm is finite.
    let uniform = |index: u64| {
        ((splitmix64(splitmix64(seed).wrapping_add(index)) >> 11) + 1) as f64 / (1_u64 << 53) as f64
    };
    let gaussian = |index: u64| {
        let radius = (-2.0 * uniform(2 * index).ln()).sqrt();
        (radius * (TAU * uniform(2 * index + 1)).cos()) as f32
    };
    (0..len as u64).map(gaussian).collect()
}
