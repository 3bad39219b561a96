//! Finds a device, and its limits.

use std::sync::{Arc, OnceLock};

use pollster::block_on;
use tenweft_abi::{Backend, Error, Limits, Result, Target};
use wgpu::{DeviceType, Features};

use super::Wgpu;
use super::loop_alarm::LoopAlarm;
use crate::drivers::Description;
use crate::gpu::no_such_device;

/// Neither library tells how many a GPU has. These are a mid-sized card's, and an integrated GPU's.
const DISCRETE_MULTIPROCESSORS: usize = 64;
const INTEGRATED_MULTIPROCESSORS: usize = 16;

/// Discrete GPUs are numbered first, and software last.
pub(in crate::drivers) fn open(backend: Backend, number: usize) -> Result<(Wgpu, Description)> {
    let (kind, backends) =
        if backend == Backend::Metal { ("Metal", wgpu::Backends::METAL) } else { ("Vulkan", wgpu::Backends::VULKAN) };
    let flags = wgpu::InstanceFlags::empty().with_env();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = block_on(instance.enumerate_adapters(backends));
    let multiprocessors = |adapter: &wgpu::Adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => DISCRETE_MULTIPROCESSORS,
        DeviceType::Cpu => 2,
        _ => INTEGRATED_MULTIPROCESSORS,
    };
    adapters.sort_by_key(|adapter| std::cmp::Reverse(multiprocessors(adapter)));
    if adapters.is_empty() {
        let advice = "install the driver of your GPU's maker, or lavapipe for a CPU (Debian: mesa-vulkan-drivers)";
        return Err(Error::unavailable(format!("{kind} sees no device")).help(advice));
    }
    let adapter = adapters.get(number).ok_or_else(|| no_such_device(kind, number, adapters.len()))?;

    let (info, own) = (adapter.get_info(), adapter.limits());
    let features = adapter.features() & (Features::SHADER_F64 | Features::SHADER_INT64);
    let request =
        wgpu::DeviceDescriptor { required_features: features, required_limits: own.clone(), ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&request))
        .map_err(|error| Error::unavailable(format!("{kind} cannot open {}: {error}", info.name)))?;
    let buffers = own.max_storage_buffers_per_shader_stage.min(own.max_bindings_per_bind_group);
    let shape = [own.max_compute_workgroup_size_x, own.max_compute_workgroup_size_y, own.max_compute_workgroup_size_z];
    let cuts_loops = info.driver == "llvmpipe";
    let limits = Limits {
        block_threads: own.max_compute_invocations_per_workgroup as usize,
        block_shape: shape.map(|count| count as usize),
        shared_bytes: own.max_compute_workgroup_storage_size as usize,
        warp: 1,
        // One is the table, and one any alarm.
        buffers: buffers.min(own.max_buffers_and_acceleration_structures_per_shader_stage) as usize
            - 1
            - usize::from(cuts_loops),
        // Kernels reach an element by an `i32`.
        buffer_bytes: own.max_storage_buffer_binding_size.min(own.max_buffer_size).min(i32::MAX as u64) as usize & !15,
        has_f64: features.contains(Features::SHADER_F64 | Features::SHADER_INT64),
        has_i64: features.contains(Features::SHADER_INT64),
        has_wide_atomics: false,
        is_software: info.device_type == DeviceType::Cpu,
        cuts_loops,
    };
    let compiler = format!("naga and its driver {} {}", info.driver, info.driver_info).trim().to_owned();
    let description =
        Description { name: info.name, compiler, target: Target::gpu(backend, multiprocessors(adapter), limits) };
    let (grid_width, alarm) =
        (own.max_compute_workgroups_per_dimension as usize, cuts_loops.then(|| LoopAlarm::new(&device)));
    let loss = Arc::<OnceLock<String>>::default();
    let noted = loss.clone();
    device.set_device_lost_callback(move |_, cause| _ = noted.set(cause));
    Ok((Wgpu { device, queue, grid_width, alarm, loss }, description))
}
