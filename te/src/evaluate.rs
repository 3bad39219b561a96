//! The reference evaluator: one stage at a time, one element at a time. Slow, and plainly right.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tenweft_abi::plan::{Collective, Members};
use tenweft_abi::{DType, HostArray, Result, Scalar};

use crate::Tensor;
use crate::code::{Code, Kind};
use crate::graph::Graph;
use crate::index::{Index, Int};
use crate::stage::{Body, Form, Stage};

/// Only an update borrows one mutably.
type Shared = Rc<RefCell<HostArray>>;

/// Runs a collective of some ranks, for a purpose, on its sources, into its result.
pub type Exchanger<'a> = dyn FnMut(Collective, (&Members, &str), &[&HostArray], &mut HostArray) -> Result<()> + 'a;

/// Computes a graph's outputs. The arrays and `sizes` must have passed the checks of its signature.
pub fn evaluate(
    graph: &Graph,
    inputs: &[&HostArray],
    params: &[&HostArray],
    sizes: &[i64],
    exchange: &mut Exchanger<'_>,
) -> Result<Vec<HostArray>> {
    let mut evaluator = Evaluator { graph, sizes, arrays: FxHashMap::default() };
    let arrays = inputs.iter().chain(params).copied().chain(graph.constant_values().map(|values| &**values));
    for (tensor, array) in graph.inputs.iter().chain(&graph.fixed()).zip(arrays) {
        evaluator.arrays.insert(tensor.clone(), Shared::new(array.try_clone()?.into()));
    }
    for tensor in graph.stages.iter().filter(|tensor| !tensor.stage().is_given()) {
        if let Form::Update { base, .. } = &tensor.stage().form {
            evaluator.update(tensor.stage());
            evaluator.arrays.insert(tensor.clone(), evaluator.arrays[base].clone());
            continue;
        }
        if let Form::Exchange { collective, party, sources } = &tensor.stage().form {
            let shape: Vec<usize> = evaluator.extents(tensor.stage()).iter().map(|&size| size as usize).collect();
            let mut result = HostArray::zeros(&shape, tensor.dtype())?;
            let purpose = party.purpose.map(|size| evaluator.concrete(size).constant()).to_string();
            let held: Vec<_> = sources.iter().map(|source| evaluator.arrays[source].borrow()).collect();
            exchange(
                *collective,
                (&party.members, &purpose),
                &held.iter().map(|array| &**array).collect::<Vec<_>>(),
                &mut result,
            )?;
            drop(held);
            evaluator.arrays.insert(tensor.clone(), Shared::new(result.into()));
            continue;
        }
        let results = evaluator.stage(tensor.stage()).map_err(|error| error.context(format!("`{}`", tensor.name())))?;
        if let Some(failures) = &tensor.stage().failure {
            failures.check(results[0].get(0).to_i64())?;
        }
        evaluator
            .arrays
            .extend(tensor.siblings().into_iter().zip(results.into_iter().map(|array| Shared::new(array.into()))));
    }
    graph.outputs.iter().map(|output| evaluator.arrays[output].borrow().try_clone()).collect()
}

struct Evaluator<'a> {
    graph: &'a Graph,
    sizes: &'a [i64],
    arrays: FxHashMap<Tensor, Shared>,
}

