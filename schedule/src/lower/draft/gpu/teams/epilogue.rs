//! Finishes and stores a reduction's results, straight from the registers of the threads that hold them.

use tenweft_abi::{Result, bail};
use tenweft_te::Tensor;
use tenweft_te::ir::{Body, Builder, Form, Index, Kind, Read};

use super::writer::{Element, Writer, store};
use crate::Schedule;
use crate::lower::draft::instance::place;
use crate::lower::ir::{Access, LoopKind, Stmt};
use crate::schedule::StageId;
use crate::teams::epilogue_axes;

/// What a kernel's root makes of one element of its reduction.
pub(super) struct Epilogue {
    pub root: StageId,
    /// The reduction's tensors.
    results: Vec<Tensor>,
    /// The tensors that the kernel stores.
    outputs: Vec<Tensor>,
    /// The code of the outputs, over their own axes.
    code: Body,
    /// Each of those axes, over the reduction's.
    axes: Vec<Index>,
}

/// Gives the reduction's axes at an element, and the conditions under which the element is inside the tensor.
type PlaceOf<'a> = dyn Fn(&Element) -> (Vec<Index>, Vec<Index>) + 'a;

impl Epilogue {
    pub fn new(schedule: &Schedule, root: StageId, reduction: StageId) -> Result<Self> {
        let results = schedule[reduction].tensor.siblings();
        let outputs = schedule.members(root).flat_map(|member| schedule[member].tensor.siblings()).collect();
        if root == reduction {
            let axes = Index::axes(results[0].rank());
            let mut builder = Builder::default();
            let mut values = Vec::new();
            for tensor in &results {
                values.push(builder.push_read(Read::unchecked(tensor.clone(), axes.clone())));
            }
            return Ok(Self { root, results, outputs, code: builder.finish(values), axes });
        }
        let stage = schedule[root].stage();
        let code = schedule.resolved(root).swap_remove(0);
        let (Form::Map(_), Some(axes)) = (&stage.form, epilogue_axes(schedule, reduction, stage, &code)) else {
            bail!("`{}` must read each of its elements once, for an element of its own", schedule[root].name)
        };
        Ok(Self { root, results, outputs, code, axes })
    }

    /// The loops that store a team's part of the outputs, which has so many `columns`.
    ///
    /// For an element, `held` gives the register of each of the reduction's results.
    pub fn store(
        &self,
        writer: &mut Writer<'_, '_>,
        columns: usize,
        place_of: &PlaceOf<'_>,
        held: &dyn Fn(&Writer<'_, '_>, &Element, usize) -> Access,
    ) -> Stmt {
        let schedule = writer.draft.schedule;
        let run = writer.spread.run;
        let kind = if run > 1 && columns > 1 { LoopKind::Lanes(run) } else { LoopKind::Registers(run) };
        let wholes: Vec<_> = self.results.iter().map(|tensor| writer.draft.buffers.whole(schedule, tensor)).collect();
        writer.each_run(columns, kind, |writer, element| {
            let (reduction_axes, is_inside) = place_of(element);
            let axes: Vec<Index> = self.axes.iter().map(|axis| axis.at(&reduction_axes)).collect();
            let code = place(writer.draft, &self.code, &axes);

            let mut builder = Builder::default();
            let values = builder.splice(&code, |builder, leaf| {
                let result = |load: &Access| wholes.iter().position(|&whole| whole == load.buffer);
                let from_registers =
                    |load: &Access| result(load).map_or(load.clone(), |output| held(writer, element, output));
                builder.push(leaf.dtype, leaf.kind.map_leaf(Index::clone, |load| Kind::Read(from_registers(load))))
            });
            let outputs = self
                .outputs
                .iter()
                .map(|tensor| Access::new(writer.draft.buffers.whole(schedule, tensor), axes.clone()));
            Stmt::guarded(is_inside, vec![store(builder, outputs.zip(values).collect())])
        })
    }
}
