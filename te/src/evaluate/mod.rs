//! The reference evaluator: one stage at a time, one element at a time. It is slow, and plainly right.
//!
//! The evaluator ignores schedules and stores every tensor whole, so it is the oracle for every backend. It combines
//! the terms of a reduction in row-major order, and in `f64` if they are floats. Every other operation is rounded to
//! its dtype.

mod recurrence;

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tenweft_abi::plan::{Collective, Members, Sizes};
use tenweft_abi::{DType, HostArray, Result, Scalar};

use crate::Tensor;
use crate::code::{Code, Kind};
use crate::collective::Party;
use crate::graph::Graph;
use crate::index::{Index, Int};
use crate::op::Op;
use crate::recurrence::{Recurrence, RecurrenceId};
use crate::stage::{Body, Combiner, Form, Stage};

/// The elements of a tensor. Only an update borrows them mutably.
type SharedArray = Rc<RefCell<HostArray>>;

/// Runs a collective. It is given the collective, its ranks and its purpose, this rank's sources, and the result to
/// fill.
pub type Exchanger<'a> = dyn FnMut(Collective, (&Members, &str), &[&HostArray], &mut HostArray) -> Result<()> + 'a;

/// Computes a graph's outputs. The arrays and `sizes` must have passed the checks of the graph's signature.
pub fn evaluate(
    graph: &Graph,
    inputs: &[&HostArray],
    params: &[&HostArray],
    sizes: &[i64],
    exchange: &mut Exchanger<'_>,
) -> Result<Vec<HostArray>> {
    let mut evaluator = Evaluator { graph, sizes: sizes.into(), arrays: FxHashMap::default() };
    let given_arrays = inputs.iter().chain(params).copied().chain(graph.constant_values().map(|values| &**values));
    for (tensor, array) in graph.inputs.iter().chain(&graph.fixed()).zip(given_arrays) {
        evaluator.store(tensor.clone(), array.try_clone()?);
    }
    evaluator.run_stages(None, exchange)?;
    graph.outputs.iter().map(|output| evaluator.arrays[output].borrow().try_clone()).collect()
}

struct Evaluator<'a> {
    graph: &'a Graph,
    /// The value of each of the graph's run-time sizes.
    sizes: Sizes,
    /// The elements of each tensor so far.
    arrays: FxHashMap<Tensor, SharedArray>,
}

