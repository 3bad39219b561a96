//! Works out the elements of small tensors before any call, as numbers or in terms of run-time sizes.
//!
//! Exported models compute their shapes with ordinary operators on vectors of sizes. A front end defines those as
//! stages like any others, and asks here for the elements once it needs a shape:
//!
//! ```text
//! sizes = [n, 12, 64]                     n, 12, 64
//! shape = concatenate([sizes[:1] * 2, lengths])      2 * n, and one element that is not known
//! ```

mod value;

use std::collections::BTreeMap;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tenweft_abi::plan::Failures;
use tenweft_abi::{DType, HostArray, Scalar};
pub use value::Known;

use crate::code::{Code, Kind};
use crate::index::{Facts, Index, Int};
use crate::op::Op;
use crate::stage::{Body, Form, Read, Stage};
use crate::{Size, Tensor};

/// The elements of a tensor in row-major order, with `None` for each that is not known.
pub type Elements = Rc<[Option<Known>]>;

/// What is known of small tensors so far.
#[derive(Default)]
pub struct Knowledge {
    facts: Facts,
    elements: FxHashMap<Tensor, Elements>,
}

impl Knowledge {
    /// A stage with more points than this, reduced axes included, is no arithmetic on shapes.
    pub const MAX_POINTS: usize = 256;

    /// Takes it as a fact that `size` is not negative, as no dimension of a tensor is.
    pub fn assume_dimension(&mut self, size: &Size) {
        if !self.facts.proves(size.index()) {
            self.facts.assume(size.index());
        }
    }

    /// Whether `condition >= 0`, if that is certain either way.
    pub fn decide(&self, condition: &Index) -> Option<bool> {
        self.facts.decide(condition)
    }

