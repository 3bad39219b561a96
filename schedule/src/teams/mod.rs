//! Kernels in which each *team* of a GPU's threads keeps some rows of a reduction in registers, from the first term to the store.
//!
//! There are two kinds: a [`stream`], and a [`pipeline`]. This folder says what a tile of each kind needs, which the rules ask
//! before they choose one. `lower/draft/gpu/teams/` builds the kernels.

mod pipeline;
mod shared_tile;
mod spread;
mod stream;

use std::fmt;

pub(crate) use pipeline::{Pipeline, PipelineOperand, PipelineTile};
pub(crate) use shared_tile::{PANEL_WIDTH, TileShape};
pub(crate) use spread::Spread;
pub(crate) use stream::{STREAM_SLOTS, StreamLayout, StreamTile};
use tenweft_te::ir::{Body, Index, Stage};

use crate::Schedule;
use crate::schedule::StageId;

/// How teams compute a reduction.
#[derive(Clone, Copy, Hash)]
pub(crate) enum TeamKernel {
    Stream(StreamTile),
    Pipeline(PipelineTile),
}

impl fmt::Display for TeamKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stream(StreamTile { teams, rows, terms }) => {
                write!(f, "streamed by {teams} teams of {rows} rows, {terms} terms at a time")
            }
            Self::Pipeline(PipelineTile { teams, columns, slots }) => {
                write!(f, "pipelined by {teams} teams, in tiles of {columns} columns with {slots} slots")
            }
        }
    }
}

/// The axes of an element-wise `reader`, over the axes of the reduction `id`. `body` is the reader's code.
///
/// `None` unless each element of the reader reads one element of the reduction, and no other reads the same. The thread that
/// has an element of the reduction can then finish it.
pub(crate) fn epilogue_axes(schedule: &Schedule, id: StageId, reader: &Stage, body: &Body) -> Option<Vec<Index>> {
    let mut reads = body.reads().filter(|read| schedule.id_of(&read.tensor) == id);
    let first = reads.next()?;
    if !first.checks.is_empty() || reads.any(|read| read.indices != first.indices || !read.checks.is_empty()) {
        return None;
    }
    let reader_extents = reader.extents();
    let mut axes: Vec<Option<Index>> = reader_extents.iter().map(|extent| extent.is(1).then(Index::default)).collect();
    for (dimension, (index, extent)) in first.indices.iter().zip(first.tensor.extents()).enumerate() {
        if extent.is(1) {
            continue;
        }
        let axis = index.as_var()?.0 as usize;
        if reader_extents[axis] != extent || axes[axis].replace(Index::axis(dimension)).is_some() {
            return None;
        }
    }
    axes.into_iter().collect()
}
