//! Finds the stages that can be computed for a block of rows along one axis, without the other rows.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{HUGE_BYTES, bytes, elements};
use crate::Tensor;
use crate::index::{Index, Var};
use crate::product::{Product, Reuse};
use crate::rewrite::{Dataflow, Readers};
use crate::stage::{Form, Read, Stage};

/// The huge stages have this many times the elements of each tensor whose rows enter or leave them.
const MIN_RATIO: f64 = 16.0;

pub(super) struct Region {
    /// The number of rows.
    pub extent: Index,
    /// For each stage that is computed by blocks, its axis along the rows. A sum over the rows reduces that axis.
    pub axes: FxHashMap<u64, usize>,
    /// The results of each phase.
    pub phases: Vec<Vec<Tensor>>,
    /// Whether the rows share an operand of a product, or are summed.
    pub shares_work: bool,
    /// The elements of the stage at which the region starts.
    elements: f64,
}

/// Whether a region may start at the tensor, which it does at a huge product.
pub(super) fn can_start(tensor: &Tensor) -> bool {
    is_plain(tensor.stage()) && bytes(tensor) >= HUGE_BYTES && is_product(tensor.stage())
}

/// Whether the stage's values are all that there is to it, so that a copy for fewer rows can take its place.
fn is_plain(stage: &Stage) -> bool {
    matches!(stage.form, Form::Map(_) | Form::Reduce { .. })
        && stage.dtypes.len() == 1
        && stage.stored_inputs.is_empty()
        && stage.control.is_none()
        && stage.within.is_none()
        && stage.assigns.is_none()
        && stage.measurements.is_empty()
        && !stage.is_read_by_host()
        && !stage.is_private
}

fn is_product(stage: &Stage) -> bool {
    Product::of(stage).is_some_and(|product| product.best_reuse() == Reuse::WholeAxis && product.combiner().is_sum())
}

/// The dimension of the tensor whose index is the reader's `axis`, if nothing else in the read uses that axis.
pub(super) fn row_dimension(read: &Read, axis: usize) -> Option<usize> {
    let var = Var(axis as u64);
    let uses = read.indices.iter().chain(&read.checks).filter(|index| index.uses(var)).count();
    read.indices.iter().position(|index| index.as_var() == Some(var)).filter(|_| uses == 1)
}

impl Region {
    /// The region of `first`, with rows along its `axis`. `None` if a huge stage needs other rows, or is needed whole.
    pub fn find(graph: &Dataflow, readers: &Readers<'_>, first: &Tensor, axis: usize) -> Option<Self> {
        let extent = first.extents().swap_remove(axis);
        if extent.is(1) {
            return None;
        }
        let mut region = Self {
            extent,
            axes: FxHashMap::default(),
            phases: Vec::new(),
            shares_work: false,
            elements: elements(first),
        };
        region.add_huge_stages(graph, readers, first, axis)?;
        region.sort_into_phases(graph);
        Some(region)
    }

    /// Whether the result is a sum over the rows.
    pub fn is_summed(&self, result: &Tensor) -> bool {
        self.axes[&result.stage().id] >= result.rank()
    }

    fn is_huge(&self, tensor: &Tensor) -> bool {
        elements(tensor) * MIN_RATIO > self.elements
    }

    /// Whether each block that reads the tensor computes its own rows of it. A small product is only ever a result.
    pub fn is_computed_for_readers(&self, tensor: &Tensor) -> bool {
        let is_inside = self.axes.contains_key(&tensor.stage().id) && !self.is_summed(tensor);
        is_inside && (self.is_huge(tensor) || !is_product(tensor.stage()))
    }

    /// Whether both regions have the same stages, and the same results in each phase.
    pub fn is_like(&self, other: &Self) -> bool {
        self.phases == other.phases
            && self.axes.len() == other.axes.len()
            && self.axes.keys().all(|id| other.axes.contains_key(id))
    }

    /// Whether `read` is of a tensor of the region, and takes the row that its reader is at.
    pub fn has_rows_of(&self, read: &Read, reader_axis: usize) -> bool {
        let axis = self.axes.get(&read.tensor.stage().id);
        axis.is_some() && axis.copied() == row_dimension(read, reader_axis)
    }

