//! What only GPUs need: barriers around shared buffers, and the limits of a block.

use tenweft_abi::{Error, Result, Target, list};

use super::ir::{BufferId, Kernel, Place, Stmt};
use crate::Schedule;
use crate::schedule::{Mode, Placement};

/// The limits of every CUDA device from compute capability 5.0 on, for statically sized shared memory.
const MAX_THREADS: usize = 1024;
const MAX_THREADS_IN_Z: usize = 64;
const MAX_SHARED_BYTES: usize = 48 << 10;

/// `body`, after the threads of a block have filled `buffers` together.
///
/// One barrier comes between the fill and the first read, and one between the last read and the next
/// iteration's fill. Buffers that are filled side by side share both.
pub(super) fn synchronized(mut fill: Vec<Stmt>, buffers: &[BufferId], body: Vec<Stmt>) -> Vec<Stmt> {
    let straight = straight_line(&body);
    let reads = |stmt: &Stmt| {
        let blocks = Stmt::blocks(std::slice::from_ref(stmt));
        blocks.iter().any(|block| block.code.reads().any(|load| buffers.contains(&load.buffer)))
    };
    let is_barrier = |stmt: Option<&&Stmt>| matches!(stmt, Some(Stmt::Barrier));
    let is_published = is_barrier(straight.iter().find(|stmt| matches!(stmt, Stmt::Barrier) || reads(stmt)));
    let is_released = is_barrier(straight.last());
    fill.extend((!is_published).then_some(Stmt::Barrier));
    fill.extend(body);
    fill.extend((!is_released).then_some(Stmt::Barrier));
    fill
}

/// The statements that are certain to run, in order.
fn straight_line(body: &[Stmt]) -> Vec<&Stmt> {
    body.iter()
        .flat_map(|stmt| if let Stmt::Allocate { body, .. } = stmt { straight_line(body) } else { vec![stmt] })
        .collect()
}

/// Checks that the target has what the schedule's bindings need.
pub(super) fn check_bindings(schedule: &Schedule, target: &Target) -> Result<()> {
    for id in schedule.ids().filter(|&id| matches!(schedule[id].placement, Placement::Root | Placement::At(..))) {
        let (stage, nest) = (&schedule[id], &schedule[id].nest);
        for &own in &nest.order {
            let Mode::Bound(binding) = nest[own].mode else { continue };
            let bound = format!("bind: `{}.{}` is bound to {binding}", stage.name, nest[own].name);
            if !target.is_gpu() {
                return Err(
                    Error::invalid(format!("{bound}, and {target} is not a GPU")).help("use `parallel` on a CPU")
                );
            }
            let extent = &nest.extents(&stage.stage().extents())[own.0];
            if binding.is_thread() && stage.placement == Placement::Root && extent.as_constant().is_none() {
                let error = Error::invalid(format!("{bound}, and its extent, {extent}, is not known until a call"));
                return Err(error.help("split it, and bind the inner loop"));
            }
        }
    }
    Ok(())
}

/// Checks that a block can hold the kernel.
pub(super) fn check_limits(kernel: &Kernel) -> Result<()> {
    let refuse = |primitive: &str, fault: String, help: &str| {
        Err(Error::invalid(format!("{primitive}: the kernel of `{}` {fault}", kernel.name.0)).help(help))
    };
    let threads = kernel.block_shape();
    if threads.into_iter().fold(1, usize::saturating_mul) > MAX_THREADS || threads[2] > MAX_THREADS_IN_Z {
        let loops =
            list(kernel.threads.iter().flatten().map(|(var, _)| format!("`{}`", kernel.vars[var.0 as usize].0)));
        let fault = format!(
            "has {threads:?} threads for {loops}, and a block has at most {MAX_THREADS}, with {MAX_THREADS_IN_Z} in z"
        );
        return refuse("bind", fault, "split by smaller factors");
    }
    if let Some(buffer) = kernel.buffers.iter().find(|buffer| matches!(buffer.place, Place::Scratch { .. })) {
        let fault = format!(
            "needs a buffer for `{}` that is too large, or whose size is not known until a call",
            buffer.name.0
        );
        return refuse("compute_at or cache_read", fault, "compute or cache it at a loop further in");
    }
    let shared = || {
        kernel
            .buffers
            .iter()
            .filter_map(|it| if let Place::Shared { elements } = it.place { Some((it, elements)) } else { None })
    };
    let bytes: usize = shared().map(|(buffer, elements)| elements * buffer.dtype.bytes()).sum();
    if bytes > MAX_SHARED_BYTES {
        let names = list(shared().map(|(buffer, _)| &buffer.name.0));
        return refuse(
            "cache_read",
            format!("needs {bytes} bytes of shared memory ({names}), and a block has {MAX_SHARED_BYTES}"),
            "use smaller tiles",
        );
    }
    Ok(())
}
