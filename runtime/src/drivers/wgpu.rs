//! Metal and Vulkan, through `wgpu`.

use std::num::NonZeroU64;
use std::sync::mpsc;

use pollster::block_on;
use tenweft_abi::plan::{self, Unit};
use tenweft_abi::{Backend, Error, Limits, Result, Target};
use wgpu::{Buffer, BufferUsages, DeviceType, ErrorFilter, Features};

use super::{Command, Description, Driver, Launch, refused};
use crate::gpu::no_such_device;

/// Neither library tells how many a GPU has. These are a mid-sized card's, and an integrated GPU's.
const DISCRETE_MULTIPROCESSORS: usize = 64;
const INTEGRATED_MULTIPROCESSORS: usize = 16;

pub(super) struct Wgpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// The most workgroups along an axis of the grid.
    grid_width: usize,
}

pub(super) struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

/// Discrete GPUs are numbered first, and software last.
pub(super) fn open(backend: Backend, number: usize) -> Result<(Wgpu, Description)> {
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
    let limits = Limits {
        block_threads: own.max_compute_invocations_per_workgroup as usize,
        block_shape: shape.map(|count| count as usize),
        shared_bytes: own.max_compute_workgroup_storage_size as usize,
        warp: 1,
        // One is the table.
        buffers: buffers.min(own.max_buffers_and_acceleration_structures_per_shader_stage) as usize - 1,
        // Kernels reach an element by an `i32`.
        buffer_bytes: own.max_storage_buffer_binding_size.min(own.max_buffer_size).min(i32::MAX as u64) as usize & !15,
        has_f64: features.contains(Features::SHADER_F64 | Features::SHADER_INT64),
        has_i64: features.contains(Features::SHADER_INT64),
        has_wide_atomics: false,
    };
    let compiler = format!("naga and its driver {} {}", info.driver, info.driver_info).trim().to_owned();
    let description =
        Description { name: info.name, compiler, target: Target::gpu(backend, multiprocessors(adapter), limits) };
    Ok((Wgpu { device, queue, grid_width: own.max_compute_workgroups_per_dimension as usize }, description))
}

impl Wgpu {
    /// Outside such a scope, `wgpu` panics at an error.
    fn caught<T>(&self, work: impl FnOnce() -> T) -> Result<T, wgpu::Error> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let value = work();
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| block_on(scope.pop())).collect();
        errors.into_iter().next().map_or(Ok(value), Err)
    }

    fn buffer(&self, bytes: usize, usage: BufferUsages) -> Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        })
    }

    fn pipeline(&self, module: &wgpu::ShaderModule, kernel: &plan::Kernel) -> Pipeline {
        let entry = |(binding, is_written): (u32, bool)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !is_written },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let written = [false].into_iter().chain(kernel.bindings.iter().map(|binding| binding.is_written));
        let entries: Vec<_> = (0..).zip(written).map(entry).collect();
        let layout =
            self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let groups =
            wgpu::PipelineLayoutDescriptor { label: None, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&kernel.symbol),
            layout: Some(&self.device.create_pipeline_layout(&groups)),
            module,
            entry_point: Some(&kernel.symbol),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { pipeline, layout }
    }

    fn dispatch(&self, pass: &mut wgpu::ComputePass<'_>, launch: &Launch<'_, Self>) {
        let (offset, size) = (8 * launch.row.start as u64, NonZeroU64::new(8 * launch.row.len() as u64));
        let row = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: launch.table, offset, size });
        let resources = [row].into_iter().chain(launch.buffers.iter().map(|buffer| buffer.as_entire_binding()));
        let entries: Vec<_> =
            (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
        let group = wgpu::BindGroupDescriptor { label: None, layout: &launch.kernel.layout, entries: &entries };
        pass.set_pipeline(&launch.kernel.pipeline);
        pass.set_bind_group(0, &self.device.create_bind_group(&group), &[]);
        let rows = launch.tasks.div_ceil(self.grid_width);
        pass.dispatch_workgroups(launch.tasks.div_ceil(rows) as u32, rows as u32, 1);
    }

    fn encode(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        record(&mut encoder);
        self.queue.submit([encoder.finish()]);
    }
}

impl Driver for Wgpu {
    type Buffer = Buffer;
    type Kernel = Pipeline;

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.caught(|| self.buffer(bytes, usage)).map_err(failure("allocate memory"))
    }

    fn write(&self, buffer: &Buffer, source: &[u8]) -> Result<()> {
        // It copies whole words.
        let (words, rest) = source.split_at(source.len() & !3);
        let mut last = [0; 4];
        last[..rest.len()].copy_from_slice(rest);
        let write = || {
            self.queue.write_buffer(buffer, 0, words);
            self.queue.write_buffer(buffer, words.len() as u64, &last[..rest.len().next_multiple_of(4)]);
            // Until then it keeps its copy of the bytes.
            self.queue.submit([]);
        };
        self.caught(write).map_err(failure("copy to the GPU"))
    }

    fn read(&self, buffer: &Buffer, destination: &mut [u8]) -> Result<()> {
        let (bytes, action) = (destination.len().next_multiple_of(4), "copy from the GPU");
        let (sender, mapped) = mpsc::channel();
        let start = || {
            let copy = self.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
            self.encode(|encoder| encoder.copy_buffer_to_buffer(buffer, 0, &copy, 0, bytes as u64));
            copy.map_async(wgpu::MapMode::Read, .., move |outcome| _ = sender.send(outcome));
            copy
        };
        let copy = self.caught(start).map_err(failure(action))?;
        self.wait()?;
        mapped.recv().map_err(failure(action))?.map_err(failure(action))?;
        destination.copy_from_slice(&copy.get_mapped_range(..).map_err(failure(action))?[..destination.len()]);
        Ok(())
    }

    fn compile(&self, unit: &Unit, kernels: &[&plan::Kernel]) -> Result<Vec<Pipeline>> {
        let source =
            wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(unit.source.as_str().into()) };
        // SAFETY: the compiler proved the accesses in bounds, every loop ends, and the routines guard each division.
        let translate =
            || unsafe { self.device.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked()) };
        let module = self.caught(translate).map_err(|error| refused("naga", &error.to_string()))?;
        self.caught(|| kernels.iter().map(|kernel| self.pipeline(&module, kernel)).collect())
            .map_err(|error| refused("the GPU's driver", &error.to_string()))
    }

    unsafe fn submit(&self, commands: &[Command<'_, Self>]) -> Result<()> {
        let record = |encoder: &mut wgpu::CommandEncoder| {
            for run in commands.chunk_by(|a, b| matches!((a, b), (Command::Launch(_), Command::Launch(_)))) {
                match run[0] {
                    Command::Clear { buffer, bytes } => encoder.clear_buffer(buffer, 0, Some(bytes as u64)),
                    Command::Copy { from, to, offset, bytes } => {
                        encoder.copy_buffer_to_buffer(from, 0, to, offset as u64, bytes as u64)
                    }
                    Command::Launch(_) => {
                        let mut pass = encoder.begin_compute_pass(&Default::default());
                        for command in run {
                            let Command::Launch(launch) = command else { continue };
                            self.dispatch(&mut pass, launch);
                        }
                    }
                }
            }
        };
        self.caught(|| self.encode(record)).map_err(failure("queue its work"))
    }

    fn wait(&self) -> Result<()> {
        self.device.poll(wgpu::PollType::wait_indefinitely()).map(drop).map_err(failure("finish its work"))
    }
}

fn failure<E: std::fmt::Display>(action: &str) -> impl Fn(E) -> Error {
    move |error| Error::system(format!("wgpu cannot {action}: {error}"))
}
