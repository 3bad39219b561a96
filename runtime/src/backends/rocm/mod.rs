//! AMD's GPUs, through HIP's module API and hiprtc. Both are loaded when they are first needed.

mod driver;
mod hip;
mod hiprtc;
mod libraries;

use driver::Rocm;
use hip::Hip;
pub use hiprtc::Hiprtc;
use tenweft_abi::Result;

use crate::device::{Gpu, Opened};
use crate::driver::{Description, DriverGpu};

pub(super) fn open(number: usize) -> Result<&'static dyn Gpu> {
    static OPENED: Opened<DriverGpu<Rocm>> = Opened::new();
    let gpu = OPENED.get(number, || {
        let hip = Hip::open(number)?;
        let (name, target) = hip.describe()?;
        let hiprtc = Hiprtc::find(&target)?;
        let description = Description { name, compiler: hiprtc.to_string(), target };
        Ok(DriverGpu::new(format!("rocm:{number}"), Rocm { hip, hiprtc }, description))
    })?;
    Ok(gpu)
}
