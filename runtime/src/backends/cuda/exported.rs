//! Loads what was exported on another machine, if this GPU and its driver can run it.

use tenweft_abi::{Backend, Error, Plan, Result, Target};

use super::context::Context;
use super::kernels::CudaKernels;
use super::version::{CudaVersion, Image};
use crate::package::Package;

/// The version of the NVRTC that compiled a package's kernels, if it has any for a GPU.
pub fn compiler_of(package: &Package<'_>) -> Option<CudaVersion> {
    // A unit's last image is its PTX.
    let ptx = package.manifest.images.first()?.last()?;
    CudaVersion::of_ptx(package.span(ptx).ok()?)
}

/// Loads the kernels of a package that was exported for `target`.
pub(super) fn load(context: &'static Context, package: &Package<'_>, target: &Target) -> Result<CudaKernels> {
    if !context.target.runs(target) {
        let error = Error::unavailable(format!("it is for {target}, which this GPU cannot run"));
        return Err(error.help(format!("export it again for {}", context.target)));
    }
    check_shared_memory(&context.target, &package.manifest.plan)?;
    if let Some(compiler) = compiler_of(package) {
        check_driver(context, compiler, target)?;
    }
    let mut images = Vec::new();
    for spans in &package.manifest.images {
        // The driver needs an image aligned, as a fresh allocation is.
        images.push(spans.iter().map(|span| Ok(package.span(span)?.to_vec())).collect::<Result<_>>()?);
    }
    CudaKernels::load(context, &package.manifest.plan.kernels, &images)
}

fn check_shared_memory(gpu: &Target, plan: &Plan) -> Result<()> {
    let present = gpu.limits().shared_bytes;
    for kernel in &plan.kernels {
        let needed = kernel.scratch.count(&[])?;
        if needed > present {
            let name = &kernel.name;
            let message =
                format!("the kernel of `{name}` needs {needed} bytes of shared memory, and this GPU has {present}");
            return Err(Error::unavailable(message).help(format!("export it again for {gpu}")));
        }
    }
    Ok(())
}

/// Checks that the driver can load what `compiler` made for `target`.
fn check_driver(context: &Context, compiler: CudaVersion, target: &Target) -> Result<()> {
    // Machine code runs within one major version of the architecture. A later GPU needs the PTX.
    let image = match (context.target.backend(), target.backend()) {
        (Backend::Cuda(present), Backend::Cuda(exported)) if present / 10 == exported / 10 => Image::Cubin,
        _ => Image::Ptx,
    };
    let needed = compiler.needed_for(image);
    if context.driver < needed {
        let message = format!("NVRTC {compiler} compiled it, and the driver supports only CUDA {}", context.driver);
        let advice = format!("install {}, or export it again with an older NVRTC", needed.driver());
        return Err(Error::unavailable(message).help(advice));
    }
    Ok(())
}
