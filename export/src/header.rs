//! The header that users include. It stands alone, in C and in C++.

use tenweft_abi::Target;
use tenweft_abi::plan::GPU_ARRAY_ALIGNMENT;
use tenweft_runtime::{CudaVersion, Image};

use crate::interface::Interface;

/// `nvrtc` is the version that compiled a GPU's kernels.
pub(crate) fn print(interface: &Interface<'_>, target: &Target, nvrtc: Option<CudaVersion>) -> String {
    let name = interface.name;
    let needs = nvrtc.map(needed_driver).unwrap_or_default();
    let dlpack = include_str!("support/dlpack.h");
    let handle =
        if interface.has_params { format!("\ntypedef struct {name}_bound {name}_bound;\n") } else { String::new() };
    let mut functions = String::new();
    for function in &interface.functions {
        functions += &format!("\n/* {} */\n{};\n", function.comment, function.declaration());
    }
    format!(
            "/* The library {name}, which tenweft exported for {target}. Any number of threads may call it at once.{needs}
 *
 * Tensors are contiguous and row-major, and on a GPU start on a multiple of {GPU_ARRAY_ALIGNMENT} bytes. The caller allocates the
 * outputs, which overlap no other argument unless their function says so. */
#ifndef TENWEFT_LIBRARY_{name}
#define TENWEFT_LIBRARY_{name}

#include <stdint.h>

{dlpack}
#ifndef TENWEFT_OK
#define TENWEFT_OK 0
#define TENWEFT_INVALID 1     /* The arguments are wrong. */
#define TENWEFT_UNAVAILABLE 2 /* The processor or its driver cannot run the library. */
#define TENWEFT_SYSTEM 3      /* The system refused, as when memory runs out. */
#endif

#ifdef __cplusplus
extern \"C\" {{
#endif
{handle}{functions}
#ifdef __cplusplus
}}
#endif
#endif
"
        )
}

fn needed_driver(nvrtc: CudaVersion) -> String {
    let driver = nvrtc.needed_for(Image::Cubin).driver();
    format!("\n * It needs {driver}. A GPU of a later generation needs one that supports CUDA {nvrtc}.")
}
