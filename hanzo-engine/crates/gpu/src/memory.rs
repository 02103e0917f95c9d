//! GPU buffers: allocating, copying, slicing and growing them.

use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::failures::Persistent;
use crate::launch::{arg, cubes, units, words};
use crate::{Error, Gpu, bounds};

/// Every API can bind a buffer from an offset that is a multiple of this.
const ALIGNED_WORDS: usize = 128;
const UNITS: usize = 128;

impl Gpu {
    /// Copies values to the GPU.
    pub fn upload<T: bytemuck::Pod + Send + Sync>(&self, values: Vec<T>) -> Handle {
        self.client.create(Bytes::from_elems(values))
    }

    /// Replaces all of a buffer's values in place, as the inputs of a CUDA graph need.
    pub fn overwrite(&self, buffer: &Handle, values: Vec<u32>) {
        bounds::overwrite(words(buffer), values.len());
        self.client.write(buffer, Bytes::from_elems(values));
    }

    /// Waits for a buffer's values and copies them back. The failure of any kernel that led to them is
    /// reported here.
    pub fn download<T: bytemuck::Pod>(&self, buffer: Handle) -> Result<Vec<T>, Error> {
        Ok(bytemuck::pod_collect_to_vec(&self.client.read_one(buffer)?))
    }

    /// Returns pooled memory that nothing uses to the driver.
    pub fn release_memory(&self) {
        let _ = self.client.memory_cleanup();
    }

    /// Lays out parts of these lengths in one buffer, each aligned so that it can be bound on its own.
    /// Returns their offsets and the total length, in words.
    pub fn aligned_offsets(lens: impl IntoIterator<Item = usize>) -> (Vec<usize>, usize) {
        let mut starts = Vec::new();
        let mut end = 0_usize;
        for len in lens {
            let start = end.next_multiple_of(ALIGNED_WORDS);
            starts.push(start);
            end = start + len;
        }
        (starts, end)
    }

    /// A view of `len` words of a buffer, from `start` on.
    pub fn slice(buffer: &Handle, start: usize, len: usize) -> Handle {
        bounds::slice(words(buffer), start, len);
        buffer.clone().offset_start(4 * start as u64).offset_end((words(buffer) - start - len) as u64 * 4)
    }

    /// An uninitialized buffer, from the pool that activations share.
    pub(crate) fn empty(&self, words: usize) -> Handle {
        bounds::addressable(words);
        self.client.empty(4 * words)
    }

    /// Runs `allocate` outside the pool that activations share, for a buffer that lives as long as the model.
    pub(crate) fn allocate_persistent(
        &self,
        allocate: impl FnOnce() -> Handle + Send,
    ) -> Result<Persistent, Error> {
        let buffer = self.client.memory_dedicated_allocation((), |()| allocate());
        self.client.check([&buffer])?;
        Ok(self.persistent.add(buffer))
    }

    /// A buffer of `len` zeros that lives as long as the model.
    pub(crate) fn zeros(&self, len: usize) -> Result<Persistent, Error> {
        let mut buffer = None;
        self.grow_buffer(&mut buffer, len)?;
        Ok(buffer.expect("it has been grown"))
    }

    /// Replaces a buffer with one of `len` words, which starts with the old contents and ends with zeros.
    pub(crate) fn grow_buffer(&self, buffer: &mut Option<Persistent>, len: usize) -> Result<(), Error> {
        bounds::growth(buffer.as_deref().map_or(0, words), len);
        let new = self.allocate_persistent(|| self.empty(len))?;
        let kept = buffer.as_deref().map_or(0, words);
        let old = buffer.take().unwrap_or_else(|| self.empty(1).into());
        // SAFETY: `old` has at least `kept` words and `new` has `len`, which `bounds::growth` showed is no
        // fewer. A unit reads its own index only below `kept`, and writes it only below `len`.
        unsafe {
            copy_and_zero_fill::launch_unchecked(
                &self.client,
                cubes(len.div_ceil(UNITS)),
                units(UNITS),
                arg(&old),
                arg(&new),
                kept,
                len,
            )
        };
        *buffer = Some(new);
        Ok(())
    }
}

#[cube(launch_unchecked)]
fn copy_and_zero_fill(old: &[u32], new: &mut [u32], kept: usize, len: usize) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < kept {
        new[index] = old[index];
    } else if index < len {
        new[index] = 0;
    }
}
