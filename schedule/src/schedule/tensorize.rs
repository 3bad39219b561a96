//! The primitive that hands loops to a GPU's tensor cores.

use tenweft_abi::{DType, Error, Result, ensure};
use tenweft_te::ir::{Code, Form, Kind, Op, Value};

use super::{Binding, Loop, Mode, Schedule, StageId};

/// The two reads and their dtype, if `product` is their product in `f32` and they are both `f16` or both `bf16`.
pub(crate) fn half_factors<R>(code: &Code<R>, product: Value) -> Option<([&R; 2], DType)> {
    let Kind::Apply(Op::Mul | Op::Fma, factors) = &code.nodes[product.0].kind else { return None };
    let widened = |value: Value| {
        let Kind::Apply(Op::Cast, source) = &code.nodes[value.0].kind else { return None };
        let source = &code.nodes[source[0].0];
        if let Kind::Read(read) = &source.kind { Some((read, source.dtype)) } else { None }
    };
    let ((first, dtype), (second, other)) = (widened(factors[0])?, widened(factors[1])?);
    (dtype == other && matches!(dtype, DType::F16 | DType::BF16)).then_some(([first, second], dtype))
}

impl Schedule {
    /// Makes a loop and the two inside it, over the rows, columns and depth of a sum of `f16` or `bf16` products, one
    /// instruction of a GPU's tensor cores. All threads along x run it together, so warps are bound to y or z.
    ///
    /// | extents | threads along x | instruction | operands |
    /// |---|---|---|---|
    /// | 16, 16, 16 | 32 | `wmma`, from `sm_80` on | rows of a multiple of 8 `bf16` or 16 `f16` |
    /// | 64, a multiple of 8 up to 256, 16 | 128 | `wgmma`, on `sm_90` | rows of 64, in panels one after another |
    ///
    /// The stage needs one local [`cache_write`](Self::cache_write), and must read both operands through shared caches at its
    /// own loops. `lower` checks that, and the table.
    pub fn tensorize(&mut self, rows: Loop) -> Result<()> {
        self.primitive("tensorize", |s| {
            let (position, id) = (s.locate_serial(rows)?, rows.stage);
            let is_sum = matches!(&s[id].stage().form, Form::Reduce { combiner, .. } if combiner.is_sum());
            // A cache will stand for an inlined operand, or else for what that reads.
            let resolved = s.resolved(id);
            let mut bodies = resolved.iter().chain(s[id].stage().form.bodies());
            ensure!(
                is_sum
                    && s[id].stage().control.is_none()
                    && bodies.any(|body| half_factors(body, body.results[0]).is_some()),
                "`{}` is not a sum of products of two `f16` or two `bf16` tensors",
                s[id].name
            );
            let loops = s[id].nest.order[position..].to_vec();
            loops.iter().try_for_each(|&own| s.locate_serial(s.handle(id, own)).map(drop))?;
            s.checked(&[id], |s| loops.iter().for_each(|&own| s.edit(id).nest.set_mode(own, Mode::Tensorized)))?;
            Ok(((), s.loop_name(rows)))
        })
    }

    pub(super) fn verify_tensorized(&self, id: StageId) -> Result<()> {
        let (stage, nest) = (&self[id], &self[id].nest);
        let Some(first) = nest.order.iter().position(|&own| nest[own].mode == Mode::Tensorized) else { return Ok(()) };
        let (loops, name) = (&nest.order[first..], self.loop_name(self.handle(id, nest.order[first])));
        let roles = loops.iter().map(|&own| (nest[own].mode == Mode::Tensorized).then_some(nest[own].reduces));
        if !roles.eq([Some(false), Some(false), Some(true)]) {
            let message = format!("`{name}` must be followed by just two loops, of which only the last is a reduction");
            return Err(Error::invalid(message).help("`reorder` the loops: rows, columns, depth"));
        }
        ensure!(
            loops.iter().all(|&own| !self.holds_something(id, own)),
            "nothing can be computed or cached within `{name}` if it is tensorized"
        );
        ensure!(
            nest.bindings().all(|(own, binding)| binding != Binding::ThreadX && !nest[own].reduces),
            "`{name}` is tensorized, so `{}` can bind neither thread.x nor a reduction",
            stage.name
        );
        Ok(())
    }
}