impl Evaluator<'_> {
    fn store(&mut self, tensor: Tensor, array: HostArray) {
        self.arrays.insert(tensor, Rc::new(RefCell::new(array)));
    }

    /// The index with numbers in place of its run-time sizes.
    fn concrete(&self, index: &Index) -> Index {
        index.with_sizes(|name| self.sizes[self.graph.size_position(name)].into())
    }

    /// The value of an index without variables.
    fn number(&self, size: &Index) -> Int {
        self.concrete(size).constant()
    }

    fn extents(&self, stage: &Stage) -> Vec<Int> {
        stage.extents().iter().map(|extent| self.number(extent)).collect()
    }

    fn shape(&self, stage: &Stage) -> Vec<usize> {
        stage.shape.iter().map(|size| usize::try_from(self.number(size.index())).unwrap_or(usize::MAX)).collect()
    }

    /// Computes the stages of one step of the recurrence `within`, or else those outside all recurrences.
    fn run_stages(&mut self, within: Option<RecurrenceId>, exchange: &mut Exchanger<'_>) -> Result<()> {
        for tensor in self.graph.stages.iter().filter(|tensor| tensor.stage().within == within) {
            self.run_stage(tensor, exchange)?;
        }
        Ok(())
    }

    /// Computes and stores all tensors of the stage whose first tensor is `tensor`.
    fn run_stage(&mut self, tensor: &Tensor, exchange: &mut Exchanger<'_>) -> Result<()> {
        let stage = tensor.stage();
        let results = match &stage.form {
            Form::Input | Form::Param(_) | Form::StepInput | Form::Stack(_) => return Ok(()),
            Form::Recurrence(_) => return self.run_recurrence(tensor, exchange),
            Form::Last { owner, state } => {
                let current = &Recurrence::of(owner).states[*state].current;
                self.arrays.insert(tensor.clone(), self.arrays[current].clone());
                return Ok(());
            }
            Form::Update { base, target, body, .. } => {
                self.update(stage, base, target, body);
                self.arrays.insert(tensor.clone(), self.arrays[base].clone());
                return Ok(());
            }
            Form::Exchange { collective, party, sources } => {
                Ok(vec![self.exchange(stage, *collective, party, sources, exchange)?])
            }
            Form::Map(body) => {
                let mut body = self.function(body);
                self.tabulate(stage, &mut |point, tuple| tuple.extend(body.at(point)))
            }
            Form::Reduce { body, combiner, .. } => self.reduce(stage, body, combiner),
            Form::Pieces { axis, pieces } => {
                let ends: Vec<Int> = pieces.iter().map(|piece| self.number(&piece.end)).collect();
                let mut bodies: Vec<Function> = pieces.iter().map(|piece| self.function(&piece.body)).collect();
                self.tabulate(stage, &mut |point, tuple| {
                    let piece = ends.partition_point(|&end| end <= point[*axis]);
                    tuple.extend(bodies[piece].at(point));
                })
            }
        };
        let results = results.map_err(|error| error.context(format!("`{}`", tensor.name())))?;
        if let Some(failures) = &stage.failure {
            failures.check(results[0].get(0).to_i64())?;
        }
        if let Some(size) = &stage.measures {
            let index = self.graph.size_position(&size.name);
            self.graph.signature().solve_measured(&mut self.sizes, index, results[0].get(0).to_i64())?;
        }
        for (sibling, array) in tensor.siblings().into_iter().zip(results) {
            self.store(sibling, array);
        }
        Ok(())
    }

    /// Fills an array for each of the stage's tensors. `element` is given a point and an empty tuple to put its values
    /// in.
    ///
    /// The point has room for the stage's reduced axes too.
    fn tabulate(&self, stage: &Stage, element: &mut FillTuple<'_>) -> Result<Vec<HostArray>> {
        let shape = self.shape(stage);
        let mut arrays = Vec::new();
        for &dtype in &stage.dtypes {
            arrays.push(HostArray::zeros(&shape, dtype)?);
        }
        let extents = self.extents(stage);
        let mut position = 0;
        let mut tuple = Vec::new();
        for_each_point(&mut vec![0; extents.len()], 0, &extents[..shape.len()], &mut |point| {
            tuple.clear();
            element(point, &mut tuple);
            for (array, &value) in arrays.iter_mut().zip(&tuple) {
                array.set(position, value);
            }
            position += 1;
        });
        Ok(arrays)
    }

    fn reduce(&self, stage: &Stage, body: &Body, combiner: &Combiner) -> Result<Vec<HostArray>> {
        let rank = stage.shape.len();
        let mut reduced_extents = self.extents(stage).split_off(rank);
        let mut length = stage.control.as_ref().map(|control| self.function(control));
        let mut term = self.function(body);
        // These two are outside the loops, so that no element allocates.
        let mut arguments = Vec::new();
        let mut values = Vec::new();
        self.tabulate(stage, &mut |point, total| {
            if let Some(length) = &mut length {
                reduced_extents.clear();
                reduced_extents.push(length.integer_at(point));
            }
            total.extend(&combiner.identity);
            for_each_point(point, rank, &reduced_extents, &mut |point| {
                arguments.clear();
                arguments.append(total);
                arguments.extend(term.at(point));
                total.extend(run(&combiner.code, &mut values, &[], widened, |position, _| arguments[position]));
            });
        })
    }

    /// Changes the array of `base` in place.
    fn update(&self, stage: &Stage, base: &Tensor, target: &[Index], body: &Body) {
        let array = &self.arrays[base];
        let start = self.concrete(&Index::offset(target, &base.extents()));
        let mut offset = stage.control.as_ref().map(|control| self.function(control));
        let mut body = self.function(body);
        let extents = self.extents(stage);
        for_each_point(&mut vec![0; extents.len()], 0, &extents, &mut |point| {
            let mut position = start.evaluate(point);
            if let Some(offset) = &mut offset {
                position += offset.integer_at(point);
            }
            if let Some(value) = body.at(point).next() {
                array.borrow_mut().set(position as usize, value);
            }
        });
    }

    fn exchange(
        &self,
        stage: &Stage,
        collective: Collective,
        party: &Party,
        sources: &[Tensor],
        exchange: &mut Exchanger<'_>,
    ) -> Result<HostArray> {
        let mut result = HostArray::zeros(&self.shape(stage), stage.dtypes[0])?;
        let purpose = party.purpose.map(|size| self.number(size)).to_string();
        let borrowed: Vec<_> = sources.iter().map(|source| self.arrays[source].borrow()).collect();
        let sources: Vec<&HostArray> = borrowed.iter().map(|array| &**array).collect();
        exchange(collective, (&party.members, &purpose), &sources, &mut result)?;
        Ok(result)
    }

    fn function(&self, body: &Body) -> Function {
        let mut reads = Vec::new();
        let code = body.map(|leaf| {
            leaf.map_leaf(
                |index| self.concrete(index),
                |read| {
                    let indices = read.indices.iter().map(|index| self.concrete(index)).collect();
                    reads.push(ArrayRead { array: self.arrays[&read.tensor].clone(), indices });
                    Kind::Read(reads.len() - 1)
                },
            )
        });
        Function { code, reads, values: Vec::new() }
    }
}

