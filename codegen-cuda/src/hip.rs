//! HIP for hiprtc: CUDA's language, without its PTX.

use tenweft_abi::Target;
use tenweft_codegen_c::{C, C_TEMPLATES, Dialect, GPU_TEMPLATES, Interface, Opening, Templates};

use crate::{COMMON_TEMPLATES, MATH_NAMES, THREADS, kernel_opening};

static TEMPLATES: Templates = Templates::new(&[include_str!("support/hip.h")]);

/// The dialect of AMD's GPUs.
pub static HIP: Dialect = Dialect {
    syntax: &C::PLAIN,
    directives: "",
    templates: &[&TEMPLATES, &COMMON_TEMPLATES, &GPU_TEMPLATES, &C_TEMPLATES],
    math_names: MATH_NAMES,
    opening,
    flags,
    gpu: Some(THREADS),
};

fn opening(interface: &Interface<'_>) -> Opening {
    kernel_opening(interface, &interface.table_parameters("", "__restrict__"), interface.unpack_table(""))
}

/// The runtime adds the architecture.
fn flags(_: &Target) -> Vec<String> {
    ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-w"].map(String::from).to_vec()
}
