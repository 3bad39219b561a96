//! Finds, before they are drafted, roots that will give the same kernels.
//!
//! A root's *outline* is a digest of all that drafting reads of it, with two things left out: which tensors it touches, and the
//! constants in the indices of the first read of each stored tensor. `flatten` would move both out of the kernels anyway. So
//! these two roots have one outline, if they are scheduled alike:
//!
//! ```text
//! h1[i] = tanh(x[1, i] + h0[i])           arrays: h1, x + 1 row, h0
//! h2[i] = tanh(x[2, i] + h1[i])           arrays: h2, x + 2 rows, h1
//! ```
//!
//! Equal outlines must imply equal kernels. **Whatever `draft` comes to read of a stage must be added to
//! [`Outliner::add_stage`].** Builds with debug assertions draft some repeats anyway, and compare. Unequal outlines only cost
//! time, since equal kernels are found again after `flatten`.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use tenweft_abi::Target;
use tenweft_te::Tensor;
use tenweft_te::ir::{Body, Description, Form, Index, Int, Kind, Read};

use super::flatten::{Parameter, Source, movable_part};
use super::operations;
use crate::Schedule;
use crate::lower::draft::sums_products;
use crate::schedule::{Scheduled, StageId};

/// What `collect` needs to know of a root, whether it drafts the root or not.
pub(super) struct Outline {
    /// This is `None` for a root that depends on data, updates an array in place or touches padded rows, which is always drafted.
    pub digest: Option<blake3::Hash>,
    /// The root, and then the stages that are computed inside it.
    pub stages: Vec<StageId>,
    /// The arithmetic of all those stages, as a profile counts it.
    pub operations: Index,
    /// The tensors that the stages touch, in the order in which the digest numbers them.
    tensors: IndexMap<Tensor, Shift, FxBuildHasher>,
}

/// What the digest leaves out of a tensor's indices.
#[derive(Default)]
struct Shift {
    /// The number that is subtracted from each index. A tensor that the root computes has none.
    by_axis: Vec<Int>,
    /// What that adds to the tensor's offset in a launch.
    bytes: Index,
}

impl Outline {
    pub fn of(schedule: &Schedule, root: StageId, target: &Target) -> Self {
        let stages = schedule.nested_in(root);
        let mut outliner = Outliner {
            schedule,
            target,
            stages: &stages,
            tensors: IndexMap::default(),
            description: Description::default(),
        };
        // These tensors are numbered first, so that no read shifts them.
        for &id in &stages {
            outliner.add_results(id);
        }

        let mut operations = Index::default();
        let mut is_complete = true;
        for &id in &stages {
            let stage = schedule[id].stage();
            let bodies = schedule.resolved(id);
            operations = operations + operations::of_stage(stage, &bodies);
            is_complete &=
                stage.control.is_none() && !matches!(stage.form, Form::Update { .. } | Form::Exchange { .. });
            if is_complete {
                outliner.add_stage(id, &bodies);
            }
        }
        let Outliner { tensors, description, .. } = outliner;
        is_complete &= tensors.keys().all(|tensor| schedule.padded_row_bytes(tensor, target).is_none());
        Self { digest: is_complete.then(|| blake3::hash(description.bytes())), stages, operations, tensors }
    }

    /// The parameter that this root has in place of a `parameter` of an `original` root with the same digest.
    pub fn translate(&self, parameter: &Parameter, original: &Self) -> Parameter {
        let Source::Tensor(original_tensor) = &parameter.source else { return parameter.clone() };
        let (number, _, original_shift) =
            original.tensors.get_full(original_tensor).expect("an outline has each tensor that its kernels touch");
        let (tensor, shift) = self.tensors.get_index(number).expect("equal outlines have as many tensors");
        Parameter {
            source: Source::Tensor(tensor.clone()),
            byte_offset: &parameter.byte_offset - &original_shift.bytes + &shift.bytes,
            written: parameter.written,
        }
    }
}

struct Outliner<'a> {
    schedule: &'a Schedule,
    target: &'a Target,
    stages: &'a [StageId],
    tensors: IndexMap<Tensor, Shift, FxBuildHasher>,
    description: Description,
}