impl Evaluator<'_> {
    fn concrete(&self, index: &Index) -> Index {
        index.with_sizes(|name| self.sizes[self.graph.size_position(name)].into())
    }

    fn extents(&self, stage: &Stage) -> Vec<Int> {
        stage.extents().iter().map(|extent| self.concrete(extent).constant()).collect()
    }

    fn update(&self, stage: &Stage) {
        let Form::Update { base, target, body, .. } = &stage.form else { return };
        let (mut body, mut offset) =
            (self.function(body), stage.control.as_ref().map(|control| self.function(control)));
        let (start, extents) = (self.concrete(&Index::offset(target, &base.extents())), self.extents(stage));
        for_each_point(&mut vec![0; extents.len()], 0, &extents, &mut |point| {
            let position = start.evaluate(point) + offset.as_mut().map_or(0, |offset| offset.integer_at(point));
            let value = body.at(point).next();
            value.into_iter().for_each(|value| self.arrays[base].borrow_mut().set(position as usize, value));
        });
    }

    fn stage(&self, stage: &Stage) -> Result<Vec<HostArray>> {
        let extents = self.extents(stage);
        let mut length = stage.control.as_ref().map(|control| self.function(control));
        let (spatial, reduced) = extents.split_at(stage.shape.len());
        let shape: Vec<usize> = spatial.iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
        let mut outputs =
            stage.dtypes.iter().map(|&dtype| HostArray::zeros(&shape, dtype)).collect::<Result<Vec<_>>>()?;
        let mut bodies: Vec<Function> = stage.form.bodies().into_iter().map(|body| self.function(body)).collect();
        let piece_ends: Vec<Int> = match &stage.form {
            Form::Pieces { pieces, .. } => pieces.iter().map(|piece| self.concrete(&piece.end).constant()).collect(),
            _ => Vec::new(),
        };
        let (mut position, mut tuple, mut pair, mut values) = (0, Vec::new(), Vec::new(), Vec::new());
        for_each_point(&mut vec![0; extents.len()], 0, spatial, &mut |point| {
            tuple.clear();
            match &stage.form {
                Form::Reduce { combiner, .. } => {
                    tuple.extend(&combiner.identity);
                    let length = length.as_mut().map(|length| [length.integer_at(point)]);
                    for_each_point(point, spatial.len(), length.as_ref().map_or(reduced, |it| it), &mut |point| {
                        pair.clear();
                        pair.append(&mut tuple);
                        pair.extend(bodies[0].at(point));
                        let widen = |dtype: DType| if dtype.is_float() { DType::F64 } else { dtype };
                        tuple.extend(run(&combiner.code, &mut values, &[], widen, |&argument, _| pair[argument]));
                    });
                }
                Form::Pieces { axis, .. } => {
                    tuple.extend(bodies[piece_ends.partition_point(|&end| end <= point[*axis])].at(point))
                }
                _ => tuple.extend(bodies[0].at(point)),
            }
            outputs.iter_mut().zip(&tuple).for_each(|(output, &value)| output.set(position, value));
            position += 1;
        });
        Ok(outputs)
    }

    fn function(&self, body: &Body) -> Function {
        let mut reads = Vec::new();
        let code = body.map(|leaf| {
            leaf.map_leaf(
                |index| self.concrete(index),
                |read| {
                    reads.push((
                        self.arrays[&read.tensor].clone(),
                        read.indices.iter().map(|it| self.concrete(it)).collect(),
                    ));
                    Kind::Read(reads.len() - 1)
                },
            )
        });
        Function { code, reads, values: Vec::new() }
    }
}

/// A body whose sizes and tensors are known.
struct Function {
    code: Code<usize>,
    reads: Vec<(Shared, Vec<Index>)>,
    values: Vec<Scalar>,
}

impl Function {
    fn integer_at(&mut self, point: &[Int]) -> Int {
        self.at(point).next().map_or(0, |value| value.to_i64().into())
    }

    fn at(&mut self, point: &[Int]) -> impl Iterator<Item = Scalar> {
        let read = |&read: &usize, offset: usize| {
            let (array, indices) = (self.reads[read].0.borrow(), &self.reads[read].1);
            let step = |position: usize, (index, &size): (&Index, &usize)| {
                usize::try_from(index.evaluate(point)).ok().filter(|&at| at < size).map(|at| position * size + at)
            };
            // Out of bounds only on the side of a guard that is not taken.
            let position = indices.iter().zip(array.shape()).try_fold(0, step);
            position.map_or(Scalar::Int(0).cast(array.dtype()), |position| array.get(position + offset))
        };
        run(&self.code, &mut self.values, point, |dtype| dtype, read)
    }
}

/// The results of `code`. `precision` gives the dtype that each operation rounds to.
fn run<'a>(
    code: &'a Code<usize>,
    values: &'a mut Vec<Scalar>,
    point: &[Int],
    precision: fn(DType) -> DType,
    read: impl Fn(&usize, usize) -> Scalar,
) -> impl Iterator<Item = Scalar> {
    values.clear();
    for node in &code.nodes {
        values.push(match &node.kind {
            Kind::Constant(value) => *value,
            Kind::Index(index) => Scalar::Int(index.evaluate(point) as i64),
            Kind::Holds(condition) => (condition.evaluate(point) >= 0).into(),
            Kind::Read(inner) => read(inner, 0),
            Kind::Lookup(inner, offset) => read(inner, values[offset.0].to_i64() as usize),
            Kind::Apply(op, operands) => {
                let mut known = [Scalar::Int(0); 3];
                known.iter_mut().zip(operands).for_each(|(slot, operand)| *slot = values[operand.0]);
                op.apply(precision(node.dtype), &known[..operands.len()])
            }
        });
    }
    code.results.iter().map(|result| values[result.0])
}

/// Visits every value of the axes from `first` on, in row-major order.
fn for_each_point(point: &mut [Int], first: usize, extents: &[Int], visit: &mut dyn FnMut(&mut [Int])) {
    let Some((&extent, inner)) = extents.split_first() else { return visit(point) };
    for index in 0..if inner.contains(&0) { 0 } else { extent } {
        point[first] = index;
        for_each_point(point, first + 1, inner, visit);
    }
}
