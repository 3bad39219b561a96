//! Evaluates what follows a value: subscripts in brackets, and attributes after a point.
//!
//! | value | `value[...]` | `value.name` |
//! |---|---|---|
//! | a tensor | `topi::index`, or one element in an index statement | `shape` |
//! | a list | an element, or a shorter list | |
//! | a group of params | the member with that number | the member with that name |

use tenweft_abi::{DType, Error, Result, bail, count, ensure};
use tenweft_te::{Size, Tensor};
use tenweft_topi::operators::{Subscript, full, index, stack};
use tenweft_topi::table::Argument as Value;

use crate::expression::Evaluation;
use crate::inputs::member_of;
use crate::scope::Meaning;
use crate::syntax::{Name, NodeId, NodeKind, Span};

impl Evaluation<'_, '_> {
    /// `base[subscripts]`, which is written at `span`.
    pub fn subscripted(&mut self, base: Meaning, subscripts: &[NodeId], span: &Span) -> Result<Meaning> {
        let value = match base {
            Meaning::Group(group) => {
                let number = self.member_number(&group, subscripts)?;
                return member_of(&group, &number.to_string());
            }
            Meaning::Value(Value::List(elements)) => self.part_of_list(elements, subscripts)?,
            Meaning::Value(other) if self.axes.is_some() => {
                let indices = subscripts.iter().map(|&id| self.take_element(id)).collect::<Result<Vec<_>>>()?;
                Value::scalar(other.into_tensor()?.at_span(&indices, span.clone()))?
            }
            Meaning::Value(other) => {
                let subscripts = subscripts.iter().map(|&id| self.take_subscript(id)).collect::<Result<Vec<_>>>()?;
                let part = index(other.into_tensor()?, subscripts)?;
                self.scope.named_in_call(part.into(), "index")
            }
        };
        Ok(Meaning::Value(value))
    }

    /// `receiver.name`. Here a tensor needs no indices, even in an index statement.
    pub fn attribute(&mut self, receiver: NodeId, name: &Name) -> Result<Meaning> {
        let tensor = match self.take_whole(receiver)? {
            Meaning::Group(group) => return member_of(&group, &name.text),
            Meaning::Value(value) => value.into_tensor()?,
        };
        if name.text == "shape" {
            let sizes = tensor.shape().iter().map(|size| Value::Scalar(size.into()));
            return Ok(Meaning::Value(Value::List(sizes.collect())));
        }
        let advice = match name.text.as_str() {
            "T" => "write `transpose(x)`",
            "dtype" => "write `x.dtype()`",
            _ => "a tensor has `.shape`; for arrays that are stored as `x.name`, declare the group `param x.*`",
        };
        Err(name.fault(format!("is not an attribute of {tensor}")).help(advice))
    }

    fn member_number(&mut self, group: &str, subscripts: &[NodeId]) -> Result<usize> {
        if let &[only] = subscripts
            && !self.is_slice(only)
            && let Some(number) = as_size(&self.take(only)?).and_then(|size| size.as_usize())
        {
            return Ok(number);
        }
        if !self.scope.has_members(group) {
            return Err(self.scope.missing_member(group));
        }
        bail!("`{group}` is a group of params, so its subscript must be one fixed integer from 0 up")
    }

    fn part_of_list(&mut self, mut elements: Vec<Value>, subscripts: &[NodeId]) -> Result<Value> {
        let &[only] = subscripts else { bail!("a list takes one subscript, but is given {}", subscripts.len()) };
        if self.is_slice(only) {
            let positions = self.take_subscript(only)?.positions_in_list(elements.len())?;
            return Ok(Value::List(positions.into_iter().map(|position| elements[position].clone()).collect()));
        }
        let written = self.take(only)?.fixed_integer()?;
        let length = elements.len() as i128;
        let position = if written < 0 { written + length } else { written };
        let held = count(elements.len(), "value");
        ensure!((0..length).contains(&position), "the index {written} is out of range for a list of {held}");
        Ok(elements.swap_remove(position as usize))
    }

    fn take_subscript(&mut self, id: NodeId) -> Result<Subscript> {
        let node = &self.syntax.nodes[id];
        match &node.kind {
            NodeKind::Ellipsis => Ok(Subscript::ELLIPSIS),
            NodeKind::Slice([start, end, step]) => {
                let start = self.take_bound(*start)?;
                let end = self.take_bound(*end)?;
                Ok(Subscript::slice(start, end, self.take_bound(*step)?.unwrap_or(1.into())))
            }
            _ => {
                let value = self.take(id).map_err(|error| self.with_advice_on_axes(id, error))?;
                into_subscript(value).map_err(|error| error.with_span(node.span.clone()))
            }
        }
    }

    /// An unknown capital letter in brackets was probably meant as the axis of an index statement.
    fn with_advice_on_axes(&self, id: NodeId, error: Error) -> Error {
        match self.syntax.name(id) {
            Some(name) if name.text.starts_with(char::is_uppercase) => {
                error.help("for an index statement, name the axes on the left too, as in `y[N] = x[N]`")
            }
            _ => error,
        }
    }

    fn take_bound(&mut self, id: Option<NodeId>) -> Result<Option<Size>> {
        let Some(id) = id else { return Ok(None) };
        let value = self.take(id)?;
        match (as_size(&value), &value) {
            (Some(size), _) => Ok(Some(size)),
            (None, Value::None) => Ok(None),
            _ => Err(value.not_an_integer("an integer or a size").with_span(self.syntax.nodes[id].span.clone())),
        }
    }
}

fn as_size(value: &Value) -> Option<Size> {
    if let Value::Scalar(scalar) = value { scalar.as_size() } else { None }
}

fn into_subscript(value: Value) -> Result<Subscript> {
    if let Some(position) = as_size(&value) {
        return Ok(position.into());
    }
    match value {
        Value::None => Ok(Subscript::NEW_AXIS),
        Value::Tensor(indices) => Ok(indices.into()),
        Value::List(positions) => Ok(vector_of(positions)?.into()),
        other => Err(other.not_an_integer("an integer, a slice or a tensor of indices")),
    }
}

/// A list of integers as a tensor.
fn vector_of(positions: Vec<Value>) -> Result<Tensor> {
    if positions.is_empty() {
        return full(0, 0, DType::I64);
    }
    let mut parts = Vec::new();
    for position in positions {
        if as_size(&position).is_none() {
            return Err(position.not_an_integer("an integer or a size"));
        }
        parts.push(position.into_tensor()?);
    }
    Ok(stack(parts, 0)?.named("indices"))
}