impl Outliner<'_> {
    fn add(&mut self, value: impl Hash) {
        value.hash(&mut self.description);
    }

    /// Adds the tensors that a stage and its group compute.
    fn add_results(&mut self, id: StageId) {
        let schedule = self.schedule;
        let results: Vec<Tensor> = schedule.members(id).flat_map(|member| schedule[member].tensor.siblings()).collect();
        self.add(results.len());
        for tensor in &results {
            self.add_tensor(tensor, &[]);
        }
    }

    fn add_stage(&mut self, id: StageId, bodies: &[Body]) {
        let scheduled = &self.schedule[id];
        let stage = scheduled.stage();
        self.add((discriminant(&stage.form), stage.extents(), stage.spatial_rank()));
        match &stage.form {
            Form::Reduce { combiner, .. } => self.add((combiner, sums_products(stage), &stage.relevant)),
            Form::Pieces { axis, pieces } => {
                self.add((axis, pieces.iter().map(|piece| (&piece.start, &piece.end)).collect::<Vec<_>>()));
            }
            _ => {}
        }
        for body in bodies {
            self.add_body(body);
            let without_guards = stage.without_padding_guards(body);
            self.add(without_guards.is_some());
            if let Some(without_guards) = &without_guards {
                self.add_body(without_guards);
            }
        }
        self.add_loops(id, scheduled);
    }

    /// Adds what the schedule says of a stage.
    fn add_loops(&mut self, id: StageId, scheduled: &Scheduled) {
        scheduled.nest.hash_without_names(&mut self.description);
        for &at in &scheduled.nest.order {
            let producers = self.schedule.attached_at(id, at);
            let positions: Vec<Option<usize>> =
                producers.iter().map(|producer| self.stages.iter().position(|stage| stage == producer)).collect();
            self.add((positions, scheduled.accumulator_at(at).map(|accumulator| discriminant(&accumulator.scope))));
        }
        self.add((
            scheduled.scope.as_ref().map(discriminant),
            scheduled.slots,
            scheduled.teams,
            scheduled.alignment.is_some(),
        ));
        if let Some(alignment) = &scheduled.alignment {
            alignment.nest.hash_without_names(&mut self.description);
            self.add((alignment.padded, alignment.factor, alignment.offset));
        }
    }

    fn add_body(&mut self, body: &Body) {
        self.add((body.nodes.len(), &body.results));
        for node in &body.nodes {
            match &node.kind {
                Kind::Read(read) | Kind::Lookup(read, _) => {
                    self.add((discriminant(&node.kind), node.dtype, node.operands()));
                    self.add_read(read);
                }
                _ => self.add((discriminant(&node.kind), node)),
            }
        }
    }

    fn add_read(&mut self, read: &Read) {
        let number = self.add_tensor(&read.tensor, &read.indices);
        let shift = &self.tensors[number].by_axis;
        for (axis, index) in read.indices.iter().enumerate() {
            index.terms().hash(&mut self.description);
            self.description.write_i128(index.constant() - shift.get(axis).unwrap_or(&0));
        }
        self.add(&read.checks);
    }

    /// Adds the number of the array that holds `tensor`, and returns it. A new array is shifted by the constants of `indices`.
    fn add_tensor(&mut self, tensor: &Tensor, indices: &[Index]) -> usize {
        let tensor = self.schedule[self.schedule.id_of(tensor)].updated_by.as_ref().unwrap_or(tensor);
        let known = self.tensors.get_index_of(tensor);
        self.add(known);
        if let Some(number) = known {
            return number;
        }

        let shape = tensor.extents();
        let by_axis: Vec<Int> = indices.iter().map(Index::constant).collect();
        let mut offset = Index::default();
        if !by_axis.is_empty() {
            offset = Index::offset(&by_axis.iter().map(|&constant| constant.into()).collect::<Vec<_>>(), &shape);
        }
        // On a GPU, the part of the shift that would spoil an argument's alignment stays in the kernel.
        let moved = movable_part(&offset, tensor.dtype(), self.target);
        self.add((tensor.dtype(), shape, offset - &moved));
        self.tensors.insert_full(tensor.clone(), Shift { by_axis, bytes: moved * tensor.dtype().bytes() }).0
    }
}

#[cfg(test)]
mod tests {
    use tenweft_abi::{DType, Result};
    use tenweft_te::{compute, placeholder};

    use super::*;

    /// Whether two roots that each compute a row from `x[6, 10]` have the same outline.
    fn are_alike(target: &str, rows: [[i64; 2]; 2], edit: fn(&mut Schedule, &Tensor) -> Result<()>) -> Result<bool> {
        let x = placeholder("x", [6, 10], DType::F32)?;
        let sum = |[a, b]: [i64; 2]| compute("y", 10, |[i]| x.at((a, i)) + x.at((b, i)));
        let roots = [sum(rows[0])?, sum(rows[1])?];
        let mut schedule = Schedule::new(&roots)?;
        edit(&mut schedule, &roots[1])?;
        let target: Target = target.parse()?;
        let [first, second] = roots.map(|root| Outline::of(&schedule, schedule.id_of(&root), &target).digest);
        Ok(first.is_some() && first == second)
    }

    #[test]
    fn only_what_flatten_moves_out_is_left_out() -> Result<()> {
        let as_is = |_: &mut Schedule, _: &Tensor| Ok(());
        assert!(are_alike("cpu", [[0, 1], [3, 4]], as_is)?);
        assert!(!are_alike("cpu", [[0, 1], [3, 5]], as_is)?);
        assert!(!are_alike("cpu", [[0, 1], [3, 4]], |schedule, y| schedule.vectorize(schedule.loops::<1>(y)?[0]))?);
        // A row has 40 bytes, so only every other row is aligned alike.
        assert!(are_alike("cuda", [[0, 1], [2, 3]], as_is)?);
        assert!(!are_alike("cuda", [[0, 1], [3, 4]], as_is)?);
        Ok(())
    }
}
