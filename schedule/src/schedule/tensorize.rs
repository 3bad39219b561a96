//! The primitive that hands three loops to a matrix instruction.
//!
//! A schedule knows no target, so the primitive checks only what every instruction needs. `lower` then finds the instruction in
//! the target's table, and checks the extents and the layouts against that row.

use tenweft_abi::{Dot, Error, MatrixInstruction, Result, ensure};
use tenweft_te::ir::Product;

use super::{Binding, Loop, LoopId, Mode, Schedule, StageId};

/// Whether `product` is a dense sum of products whose factors are stored in dtypes that some matrix instruction takes.
pub(crate) fn suits_matrix_instruction(product: &Product<'_>) -> bool {
    let Some([left, right]) = product.cast_dtypes() else { return false };
    product.is_dense() && MatrixInstruction::exists_for(left, right, product.dtype())
}

/// Whether a CPU's dots take the product's factors, or its term is a dot already.
fn suits_dot(product: &Product<'_>) -> bool {
    let takes_factors = product.cast_dtypes().is_some_and(|[left, right]| Dot::of(left, right).is_some());
    product.is_dense() && (takes_factors || product.dot().is_some())
}

impl Schedule {
    /// Makes a loop and the two inside it, over the rows, columns and depth of a sum of products of narrow numbers, one
    /// matrix instruction.
    ///
    /// **On a CPU** the factors are `bf16` summed in `f32`, or `i16` or bytes summed in `i32`; two `u8` do not go together. The
    /// loops may have any extents up to 4,096, and tails. They run on AMX's tiles, or else on the best vectors that the CPU has. Four
    /// bytes along the depth make a word, and the depth must be whole words. The left operand and the result lie along their rows.
    /// The right operand lies as `[depth / n][columns][depth % n]`, with `n` elements in a word, which a cache can arrange.
    ///
    /// **On a GPU** the instruction is one of its tensor cores'. All threads along x run it together, so warps are bound to y or z.
    ///
    /// | factors | extents | threads along x | instruction | operands |
    /// |---|---|---|---|---|
    /// | `f16`, `bf16` or TF32 | 16, 16, 16 | 32 | `mma.sync`, from `sm_80` on | rows of a multiple of 16 bytes |
    /// | `i8` or `u8`, summed in `i32` | 16, 16, 32 | 32 | the same | the same |
    /// | `f16` or `bf16` | 64, a multiple of 8 up to 256, 16 | 128 | `wgmma`, on `sm_90` | rows of 64, in panels one after another |
    ///
    /// The stage needs one local [`cache_write`](Self::cache_write), and must read both operands through shared caches at its
    /// own loops. `lower` checks that, and the table.
    pub fn tensorize(&mut self, rows: Loop) -> Result<()> {
        self.primitive("tensorize", |schedule| {
            let position = schedule.locate_serial(rows)?;
            let id = rows.stage;
            ensure!(
                schedule.can_tensorize(id),
                "`{}` is not a sum of products of two `f16`, two `bf16` or two `i16` tensors, or of bytes in `i32`",
                schedule[id].name
            );
            let loops = schedule[id].nest.order[position..].to_vec();
            for &loop_id in &loops {
                schedule.locate_serial(schedule.handle(id, loop_id))?;
            }
            schedule.checked(&[id], |schedule| {
                for &loop_id in &loops {
                    schedule.edit(id).nest.set_mode(loop_id, Mode::Tensorized);
                }
            })?;
            Ok(((), schedule.loop_name(rows)))
        })
    }

    /// A cache will stand for an inlined operand, or else for what that operand reads. So the stage may suit an instruction
    /// either as it is defined, or with its operands inlined.
    fn can_tensorize(&self, id: StageId) -> bool {
        let stage = self[id].stage();
        let Some(as_defined) = Product::of(stage) else { return false };
        let suits = |product: &Product<'_>| suits_matrix_instruction(product) || suits_dot(product);
        if suits(&as_defined) {
            return true;
        }
        let resolved = self.resolved(id).swap_remove(0);
        let other_forms = [stage.without_bounds_guards(stage.form.bodies()[0]), Some(resolved)];
        other_forms.iter().flatten().any(|body| Product::with_body(stage, body).is_some_and(|product| suits(&product)))
    }

    /// Checks what must stay true of a stage's tensorized loops, whatever primitives follow.
    pub(super) fn verify_tensorized(&self, id: StageId) -> Result<()> {
        let nest = &self[id].nest;
        let is_tensorized = |loop_id: &LoopId| nest[*loop_id].mode == Mode::Tensorized;
        let Some(first) = nest.order.iter().position(is_tensorized) else { return Ok(()) };
        let loops = &nest.order[first..];
        let name = self.loop_name(self.handle(id, loops[0]));

        let are_rows_columns_and_depth = match *loops {
            [rows, columns, depth] => !nest[rows].reduces && !nest[columns].reduces && nest[depth].reduces,
            _ => false,
        };
        if !are_rows_columns_and_depth || !loops.iter().all(is_tensorized) {
            let message = format!("`{name}` must be followed by just two loops, of which only the last is a reduction");
            return Err(Error::invalid(message).help("`reorder` the loops: rows, columns, depth"));
        }
        ensure!(
            loops.iter().all(|&loop_id| !self.holds_something(id, loop_id)),
            "nothing can be computed or cached within `{name}` if it is tensorized"
        );
        ensure!(
            nest.bindings().all(|(loop_id, binding)| binding != Binding::ThreadX && !nest[loop_id].reduces),
            "`{name}` is tensorized, so `{}` can bind neither thread.x nor a reduction",
            self[id].name
        );
        Ok(())
    }
}
