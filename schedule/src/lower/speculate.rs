//! Sums a tile without its padding guards, and again with them only if that gives a NaN.
//!
//! ```text
//! tile = the sum without guards
//! if tile has no NaN: write it back
//! if tile has a NaN: second tile = the sum with guards, in plain loops; write that back
//! ```
//!
//! A guard in a product's inner loop would cost as much as the multiply-add. See `te/src/guards.rs`.

use tenweft_abi::{DType, Scalar};
use tenweft_te::ir::{Builder, Index, Kind, Op, Var};

use super::draft::Draft;
use super::instance::Instance;
use super::ir::{Access, LoopKind, Stmt};
use super::loops::{Destination, block};
use crate::Scope;

impl<'a> Draft<'a> {
    /// As [`Self::accumulate`]. `None` unless this is the outermost accumulator of a vectorized tile with padding guards.
    pub fn speculate(
        &mut self,
        instance: &Instance<'a>,
        position: usize,
        scope: Scope,
        outer: &Destination,
    ) -> Option<Vec<Stmt>> {
        let code = instance.unguarded_code.clone()?;
        let lanes = instance.lanes().filter(|_| !instance.reduces_lanes())?;
        if outer.depth > 0 || position == instance.levels.len() {
            return None;
        }

        let unguarded = Instance { code, unguarded_code: None, ..instance.clone() };
        let destination = self.new_tile(&unguarded, position, scope, outer);
        let tile = destination.accesses[0].clone();
        let mut body = self.descend(&unguarded, position, &destination);
        let write_back = self.write_back(&unguarded, position, &destination, outer);

        // Vectors here would make the C compiler keep their constants in registers that the first sum needs.
        let mut careful = Instance { unguarded_code: None, ..instance.clone() };
        for level in &mut careful.levels {
            if level.kind.is_some() {
                level.kind = Some(LoopKind::Serial);
            }
        }
        let again = self.accumulate(&careful, position, scope, outer);

        let probe = Access::new(
            self.buffer("probe".to_owned(), self.dtype(&tile), vec![lanes.1.into()], true),
            vec![lanes.0.into()],
        );
        let found = Access::new(self.buffer("nan_found".to_owned(), DType::I64, Vec::new(), false), Vec::new());
        let has_nan = self.var("has_nan", 2.into());
        body.extend(self.fold_tile(instance, position, &tile, &probe, lanes));
        body.push(self.find_nan(instance, &probe, lanes, &found));
        body.push(Stmt::Define { var: has_nan, from: found.buffer, is_usually_zero: true });

        // Only one of the two may write back, since that can add to a partial sum.
        body.extend(Stmt::guarded(vec![-Index::from(has_nan)], write_back));
        body.extend(Stmt::guarded(vec![Index::from(has_nan) - 1], again));
        Some(vec![Stmt::Allocate { buffers: vec![tile.buffer, probe.buffer, found.buffer], body }])
    }

    /// Adds up the tile's vectors in `probe`, which then has a NaN if the tile has.
    fn fold_tile(
        &self,
        instance: &Instance<'_>,
        position: usize,
        tile: &Access,
        probe: &Access,
        (lane, count): (Var, usize),
    ) -> [Stmt; 2] {
        let mut builder = Builder::default();
        let zero = builder.push(self.dtype(probe), Kind::Constant(Scalar::Int(0)));
        let clear = Stmt::Block(block(instance, builder, vec![zero], std::slice::from_ref(probe)));
        let total = Destination { started: true, ..Destination::fresh(vec![probe.clone()]) };
        let add = self.merge(instance, &[vec![tile.clone()]], &total);
        [self.wrap_fully((lane, LoopKind::Lanes(count)), clear), self.wrap_tile(instance, position, add)]
    }

    /// Sets `found` to 1 if the sum of the probe's lanes is NaN, and else to 0.
    fn find_nan(&self, instance: &Instance<'_>, probe: &Access, (_, count): (Var, usize), found: &Access) -> Stmt {
        let dtype = self.dtype(probe);
        let mut builder = Builder::default();
        let lanes: Vec<Access> = (0..count).map(|lane| Access::new(probe.buffer, vec![lane.into()])).collect();
        let mut sums = self.load(&mut builder, &lanes);
        while sums.len() > 1 {
            sums = sums.chunks(2).map(|pair| builder.apply(Op::Add, dtype, pair)).collect();
        }
        let is_nan = builder.apply(Op::Ne, DType::Bool, &[sums[0], sums[0]]);
        let flag = builder.cast(is_nan, DType::I64);
        Stmt::Block(block(instance, builder, vec![flag], std::slice::from_ref(found)))
    }
}
