//! The runtime of hanzo-engine: the thread that owns a loaded model. An internal crate with no stable API.
//!
//! A request arrives here already tokenized and checked, as [`engine::Job`]s, and its output leaves through a channel.
//!
//! | Module | Job | In vLLM |
//! |---|---|---|
//! | [`engine`] | The loop that schedules, executes, samples and sends output | `EngineCore`, `OutputProcessor` |
//! | [`model_runner`] | Runs one batch through the model, with its caches, adapters and CUDA graphs | `GPUModelRunner` |
//! | `spec_decode` | Proposes draft tokens, by prompt lookup, or with a draft head or a draft model | `spec_decode` |

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

pub mod engine;
pub mod model_runner;
mod spec_decode;

pub use model_runner::ModelRunner;
pub use spec_decode::{DrafterOutput, SpeculativeConfig, StepTimes, TimeBudget};
