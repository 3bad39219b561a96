//! Sums a tile without its padding guards, and again with them only if that gives a NaN.
//!
//! ```text
//! tile = the sum without guards
//! if tile has no NaN: write it back
//! if tile has a NaN: second tile = the sum with guards, in plain loops; write that back
//! ```
//!
//! A guard in a product's inner loop would cost as much as the multiply-add. `Stage::without_padding_guards` says which guards
//! change a sum only where it would be NaN without them.

use std::slice;

use tenweft_abi::{DType, Result, Scalar};
use tenweft_te::ir::{Builder, Index, Kind, Op};

use super::blocks::{Blocks, Destination};
use super::instance::Instance;
use super::levels::FullLoop;
use super::loops::{self, Cursor};
use super::{Draft, accumulate};
use crate::Scope;
use crate::lower::ir::{Access, Axis, LoopKind, Stmt, Teamwork};

/// Whether the accumulator at `cursor` is the outermost one of a vectorized tile with padding guards.
pub(super) fn applies(cursor: Cursor<'_>, outer: &Destination) -> bool {
    let nest = cursor.nest();
    let is_vectorized_tile = nest.lanes().is_some() && !nest.reduces_lanes() && cursor.position < nest.levels.len();
    cursor.instance.code_without_guards.is_some() && is_vectorized_tile && !outer.is_accumulator()
}

/// Takes the place of [`accumulate::build`] where [`applies`] holds.
pub(super) fn build(draft: &mut Draft<'_>, cursor: Cursor<'_>, scope: Scope, outer: &Destination) -> Result<Vec<Stmt>> {
    let (Some(code), Some(lanes)) = (&cursor.instance.code_without_guards, cursor.nest().lanes()) else {
        unreachable!("`applies` has checked for both")
    };

    let hopeful = Instance { code: code.clone(), code_without_guards: None, ..cursor.instance.clone() };
    let hopeful = Cursor { instance: &hopeful, ..cursor };
    let destination = accumulate::new_tile(draft, hopeful, scope, outer);
    let mut body = loops::descend(draft, hopeful, &destination)?;
    let write_back = accumulate::write_back(draft, hopeful, &destination, outer);

    let careful = with_serial_loops(cursor.instance);
    let again = accumulate::build(draft, Cursor { instance: &careful, ..cursor }, scope, outer)?;

    let tile = &destination.accesses[0];
    let dtype = draft.buffers[tile.buffer].dtype;
    let probe = Access::new(draft.buffers.add("probe", dtype, vec![lanes.count.into()]), vec![lanes.var.into()]);
    draft.buffers[probe.buffer].padded = true;
    let found = Access::new(draft.buffers.add("nan_found", DType::I64, Vec::new()), Vec::new());
    let has_nan = draft.vars.add("has_nan", 2.into());

    let probe = Probe { blocks: Blocks::new(draft, cursor.instance), access: probe, dtype, lanes };
    body.push(probe.clear());
    body.push(cursor.nest().wrap_tile(cursor.position, probe.add(tile)));
    body.push(probe.find_nan(&found));
    body.push(Stmt::Define { var: has_nan, from: found.buffer, is_usually_zero: true });

    // Only one of the two sums may write back, since a write-back can add to a partial sum.
    body.extend(Stmt::guarded([-Index::from(has_nan)], write_back));
    body.extend(Stmt::guarded([Index::from(has_nan) - 1], again));
    Ok(vec![Stmt::allocate(vec![tile.buffer, probe.access.buffer, found.buffer], body)])
}

/// Vectors in the second sum would make the C compiler keep their constants in registers that the first sum needs.
fn with_serial_loops<'a>(instance: &Instance<'a>) -> Instance<'a> {
    let mut serial = Instance { code_without_guards: None, ..instance.clone() };
    for level in &mut serial.nest.levels {
        if level.kind.is_some() {
            level.kind = Some(LoopKind::Serial);
        }
    }
    serial
}

/// The sum of a tile's vectors, which has a NaN if the tile has one.
struct Probe<'a> {
    blocks: Blocks<'a>,
    access: Access,
    dtype: DType,
    lanes: Axis,
}

impl Probe<'_> {
    fn clear(&self) -> Stmt {
        let mut builder = Builder::default();
        let zero = builder.push(self.dtype, Kind::Constant(Scalar::Int(0)));
        let block = self.blocks.finish(builder, vec![zero], slice::from_ref(&self.access), Teamwork::None);
        FullLoop::lanes(self.lanes.var, self.lanes.count).around(block)
    }

    fn add(&self, tile: &Access) -> Stmt {
        self.blocks.merge(&[slice::from_ref(tile)], &Destination::started(vec![self.access.clone()]))
    }

    /// Sets `found` to 1 if the sum of the lanes is NaN, and else to 0.
    fn find_nan(&self, found: &Access) -> Stmt {
        let mut builder = Builder::default();
        let lanes: Vec<Access> =
            (0..self.lanes.count).map(|lane| Access::new(self.access.buffer, vec![lane.into()])).collect();
        let mut sums = self.blocks.load(&mut builder, &lanes);
        while sums.len() > 1 {
            sums = sums.chunks(2).map(|pair| builder.apply(Op::Add, self.dtype, pair)).collect();
        }
        let is_nan = builder.apply(Op::Ne, DType::Bool, &[sums[0], sums[0]]);
        let flag = builder.cast(is_nan, DType::I64);
        self.blocks.finish(builder, vec![flag], slice::from_ref(found), Teamwork::None)
    }
}
