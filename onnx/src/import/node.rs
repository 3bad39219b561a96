//! A node as its operator sees it. Its attributes are in [`super::attributes`].

use std::cell::RefMut;

use tenweft_abi::{Error, Result, bail, ensure};
use tenweft_te::{Expr, Size, Tensor};
use tenweft_topi::operators as topi;

use super::Value;
use super::attributes::Attributes;
use super::scope::Scope;
use super::shapes::Shapes;
use crate::file::{Graph, NodeDefinition};

pub(crate) struct Node<'a> {
    scope: &'a Scope<'a>,
    definition: &'a NodeDefinition,
    pub name: &'a str,
    /// A number that no other node of the import has.
    pub number: usize,
    pub inputs: Vec<Value>,
    pub(super) attributes: Attributes<'a>,
}

impl<'a> Node<'a> {
    pub(super) fn new(
        scope: &'a Scope<'a>,
        definition: &'a NodeDefinition,
        (name, number): (&'a str, usize),
        inputs: Vec<Value>,
        attributes: Attributes<'a>,
    ) -> Self {
        Self { scope, definition, name, number, inputs, attributes }
    }

    /// Whether the model's version of the default domain is `opset` or later.
    pub fn is_at_least(&self, opset: i64) -> bool {
        self.scope.opset.is_none_or(|stated| stated >= opset)
    }

    pub fn output_count(&self) -> usize {
        self.definition.outputs.len()
    }

    /// Whether the node names its output at `position`.
    pub fn has_output(&self, position: usize) -> bool {
        self.definition.outputs.get(position).is_some_and(|name| !name.is_empty())
    }

    /// The outputs of one of the node's subgraphs.
    pub fn run_subgraph(&self, graph: &Graph, inputs: Vec<Value>) -> Result<Vec<Value>> {
        self.scope.run_subgraph(graph, inputs)
    }

    /// What the import knows of shapes.
    pub fn shapes(&self) -> RefMut<'_, Shapes> {
        self.scope.importer.shapes.borrow_mut()
    }
}

// The inputs as tensors.
impl Node<'_> {
    pub fn value(&self, position: usize) -> &Value {
        self.inputs.get(position).unwrap_or(&Value::Absent)
    }

    pub fn has_input(&self, position: usize) -> bool {
        !matches!(self.value(position), Value::Absent)
    }

    pub fn input(&self, position: usize) -> Result<Tensor> {
        self.value(position).tensor().map_err(|error| error.context(format!("input number {}", position + 1)))
    }

    pub fn optional_input(&self, position: usize) -> Result<Option<Tensor>> {
        self.has_input(position).then(|| self.input(position)).transpose()
    }

    /// Like [`Self::optional_input`], where integers of four bits will do.
    pub fn widened_input(&self, position: usize) -> Result<Option<Tensor>> {
        if let Value::Nibbles(tensor) = self.value(position) {
            Ok(Some(tensor.clone()))
        } else {
            self.optional_input(position)
        }
    }

    /// The inputs from `first` on.
    pub fn inputs_from(&self, first: usize) -> Result<Vec<Tensor>> {
        (first..self.inputs.len()).map(|position| self.input(position)).collect()
    }

    pub fn sequence(&self, position: usize) -> Result<Vec<Tensor>> {
        let Value::Sequence(tensors) = self.value(position) else {
            bail!("input number {} must be a sequence", position + 1)
        };
        Ok(tensors.clone())
    }

    /// The only element of an input, as the kernels read it.
    pub fn scalar(&self, position: usize) -> Result<Expr> {
        Ok(topi::reshape(self.input(position)?, ())?.at(()))
    }

    pub fn optional_scalar(&self, position: usize) -> Result<Option<Expr>> {
        self.has_input(position).then(|| self.scalar(position)).transpose()
    }
}

// The inputs as numbers and sizes.
impl Node<'_> {
    /// The elements of an input as sizes. Those that come from data are measured by each call.
    pub fn sizes(&self, position: usize) -> Result<Vec<Size>> {
        self.shapes().sizes(&self.input(position)?, self.name)
    }

    pub fn size(&self, position: usize) -> Result<Size> {
        only_element(self.sizes(position)?)
    }

    /// The size that an integer expression without indices gives.
    pub fn size_from(&self, value: Expr) -> Result<Size> {
        self.shapes().size_from(value, self.name)
    }

    /// The elements of an input, which must be numbers.
    pub fn integers(&self, position: usize) -> Result<Vec<i64>> {
        let numbers = self.shapes().numbers(&self.input(position)?, self.name)?;
        Ok(numbers.into_iter().map(|number| number.to_i64()).collect())
    }

    pub fn integer(&self, position: usize) -> Result<i64> {
        only_element(self.integers(position)?)
    }

    /// A list that early opsets have as the attribute `name`, and later ones as an input.
    pub fn integer_list(&self, name: &str, position: usize) -> Result<Option<Vec<i64>>> {
        if self.has_input(position) { self.integers(position).map(Some) } else { self.optional_attribute(name) }
    }

    /// The axes in the attribute `axes`, or in an input.
    pub fn axes(&self, position: usize) -> Result<Option<Vec<isize>>> {
        Ok(self.integer_list("axes", position)?.map(|axes| axes.into_iter().map(|axis| axis as isize).collect()))
    }

    /// Like [`Self::integer_list`], for sizes.
    pub fn size_list(&self, name: &str, position: usize) -> Result<Option<Vec<Size>>> {
        if self.has_input(position) {
            return self.sizes(position).map(Some);
        }
        let Some(numbers) = self.optional_attribute::<Vec<i64>>(name)? else { return Ok(None) };
        numbers.into_iter().map(|number| super::shapes::moderate(number.into())).collect::<Result<_>>().map(Some)
    }
}

fn only_element<T>(mut elements: Vec<T>) -> Result<T> {
    ensure!(elements.len() <= 1, "an input has {} elements, and must have one", elements.len());
    elements.pop().ok_or_else(|| Error::invalid("an input is empty, and must have one element"))
}
