//! Makes pipelines of WGSL, and encodes commands for them.

use std::num::NonZeroU64;

use pollster::block_on;
use tenweft_abi::Result;
use tenweft_abi::plan::Kernel;
use wgpu::Buffer;

use super::connection::{Connection, failure};
use super::loop_alarm::LoopAlarm;
use crate::compile::refused;
use crate::device::Code;
use crate::driver::{Command, Dispatch, Driver};

/// The size of a word of the table.
const TABLE_WORD_BYTES: u64 = 8;

pub(super) struct Wgpu {
    connection: Connection,
    /// The most workgroups along an axis of the grid.
    grid_width: usize,
    alarm: Option<LoopAlarm>,
}

pub(super) struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    /// The layout of the first bind group: the table, and then the kernel's bindings.
    layout: wgpu::BindGroupLayout,
}

impl Driver for Wgpu {
    type Buffer = Buffer;
    type Kernel = Pipeline;

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.connection.catch(|| self.connection.storage_buffer(bytes)).map_err(failure("allocate memory"))
    }

    fn write(&self, buffer: &Buffer, source: &[u8]) -> Result<()> {
        self.connection.write(buffer, source)
    }

    fn read(&self, buffer: &Buffer, destination: &mut [u8]) -> Result<()> {
        self.connection.read(buffer, destination)
    }

    fn load(&self, code: Code<'_>, kernels: &[&Kernel]) -> Result<Vec<Pipeline>> {
        let module = self.translate(&code.source().source)?;
        let pipelines = self.connection.catch(|| kernels.iter().map(|kernel| self.pipeline(&module, kernel)).collect());
        pipelines.map_err(|error| refused("the GPU's driver", &error.to_string()))
    }

    unsafe fn submit(&self, commands: &[Command<'_, Self>]) -> Result<()> {
        let queue = || {
            let outcome = self.connection.catch(|| self.connection.submit(|encoder| self.encode(encoder, commands)));
            outcome.map_err(failure("queue its work"))
        };
        match &self.alarm {
            Some(alarm) => alarm.watch(&self.connection, queue),
            None => queue(),
        }
    }

    fn wait(&self) -> Result<()> {
        self.connection.wait()
    }
}

impl Wgpu {
    pub fn new(connection: Connection, cuts_loops: bool) -> Self {
        let grid_width = connection.device.limits().max_compute_workgroups_per_dimension as usize;
        let alarm = if cuts_loops { Some(LoopAlarm::new(&connection)) } else { None };
        Self { connection, grid_width, alarm }
    }

    /// Has naga read the source.
    fn translate(&self, source: &str) -> Result<wgpu::ShaderModule> {
        let descriptor = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
        let no_checks = wgpu::ShaderRuntimeChecks::unchecked();
        // A module that has failed is kept too, since it holds naga's messages.
        let mut attempt = None;
        let outcome = self.connection.catch(|| {
            // SAFETY: the compiler proved the accesses in bounds, every loop ends, and the routines guard each division.
            let module = unsafe { self.connection.device.create_shader_module_trusted(descriptor, no_checks) };
            attempt = Some(module.clone());
            module
        });
        outcome.map_err(|error| {
            let mut log = error.to_string();
            if let Some(module) = &attempt {
                for message in block_on(module.get_compilation_info()).messages {
                    log += &message.message;
                }
            }
            refused("naga", &log)
        })
    }

    fn pipeline(&self, module: &wgpu::ShaderModule, kernel: &Kernel) -> Pipeline {
        let is_table_written = false;
        let mut written = vec![is_table_written];
        written.extend(kernel.bindings.iter().map(|binding| binding.is_written));
        let layout = self.connection.layout(&written);
        let mut layouts = vec![Some(&layout)];
        if let Some(alarm) = &self.alarm {
            layouts.push(Some(&alarm.layout));
        }
        let device = &self.connection.device;
        let groups = wgpu::PipelineLayoutDescriptor { label: None, bind_group_layouts: &layouts, immediate_size: 0 };
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&kernel.symbol),
            layout: Some(&device.create_pipeline_layout(&groups)),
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

    /// Consecutive dispatches share one pass.
    fn encode(&self, encoder: &mut wgpu::CommandEncoder, commands: &[Command<'_, Self>]) {
        let mut commands = commands.iter().peekable();
        while let Some(command) = commands.next() {
            match *command {
                Command::Clear { buffer, bytes } => encoder.clear_buffer(buffer, 0, Some(bytes as u64)),
                Command::Copy { from, to, offset, bytes } => {
                    encoder.copy_buffer_to_buffer(from, 0, to, offset as u64, bytes as u64);
                }
                Command::Dispatch(ref first) => {
                    let mut pass = encoder.begin_compute_pass(&Default::default());
                    self.dispatch(&mut pass, first);
                    while let Some(Command::Dispatch(next)) = commands.peek() {
                        self.dispatch(&mut pass, next);
                        commands.next();
                    }
                }
            }
        }
    }

    fn dispatch(&self, pass: &mut wgpu::ComputePass<'_>, dispatch: &Dispatch<'_, Self>) {
        let row = wgpu::BufferBinding {
            buffer: dispatch.table,
            offset: TABLE_WORD_BYTES * dispatch.row.start as u64,
            size: NonZeroU64::new(TABLE_WORD_BYTES * dispatch.row.len() as u64),
        };
        let mut resources = vec![wgpu::BindingResource::Buffer(row)];
        resources.extend(dispatch.buffers.iter().map(|buffer| buffer.as_entire_binding()));
        pass.set_pipeline(&dispatch.kernel.pipeline);
        pass.set_bind_group(0, &self.connection.group(&dispatch.kernel.layout, resources), &[]);
        if let Some(alarm) = &self.alarm {
            pass.set_bind_group(1, &alarm.group, &[]);
        }
        // Tasks that do not fit along one axis of the grid fill a rectangle.
        let height = dispatch.tasks.div_ceil(self.grid_width);
        let width = dispatch.tasks.div_ceil(height);
        pass.dispatch_workgroups(width as u32, height as u32, 1);
    }
}
