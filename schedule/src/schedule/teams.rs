//! The primitives that hand a whole reduction to [teams](crate::teams) of a GPU's threads.
//!
//! Such a reduction is either its kernel's root, or is computed at the `whole` loop of an element-wise root, its *epilogue*. The
//! stages of the kernel keep their plain loops. `lower` checks that, and what depends on the target.

use tenweft_abi::{Error, Result, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::Stream;

use super::{Schedule, StageId};
use crate::teams::{PipelineTile, StreamTile, TeamKernel};

impl Schedule {
    /// Computes a stage that the rewrite `stream_products` made, so many `terms` at a time, with its products in registers.
    ///
    /// A block has so many `teams`, each with so many `rows`. A team of 64 rows is a warpgroup, and any other is a warp.
    #[doc(hidden)]
    pub fn stream(&mut self, stage: impl AsRef<Tensor>, teams: usize, rows: usize, terms: usize) -> Result<()> {
        self.primitive("stream", |schedule| {
            let id = schedule.computed(stage.as_ref())?;
            if Stream::of(schedule[id].stage()).is_none() {
                let error = Error::invalid(format!("`{}` is not a stream", schedule[id].name));
                return Err(error.help("only the rewrite `stream_products` makes streams"));
            }
            ensure!((1..=8).contains(&teams), "a block can have 1 to 8 teams, not {teams}");
            ensure!(rows.is_power_of_two() && rows <= 64, "a team can have 1, 2, 4, 8, 16, 32 or 64 rows, not {rows}");
            let tile = StreamTile { teams, rows, terms };
            let unit = tile.spread().column_unit();
            ensure!(
                (1..=256).contains(&terms) && terms.is_multiple_of(unit),
                "with these rows, the terms must be a multiple of {unit} up to 256, not {terms}"
            );
            schedule.edit(id).teams = Some(TeamKernel::Stream(tile));
            Ok(((), format!("{} {teams} {rows} {terms}", schedule[id].name)))
        })
    }

    /// Computes a matrix product on `sm_90` in blocks that each take many tiles, with one warp that only fetches operands.
    ///
    /// A tile has 64 rows for each of the `teams`, and so many `columns`. Shared memory has `slots` for that many steps.
    #[doc(hidden)]
    pub fn pipeline(&mut self, stage: impl AsRef<Tensor>, teams: usize, columns: usize, slots: usize) -> Result<()> {
        self.primitive("pipeline", |schedule| {
            let id = schedule.computed(stage.as_ref())?;
            ensure!((1..=2).contains(&teams), "a block can have 1 or 2 teams, not {teams}");
            ensure!(
                [64, 128, 192, 256].contains(&columns),
                "a tile can have 64, 128, 192 or 256 columns, not {columns}"
            );
            ensure!((2..=8).contains(&slots), "there can be 2 to 8 slots, not {slots}");
            schedule.edit(id).teams = Some(TeamKernel::Pipeline(PipelineTile { teams, columns, slots }));
            Ok(((), format!("{} {teams} {columns} {slots}", schedule[id].name)))
        })
    }

    /// The reduction in the kernel of `root` that teams compute, if there is one.
    pub(crate) fn team_kernel(&self, root: StageId) -> Option<(StageId, TeamKernel)> {
        self.nested_in(root).into_iter().find_map(|id| Some((id, self[id].teams?)))
    }
}
