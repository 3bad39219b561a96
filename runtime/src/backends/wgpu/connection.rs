//! A device with its queue: buffers, copies and waiting, with `wgpu`'s panics turned into errors.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock, mpsc};

use pollster::block_on;
use tenweft_abi::{Error, Result};
use wgpu::{Buffer, BufferUsages, ErrorFilter};

/// `wgpu` copies only whole words of this size.
const WORD_BYTES: usize = 4;

pub(super) struct Connection {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    /// Why the device was lost. No other call reports that.
    loss: Arc<OnceLock<String>>,
}

impl Connection {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        let loss = Arc::<OnceLock<String>>::default();
        let noted_loss = loss.clone();
        device.set_device_lost_callback(move |_, cause| {
            let _ = noted_loss.set(cause);
        });
        Self { device, queue, loss }
    }

    /// The result of `work`, or the first error that it caused. Outside such a scope, `wgpu` panics at an error.
    pub fn catch<T>(&self, work: impl FnOnce() -> T) -> Result<T, wgpu::Error> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let mut outcome = Ok(work());
        // Every scope must be popped, and the innermost first.
        for scope in scopes.into_iter().rev() {
            if let Some(error) = block_on(scope.pop())
                && outcome.is_ok()
            {
                outcome = Err(error);
            }
        }
        outcome
    }

    /// A buffer that kernels and copies can use.
    pub fn storage_buffer(&self, bytes: usize) -> Buffer {
        self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    fn buffer(&self, bytes: usize, usage: BufferUsages) -> Buffer {
        let descriptor = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
        self.device.create_buffer(&descriptor)
    }

    /// The layout of a group of buffers, given whether each is written.
    pub fn layout(&self, written: &[bool]) -> wgpu::BindGroupLayout {
        let mut entries = Vec::new();
        for (binding, &is_written) in (0..).zip(written) {
            let ty = wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !is_written },
                has_dynamic_offset: false,
                min_binding_size: None,
            };
            entries.push(wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty,
                count: None,
            });
        }
        self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
    }

    /// A group of buffers, in the order of their bindings.
    pub fn group(&self, layout: &wgpu::BindGroupLayout, resources: Vec<wgpu::BindingResource<'_>>) -> wgpu::BindGroup {
        let entries: Vec<_> =
            (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
    }

    /// Queues the commands that `record` encodes.
    pub fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        record(&mut encoder);
        self.queue.submit([encoder.finish()]);
    }

    /// Fills the start of a buffer.
    pub fn write(&self, buffer: &Buffer, source: &[u8]) -> Result<()> {
        let (words, rest) = source.split_at(source.len() / WORD_BYTES * WORD_BYTES);
        let mut last_word = rest.to_vec();
        last_word.resize(rest.len().next_multiple_of(WORD_BYTES), 0);
        let outcome = self.catch(|| {
            self.queue.write_buffer(buffer, 0, words);
            self.queue.write_buffer(buffer, words.len() as u64, &last_word);
            // The queue keeps its copy of the bytes until something is submitted.
            self.queue.submit([]);
        });
        outcome.map_err(failure("copy to the GPU"))
    }

    /// Waits for all work so far, and copies the start of a buffer.
    pub fn read(&self, buffer: &Buffer, destination: &mut [u8]) -> Result<()> {
        const ACTION: &str = "copy from the GPU";
        let bytes = destination.len().next_multiple_of(WORD_BYTES);
        let (sender, mapped) = mpsc::channel();
        let staging = self.catch(|| {
            let staging = self.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
            self.submit(|encoder| encoder.copy_buffer_to_buffer(buffer, 0, &staging, 0, bytes as u64));
            staging.map_async(wgpu::MapMode::Read, .., move |outcome| {
                let _ = sender.send(outcome);
            });
            staging
        });
        let staging = staging.map_err(failure(ACTION))?;
        self.wait()?;
        let mapping = mapped.recv().map_err(failure(ACTION))?;
        mapping.map_err(failure(ACTION))?;
        let contents = staging.get_mapped_range(..).map_err(failure(ACTION))?;
        destination.copy_from_slice(&contents[..destination.len()]);
        Ok(())
    }

    /// Waits for all work so far.
    pub fn wait(&self) -> Result<()> {
        // If the device is lost, as when a watchdog ends a long kernel, `poll` panics.
        let polled = panic::catch_unwind(AssertUnwindSafe(|| self.device.poll(wgpu::PollType::wait_indefinitely())));
        match (polled, self.loss.get()) {
            (Ok(status), None) => status.map(drop).map_err(failure("finish its work")),
            (_, cause) => {
                let cause = cause.map_or("its driver failed", String::as_str);
                Err(Error::system(format!("the GPU was lost: {cause}"))
                    .help("a GPU that drives a display may end a kernel that runs for seconds"))
            }
        }
    }
}

/// Turns one of `wgpu`'s errors into ours. `action` is what the GPU was to do.
pub(super) fn failure<E: std::fmt::Display>(action: &str) -> impl Fn(E) -> Error {
    move |error| Error::system(format!("wgpu cannot {action}: {error}"))
}
