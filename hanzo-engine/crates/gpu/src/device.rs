//! Finds GPUs, opens one, and works out which kernels it can run.

use cubecl::client::Client;
use cubecl::device::{Device, WgpuDeviceKind};

/// The largest buffer, which keeps every index within 32 bits.
const MAX_BUFFER_BYTES: u64 = 4 << 30;

/// A failure, with the driver's message.
#[derive(Debug)]
pub struct Error(pub String);

/// A GPU that has not been opened.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// CubeCL's identifier for the device.
    pub device: Device,
    is_cuda: bool,
    /// Whether the device is emulated on the CPU, as lavapipe is.
    pub is_software: bool,
}

/// An open GPU. The kernels are its methods.
#[derive(Clone)]
pub struct Gpu {
    /// CubeCL's client for the device.
    pub client: Client,
    pub(crate) tensor_cores: Option<TensorCores>,
    pub(crate) buffer_limit: usize,
}

/// The best tensor core instruction that an NVIDIA GPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TensorCores {
    /// `mma`, which one warp runs. The kernels need Ampere or later.
    Mma,
    /// `wgmma`, which four warps run together. Only Hopper has it.
    Wgmma,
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
        let mut ranked = Vec::new();
        for device in Device::enumerate_all() {
            let Device::Wgpu(wgpu) = &device else { continue };
            let is_software = wgpu.kind == WgpuDeviceKind::Cpu;
            let rank = match wgpu.kind {
                WgpuDeviceKind::DiscreteGpu(_) => 0,
                WgpuDeviceKind::Cpu => 2,
                _ => 1,
            };
            ranked.push((rank, Self { device, is_cuda: false, is_software }));
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().map(|(_, adapter)| adapter).collect()
    }

    /// Opens the device. Panics if the driver does.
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
        // Ampere brought both the `mma` shapes and the asynchronous copies that the kernels use.
        let tensor_cores = match client.properties().identity.fingerprint.as_str() {
            "ptx_sm90" => Some(TensorCores::Wgmma),
            _ => (self.is_cuda && client.features().copy_async).then_some(TensorCores::Mma),
        };
        let buffer_limit = client.properties().memory.max_page_size.min(MAX_BUFFER_BYTES) as usize;
        Ok(Gpu { client, tensor_cores, buffer_limit })
    }

    /// The bytes of memory that are free, if the driver reports that.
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
    /// The device's name, as its driver reports it.
    pub fn name(&self) -> &str {
        &self.client.properties().identity.name
    }

    /// Whether matmul and paged attention run on tensor cores, which rounds their inputs to 16 bits.
    pub fn has_tensor_cores(&self) -> bool {
        self.tensor_cores.is_some()
    }

    /// The same GPU, using only the portable kernels.
    pub fn portable(self) -> Self {
        Self { tensor_cores: None, ..self }
    }

    /// The same GPU with only the portable kernels and buffers of at most `bytes`, for testing weights that
    /// span several buffers.
    pub fn with_buffer_limit(self, bytes: usize) -> Self {
        Self { buffer_limit: bytes, ..self.portable() }
    }

    /// The most bytes that one buffer can hold.
    pub fn buffer_limit(&self) -> usize {
        self.buffer_limit
    }

    /// The most units that a cube may have.
    pub(crate) fn max_units(&self) -> usize {
        self.client.properties().hardware.max_units_per_cube.min(1024) as usize
    }
}

impl From<cubecl::server::ServerError> for Error {
    fn from(error: cubecl::server::ServerError) -> Self {
        Self(error.to_string())
    }
}
