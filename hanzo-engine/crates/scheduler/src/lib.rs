//! The scheduler and the KV cache manager of hanzo-engine. An internal crate with no stable API.
//!
//! This crate decides which tokens run in each step, and which cache blocks they use. It works on integers alone: it
//! never sees a tensor or a device, so one scheduler serves every backend and is tested against a simulated cache.
//!
//! The design is that of vLLM's v1 scheduler. There is no prefill phase and no decode phase. A sequence has `tokens` and
//! `num_computed_tokens`, and each step spends a token budget on closing the gap between them. Decoding, chunked
//! prefill, prefix cache hits, draft tokens and recomputation after a preemption are all that one case.
//!
//! The engine repeats these calls:
//!
//! 1. [`Scheduler::schedule`] allocates blocks and returns the next batch.
//! 2. The model runner executes the batch.
//! 3. [`Scheduler::commit`] records the batch's tokens as computed, and adds full blocks to the prefix cache.
//! 4. [`Scheduler::append_token`] adds each sampled token, and [`Scheduler::remove`] ends a finished sequence.
//!
//! | Module | Job | In vLLM |
//! |---|---|---|
//! | `sequence` | One sequence's tokens, progress and block tables | `Request` |
//! | `scheduler` | The `waiting` and `running` queues, the token budget, preemption | `Scheduler` |
//! | `kv_cache` | Gives sequences their blocks, and finds cached prefixes | `KVCacheManager` |
//! | `kv_cache::block_pool` | Reference counts and eviction | `BlockPool` |

mod config;
mod kv_cache;
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;

pub use config::SchedulerConfig;
pub use kv_cache::PrefixStore;
pub use scheduler::{RunningSequence, Scheduler};
