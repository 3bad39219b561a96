//! A driver as a [`Gpu`], and its memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tenweft_abi::{Error, Plan, Result, Target};

use super::launch::Program;
use super::{Command, Description, Driver};
use crate::gpu::{Compiling, Gpu, LESS_MEMORY, Memory};
use crate::kernels::Kernels;

/// Drivers are slow to allocate, and HIP waits for the GPU to free, so the latest buffers are kept for the next call's outputs.
const SPARE_BUFFERS: usize = 64;
const SPARE_BYTES: usize = 256 << 20;

pub(super) struct Queue<D: Driver> {
    pub driver: D,
    label: String,
    description: Description,
    /// With their sizes, oldest first.
    spare: Mutex<VecDeque<(usize, D::Buffer)>>,
}

impl<D: Driver> Queue<D> {
    pub fn new(kind: &str, number: usize, opened: Result<(D, Description)>) -> Result<Self> {
        let (driver, description) = opened?;
        Ok(Self { driver, label: format!("{kind}:{number}"), description, spare: Mutex::default() })
    }

    fn spare(&self) -> MutexGuard<'_, VecDeque<(usize, D::Buffer)>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn allocation(&'static self, wanted: usize) -> Result<Allocation<D>> {
        let most = self.target().limits().buffer_bytes;
        let Some(bytes) = wanted.max(1).checked_next_multiple_of(16).filter(|&bytes| bytes <= most) else {
            let message = format!("{wanted} bytes are needed, and an array on {} has at most {most}", self.label);
            return Err(Error::system(message).help("work on it in parts, or use another target"));
        };
        let mut spare = self.spare();
        let kept = spare.iter().rposition(|(size, _)| *size == bytes).and_then(|position| spare.remove(position));
        let buffer = match kept {
            Some((_, buffer)) => buffer,
            None => {
                let without_spares = |_| {
                    spare.clear();
                    self.driver.wait().and_then(|()| self.driver.allocate(bytes))
                };
                let allocated = self.driver.allocate(bytes).or_else(without_spares);
                allocated.map_err(|error| error.context(format!("{bytes} bytes")).help(LESS_MEMORY))?
            }
        };
        Ok(Allocation { queue: self, buffer: Some(buffer), bytes })
    }
}

impl<D: Driver> Gpu for Queue<D> {
    fn label(&self) -> String {
        self.label.clone()
    }

    fn name(&self) -> &str {
        &self.description.name
    }

    fn target(&self) -> &Target {
        &self.description.target
    }

    fn allocate(&'static self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.allocation(bytes)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.driver.wait()
    }

    unsafe fn read(&self, address: usize, destination: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.driver.read(unsafe { Allocation::<D>::at(address) }.buffer(), destination)
    }

    unsafe fn write(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.driver.write(unsafe { Allocation::<D>::at(address) }.buffer(), source)
    }
}

impl<D: Driver> Compiling for Queue<D> {
    fn compiler(&self) -> &str {
        &self.description.compiler
    }

    fn load(&'static self, plan: &Plan) -> Result<Arc<dyn Kernels>> {
        Ok(Arc::new(Program::load(plan, self)?))
    }
}

/// A buffer. Its [`Memory::address`] is its own, so it must not move while that is in use.
pub(super) struct Allocation<D: Driver> {
    queue: &'static Queue<D>,
    /// Until it is dropped.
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
        self.buffer.as_ref().expect("only `drop` takes it")
    }
}

impl<D: Driver> Memory for Allocation<D> {
    fn gpu(&self) -> &'static dyn Gpu {
        self.queue
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).expose_provenance()
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn clear(&mut self) -> Result<()> {
        // SAFETY: the buffer is that large.
        unsafe { self.queue.driver.submit(&[Command::Clear { buffer: self.buffer(), bytes: self.bytes }]) }
    }

    fn try_clone(&self) -> Result<Box<dyn Memory>> {
        let copy = self.queue.allocation(self.bytes)?;
        let command = Command::Copy { from: self.buffer(), to: copy.buffer(), offset: 0, bytes: self.bytes };
        // SAFETY: both buffers are that large.
        unsafe { self.queue.driver.submit(&[command]) }?;
        Ok(Box::new(copy))
    }
}

impl<D: Driver> Drop for Allocation<D> {
    fn drop(&mut self) {
        let mut spare = self.queue.spare();
        spare.extend(self.buffer.take().filter(|_| self.bytes <= SPARE_BYTES).map(|buffer| (self.bytes, buffer)));
        while spare.len() > SPARE_BUFFERS || spare.iter().map(|(bytes, _)| bytes).sum::<usize>() > SPARE_BYTES {
            spare.pop_front();
        }
    }
}