/// Puts the values of a stage's tensors at a point into an empty tuple.
type FillTuple<'a> = dyn FnMut(&mut [Int], &mut Vec<Scalar>) + 'a;

/// A body whose sizes and arrays are known.
struct Function {
    /// In this code, a read is a position in `reads`.
    code: Code<usize>,
    reads: Vec<ArrayRead>,
    /// Room for the value of each node.
    values: Vec<Scalar>,
}

impl Function {
    /// The results at `point`.
    fn at(&mut self, point: &[Int]) -> impl Iterator<Item = Scalar> {
        run(&self.code, &mut self.values, point, |dtype| dtype, |read, offset| self.reads[read].at(point, offset))
    }

    /// The only result at `point`, which is an integer.
    fn integer_at(&mut self, point: &[Int]) -> Int {
        self.at(point).next().map_or(0, |value| value.to_i64().into())
    }
}

struct ArrayRead {
    array: SharedArray,
    indices: Vec<Index>,
}

impl ArrayRead {
    /// The element that lies `offset` past the read's element at `point`.
    #[inline]
    fn at(&self, point: &[Int], offset: usize) -> Scalar {
        let array = self.array.borrow();
        let mut position = 0;
        for (index, &size) in self.indices.iter().zip(array.shape()) {
            match usize::try_from(index.evaluate(point)) {
                Ok(index) if index < size => position = position * size + index,
                // A read is out of bounds only on the side of a select that is not taken.
                _ => return Scalar::Int(0).cast(array.dtype()),
            }
        }
        array.get(position + offset)
    }
}

/// The dtype that the terms of a reduction are combined in.
fn widened(dtype: DType) -> DType {
    if dtype.is_float() { DType::F64 } else { dtype }
}

/// The results of `code` at `point`, with `values` as room for the value of each node.
///
/// `precision` gives the dtype that each operation rounds to. `read` is given a read and the offset of a lookup, or 0.
fn run<'a>(
    code: &'a Code<usize>,
    values: &'a mut Vec<Scalar>,
    point: &[Int],
    precision: fn(DType) -> DType,
    read: impl Fn(usize, usize) -> Scalar,
) -> impl Iterator<Item = Scalar> {
    values.clear();
    for node in &code.nodes {
        values.push(match &node.kind {
            Kind::Constant(value) => *value,
            Kind::Index(index) => Scalar::Int(index.evaluate(point) as i64).cast(node.dtype),
            Kind::Holds(condition) => (condition.evaluate(point) >= 0).into(),
            Kind::Read(source) => read(*source, 0),
            Kind::Lookup(source, offset) => read(*source, values[offset.0].to_i64() as usize),
            Kind::Apply(Op::Bitcast, source) => values[source[0].0].bitcast(code.nodes[source[0].0].dtype, node.dtype),
            Kind::Apply(op, operands) => {
                // No operation in a stage's form has more than three operands.
                let mut scalars = [Scalar::Int(0); 3];
                for (scalar, operand) in scalars.iter_mut().zip(operands) {
                    *scalar = values[operand.0];
                }
                op.apply(precision(node.dtype), &scalars[..operands.len()])
            }
        });
    }
    code.results.iter().map(|result| values[result.0])
}

/// Visits, in row-major order, every value of the axes of `point` that start at `first_axis` and have `extents`.
fn for_each_point(point: &mut [Int], first_axis: usize, extents: &[Int], visit: &mut dyn FnMut(&mut [Int])) {
    let Some((&extent, inner_extents)) = extents.split_first() else { return visit(point) };
    // An empty array may have a huge outer extent, which is not worth walking.
    if inner_extents.contains(&0) {
        return;
    }
    for index in 0..extent {
        point[first_axis] = index;
        for_each_point(point, first_axis + 1, inner_extents, visit);
    }
}
