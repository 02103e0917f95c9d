//! Gumbel noise, as a pure function of the seed, the position and the token.

use hanzo_engine_core::random::splitmix64;

/// The largest and the smallest noise differ by less than this, so a token that far behind the best is never drawn.
pub(crate) const NOISE_RANGE: f32 = 27.0;

/// The noise of every token at one position of one sequence.
pub(crate) struct PositionNoise {
    key: u64,
}

impl PositionNoise {
    pub fn new(seed: u64, position: usize) -> Self {
        Self { key: splitmix64(splitmix64(seed).wrapping_add(position as u64)) }
    }

    pub fn for_token(&self, token: u32) -> Gumbel {
        Gumbel { uniform_bits: (splitmix64(self.key ^ u64::from(token)) >> 32) as u32 }
    }
}

/// A sample of the standard Gumbel distribution, `−ln(−ln u)`, held as the bits of the uniform `u`.
pub(crate) struct Gumbel {
    uniform_bits: u32,
}

impl Gumbel {
    pub fn value(&self) -> f64 {
        let uniform = (f64::from(self.uniform_bits) + 0.5) / (1u64 << 32) as f64;
        -(-uniform.ln()).ln()
    }

    /// A bound on the value that needs no logarithm. It holds because `−ln u ≥ 1 − u`, and with `n` leading ones in its
    /// bits, `1 − u ≥ 2^−(n + 1)`.
    pub fn upper_bound(&self) -> f64 {
        f64::from(self.uniform_bits.leading_ones() + 1) * std::f64::consts::LN_2
    }
}
