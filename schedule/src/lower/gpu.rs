//! The threads of a GPU's block, and what a schedule needs of its target.

use tenweft_abi::{Error, Limits, Result, Target, list};
use tenweft_te::ir::Dependence;

use super::levels::count;

use crate::Schedule;
use crate::schedule::{Placement, StageId};

/// Checks that the target has what the schedule's bindings need.
pub(super) fn check_bindings(schedule: &Schedule, target: &Target) -> Result<()> {
    for id in schedule.ids().filter(|&id| matches!(schedule[id].placement, Placement::Root | Placement::At(..))) {
        let (stage, nest) = (&schedule[id], &schedule[id].nest);
        if nest.tensorized().is_some() && target.matrix_instructions().next().is_none() {
            let message = format!(
                "tensorize: `{}` needs the tensor cores of sm_80 or later, and the target is {target}",
                stage.name
            );
            return Err(Error::invalid(message));
        }
        for (own, binding) in nest.bindings() {
            let bound = format!("bind: `{}.{}` is bound to {binding}", stage.name, nest[own].name);
            if !target.is_gpu() {
                return Err(
                    Error::invalid(format!("{bound}, and {target} is not a GPU")).help("use `parallel` on a CPU")
                );
            }
            let dtype = stage.tensor.dtype();
            if nest[own].dependence == Dependence::Collision && !target.tolerates_collisions(dtype) {
                let error =
                    Error::invalid(format!("{bound}, and on {target} two threads cannot write one {dtype} at once"));
                return Err(error.help("leave that loop serial"));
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

/// The threads of `root`'s kernel along x, y and z, where there are several: the name of a loop, and their number.
pub(super) fn threads(schedule: &Schedule, root: StageId, target: &Target) -> Result<[Option<(String, usize)>; 3]> {
    let mut threads: [Option<(String, usize)>; 3] = Default::default();
    for id in schedule.nested_in(root) {
        let (nest, mut wanted) = (&schedule[id].nest, Vec::new());
        let extents = nest.extents(&schedule[id].stage().extents());
        for (own, binding) in nest.bindings().filter(|(_, binding)| binding.is_thread()) {
            // A short loop still gets a power of two, which shuffles need.
            let count = match (nest.factor_of(own), count(&extents[own.0])) {
                (Some(factor), extent) => extent.map_or(factor, |extent| extent.next_power_of_two().min(factor)),
                (None, extent) => extent.filter(|_| id == root).unwrap_or(1),
            };
            wanted.push((binding.axis(), own, count));
        }
        if let Some([rows, ..]) = nest.tensorized() {
            let extent = count(&extents[rows.0]).unwrap_or(0);
            let instruction = target.matrix_instructions().find(|instruction| instruction.rows.allow(extent));
            wanted.push((0, rows, instruction.map_or(target.limits().warp, |instruction| instruction.team)));
        }
        for (axis, own, count) in wanted {
            if count > threads[axis].as_ref().map_or(1, |most| most.1) {
                threads[axis] = Some((nest[own].name.clone(), count));
            }
        }
    }
    let shape = threads.each_ref().map(|axis| axis.as_ref().map_or(1, |axis| axis.1));
    if target.is_gpu() && !target.limits().allow_block(shape) {
        let Limits { block_threads, block_shape, .. } = target.limits();
        let message = format!(
            "bind: the kernel of `{}` has {shape:?} threads for {}, and a block has at most {block_threads}, within {block_shape:?}",
            schedule[root].name,
            list(threads.iter().flatten().map(|(name, _)| format!("`{name}`")))
        );
        return Err(Error::invalid(message).help("split by smaller factors"));
    }
    Ok(threads)
}