    /// Adds the huge stages that `first` is connected with, and all their readers.
    fn add_huge_stages(&mut self, graph: &Dataflow, readers: &Readers<'_>, first: &Tensor, axis: usize) -> Option<()> {
        let mut pending = vec![(first.clone(), axis)];
        while let Some((tensor, axis)) = pending.pop() {
            let stage = tensor.stage();
            match self.axes.insert(stage.id, axis) {
                Some(known) if known == axis => continue,
                Some(_) => return None,
                None if !self.can_cut(stage, axis) => return None,
                None => {}
            }
            self.shares_work |=
                is_product(stage) && (axis >= tensor.rank() || stage.form.reads().any(|read| !read.moves_with(axis)));
            for read in stage.form.reads().filter(|read| read.moves_with(axis) && self.is_huge(&read.tensor)) {
                pending.push((read.tensor.clone(), row_dimension(read, axis)?));
            }
            // A sum over the rows may be as large as the weight whose gradient it is.
            if axis >= tensor.rank() || !self.is_huge(&tensor) {
                continue;
            }
            if graph.outputs.contains(&tensor) {
                return None;
            }
            for &reader in readers.of_tensor(&tensor) {
                pending.push((reader.clone(), Self::axis_of_reader(reader.stage(), &tensor, axis)?));
            }
        }
        Some(())
    }

    /// The axis of `reader` that goes along the `axis` of `tensor` in all of its reads of that.
    fn axis_of_reader(reader: &Stage, tensor: &Tensor, axis: usize) -> Option<usize> {
        let mut indices =
            reader.form.reads().filter(|read| read.tensor == *tensor).map(|read| read.indices[axis].as_var());
        let var = indices.next()??;
        indices.all(|other| other == Some(var)).then_some(var.0 as usize)
    }

    /// Whether a copy of the stage can compute a part of `axis`, from such parts of what it reads.
    fn can_cut(&self, stage: &Stage, axis: usize) -> bool {
        let is_sum = matches!(&stage.form, Form::Reduce { combiner, .. } if combiner.is_sum());
        if !is_plain(stage) || stage.extents()[axis] != self.extent || (axis >= stage.shape.len() && !is_sum) {
            return false;
        }
        let var = Var(axis as u64);
        let reads_rows = |read: &Read| match row_dimension(read, axis) {
            Some(dimension) => *read.tensor.shape()[dimension].index() == self.extent,
            None => !read.indices.iter().chain(&read.checks).any(|index| index.uses(var)),
        };
        let mut index_values = stage.form.bodies().into_iter().flat_map(|body| body.index_values());
        stage.form.reads().all(reads_rows) && index_values.all(|index| index.has_constant_stride(var))
    }

    /// Adds the maps of the rows' statistics, and finds the phase of each result.
    fn sort_into_phases(&mut self, graph: &Dataflow) {
        // For a stage outside, this is the first phase that can read it.
        let mut phase_of: FxHashMap<u64, usize> = FxHashMap::default();
        let mut results: FxHashSet<&Tensor> = graph.outputs.iter().collect();
        for tensor in &graph.stages {
            let stage = tensor.stage();
            if !self.axes.contains_key(&stage.id)
                && !self.is_huge(tensor)
                && let Some(axis) = self.axis_as_statistic(tensor)
            {
                self.axes.insert(stage.id, axis);
            }
            let mut phase = 0;
            for input in &stage.inputs {
                let leaves = self.axes.contains_key(&input.stage().id) && !self.passes_rows(input, stage);
                phase = phase.max(phase_of[&input.stage().id] + usize::from(leaves));
                if leaves {
                    results.insert(input);
                }
            }
            phase_of.insert(stage.id, phase);
        }
        for tensor in
            graph.stages.iter().filter(|tensor| results.contains(tensor) && self.axes.contains_key(&tensor.stage().id))
        {
            let phase = phase_of[&tensor.stage().id];
            self.phases.resize(self.phases.len().max(phase + 1), Vec::new());
            self.phases[phase].push(tensor.clone());
        }
        self.phases.retain(|results| !results.is_empty());
    }

    /// Whether a block's rows of `input`, which is in the region, go straight to `reader`.
    fn passes_rows(&self, input: &Tensor, reader: &Stage) -> bool {
        let Some(&axis) = self.axes.get(&reader.id) else { return false };
        let mut of_input = reader.form.reads().filter(|read| read.tensor == *input);
        self.is_computed_for_readers(input) && of_input.all(|read| self.has_rows_of(read, axis))
    }

    /// The axis along the rows, if the tensor is a map of a statistic of the region, such as the reciprocal of the rows' sums.
    fn axis_as_statistic(&self, tensor: &Tensor) -> Option<usize> {
        let stage = tensor.stage();
        let is_statistic = |input: &&Tensor| self.is_computed_for_readers(input) && elements(input) >= elements(tensor);
        let statistic = stage.inputs.iter().find(is_statistic).filter(|_| matches!(stage.form, Form::Map(_)))?;
        let axis = Self::axis_of_reader(stage, statistic, self.axes[&statistic.stage().id])?;
        (self.can_cut(stage, axis) && !stage.inputs.iter().any(|input| self.is_huge(input))).then_some(axis)
    }
}
