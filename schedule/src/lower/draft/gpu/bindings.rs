//! Checks that the target has what a schedule's `bind` and `tensorize` need. A schedule is made without a target, so its
//! primitives cannot check that.

use tenweft_abi::{Error, Result, Target, ensure};
use tenweft_te::ir::Dependence;

use crate::estimate::limit;
use crate::schedule::{LoopId, Placement, Scheduled};
use crate::{Binding, Schedule};

/// On a CPU, the loop over the columns of a tile is written out where the tile is cleared and written back.
const MAX_TENSORIZED_EXTENT: usize = 4096;

pub(crate) fn check_bindings(schedule: &Schedule, target: &Target) -> Result<()> {
    for id in schedule.ids() {
        let stage = &schedule[id];
        if !matches!(stage.placement, Placement::Root | Placement::At(..)) {
            continue;
        }
        if stage.nest.tensorized().is_some() {
            check_tensorized(stage, target)?;
        }
        if target.is_gpu() && stage.stage().form.bodies().iter().any(|body| body.dot_count() > 0) {
            let error = Error::invalid(format!(
                "`{}` was rewritten for a CPU's instructions, and the target is {target}",
                stage.name
            ));
            return Err(error.help("take that `rewrite` out of the trace"));
        }
        for (bound, binding) in stage.nest.bindings() {
            check_binding(stage, bound, binding, target)?;
        }
    }
    Ok(())
}

fn check_tensorized(stage: &Scheduled, target: &Target) -> Result<()> {
    if target.is_gpu() {
        let needs = "needs the tensor cores of sm_80 or later";
        ensure!(target.has_matrix_instructions(), "tensorize: `{}` {needs}, and the target is {target}", stage.name);
        return Ok(());
    }
    let extents = stage.nest.extents(&stage.stage().extents());
    for &id in &stage.nest.order[stage.nest.order.len() - 3..] {
        if limit(&extents[id.0]).is_none_or(|extent| extent > MAX_TENSORIZED_EXTENT) {
            let message = format!(
                "tensorize: `{}.{}` may have more than {MAX_TENSORIZED_EXTENT} iterations",
                stage.name, stage.nest[id].name
            );
            return Err(Error::invalid(message).help("split it, and tensorize the inner loop"));
        }
    }
    Ok(())
}

fn check_binding(stage: &Scheduled, bound: LoopId, binding: Binding, target: &Target) -> Result<()> {
    let refuse = |reason: String, help: &str| {
        let message = format!("bind: `{}.{}` is bound to {binding}, and {reason}", stage.name, stage.nest[bound].name);
        Err(Error::invalid(message).help(help))
    };
    if !target.is_gpu() {
        return refuse(format!("{target} is not a GPU"), "use `parallel` on a CPU");
    }
    let dtype = stage.tensor.dtype();
    if stage.nest[bound].dependence == Dependence::Collision && !target.tolerates_collisions(dtype) {
        return refuse(format!("on {target} two threads cannot write one {dtype} at once"), "leave that loop serial");
    }
    if binding.is_thread() && stage.placement == Placement::Root {
        let extent = &stage.nest.extents(&stage.stage().extents())[bound.0];
        if extent.as_constant().is_none() {
            return refuse(
                format!("its extent, {extent}, is not known until a call"),
                "split it, and bind the inner loop",
            );
        }
    }
    Ok(())
}
