//! Whose memory an array is in.
//!
//! `Location` has more methods in the layers that they need: `open` in `backends`, `upload`, `zeros` and `check` in
//! `array`, and `load` in `files`.

use std::time::{Duration, Instant};
use std::{fmt, ptr};

use tenweft_abi::Result;

use super::gpu::{Gpu, Interconnect};

/// Where arrays live and a module runs: the host, or one GPU.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Location {
    #[doc(hidden)]
    Host,
    #[doc(hidden)]
    Gpu(&'static dyn Gpu),
}

impl Location {
    /// Copies bytes to the host. On a GPU it waits for all work so far, unless there are no bytes.
    ///
    /// # Safety
    /// As many bytes as `destination` has must be here at `address`.
    pub(crate) unsafe fn read(self, address: usize, destination: &mut [u8]) -> Result<()> {
        if destination.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Host => {
                    destination.as_mut_ptr().copy_from(ptr::with_exposed_provenance(address), destination.len())
                }
                Self::Gpu(gpu) => gpu.read(address, destination)?,
            }
        }
        Ok(())
    }

    /// Copies bytes from the host.
    ///
    /// # Safety
    /// As for [`Self::read`], and nothing else may use the bytes at `address`.
    pub(crate) unsafe fn write(self, address: usize, source: &[u8]) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Host => source.as_ptr().copy_to(ptr::with_exposed_provenance_mut(address), source.len()),
                Self::Gpu(gpu) => gpu.write(address, source)?,
            }
        }
        Ok(())
    }

    /// How long the device takes over what `work` runs or queues.
    pub(crate) fn time(self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        match self {
            Self::Host => {
                let start = Instant::now();
                work()?;
                Ok(start.elapsed())
            }
            Self::Gpu(gpu) => gpu.time(Box::new(work)),
        }
    }

    pub(crate) fn interconnect(self) -> Option<&'static dyn Interconnect> {
        match self {
            Self::Host => None,
            Self::Gpu(gpu) => gpu.interconnect(),
        }
    }
}

impl PartialEq for Location {
    fn eq(&self, other: &Self) -> bool {
        match (*self, *other) {
            (Self::Host, Self::Host) => true,
            (Self::Gpu(first), Self::Gpu(second)) => ptr::addr_eq(first, second),
            _ => false,
        }
    }
}

impl Eq for Location {}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the host"),
            Self::Gpu(gpu) => f.write_str(&gpu.label()),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl AsRef<Location> for Location {
    fn as_ref(&self) -> &Location {
        self
    }
}
