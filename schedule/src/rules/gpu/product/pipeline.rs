//! Offers the tuner a [`Pipeline`] for a product. The default is never one, since pipelines have not run on hardware.

use std::fmt;

use tenweft_abi::{Result, Target};

use crate::Schedule;
use crate::rules::choices::Picker;
use crate::rules::gpu::Cluster;
use crate::teams::{Pipeline, PipelineTile, epilogue_axes};

/// Each has as many slots as shared memory has room for.
const TILES: [PipelineTile; 5] = [
    PipelineTile { teams: 2, columns: 256, slots: 4 },
    PipelineTile { teams: 2, columns: 192, slots: 5 },
    PipelineTile { teams: 2, columns: 128, slots: 6 },
    PipelineTile { teams: 1, columns: 128, slots: 8 },
    PipelineTile { teams: 1, columns: 64, slots: 8 },
];

/// An option of the parameter `pipeline`.
struct Offer(Option<PipelineTile>);

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(tile) => tile.fmt(f),
            None => f.write_str("none"),
        }
    }
}

/// Makes the kernel a pipeline if it is one product with its epilogue, and the tuner has picked one. Says whether it did.
pub(super) fn apply_if_picked(
    schedule: &mut Schedule,
    cluster: &Cluster,
    picker: &Picker<'_>,
    target: &Target,
) -> Result<bool> {
    let root = cluster.root();
    let product = match cluster.producers() {
        [] => root.id,
        [product] => product.id,
        _ => return Ok(false),
    };
    let fits = |tile: &PipelineTile| {
        Pipeline::new(schedule, product, *tile, target).is_ok()
            && (product == root.id
                || epilogue_axes(schedule, product, schedule[root.id].stage(), &schedule.resolved(root.id)[0])
                    .is_some())
    };
    // The offers are lazy, so only the tuner pays for them.
    let mut offers = TILES.into_iter().filter(fits).map(|tile| Offer(Some(tile))).peekable();
    if !picker.is_tuning() || offers.peek().is_none() {
        return Ok(false);
    }
    let Offer(Some(PipelineTile { teams, columns, slots })) = picker.pick(product, "pipeline", Offer(None), offers)
    else {
        return Ok(false);
    };
    let tensor = schedule[product].tensor.clone();
    if product != root.id {
        schedule.compute_at(&tensor, schedule.whole(&schedule[root.id].tensor)?)?;
    }
    schedule.pipeline(&tensor, teams, columns, slots)?;
    Ok(true)
}
