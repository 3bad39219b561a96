//! The reference evaluator: one stage at a time, one element at a time. Slow, and plainly right.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, HostArray, Result, Scalar};

use crate::Tensor;
use crate::code::{Code, Kind};
use crate::graph::Graph;
use crate::index::{Index, Int};
use crate::stage::{Body, Form, Stage};

/// Computes a graph's outputs. The arrays and `sizes` must have passed the checks of its signature.
pub fn evaluate(graph: &Graph, inputs: &[&HostArray], params: &[&HostArray], sizes: &[i64]) -> Result<Vec<HostArray>> {
    let mut evaluator = Evaluator { graph, sizes, arrays: FxHashMap::default() };
    for (tensor, array) in graph.inputs.iter().zip(inputs).chain(graph.params.iter().zip(params)) {
        evaluator.arrays.insert(tensor.clone(), Rc::new(array.try_clone()?));
    }
    for tensor in graph.stages.iter().filter(|tensor| !tensor.stage().is_given()) {
        let results = evaluator.stage(tensor.stage()).map_err(|error| error.context(format!("`{}`", tensor.name())))?;
        evaluator.arrays.extend(tensor.siblings().into_iter().zip(results.into_iter().map(Rc::new)));
    }
    graph.outputs.iter().map(|output| evaluator.arrays[output].try_clone()).collect()
}

struct Evaluator<'a> {
    graph: &'a Graph,
    sizes: &'a [i64],
    arrays: FxHashMap<Tensor, Rc<HostArray>>,
}

impl Evaluator<'_> {
    fn concrete(&self, index: &Index) -> Index {
        index.with_sizes(|name| self.sizes[self.graph.size_position(name)].into())
    }

    fn stage(&self, stage: &Stage) -> Result<Vec<HostArray>> {
        let extents: Vec<Int> = stage.extents().iter().map(|extent| self.concrete(extent).constant()).collect();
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
                    for_each_point(point, spatial.len(), reduced, &mut |point| {
                        pair.clear();
                        pair.append(&mut tuple);
                        pair.extend(bodies[0].at(point));
                        let widen = |dtype: DType| if dtype.is_float() { DType::F64 } else { dtype };
                        tuple.extend(run(&combiner.code, &mut values, &[], widen, |&argument| pair[argument]));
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
    reads: Vec<(Rc<HostArray>, Vec<Index>)>,
    values: Vec<Scalar>,
}

impl Function {
    fn at(&mut self, point: &[Int]) -> impl Iterator<Item = Scalar> {
        let read = |&read: &usize| {
            let (array, indices) = &self.reads[read];
            let step = |position: usize, (index, &size): (&Index, &usize)| {
                usize::try_from(index.evaluate(point)).ok().filter(|&at| at < size).map(|at| position * size + at)
            };
            // Out of bounds only on the side of a guard that is not taken.
            let position = indices.iter().zip(array.shape()).try_fold(0, step);
            position.map_or(Scalar::Int(0).cast(array.dtype()), |position| array.get(position))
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
    read: impl Fn(&usize) -> Scalar,
) -> impl Iterator<Item = Scalar> {
    values.clear();
    for node in &code.nodes {
        values.push(match &node.kind {
            Kind::Constant(value) => *value,
            Kind::Index(index) => Scalar::Int(index.evaluate(point) as i64),
            Kind::Holds(condition) => (condition.evaluate(point) >= 0).into(),
            Kind::Read(inner) => read(inner),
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
