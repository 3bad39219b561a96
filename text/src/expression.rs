//! Evaluates an expression: over tensors in an operator statement, and over elements in an index statement.
//!
//! The nodes are visited in their stored order, so each finds the values of its children ready.

use rustc_hash::FxHashMap;
use tenweft_abi::Result;
use tenweft_te::ir::Axis;
use tenweft_te::{Expr, Size};
use tenweft_topi::table::Argument as Value;

use crate::scope::Scope;
use crate::syntax::{Argument, Expression, Name, Node, NodeId, NodeKind, Syntax};
use crate::words::words_of;

/// An index statement's axes, by name.
pub(crate) type Axes<'a> = FxHashMap<&'a str, Axis>;

/// The evaluated arguments of a call, each with its keyword if it has one.
pub(crate) type Arguments<'a> = Vec<(Option<&'a Name>, Value)>;

impl Scope<'_> {
    /// The value of an expression. `axes` is given in an index statement.
    pub fn evaluate(&mut self, expression: &Expression, axes: Option<&Axes<'_>>) -> Result<Value> {
        Evaluation::run(self, expression.clone(), axes)?.take(expression.end - 1)
    }

    /// The indices on the left side of a scatter.
    pub fn target_indices(&mut self, target: &Expression, axes: &Axes<'_>) -> Result<Vec<Expr>> {
        let root = target.end - 1;
        let NodeKind::Read(_, indices) = &self.syntax.nodes[root].kind else { unreachable!("a target is a read") };
        let mut evaluation = Evaluation::run(self, target.start..root, Some(axes))?;
        indices.iter().map(|&index| evaluation.take_element(index)).collect()
    }

    /// The value of an expression of numbers and named sizes.
    pub fn size(&mut self, expression: &Expression) -> Result<Size> {
        let value = self.evaluate(expression, Some(&Axes::default()))?;
        if let Value::Scalar(scalar) = &value
            && let Some(size) = scalar.as_size()
        {
            return Ok(size);
        }
        Err(value.unexpected("an integer or a named size").with_span(self.syntax.span(expression)))
    }
}

/// The state of evaluating one expression. `calls` has its functions and methods.
pub(crate) struct Evaluation<'a, 'b> {
    pub scope: &'b mut Scope<'a>,
    pub syntax: &'a Syntax,
    /// Set in an index statement.
    pub axes: Option<&'b Axes<'b>>,
    /// The node whose value is the first of `values`.
    first_node: NodeId,
    /// `None` for a value that its parent has taken, and for a name, whose meaning depends on its parent.
    values: Vec<Option<Value>>,
}

impl<'a, 'b> Evaluation<'a, 'b> {
    fn run(scope: &'b mut Scope<'a>, nodes: Expression, axes: Option<&'b Axes<'b>>) -> Result<Self> {
        let syntax = scope.syntax;
        let mut evaluation = Self { scope, syntax, axes, first_node: nodes.start, values: Vec::new() };
        for node in &syntax.nodes[nodes] {
            let value = evaluation.value_of(node).map_err(|error| error.with_span(node.span.clone()))?;
            evaluation.values.push(value);
        }
        Ok(evaluation)
    }

    /// The value of a node that has been visited. Only its one parent may take it.
    pub fn take(&mut self, id: NodeId) -> Result<Value> {
        match self.syntax.name(id) {
            Some(name) => self.meaning_of(name),
            None => Ok(self.values[id - self.first_node].take().expect("a node has one parent")),
        }
    }

    /// [`Self::take`], for a value that must be one element.
    pub fn take_element(&mut self, id: NodeId) -> Result<Expr> {
        into_element(self.take(id)?).map_err(|error| error.with_span(self.syntax.nodes[id].span.clone()))
    }

    /// An axis hides a size, and a size hides a tensor. In an index statement a tensor needs indices.
    fn meaning_of(&mut self, name: &'a Name) -> Result<Value> {
        let text = name.text.as_str();
        if let Some(axis) = self.axes.and_then(|axes| axes.get(text)) {
            return Ok(Value::Scalar(axis.var.into()));
        }
        if let Some(size) = self.scope.sizes.get(text) {
            return Ok(Value::Scalar(size.into()));
        }
        if self.axes.is_some() {
            let advice = "a size is named by an input's type, as in `input x: f32[B, 784]`";
            return Err(name.fault("is not a named size").help(advice));
        }
        self.scope.tensor(name).map(Value::Tensor)
    }

    fn value_of(&mut self, node: &'a Node) -> Result<Option<Value>> {
        let value = match &node.kind {
            NodeKind::Name(_) => return Ok(None),
            NodeKind::Literal(value) => Value::Scalar(value.clone()),
            NodeKind::Text(text) => Value::Text(text.clone()),
            NodeKind::None => Value::None,
            NodeKind::List(elements) => Value::List(elements.iter().map(|&id| self.take(id)).collect::<Result<_>>()?),
            NodeKind::Call(name, arguments) => {
                let arguments = self.take_arguments(node, arguments)?;
                self.call(name, arguments)?
            }
            NodeKind::Method(receiver, name, arguments) => {
                let arguments = self.take_arguments(node, arguments)?;
                self.method(*receiver, name, arguments)?
            }
            // On elements, `/` of two integers floors. The operator `divide` would give a float.
            NodeKind::Symbol("divide", operands) if self.axes.is_some() => {
                Value::scalar(self.take_element(operands[0])? / self.take_element(operands[1])?)?
            }
            NodeKind::Symbol(operator, operands) => {
                let arguments = operands.iter().map(|&id| Ok((None, self.take(id)?))).collect::<Result<_>>()?;
                self.find_operator(operator)?.call(arguments)?
            }
            NodeKind::Read(name, _) if self.axes.is_none() => {
                let advice = "name the axes on the left too, as in `y[N] = x[N]`";
                return Err(name.fault("is indexed outside an index statement").help(advice));
            }
            NodeKind::Read(name, indices) => {
                let indices = indices.iter().map(|&id| self.take_element(id)).collect::<Result<Vec<_>>>()?;
                Value::scalar(self.scope.tensor(name)?.at_span(&indices, node.span.clone()))?
            }
        };
        Ok(Some(value))
    }

    fn take_arguments(&mut self, call: &Node, arguments: &'a [Argument]) -> Result<Arguments<'a>> {
        let words = words_of(self.syntax, &call.kind);
        let mut values = Vec::new();
        for argument in arguments {
            let value = match self.syntax.name(argument.value) {
                Some(word) if words.contains(&argument.value) => Value::Text(word.text.clone()),
                _ => self.take(argument.value)?,
            };
            values.push((argument.keyword.as_ref(), value));
        }
        Ok(values)
    }
}

pub(crate) fn into_element(value: Value) -> Result<Expr> {
    match value {
        Value::Scalar(element) => Ok(element),
        other => Err(other.unexpected("one element")),
    }
}
