//! Works out the shapes of a program's outputs from sizes that are Python objects, such as PyTorch's symbolic integers.

use pyo3::prelude::*;
use tenweft::Error;
use tenweft_abi::plan::{Formula, Signature};

use crate::exception;

type Number<'py> = Bound<'py, PyAny>;
/// The name of a dtype, and a shape.
pub type ArrayType<'py> = (&'static str, Vec<Number<'py>>);

/// The dtype and the shape of each output, for inputs of these `shapes`. The call itself checks that the shapes suit.
pub fn output_types<'py>(
    signature: &Signature,
    shapes: &[Vec<Number<'py>>],
    minimum: &Bound<'py, PyAny>,
) -> PyResult<Vec<ArrayType<'py>>> {
    let mut sizes = Sizes { signature, values: vec![None; signature.sizes.len()], minimum };
    for (port, shape) in signature.inputs.iter().zip(shapes) {
        for (formula, size) in port.shape.iter().zip(shape) {
            if let Some(index) = formula.as_size() {
                sizes.values[index].get_or_insert_with(|| size.clone());
            }
        }
    }
    let first_derived = signature.sizes.len() - signature.derived.len();
    for (index, formula) in (first_derived..).zip(&signature.derived) {
        sizes.values[index] = Some(sizes.evaluate(formula)?);
    }

    let mut types = Vec::new();
    for port in &signature.outputs {
        let shape = port.shape.iter().map(|formula| sizes.evaluate(formula)).collect::<PyResult<_>>()?;
        types.push((port.dtype.name(), shape));
    }
    Ok(types)
}

struct Sizes<'a, 'py> {
    signature: &'a Signature,
    values: Vec<Option<Number<'py>>>,
    /// Python's own `min` would have to decide which of two symbols is less.
    minimum: &'a Bound<'py, PyAny>,
}

impl<'py> Sizes<'_, 'py> {
    fn evaluate(&self, formula: &Formula) -> PyResult<Number<'py>> {
        match formula {
            Formula::Constant(value) => Ok(value.into_pyobject(self.minimum.py())?.into_any()),
            Formula::Size(index) => self.values[*index].clone().ok_or_else(|| {
                let name = &self.signature.sizes[*index];
                exception(Error::invalid(format!("a tracer cannot know the size `{name}`, which no shape gives")))
            }),
            Formula::Sum(terms) => self.fold(terms, |a, b| a.add(b)),
            Formula::Product(factors) => self.fold(factors, |a, b| a.mul(b)),
            Formula::Min(parts) => self.fold(parts, |a, b| self.minimum.call1((a, b))),
            Formula::FloorDiv(pair) => self.fold(&pair[..], |a, b| a.floor_div(b)),
            Formula::FloorMod(pair) => self.fold(&pair[..], |a, b| a.rem(b)),
        }
    }

    /// There must be an operand.
    fn fold(
        &self,
        operands: &[Formula],
        combine: impl Fn(Number<'py>, Number<'py>) -> PyResult<Number<'py>>,
    ) -> PyResult<Number<'py>> {
        let mut result = self.evaluate(&operands[0])?;
        for operand in &operands[1..] {
            result = combine(result, self.evaluate(operand)?)?;
        }
        Ok(result)
    }
}
