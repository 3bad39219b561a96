//! Metal and Vulkan, through `wgpu`.

mod adapter;
mod loop_alarm;

use std::num::NonZeroU64;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock, mpsc};

pub(super) use adapter::open;
use loop_alarm::LoopAlarm;
use pollster::block_on;
use tenweft_abi::plan::{self, Unit};
use tenweft_abi::{Error, Result};
use wgpu::{Buffer, BufferUsages, ErrorFilter};

use super::{Command, Driver, Launch, refused};

pub(super) struct Wgpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// The most workgroups along an axis of the grid.
    grid_width: usize,
    alarm: Option<LoopAlarm>,
    /// Why the device was lost. No other call reports that.
    loss: Arc<OnceLock<String>>,
}

pub(super) struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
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
        let layout = layout(&self.device, [false].into_iter().chain(kernel.bindings.iter().map(|it| it.is_written)));
        let layouts: Vec<_> = [&layout].into_iter().chain(self.alarm.iter().map(|it| &it.layout)).map(Some).collect();
        let groups = wgpu::PipelineLayoutDescriptor { label: None, bind_group_layouts: &layouts, immediate_size: 0 };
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
        self.alarm.iter().for_each(|alarm| pass.set_bind_group(1, &alarm.group, &[]));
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
        let mut translated = None;
        let outcome = self.caught(|| translated.insert(translate()).clone());
        let module = outcome.map_err(|error| {
            let messages = translated.iter().flat_map(|module| block_on(module.get_compilation_info()).messages);
            refused("naga", &messages.fold(error.to_string(), |log, it| log + &it.message))
        })?;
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
        let queue = || self.caught(|| self.encode(record)).map_err(failure("queue its work"));
        if let Some(alarm) = &self.alarm { alarm.watch(self, queue) } else { queue() }
    }

    fn wait(&self) -> Result<()> {
        // If the device is lost, as when a watchdog ends a long kernel, `poll` panics.
        let polled = panic::catch_unwind(AssertUnwindSafe(|| self.device.poll(wgpu::PollType::wait_indefinitely())));
        match (polled, self.loss.get()) {
            (Ok(status), None) => status.map(drop).map_err(failure("finish its work")),
            (_, cause) => {
                Err(Error::system(format!("the GPU was lost: {}", cause.map_or("its driver failed", |it| it)))
                    .help("a GPU that drives a display may end a kernel that runs for seconds"))
            }
        }
    }
}

/// That of a group of buffers, given whether each is written.
fn layout(device: &wgpu::Device, written: impl IntoIterator<Item = bool>) -> wgpu::BindGroupLayout {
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
    let entries: Vec<_> = (0..).zip(written).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
}

fn failure<E: std::fmt::Display>(action: &str) -> impl Fn(E) -> Error {
    move |error| Error::system(format!("wgpu cannot {action}: {error}"))
}
