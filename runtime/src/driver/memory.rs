//! A driver's buffers, and the pool that reuses them.

use std::collections::VecDeque;
use std::sync::Mutex;

use tenweft_abi::{Error, Result};

use super::interface::{BUFFER_GRANULE, Command, Driver};
use crate::device::{LESS_MEMORY, Memory};
use crate::os::lock;

/// Drivers are slow to allocate, and HIP waits for the GPU to free. So the latest buffers are kept for the next call's
/// outputs, up to this number and this many bytes in all.
const SPARE_BUFFERS: usize = 64;
const SPARE_BYTES: usize = 256 << 20;

/// A driver with its spare buffers.
pub(super) struct Pool<D: Driver> {
    pub driver: D,
    /// The name that opens the device.
    pub label: String,
    max_buffer_bytes: usize,
    /// The oldest comes first.
    spares: Mutex<VecDeque<Spare<D>>>,
}

struct Spare<D: Driver> {
    buffer: D::Buffer,
    bytes: usize,
}

impl<D: Driver> Pool<D> {
    pub fn new(driver: D, label: String, max_buffer_bytes: usize) -> Self {
        Self { driver, label, max_buffer_bytes, spares: Mutex::default() }
    }

    /// A buffer of at least `wanted` bytes, which holds anything.
    pub fn allocate(&'static self, wanted: usize) -> Result<Allocation<D>> {
        let most = self.max_buffer_bytes;
        let Some(bytes) = wanted.max(1).checked_next_multiple_of(BUFFER_GRANULE).filter(|&bytes| bytes <= most) else {
            let message = format!("{wanted} bytes are needed, and an array on {} has at most {most}", self.label);
            return Err(Error::system(message).help("work on it in parts, or use another target"));
        };
        let buffer = self.buffer(bytes).map_err(|error| error.context(format!("{bytes} bytes")).help(LESS_MEMORY))?;
        Ok(Allocation { pool: self, buffer: Some(buffer), bytes })
    }

    fn buffer(&self, bytes: usize) -> Result<D::Buffer> {
        let mut spares = lock(&self.spares);
        if let Some(position) = spares.iter().rposition(|spare| spare.bytes == bytes)
            && let Some(spare) = spares.remove(position)
        {
            return Ok(spare.buffer);
        }
        if let Ok(buffer) = self.driver.allocate(bytes) {
            return Ok(buffer);
        }
        // The spares may be what fills the device. Their memory is free once the work that uses them is done.
        spares.clear();
        self.driver.wait()?;
        self.driver.allocate(bytes)
    }

    fn give_back(&self, buffer: D::Buffer, bytes: usize) {
        if bytes > SPARE_BYTES {
            return;
        }
        let mut spares = lock(&self.spares);
        spares.push_back(Spare { buffer, bytes });
        while spares.len() > SPARE_BUFFERS || spares.iter().map(|spare| spare.bytes).sum::<usize>() > SPARE_BYTES {
            spares.pop_front();
        }
    }
}

/// A buffer. Its [`Memory::address`] is the address of this struct, which must not move while that is in use.
pub(super) struct Allocation<D: Driver> {
    pool: &'static Pool<D>,
    /// It is absent only while the allocation is dropped.
    buffer: Option<D::Buffer>,
    pub bytes: usize,
}

impl<D: Driver> Allocation<D> {
    /// # Safety
    /// `address` must be that of an allocation of this driver, which outlives `'a`.
    pub unsafe fn at<'a>(address: usize) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*std::ptr::with_exposed_provenance(address) }
    }

    pub fn buffer(&self) -> &D::Buffer {
        self.buffer.as_ref().expect("only `drop` takes the buffer")
    }
}

impl<D: Driver> Memory for Allocation<D> {
    fn address(&self) -> usize {
        std::ptr::from_ref(self).expose_provenance()
    }

    fn clear(&mut self) -> Result<()> {
        // SAFETY: the buffer is that large.
        unsafe { self.pool.driver.submit(&[Command::Clear { buffer: self.buffer(), bytes: self.bytes }]) }
    }

    fn try_clone(&self) -> Result<Box<dyn Memory>> {
        let copy = self.pool.allocate(self.bytes)?;
        let command = Command::Copy { from: self.buffer(), to: copy.buffer(), offset: 0, bytes: self.bytes };
        // SAFETY: both buffers are that large.
        unsafe { self.pool.driver.submit(&[command]) }?;
        Ok(Box::new(copy))
    }
}

impl<D: Driver> Drop for Allocation<D> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.pool.give_back(buffer, self.bytes);
        }
    }
}