    /// What would be known if some small inputs or params held these values.
    pub fn supposing<'a>(&self, given: impl IntoIterator<Item = (&'a Tensor, &'a HostArray)>) -> Self {
        let elements = given.into_iter().map(|(tensor, values)| (tensor.clone(), numbers(values))).collect();
        Self { facts: self.facts.clone(), elements }
    }

    /// Whether `tensor` has a fixed shape, and so few elements that they can be known.
    pub fn is_small(tensor: &Tensor) -> bool {
        fixed_extents(&tensor.extents()).is_some()
    }

    /// The small inputs and params from which `tensor` is computed through small stages alone.
    pub fn given_sources(tensor: &Tensor) -> Vec<Tensor> {
        let mut sources = Self::default().stages_to_evaluate(tensor);
        sources.retain(|source| source.stage().is_given() && source.stage().values().is_none());
        sources
    }

    /// The elements of `tensor`, or `None` if it is not [small](Self::is_small).
    pub fn elements(&mut self, tensor: &Tensor) -> Option<Elements> {
        for first in self.stages_to_evaluate(tensor) {
            let tuples = self.evaluate(first.stage());
            for sibling in first.siblings() {
                let elements = tuples.iter().map(|tuple| tuple[sibling.output()].clone()).collect();
                self.elements.insert(sibling, elements);
            }
        }
        self.elements.get(tensor).cloned()
    }

    /// The first tensor of each small stage that `tensor` needs and that is not evaluated yet, in order.
    fn stages_to_evaluate(&self, tensor: &Tensor) -> Vec<Tensor> {
        let mut pending = vec![tensor];
        let mut stages = BTreeMap::new();
        while let Some(next) = pending.pop() {
            let is_wanted = Self::is_small(next) && !self.elements.contains_key(next);
            if is_wanted && stages.insert(next.stage().id, next.sibling(0)).is_none() {
                pending.extend(&next.stage().inputs);
            }
        }
        stages.into_values().collect()
    }

    /// For each element of a small stage, the value in each of the stage's tensors.
    fn evaluate(&self, stage: &Stage) -> Vec<Vec<Option<Known>>> {
        if let Some(values) = stage.values() {
            return numbers(values).iter().map(|number| vec![number.clone()]).collect();
        }
        let shape: Vec<Index> = stage.shape.iter().map(|size| size.index().clone()).collect();
        let may_fail = stage.assertion().is_some_and(|assertion| !self.is_passed(assertion));
        let mut tuples = Vec::new();
        for point in points(&fixed_extents(&shape).unwrap_or_default()) {
            let tuple = if may_fail { None } else { self.tuple_at(stage, &point) };
            tuples.push(tuple.unwrap_or_else(|| vec![None; stage.dtypes.len()]));
        }
        tuples
    }

    fn is_passed(&self, assertion: &Tensor) -> bool {
        let no_failure = Some(Known::Number(Scalar::Int(Failures::NONE)));
        self.elements.get(assertion).is_some_and(|code| code[0] == no_failure)
    }

    fn tuple_at(&self, stage: &Stage, point: &[Index]) -> Option<Vec<Option<Known>>> {
        match &stage.form {
            Form::Map(body) => Some(self.run_body(body, point)),
            Form::Pieces { axis, pieces } => {
                let position = point[*axis].constant();
                let piece = pieces.iter().find(|piece| piece.end.as_constant().is_none_or(|end| position < end))?;
                piece.end.as_constant()?;
                Some(self.run_body(&piece.body, point))
            }
            Form::Reduce { extents, body, combiner } if stage.control.is_none() => {
                fixed_extents(&stage.extents())?;
                let mut total: Vec<_> = combiner.identity.iter().map(|&value| Some(Known::Number(value))).collect();
                for reduced in points(&fixed_extents(extents)?) {
                    let arguments = [total, self.run_body(body, &[point, &reduced].concat())].concat();
                    total = self.run(&combiner.code, &[], |&position, _| arguments[position].clone());
                }
                Some(total)
            }
            _ => None,
        }
    }

    fn run_body(&self, body: &Body, point: &[Index]) -> Vec<Option<Known>> {
        self.run(body, point, |read: &Read, offset| {
            let elements = self.elements.get(&read.tensor)?;
            let indices: Vec<Index> = read.indices.iter().map(|index| index.at(point)).collect();
            let position = Index::offset(&indices, &read.tensor.extents()).as_constant()? + offset;
            // A read is out of bounds only on the side of a select that is not taken, so any element will do.
            elements.get(usize::try_from(position).ok()?)?.clone()
        })
    }

    /// The results of `code` at `point`. `read` is given a read and the offset of a lookup, or 0.
    fn run<R>(&self, code: &Code<R>, point: &[Index], read: impl Fn(&R, Int) -> Option<Known>) -> Vec<Option<Known>> {
        let mut values: Vec<Option<Known>> = Vec::new();
        for node in &code.nodes {
            let value = match &node.kind {
                Kind::Constant(value) => Some(Known::Number(*value)),
                Kind::Index(index) if node.dtype == DType::I64 => Some(Known::integer(index.at(point))),
                Kind::Index(index) => value::apply(Op::Cast, node.dtype, &[Some(&Known::integer(index.at(point)))]),
                Kind::Holds(condition) => Some(Known::Condition(condition.at(point))),
                Kind::Read(source) => read(source, 0),
                Kind::Lookup(source, offset) => match &values[offset.0] {
                    Some(Known::Number(offset)) => read(source, offset.to_i128()),
                    _ => None,
                },
                Kind::Apply(op, operands) => {
                    let operands: Vec<Option<&Known>> = operands.iter().map(|value| values[value.0].as_ref()).collect();
                    value::apply(*op, node.dtype, &operands)
                }
            };
            values.push(value.and_then(|value| value.simplified(node.dtype, &self.facts)));
        }
        code.results.iter().map(|result| values[result.0].clone()).collect()
    }
}

fn numbers(values: &HostArray) -> Elements {
    let count = values.shape().iter().product();
    (0..count).map(|position| Some(Known::Number(values.get(position)))).collect()
}

/// The extents as numbers, unless one is a run-time size or they have too many points.
fn fixed_extents(extents: &[Index]) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    let mut count: usize = 1;
    for extent in extents {
        let number = usize::try_from(extent.as_constant()?).ok()?;
        count = count.saturating_mul(number.max(1));
        numbers.push(number);
    }
    (count <= Knowledge::MAX_POINTS).then_some(numbers)
}

/// Every point of `extents`, in row-major order.
fn points(extents: &[usize]) -> Vec<Vec<Index>> {
    let shape: Vec<Index> = extents.iter().map(|&extent| extent.into()).collect();
    (0..extents.iter().product()).map(|position: usize| Index::unravel(&position.into(), &shape)).collect()
}
