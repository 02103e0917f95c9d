//! Finding a GPU, and its memory and its one stream of work.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cubecl::bytes::Bytes;
use cubecl::client::{Client, Graph};
use cubecl::device::{Device, WgpuDeviceKind};
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl_environment::stream::StreamId;

use crate::bounds;

/// All work goes on one stream, whichever thread asks for it, so that nothing waits on another stream.
const STREAM: StreamId = StreamId { value: 1 << 40 };
/// Keeps every index within 32 bits.
const MAX_BUFFER_BYTES: u64 = 4 << 30;
/// Every API can bind a buffer from a multiple of this.
pub(crate) const ALIGNED_WORDS: usize = 128;
const MAX_CUBES_ACROSS: usize = 32_768;

static SESSIONS: Mutex<usize> = Mutex::new(0);

/// What the driver said.
#[derive(Debug)]
pub struct Error(pub String);

/// A GPU that has not been opened.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// CubeCL's name for it.
    pub device: Device,
    is_cuda: bool,
    /// Whether it is only a program on the CPU.
    pub is_software: bool,
}

/// An open GPU. The kernels are its methods.
#[derive(Clone)]
pub struct Gpu {
    /// CubeCL's handle on it.
    pub client: Client,
    pub(crate) matrix_units: Option<MatrixUnits>,
    pub(crate) buffer_limit: usize,
}

/// The largest team that an NVIDIA GPU's matrix units work for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MatrixUnits {
    Warps,
    /// Only Hopper has these.
    Warpgroups,
}

/// Runs `work` on the GPUs' stream. All that touches a GPU must be inside one of these.
pub fn with_stream<T>(work: impl FnOnce() -> T) -> T {
    struct Open;
    impl Drop for Open {
        fn drop(&mut self) {
            *sessions() -= 1;
        }
    }
    *sessions() += 1;
    let _open = Open;
    STREAM.executes(work)
}

fn sessions() -> MutexGuard<'static, usize> {
    SESSIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Adapter {
    /// CUDA's devices, in its own order.
    pub fn cuda() -> Vec<Self> {
        #[cfg(feature = "cuda")]
        let devices = (0..).map_while(|index| Device::cuda(index).ok());
        #[cfg(not(feature = "cuda"))]
        let devices = std::iter::empty();
        devices.map(|device| Self { device, is_cuda: true, is_software: false }).collect()
    }

    /// wgpu's devices: discrete ones first, and software last. This loads every graphics driver.
    pub fn wgpu() -> Vec<Self> {
        let ranked = Device::enumerate_all().into_iter().filter_map(|device| match &device {
            Device::Wgpu(wgpu) => {
                let is_discrete = matches!(wgpu.kind, WgpuDeviceKind::DiscreteGpu(_));
                let is_software = wgpu.kind == WgpuDeviceKind::Cpu;
                Some(((is_software, !is_discrete), Self { device, is_cuda: false, is_software }))
            }
            _ => None,
        });
        let mut ranked = Vec::from_iter(ranked);
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().map(|(_, adapter)| adapter).collect()
    }

    /// Panics if the driver does.
    pub fn open(&self) -> Result<Gpu, Error> {
        #[cfg(feature = "cuda")]
        if self.is_cuda
            // SAFETY: this opens NVIDIA's NVRTC library by its usual names and closes it again. That runs
            // only the library's own initializers, which have no preconditions, and none of its symbols is
            // called.
            && !(unsafe { cudarc::nvrtc::sys::is_culib_present() }
                && cubecl::cuda::install::cuda_path().is_some())
        {
            return Err(Error(
                "kernels are compiled with the CUDA toolkit's NVRTC; install the toolkit, or set CUDA_PATH"
                    .into(),
            ));
        }
        let client = self.device.client();
        // Ampere brought both the matrix shapes and the asynchronous copies that the kernels use.
        let matrix_units = match client.properties().identity.fingerprint.as_str() {
            "ptx_sm90" => Some(MatrixUnits::Warpgroups),
            _ => (self.is_cuda && client.features().copy_async).then_some(MatrixUnits::Warps),
        };
        let buffer_limit = client.properties().memory.max_page_size.min(MAX_BUFFER_BYTES) as usize;
        Ok(Gpu { client, matrix_units, buffer_limit })
    }

    /// The bytes that are free now, if the driver says.
    pub fn free_memory(&self) -> Option<u64> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            let context = cudarc::driver::CudaContext::new(device.index).ok()?;
            return context.mem_get_info().ok().map(|(free, _)| free as u64);
        }
        self.device.client().properties().memory.max_memory()
    }
}

impl Gpu {
    /// The name that its driver gives it.
    pub fn name(&self) -> &str {
        &self.client.properties().identity.name
    }

    /// Whether products and attention round their inputs to 16 bits, for the matrix units.
    pub fn has_tensor_cores(&self) -> bool {
        self.matrix_units.is_some()
    }

