//! Builds the kernels that [teams](crate::teams) compute. Their loops do not come from the stages' own.
//!
//! A [`stream`] and a [`pipeline`] are both made of the same parts: [`writer`] has each thread's registers and the loops over them,
//! [`tiles`] has the operands in shared memory, [`products`] multiplies those, and [`epilogue`] stores the results.

mod epilogue;
mod pipeline;
mod products;
mod stream;
mod terms;
mod tiles;
mod writer;

use tenweft_abi::{Result, bail, ensure};
use tenweft_te::ir::Stream;

use crate::Schedule;
use crate::lower::draft::{Draft, DraftKernel};
use crate::schedule::{Placement, StageId};
use crate::teams::{Pipeline, PipelineTile, StreamLayout, StreamTile, TeamKernel};
use epilogue::Epilogue;

/// The kernel of `root`, in which teams compute `reduction`.
pub(in crate::lower::draft) fn build(
    draft: &mut Draft<'_>,
    root: StageId,
    reduction: StageId,
    kernel: TeamKernel,
) -> Result<DraftKernel> {
    let (primitive, built) = match kernel {
        TeamKernel::Stream(tile) => ("stream", build_stream(draft, root, reduction, tile)),
        TeamKernel::Pipeline(tile) => ("pipeline", build_pipeline(draft, root, reduction, tile)),
    };
    built.map_err(|error| error.context(format!("{primitive}: `{}`", draft.schedule[reduction].name)))
}

fn build_stream(draft: &mut Draft<'_>, root: StageId, reduction: StageId, tile: StreamTile) -> Result<DraftKernel> {
    let schedule = draft.schedule;
    let Some(stream) = Stream::of(schedule[reduction].stage()) else { bail!("it is no longer a stream") };
    let products: Vec<StageId> = stream.inner_products.iter().map(|inner| schedule.id_of(inner.tensor)).collect();
    check_stages(schedule, root, reduction, &products)?;
    let layout = StreamLayout::new(schedule, reduction, &stream, tile, draft.target)?;
    let epilogue = Epilogue::new(schedule, root, reduction)?;
    Ok(stream::build(draft, reduction, &layout, &epilogue))
}

fn build_pipeline(draft: &mut Draft<'_>, root: StageId, reduction: StageId, tile: PipelineTile) -> Result<DraftKernel> {
    let schedule = draft.schedule;
    check_stages(schedule, root, reduction, &[])?;
    let pipeline = Pipeline::new(schedule, reduction, tile, draft.target)?;
    let epilogue = Epilogue::new(schedule, root, reduction)?;
    Ok(pipeline::build(draft, &pipeline, tile, &epilogue))
}

/// Checks that the kernel has just these stages, and that no primitive has said anything of their loops, which would be ignored.
fn check_stages(schedule: &Schedule, root: StageId, reduction: StageId, products: &[StageId]) -> Result<()> {
    for &product in products {
        let is_inside = matches!(schedule[product].placement, Placement::At(host, _) if host == reduction);
        ensure!(is_inside, "`{}` must be computed at one of its loops", schedule[product].name);
    }
    for id in schedule.nested_in(root) {
        let stage = &schedule[id];
        ensure!(
            id == root || id == reduction || products.contains(&id),
            "its kernel cannot compute `{}` too",
            stage.name
        );
        let is_untouched = stage.nest.is_plain() && stage.accumulators.is_empty() && stage.alignment.is_none();
        ensure!(is_untouched, "the loops of `{}` must be left as they are", stage.name);
    }
    Ok(())
}
