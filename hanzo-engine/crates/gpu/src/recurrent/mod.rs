//! The causal convolution, and the recurrence of Gated DeltaNet and Mamba-2, whose formulas are with
//! [`Recurrence`](hanzo_engine_cpu::Recurrence).
//!
//! | Module | Job |
//! |---|---|
//! | `segments` | Describes a batch's segments to the kernels, and which of them can run at once |
//! | `convolution` | The causal convolution |
//! | `scan` | The recurrence, one token at a time, for decoding |
//! | `chunked_scan` | The same, 16 tokens at a time, for prompts |

mod chunked_scan;
mod convolution;
mod scan;
mod segments;

use cubecl::prelude::*;
use cubecl::server::Handle;
pub use segments::{DeviceSegments, SegmentLayout, SegmentTable};

use crate::failures::Persistent;
use crate::launch::{arg, words};
use crate::{Error, Gpu};

/// The recurrent state slots of one layer, in one buffer.
pub struct StateSlots {
    len: usize,
    buffer: Option<Persistent>,
}

impl StateSlots {
    /// Storage for slots of `len` floats, with no slots yet.
    pub fn new(len: usize) -> Self {
        Self { len, buffer: None }
    }

    /// The size of one slot.
    pub fn slot_bytes(&self) -> usize {
        self.len * size_of::<f32>()
    }

    /// The slots, one after another. There is no buffer until the storage has been grown.
    pub fn buffer(&self) -> Option<&Handle> {
        self.buffer.as_deref()
    }

    /// The number of slots that the buffer holds.
    pub fn count(&self) -> usize {
        self.buffer.as_deref().map_or(0, |buffer| words(buffer) / self.len)
    }

    fn arg(&self) -> BufferArg {
        arg(self.buffer.as_deref().expect("the slots have been grown"))
    }
}

impl Gpu {
    /// Moves the slots to a buffer that holds `count` of them.
    pub fn grow_slots(&self, slots: &mut StateSlots, count: usize) -> Result<(), Error> {
        self.grow_buffer(&mut slots.buffer, count.saturating_mul(slots.len))
    }
}
