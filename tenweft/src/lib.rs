//! A tensor expression compiler: say what to compute, optionally how, and get fused native kernels.
//!
//! ```
//! use tenweft::ndarray::array;
//! use tenweft::prelude::*;
//!
//! let x = te::placeholder("x", (te::var("rows"), 2), DType::F32)?;
//! let norm = te::compute("norm", &x.shape()[0], |[i]| te::sum(2, |[k]| x.at((i, k)).pow(2)).sqrt())?;
//!
//! let cpu = Device::open("cpu")?;
//! let module = compile([&x], [&norm], &cpu)?;
//! let results = module.run([cpu.upload(&array![[3.0_f32, 4.0], [5.0, 12.0]])?])?;
//! assert_eq!(results[0].to_ndarray::<f32>()?, array![5.0, 13.0].into_dyn());
//! # Ok::<(), Error>(())
//! ```

mod build;

mod constant;
mod device;
pub mod dist;
mod evaluator;
pub mod gguf;
mod gradient_check;
mod keys;
mod module;
pub mod nn;
pub mod onnx;
mod program;
mod tune;

pub use build::{Lowered, build, compile, lower};
pub use device::Device;
pub use gradient_check::{GradientCheck, check_gradients};
pub use module::Module;
pub use program::{Program, Supplied};
pub use tenweft_abi::{DType, Element, Error, ErrorKind, Precision, Result, Target};
pub use tenweft_runtime::{NdArray, Port, Profile, set_flush_subnormals};
#[doc(hidden)]
pub use tenweft_schedule::{pass_names, print_after};
pub use tenweft_te::{Expr, Size, Tensor};
pub use tenweft_text::Graph;
pub use tune::{Tuning, TuningProgress, tune};
#[doc(hidden)]
pub use {build::output_types, tenweft_text::Given};
pub use {half, ndarray};

/// What to compute: tensors defined by expressions over their indices.
pub mod te {
    pub use tenweft_te::{
        Expr, IndexVar, IntoIndices, IntoShape, LoopOptions, LoopResults, Operand, Size, Step, Tensor, assign, compute,
        compute_dyn, compute_tuple, grad, max, min, param, placeholder, prod, recur, recur_with, reduce, same_size,
        scan, scatter, scatter_add, scatter_max, scatter_min, scatter_prod, size_placeholder, sum, sum_between, var,
        var_with_hint,
    };

    pub use crate::constant::{Values, constant};
}

/// Operators, each defined with [`te`]. They broadcast and promote as PyTorch's do.
pub mod topi {
    pub use tenweft_text::call;
    pub use tenweft_topi::operators::*;
}

/// How to compute it: the primitives of a [`Schedule`](schedule::Schedule), and the default rules.
pub mod schedule {
    pub use tenweft_schedule::{Binding, Loop, Schedule, Scope, Trace, auto, gemm, injective, reduce};

    pub use crate::build::tuned;
}

/// What most programs need.
pub mod prelude {
    pub use crate::schedule::{Binding, Schedule, Scope};
    pub use crate::{
        DType, Device, Error, Expr, Module, NdArray, Precision, Program, Result, Size, Target, Tensor, Tuning, build,
        compile, lower, schedule, te, topi, tune,
    };
}
