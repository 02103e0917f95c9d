//! Random numbers that depend only on a seed.

/// SplitMix64's output function.
pub fn splitmix64(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// A stream of random numbers for the tests of all the crates, which is the same on every run.
pub struct Random(u64);

impl Random {
    /// The stream that has this name.
    pub fn new(name: &str) -> Self {
        Self(name.bytes().fold(0, |seed, byte| splitmix64(seed ^ u64::from(byte))))
    }

    /// The next number, from zero to just below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(1);
        (splitmix64(self.0) % limit as u64) as usize
    }
}
