//! Stands for `wgpu/` without the feature `wgpu`.

use tenweft_abi::{Backend, Error, Result};

use crate::device::Gpu;

pub(super) fn open(_: Backend, _: usize) -> Result<&'static dyn Gpu> {
    Err(Error::unavailable("this tenweft was built without Metal and Vulkan").help("build it with `--features wgpu`"))
}
