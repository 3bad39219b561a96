//! Lavapipe ends a thread's loops after 65,535 iterations in all, and says nothing. There kernels set a word if it did.

use std::sync::{Mutex, PoisonError};

use tenweft_abi::{Error, Result};
use wgpu::BufferUsages;

use super::{Wgpu, layout};
use crate::drivers::Driver;

/// The word, as the second bind group of every kernel.
pub(super) struct LoopAlarm {
    pub layout: wgpu::BindGroupLayout,
    pub group: wgpu::BindGroup,
    /// Held from a call's first kernel until the word is read, so that it blames the right one.
    word: Mutex<wgpu::Buffer>,
}

impl LoopAlarm {
    pub fn new(device: &wgpu::Device) -> Self {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let word =
            device.create_buffer(&wgpu::BufferDescriptor { label: None, size: 4, usage, mapped_at_creation: false });
        let (layout, entries) =
            (layout(device, [true]), [wgpu::BindGroupEntry { binding: 0, resource: word.as_entire_binding() }]);
        let group =
            device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout: &layout, entries: &entries });
        Self { layout, group, word: Mutex::new(word) }
    }

    /// Waits for what `work` queues, and fails if its loops were cut.
    pub fn watch(&self, gpu: &Wgpu, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (word, mut value) = (self.word.lock().unwrap_or_else(PoisonError::into_inner), [0; 4]);
        work()?;
        gpu.read(&word, &mut value)?;
        if value == [0; 4] {
            return Ok(());
        }
        gpu.write(&word, &[0; 4])?;
        Err(Error::system("lavapipe cut a kernel's loops short: it allows a thread 65,535 iterations")
            .help("on a CPU, use the `cpu` target"))
    }
}
