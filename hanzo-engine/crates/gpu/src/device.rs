//! Finds GPUs, opens one, and works out which kernels it can run.

use std::sync::Arc;

use cubecl::client::Client;
use cubecl::device::{Device, WgpuDeviceKind};

use crate::cooperative::CooperativeMatrices;
use crate::driver::{self, DriverInfo};
use crate::failures::PersistentBuffers;
use crate::self_check::SelfChecks;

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
    /// Whether the device is emulated on the CPU, as lavapipe is.
    pub is_software: bool,
}

/// Which kernels a GPU uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelChoice {
    /// Each fast kernel that passes its self-check, now or in an earlier process.
    Auto,
    /// As `Auto`, but the checks and the tuning are run again, and replace the cached results.
    Recheck,
    /// Only the portable kernels.
    Portable,
    /// Every fast kernel that the device has the features for, with no check and no tuning.
    Unchecked,
}

/// An open GPU. The kernels are its methods.
#[derive(Clone)]
pub struct Gpu {
    /// CubeCL's client for the device.
    pub client: Client,
    pub(crate) driver: DriverInfo,
    pub(crate) is_software: bool,
    pub(crate) features: FastFeatures,
    pub(crate) self_checks: Arc<SelfChecks>,
    pub(crate) buffer_limit: usize,
    pub(crate) persistent: PersistentBuffers,
    pub(crate) warn: Arc<dyn Fn(&str) + Send + Sync>,
}

/// What a device has that the fast kernels need.
#[derive(Clone, Copy, Default)]
pub(crate) struct FastFeatures {
    pub ptx: Option<TensorCores>,
    pub cooperative: Option<CooperativeMatrices>,
    pub has_integer_dot: bool,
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
        devices.map(|device| Self { device, is_software: false }).collect()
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
            ranked.push((rank, Self { device, is_software }));
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().map(|(_, adapter)| adapter).collect()
    }

    /// Opens the device. Panics if the driver does.
    pub fn open(&self, kernels: KernelChoice) -> Result<Gpu, Error> {
        let driver = driver::open(&self.device)?;
        let client = driver.device.client();
        let mut features = FastFeatures::default();
        if kernels != KernelChoice::Portable {
            features = FastFeatures {
                ptx: self.tensor_cores(&client),
                cooperative: CooperativeMatrices::of(&client),
                has_integer_dot: driver.has_integer_dot,
            };
        }
        Ok(Gpu {
            features,
            self_checks: SelfChecks::of(&client, &driver, kernels),
            buffer_limit: client.properties().memory.max_page_size.min(MAX_BUFFER_BYTES) as usize,
            is_software: self.is_software,
            persistent: PersistentBuffers::default(),
            warn: Arc::new(|_| {}),
            driver,
            client,
        })
    }

    fn tensor_cores(&self, client: &Client) -> Option<TensorCores> {
        if client.properties().identity.fingerprint == "ptx_sm90" {
            return Some(TensorCores::Wgmma);
        }
        // Ampere brought both the `mma` shapes and the asynchronous copies that the kernels use.
        (matches!(self.device, Device::Cuda(_)) && client.features().copy_async).then_some(TensorCores::Mma)
    }

    /// The bytes of memory that this process may still take, if the driver reports that. The device must have
    /// been opened.
    pub fn free_memory(&self) -> Option<u64> {
        driver::free_memory(&self.device).or_else(|| self.device.client().properties().memory.max_memory())
    }
}

impl Gpu {
    /// The device's name, as its driver reports it.
    pub fn name(&self) -> &str {
        &self.client.properties().identity.name
    }

    /// CubeCL's identifier for the device, which is not always its adapter's.
    pub fn device(&self) -> &Device {
        &self.driver.device
    }

    /// Whether the device's memory is the host's, as an integrated GPU's is.
    pub fn shares_host_memory(&self) -> bool {
        self.driver.shares_host_memory
    }

    /// Whether matmul and paged attention may run on tensor cores, which rounds their inputs to 16 bits.
    pub fn has_tensor_cores(&self) -> bool {
        self.features.ptx.is_some() || self.features.cooperative.is_some()
    }

    /// Whether a matmul of few tokens may run on integer dot products, which rounds its inputs to 8 bits.
    pub fn has_integer_dot(&self) -> bool {
        self.features.has_integer_dot
    }

    /// The same GPU with buffers of at most `bytes`, for testing weights and caches that span several.
    pub fn with_buffer_limit(self, bytes: usize) -> Self {
        Self { buffer_limit: bytes, ..self }
    }

    /// The same GPU, calling `warn` when a fast kernel cannot be used.
    pub fn with_warnings(self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { warn: Arc::new(warn), ..self }
    }

    /// The most bytes that one buffer can hold.
    pub fn buffer_limit(&self) -> usize {
        self.buffer_limit
    }

    /// The most units that a cube may have.
    pub(crate) fn max_units(&self) -> usize {
        self.client.properties().hardware.max_units_per_cube.min(1024) as usize
    }

    /// The most bytes of shared memory that a cube may have.
    pub(crate) fn max_shared_bytes(&self) -> usize {
        self.client.properties().hardware.max_shared_memory_size
    }
}

impl Error {
    /// The line of the message that says that memory ran out, if it did. Only the text tells.
    pub fn out_of_memory_line(&self) -> Option<&str> {
        const PHRASES: [&str; 5] =
            ["out of memory", "out of device memory", "outofmemory", "out_of_memory", "allocate"];
        self.0.lines().find(|line| PHRASES.iter().any(|phrase| line.to_lowercase().contains(phrase)))
    }
}

impl From<cubecl::server::ServerError> for Error {
    fn from(error: cubecl::server::ServerError) -> Self {
        Self(error.to_string())
    }
}
