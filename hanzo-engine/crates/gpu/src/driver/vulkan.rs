//! What only Vulkan reports of an adapter: its memory budget, whether its integer dot products are fast, and
//! whether CubeCL's SPIR-V is valid for it.

use ash::vk;
use wgpu::hal::api::Vulkan;

/// What the process's budget leaves of the largest heap on the device. The budget shrinks as other processes
/// allocate. `None` if the adapter is not Vulkan's, or lacks `VK_EXT_memory_budget`.
pub(super) fn free_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    query(adapter, ash::ext::memory_budget::NAME, |instance, device| {
        // SAFETY: `query` passes a live device of this instance, which has the function and the extension.
        unsafe { instance.get_physical_device_memory_properties2(device, &mut properties) }
    })?;
    let memory = properties.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let on_device = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (largest, _) = on_device.max_by_key(|(_, heap)| heap.size)?;
    Some(budget.heap_budget[largest].saturating_sub(budget.heap_usage[largest]))
}

/// Whether the hardware multiplies packed signed bytes. A software device counts if it has the instruction at
/// all, since it is there to test the kernels.
pub(super) fn has_integer_dot(adapter: &wgpu::Adapter) -> bool {
    let mut dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut dot);
    let answer = query(adapter, ash::khr::shader_integer_dot_product::NAME, |instance, device| {
        // SAFETY: `query` passes a live device of this instance, which has the function and the extension.
        unsafe { instance.get_physical_device_properties2(device, &mut properties) }
    });
    let is_software = adapter.get_info().device_type == wgpu::DeviceType::Cpu;
    answer.is_some() && (is_software || dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE)
}

/// Whether the adapter is Vulkan's and lacks `VK_KHR_workgroup_memory_explicit_layout`. CubeCL 0.11 then declares
/// shared memory with a wrong type, which crashes the driver.
pub(super) fn cannot_take_spirv(adapter: &wgpu::Adapter) -> bool {
    let extension = ash::khr::workgroup_memory_explicit_layout::NAME;
    adapter.get_info().backend == wgpu::Backend::Vulkan && query(adapter, extension, |_, _| {}).is_none()
}

/// An instance of Vulkan 1.0 with no extensions. CubeCL compiles to WGSL for its adapters, and that is the only
/// way to make it do so.
pub(super) fn oldest_instance() -> Result<wgpu::Instance, Box<dyn std::error::Error>> {
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_0);
    let description = vk::InstanceCreateInfo::default().application_info(&application);
    // SAFETY: wgpu has loaded the same system library already. The instance is made from `entry` with exactly the
    // version, extensions and flags that wgpu is told of, and wgpu takes sole ownership of it. wgpu checks for each
    // instance extension before it uses it, as a driver may have none, and no surface is ever made.
    unsafe {
        let entry = ash::Entry::load()?;
        let raw = entry.create_instance(&description, None)?;
        let instance = wgpu::hal::vulkan::Instance::from_raw(
            entry,
            raw,
            vk::API_VERSION_1_0,
            0,
            None,
            Vec::new(),
            wgpu::InstanceFlags::empty(),
            wgpu::MemoryBudgetThresholds::default(),
            false,
            None,
        )?;
        Ok(wgpu::Instance::from_hal::<Vulkan>(instance))
    }
}

/// Calls `ask` if the adapter has Vulkan 1.1, which brought the extensible queries, and `extension`.
fn query(
    adapter: &wgpu::Adapter,
    extension: &std::ffi::CStr,
    ask: impl FnOnce(&ash::Instance, vk::PhysicalDevice),
) -> Option<()> {
    // SAFETY: the handles are only read, and only while `adapter` keeps them alive.
    let adapter = unsafe { adapter.as_hal::<Vulkan>() }?;
    let instance = adapter.shared_instance();
    let capabilities = adapter.physical_device_capabilities();
    let version = instance.instance_api_version().min(capabilities.properties().api_version);
    let is_supported = version >= vk::API_VERSION_1_1 && capabilities.supports_extension(extension);
    is_supported.then(|| ask(instance.raw_instance(), adapter.raw_physical_device()))
}
