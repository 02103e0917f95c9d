//! The part of sampling that reads the whole vocabulary, so that only a few candidates need go to the host.
//!
//! `edits` applies each row's penalties, biases and grammar bitmask. `top_k` selects the highest logits that
//! result, and for logprobs also the highest raw ones and their log-sum-exp.

mod edits;
mod top_k;

pub use edits::{SamplingInputs, SamplingLayout};
