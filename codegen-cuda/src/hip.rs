//! HIP for hiprtc: CUDA's language, without its PTX.

use tenweft_abi::Target;
use tenweft_codegen_c::{C, C_TEMPLATES, Dialect, GPU_TEMPLATES, Interface, Templates};

use crate::{COMMON, THREADS, kernel};

static TEMPLATES: Templates = Templates::new(&[include_str!("support/hip.h")]);

/// The dialect of AMD's GPUs.
pub static HIP: Dialect = Dialect {
    syntax: &C::PLAIN,
    directives: "",
    templates: &[&TEMPLATES, &COMMON, &GPU_TEMPLATES, &C_TEMPLATES],
    math_affixes: ["", "f"],
    opening,
    flags,
    gpu: Some(THREADS),
};

fn opening(interface: &Interface<'_>) -> (String, Vec<String>) {
    let (parameters, lines) = interface.by_table("", "__restrict__");
    kernel(interface, &parameters, lines)
}

/// The runtime adds the architecture.
fn flags(_: &Target) -> Vec<String> {
    ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-w"].map(String::from).to_vec()
}
