//! Finds a device, and its limits.

use std::cmp::Reverse;

use pollster::block_on;
use tenweft_abi::{Backend, Error, Limits, Result, Target};
use wgpu::{Adapter, Backends, DeviceType, Features};

use super::connection::Connection;
use crate::device::no_such_device;
use crate::driver::{BUFFER_GRANULE, Description};

/// Neither Metal nor Vulkan tells how many multiprocessors a GPU has. These are a mid-sized card's, an integrated GPU's,
/// and a guess for a driver that runs on the CPU.
const DISCRETE_MULTIPROCESSORS: usize = 64;
const INTEGRATED_MULTIPROCESSORS: usize = 16;
const SOFTWARE_MULTIPROCESSORS: usize = 2;

pub(super) fn open(backend: Backend, number: usize) -> Result<(Connection, Description)> {
    let (kind, backends) =
        if backend == Backend::Metal { ("Metal", Backends::METAL) } else { ("Vulkan", Backends::VULKAN) };
    let adapter = find(kind, backends, number)?;
    let info = adapter.get_info();
    let features = adapter.features() & (Features::SHADER_F64 | Features::SHADER_INT64);
    let request =
        wgpu::DeviceDescriptor { required_features: features, required_limits: adapter.limits(), ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&request))
        .map_err(|error| Error::unavailable(format!("{kind} cannot open {}: {error}", info.name)))?;
    let description = Description {
        compiler: format!("naga and its driver {} {}", info.driver, info.driver_info).trim().to_owned(),
        name: info.name,
        target: Target::gpu(backend, multiprocessors(&adapter), limits(&adapter, features)),
    };
    Ok((Connection::new(device, queue), description))
}

/// Discrete GPUs are numbered first, and software last.
fn find(kind: &str, backends: Backends, number: usize) -> Result<Adapter> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::empty().with_env(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = block_on(instance.enumerate_adapters(backends));
    if adapters.is_empty() {
        let advice = "install the driver of your GPU's maker, or lavapipe for a CPU (Debian: mesa-vulkan-drivers)";
        return Err(Error::unavailable(format!("{kind} sees no device")).help(advice));
    }
    adapters.sort_by_key(|adapter| Reverse(multiprocessors(adapter)));
    adapters.get(number).cloned().ok_or_else(|| no_such_device(kind, number, adapters.len()))
}

fn multiprocessors(adapter: &Adapter) -> usize {
    match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => DISCRETE_MULTIPROCESSORS,
        DeviceType::Cpu => SOFTWARE_MULTIPROCESSORS,
        _ => INTEGRATED_MULTIPROCESSORS,
    }
}

fn limits(adapter: &Adapter, features: Features) -> Limits {
    let info = adapter.get_info();
    let max = adapter.limits();
    let cuts_loops = info.driver == "llvmpipe";
    let buffers = max
        .max_storage_buffers_per_shader_stage
        .min(max.max_bindings_per_bind_group)
        .min(max.max_buffers_and_acceleration_structures_per_shader_stage);
    // One buffer is the table, and another is the loop alarm if there is one.
    let reserved_buffers = if cuts_loops { 2 } else { 1 };
    // Kernels reach an element by an `i32`.
    let buffer_bytes = max.max_storage_buffer_binding_size.min(max.max_buffer_size).min(i32::MAX as u64) as usize;
    let shape = [max.max_compute_workgroup_size_x, max.max_compute_workgroup_size_y, max.max_compute_workgroup_size_z];
    Limits {
        block_threads: max.max_compute_invocations_per_workgroup as usize,
        block_shape: shape.map(|count| count as usize),
        shared_bytes: max.max_compute_workgroup_storage_size as usize,
        warp: 1,
        buffers: buffers as usize - reserved_buffers,
        buffer_bytes: buffer_bytes / BUFFER_GRANULE * BUFFER_GRANULE,
        has_f64: features.contains(Features::SHADER_F64 | Features::SHADER_INT64),
        has_i64: features.contains(Features::SHADER_INT64),
        has_wide_atomics: false,
        is_software: info.device_type == DeviceType::Cpu,
        cuts_loops,
    }
}