    /// The same GPU with only the portable kernels.
    pub fn portable(self) -> Self {
        Self { matrix_units: None, ..self }
    }

    /// The same, with buffers of at most `bytes`, for checking that path.
    pub fn with_buffer_limit(self, bytes: usize) -> Self {
        Self { buffer_limit: bytes, ..self.portable() }
    }

    /// The most bytes that one buffer can hold.
    pub fn buffer_limit(&self) -> usize {
        self.buffer_limit
    }

    /// Copies values to the GPU.
    pub fn upload<T: bytemuck::Pod + Send + Sync>(&self, values: Vec<T>) -> Handle {
        self.client.create(Bytes::from_elems(values))
    }

    /// Replaces all of a buffer's values where they are, as a recorded graph needs.
    pub fn overwrite(&self, buffer: &Handle, values: Vec<u32>) {
        bounds::overwrite(words(buffer), values.len());
        self.client.write(buffer, Bytes::from_elems(values));
    }

    /// Waits for a buffer's values. This is where the failure of any kernel that led to them shows.
    pub fn download<T: bytemuck::Pod>(&self, buffer: Handle) -> Result<Vec<T>, Error> {
        Ok(bytemuck::pod_collect_to_vec(&self.client.read_one(buffer)?))
    }

    /// Gives the driver back the memory that nothing uses.
    pub fn release_memory(&self) {
        let _ = self.client.memory_cleanup();
    }

    /// Records the kernels that `work` launches, without running them. `work` is first run for real, so it must
    /// be safe to repeat. Nothing is recorded while another session is open, since its kernels would be too.
    pub fn capture_cuda_graph<T>(&self, mut work: impl FnMut() -> T) -> Result<Option<(Graph, T)>, Error> {
        /// Ends the recording even if `work` panics.
        struct Recording<'a>(&'a Client);
        impl Drop for Recording<'_> {
            fn drop(&mut self) {
                if self.0.is_capturing() {
                    let _ = self.0.stop_capture();
                }
            }
        }
        let sessions = sessions();
        if *sessions > 1 {
            return Ok(None);
        }
        let _recording = Recording(&self.client);
        self.client.graph_prepare()?;
        // The second run finds the memory as the recorded one will.
        (0..2).for_each(|_| drop(work()));
        cubecl::future::block_on(self.client.sync())?;
        self.client.start_capture()?;
        let output = work();
        Ok(Some((self.client.stop_capture()?, output)))
    }

    /// Lays `lens` words end to end, each where it can be bound by itself. Returns their starts, and the total.
    pub fn aligned_offsets(lens: impl IntoIterator<Item = usize>) -> (Vec<usize>, usize) {
        let mut end = 0_usize;
        let starts = lens.into_iter().map(|len| {
            let start = end.next_multiple_of(ALIGNED_WORDS);
            end = start + len;
            start
        });
        (starts.collect(), end)
    }

    /// Some words of a buffer.
    pub fn slice(buffer: &Handle, start: usize, len: usize) -> Handle {
        bounds::part(words(buffer), start, len);
        buffer.clone().offset_start(4 * start as u64).offset_end((words(buffer) - start - len) as u64 * 4)
    }

    pub(crate) fn empty(&self, words: usize) -> Handle {
        bounds::addressable(words);
        self.client.empty(4 * words)
    }

    /// A buffer for as long as the model lives, outside the pool that activations share.
    pub(crate) fn keep(&self, make: impl FnOnce() -> Handle + Send) -> Result<Handle, Error> {
        let buffer = self.client.memory_dedicated_allocation((), |()| make());
        self.client.check([&buffer])?;
        Ok(buffer)
    }

    pub(crate) fn max_units(&self) -> usize {
        self.client.properties().hardware.max_units_per_cube.min(1024) as usize
    }
}

impl From<cubecl::server::ServerError> for Error {
    fn from(error: cubecl::server::ServerError) -> Self {
        Self(error.to_string())
    }
}

pub(crate) fn words(buffer: &Handle) -> usize {
    buffer.size_in_used() as usize / 4
}

/// A buffer as a kernel's argument, whether that reads it by words or by fours.
pub(crate) fn arg(buffer: &Handle) -> BufferArg {
    bounds::addressable(words(buffer));
    // SAFETY: the length is the number of whole words between the handle's offsets, so it claims no memory
    // beyond the buffer. A kernel that reads by fours is launched unchecked and never asks for the length.
    unsafe { BufferArg::from_raw_parts(buffer.clone(), words(buffer)) }
}

/// At least `count` cubes, numbered by `CUBE_POS`. One dimension can hold too few.
pub(crate) fn cubes(count: usize) -> CubeCount {
    let rows = count.div_ceil(MAX_CUBES_ACROSS).max(1);
    CubeCount::Static(count.div_ceil(rows) as u32, rows as u32, 1)
}

pub(crate) fn units(count: usize) -> CubeDim {
    CubeDim::new_1d(count as u32)
}
