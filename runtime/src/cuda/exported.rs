//! Whether a GPU and its driver can run what was exported on another machine.

use tenweft_abi::{Backend, Error, Plan, Result, Target};

use super::{Cuda, CudaVersion, Image};
use crate::gpu::Gpu;
use crate::kernels::count;
use crate::package::Package;

/// The version of the NVRTC that compiled a package's kernels, if it has any for a GPU.
pub fn compiler_of(package: &Package<'_>) -> Option<CudaVersion> {
    // A unit's last image is its PTX.
    let ptx = package.manifest.images.first()?.last()?;
    CudaVersion::of_ptx(package.span(ptx).ok()?)
}

impl Cuda {
    /// The GPU must have the instructions of `target`, for which the package was exported.
    pub(crate) fn check_package(&self, package: &Package<'_>, target: &Target) -> Result<()> {
        self.check_shared_memory(&package.manifest.plan)?;
        let Some(compiler) = compiler_of(package) else { return Ok(()) };
        // Machine code runs within one major version of the architecture. A later GPU needs the PTX.
        let image = match (self.target().backend(), target.backend()) {
            (Backend::Cuda(present), Backend::Cuda(exported)) if present / 10 == exported / 10 => Image::Cubin,
            _ => Image::Ptx,
        };
        let needed = compiler.needed_for(image);
        if self.driver < needed {
            let message = format!("NVRTC {compiler} compiled it, and the driver supports only CUDA {}", self.driver);
            let advice = format!("install {}, or export it again with an older NVRTC", needed.driver());
            return Err(Error::unavailable(message).help(advice));
        }
        Ok(())
    }

    fn check_shared_memory(&self, plan: &Plan) -> Result<()> {
        let present = self.target().limits().shared_bytes;
        for kernel in &plan.kernels {
            let needed = count(&kernel.scratch, &[])?;
            if needed > present {
                let message = format!(
                    "the kernel of `{}` needs {needed} bytes of shared memory, and this GPU has {present}",
                    kernel.name
                );
                return Err(Error::unavailable(message).help(format!("export it again for {}", self.target())));
            }
        }
        Ok(())
    }
}
