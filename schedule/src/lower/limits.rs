//! Refuses a program that needs a dtype which its GPU lacks, or larger or more buffers than that has.

use tenweft_abi::{DType, Error, Result, Target};
use tenweft_te::ir::{Index, Kind, Op};

use super::Program;
use super::ir::{Buffer, Kernel, Place, Stmt};

/// An eighth of the usual stack. PoCL adds several times as much for other variables, and crashes if it overflows.
const SOFTWARE_STACK_BYTES: usize = 1 << 20;

pub(super) fn check(program: &Program, target: &Target) -> Result<()> {
    if !target.is_gpu() {
        return Ok(());
    }
    let (graph, limits) = (&program.graph, target.limits());
    let most = limits.buffer_bytes;
    let too_large = |what: &str, bytes: i128| {
        let message = format!("{what} takes {bytes} bytes of memory, and an array on {target} has at most {most}");
        Err(Error::invalid(message).help("work on it in parts, or use another target"))
    };
    for tensor in graph.inputs.iter().chain(&graph.fixed()).chain(&graph.outputs) {
        let name = format!("`{}`", tensor.name());
        if !has(target, tensor.dtype()) {
            return Err(lacking(target, tensor.dtype(), &name));
        }
        let times = |bytes: i128, size: &Index| Some(bytes.saturating_mul(size.as_constant()?));
        match tensor.extents().iter().try_fold(tensor.dtype().bytes() as i128, times) {
            Some(bytes) if bytes > most as i128 => return too_large(&name, bytes),
            _ => {}
        }
    }
    let unknown = vec![-1; graph.sizes.len()];
    let slots = program.bind.slots.iter().chain(&program.call.slots).filter_map(|bytes| bytes.evaluate(&unknown));
    if let Some(bytes) = slots.map(i128::from).max().filter(|&bytes| bytes > most as i128) {
        return too_large("a temporary array", bytes);
    }
    program.kernels.iter().try_for_each(|kernel| check_kernel(kernel, target))
}

fn check_kernel(kernel: &Kernel, target: &Target) -> Result<()> {
    let (name, most) = (format!("the kernel of `{}`", kernel.name.0), target.limits().buffers);
    if kernel.bindings(most).iter().any(|binding| binding.is_written && binding.arguments.len() > 1) {
        let message = format!("{name} writes too many arrays: a kernel on {target} has {most} buffers in all");
        return Err(Error::invalid(message).help("put fewer stages in a `group`"));
    }
    let on_stack = |it: &Buffer| if let Place::Stack { elements } = it.place { elements * it.dtype.bytes() } else { 0 };
    let bytes = kernel.buffers.iter().map(on_stack).sum::<usize>() * kernel.block_shape().iter().product::<usize>();
    if target.limits().is_software && bytes > SOFTWARE_STACK_BYTES {
        let message = format!(
            "{name} has {bytes} bytes of local buffers in a block, and this device allows {SOFTWARE_STACK_BYTES}"
        );
        return Err(Error::invalid(message).help("use smaller tiles, or fewer threads"));
    }
    let need = |dtype: DType| if has(target, dtype) { Ok(()) } else { Err(lacking(target, dtype, &name)) };
    let is_wide = |index: &&Index| {
        index.terms().iter().map(|it| it.coefficient).chain([index.constant()]).any(|it| i32::try_from(it).is_err())
    };
    if !kernel.sizes().is_empty() || kernel.indices().iter().any(is_wide) {
        need(DType::I64)?;
    }
    for block in Stmt::blocks(&kernel.body) {
        for node in &block.code.nodes {
            let is_from_float = node.operands().first().is_some_and(|it| block.code.nodes[it.0].dtype.is_float());
            match &node.kind {
                Kind::Apply(Op::Cast, _) if is_from_float && !node.dtype.is_float() => need(DType::I64)?,
                kind if node.dtype == DType::F64 && is_emulated(kind, target) => {}
                _ => need(node.dtype)?,
            }
        }
    }
    Ok(())
}

/// The norms and `cumsum` keep sums of `f32` in `f64`, so WGSL has its arithmetic, in integers, where the GPU does not.
fn is_emulated<R>(kind: &Kind<R>, target: &Target) -> bool {
    use Op::*;
    let is_basic = |op: &Op| {
        op.is_comparison() || matches!(op, Cast | Neg | Abs | Add | Sub | Mul | Div | Sqrt | Fma | Max | Min | Select)
    };
    target.is_wgsl() && target.limits().has_i64 && !matches!(kind, Kind::Apply(op, _) if !is_basic(op))
}

fn has(target: &Target, dtype: DType) -> bool {
    match dtype {
        // WGSL moves an `f64` as a `u64`.
        DType::F64 => target.limits().has_f64 && target.limits().has_i64,
        DType::I64 => target.limits().has_i64,
        _ => true,
    }
}

fn lacking(target: &Target, dtype: DType, user: &str) -> Error {
    Error::unavailable(format!("this {target} device lacks {dtype}, which {user} needs"))
        .help("nothing is narrowed in silence: use a narrower dtype, or another target. docs/backends.md lists the operators that use it inside")
}
