//! Refuses a program that needs a dtype which its GPU lacks, or larger or more buffers than the GPU has.

use tenweft_abi::{DType, Error, Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{Index, Int, Kind, Op};

use crate::lower::Program;
use crate::lower::ir::{Block, Kernel, Place, Stmt};

/// This is an eighth of the usual stack. PoCL adds several times as much for other variables, and crashes if the stack overflows.
const SOFTWARE_STACK_BYTES: usize = 1 << 20;

pub(crate) fn check_limits(program: &Program, target: &Target) -> Result<()> {
    if !target.is_gpu() {
        return Ok(());
    }
    let graph = &program.graph;
    for tensor in graph.inputs.iter().chain(&graph.fixed()).chain(&graph.outputs) {
        let name = format!("`{}`", tensor.name());
        require_dtype(tensor.dtype(), &name, target)?;
        if let Some(bytes) = constant_bytes(tensor) {
            require_array(bytes, &name, target)?;
        }
    }

    // Only slots of constant size can be checked here. The runtime checks the others when it allocates them.
    let unknown_sizes = vec![-1; graph.sizes.len()];
    let slots = program.bind.slots.iter().chain(&program.call.slots);
    if let Some(largest) = slots.filter_map(|bytes| bytes.evaluate(&unknown_sizes)).max() {
        require_array(largest.into(), "a temporary array", target)?;
    }

    for kernel in &program.kernels {
        let name = format!("the kernel of `{}`", kernel.name.0);
        check_buffers(kernel, &name, target)?;
        if has_wide_indices(kernel) {
            require_dtype(DType::I64, &name, target)?;
        }
        for block in Stmt::blocks(&kernel.body) {
            check_dtypes(block, &name, target)?;
        }
    }
    Ok(())
}

fn constant_bytes(tensor: &Tensor) -> Option<Int> {
    let mut bytes = tensor.dtype().bytes() as Int;
    for size in tensor.extents() {
        bytes = bytes.saturating_mul(size.as_constant()?);
    }
    Some(bytes)
}

fn check_buffers(kernel: &Kernel, name: &str, target: &Target) -> Result<()> {
    // Arguments that are only read can share a buffer.
    let most = target.limits().buffers;
    if kernel.bindings(most).iter().any(|binding| binding.is_written && binding.arguments.len() > 1) {
        let message = format!("{name} writes too many arrays: a kernel on {target} has {most} buffers in all");
        return Err(Error::invalid(message).help("put fewer stages in a `group`"));
    }

    let mut thread_bytes = 0;
    for buffer in &kernel.buffers {
        if let Place::Stack { elements } = buffer.place {
            thread_bytes += elements * buffer.dtype.bytes();
        }
    }
    let bytes = thread_bytes * kernel.block_shape().iter().product::<usize>();
    if target.limits().is_software && bytes > SOFTWARE_STACK_BYTES {
        let message = format!(
            "{name} has {bytes} bytes of local buffers in a block, and this device allows {SOFTWARE_STACK_BYTES}"
        );
        return Err(Error::invalid(message).help("use smaller tiles, or fewer threads"));
    }
    Ok(())
}

/// Whether an index uses a run-time size, or a number that does not fit 32 bits.
fn has_wide_indices(kernel: &Kernel) -> bool {
    let has_wide_number = |index: &Index| {
        let mut numbers = index.terms().iter().map(|term| term.coefficient).chain([index.constant()]);
        numbers.any(|number| i32::try_from(number).is_err())
    };
    !kernel.sizes().is_empty() || kernel.indices().into_iter().any(has_wide_number)
}

fn check_dtypes(block: &Block, name: &str, target: &Target) -> Result<()> {
    let nodes = &block.code.nodes;
    for node in nodes {
        let is_float_to_integer = match &node.kind {
            Kind::Apply(Op::Cast, source) => nodes[source[0].0].dtype.is_float() && !node.dtype.is_float(),
            _ => false,
        };
        if is_float_to_integer {
            // Such a cast saturates in 64 bits.
            require_dtype(DType::I64, name, target)?;
        } else if node.dtype != DType::F64 || !is_emulated_in_f64(&node.kind, target) {
            require_dtype(node.dtype, name, target)?;
        }
    }
    Ok(())
}

/// The norms and `cumsum` keep sums of `f32` in `f64`. So where a GPU lacks `f64`, WGSL has its basic arithmetic in integers.
fn is_emulated_in_f64<R>(kind: &Kind<R>, target: &Target) -> bool {
    use Op::*;
    let is_basic = match kind {
        Kind::Apply(Cast | Bitcast | Neg | Abs | Add | Sub | Mul | Div | Sqrt | Fma | Max | Min | Select, _) => true,
        Kind::Apply(op, _) => op.is_comparison(),
        _ => true,
    };
    is_basic && target.is_wgsl() && target.limits().has_i64
}

fn require_array(bytes: Int, name: &str, target: &Target) -> Result<()> {
    let most = target.limits().buffer_bytes;
    if bytes > most as Int {
        let message = format!("{name} takes {bytes} bytes of memory, and an array on {target} has at most {most}");
        return Err(Error::invalid(message).help("work on it in parts, or use another target"));
    }
    Ok(())
}

fn require_dtype(dtype: DType, user: &str, target: &Target) -> Result<()> {
    let limits = target.limits();
    let is_present = match dtype {
        // WGSL moves an `f64` as a `u64`.
        DType::F64 => limits.has_f64 && limits.has_i64,
        DType::I64 | DType::U64 => limits.has_i64,
        _ => true,
    };
    if is_present {
        return Ok(());
    }
    let help = "nothing is narrowed in silence: use a narrower dtype, or another target. docs/backends.md lists the operators \
                that use it inside";
    Err(Error::unavailable(format!("this {target} device lacks {dtype}, which {user} needs")).help(help))
}
