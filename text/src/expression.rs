//! Evaluates an expression: over tensors in an operator statement, and over elements in an index statement.
//!
//! The nodes are visited in their stored order, so each finds the values of its children ready.

use rustc_hash::FxHashMap;
use tenweft_abi::{Error, Result};
use tenweft_te::ir::Axis;
use tenweft_te::{Expr, Size};
use tenweft_topi::table::Argument as Value;

use crate::expansion::new_list;
use crate::recur::RECUR;
use crate::scope::{Meaning, Scope};
use crate::syntax::{Argument, Expression, Function, Name, Node, NodeId, NodeKind, Syntax};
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

    /// Like [`Self::evaluate`], for an expression that may be a group of params.
    pub fn meaning_of_expression(&mut self, expression: &Expression, axes: Option<&Axes<'_>>) -> Result<Meaning> {
        Evaluation::run(self, expression.clone(), axes)?.take_meaning(expression.end - 1)
    }

    /// The name of the param that `path` leads to, if it leads into a group.
    pub fn member_name(&mut self, path: &Expression) -> Result<Option<String>> {
        let root = Evaluation::run(self, path.clone(), None)?.values.pop().flatten();
        Ok(if let Some(Meaning::Group(name)) = root { Some(name) } else { None })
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

/// The state of evaluating one expression. `calls` has its operators and methods, and `subscripts` its brackets.
pub(crate) struct Evaluation<'a, 'b> {
    pub scope: &'b mut Scope<'a>,
    pub syntax: &'a Syntax,
    /// Set in an index statement.
    pub axes: Option<&'b Axes<'b>>,
    /// The node whose value is the first of `values`.
    first_node: NodeId,
    /// `None` for a value that its parent has taken, and for a name or a slice, whose meaning depends on its parent.
    values: Vec<Option<Meaning>>,
}

impl<'a, 'b> Evaluation<'a, 'b> {
    fn run(scope: &'b mut Scope<'a>, nodes: Expression, axes: Option<&'b Axes<'b>>) -> Result<Self> {
        let syntax = scope.syntax;
        let mut evaluation = Self { scope, syntax, axes, first_node: nodes.start, values: Vec::new() };
        for node in &syntax.nodes[nodes] {
            let value = evaluation.visit(node).map_err(|error| error.with_span(node.span.clone()))?;
            evaluation.values.push(value);
        }
        Ok(evaluation)
    }

    /// The meaning of a node that has been visited. Only its one parent may take it.
    pub fn take_meaning(&mut self, id: NodeId) -> Result<Meaning> {
        let meaning = match self.syntax.name(id) {
            Some(name) => self.meaning_of(name)?,
            None => self.values[id - self.first_node].take().expect("a node has one parent"),
        };
        self.scope.resolved(meaning)
    }

    /// [`Self::take_meaning`], where a name may be that of a whole tensor even in an index statement.
    pub fn take_whole(&mut self, id: NodeId) -> Result<Meaning> {
        match self.syntax.name(id) {
            Some(name) if !self.axes.is_some_and(|axes| axes.contains_key(name.text.as_str())) => {
                self.scope.meaning(name)
            }
            _ => self.take_meaning(id),
        }
    }

    /// [`Self::take_meaning`], for a value that an operator could take.
    pub fn take(&mut self, id: NodeId) -> Result<Value> {
        let meaning = self.take_meaning(id)?;
        self.scope.value_of(meaning).map_err(|error| error.with_span(self.syntax.nodes[id].span.clone()))
    }

    /// [`Self::take`], for a value that must be one element.
    pub fn take_element(&mut self, id: NodeId) -> Result<Expr> {
        let span = &self.syntax.nodes[id].span;
        if self.is_slice(id) {
            let error = Error::invalid("a slice cannot be in an index statement").with_span(span.clone());
            return Err(error.help("give the slice a statement of its own, or write the offset into the index"));
        }
        into_element(self.take(id)?).map_err(|error| error.with_span(span.clone()))
    }

    pub fn is_slice(&self, id: NodeId) -> bool {
        matches!(self.syntax.nodes[id].kind, NodeKind::Slice(_) | NodeKind::Ellipsis)
    }

    /// An axis hides any other meaning of its name. In an index statement a tensor needs indices.
    fn meaning_of(&mut self, name: &'a Name) -> Result<Meaning> {
        let text = name.text.as_str();
        let Some(axes) = self.axes else { return self.scope.meaning(name) };
        if let Some(axis) = axes.get(text) {
            return Ok(Meaning::Value(Value::Scalar(axis.var.into())));
        }
        if !self.scope.is_defined(text) || self.scope.is_tensor(name) {
            let advice = "a size is named by an input's type, as in `input x: f32[B, 784]`, or by `const`";
            return Err(name.fault("is not a named size").help(advice));
        }
        self.scope.meaning(name)
    }

    fn visit(&mut self, node: &'a Node) -> Result<Option<Meaning>> {
        if self.scope.expansion.is_in_braces() {
            self.scope.expansion.count(1)?;
        }
        let meaning = match &node.kind {
            NodeKind::Name(_) | NodeKind::Slice(_) | NodeKind::Ellipsis => return Ok(None),
            NodeKind::Literal(value) => Meaning::Value(Value::Scalar(value.clone())),
            NodeKind::Text(text) => Meaning::Value(Value::Text(text.clone())),
            NodeKind::None => Meaning::Value(Value::None),
            NodeKind::List(elements) => {
                Meaning::Value(new_list(elements.iter().map(|&id| self.take(id)).collect::<Result<_>>()?)?)
            }
            // A function hides an operator, so that a later release can add operators of any name.
            NodeKind::Call(name, arguments) => match self.syntax.functions.get(&name.text) {
                Some(function) => self.call_function(function, node, arguments)?,
                None if name.text == RECUR => self.recur(node, arguments)?,
                None => {
                    let arguments = self.take_arguments(node, arguments)?;
                    let result = self.call(name, arguments)?;
                    Meaning::Value(self.scope.named_in_call(result, &name.text))
                }
            },
            NodeKind::Method(receiver, name, arguments) => {
                let arguments = self.take_arguments(node, arguments)?;
                let result = self.method(*receiver, name, arguments)?;
                Meaning::Value(self.scope.named_in_call(result, &name.text))
            }
            NodeKind::Symbol(operator, operands) => Meaning::Value(self.apply_symbol(operator, operands)?),
            NodeKind::Read(name, subscripts) => {
                let base = self.scope.meaning(name)?;
                let base = self.scope.resolved(base)?;
                self.subscripted(base, subscripts, &node.span)?
            }
            NodeKind::Subscript(base, subscripts) => {
                let base = self.take_whole(base.end - 1)?;
                self.subscripted(base, subscripts, &node.span)?
            }
            NodeKind::Attribute(receiver, name) => self.attribute(*receiver, name)?,
        };
        Ok(Some(meaning))
    }

    fn apply_symbol(&mut self, operator: &str, operands: &[NodeId]) -> Result<Value> {
        // On elements, `/` of two integers floors. The operator `divide` would give a float.
        if operator == "divide" && self.axes.is_some() {
            return Value::scalar(self.take_element(operands[0])? / self.take_element(operands[1])?);
        }
        let arguments = operands.iter().map(|&id| Ok((None, self.take(id)?))).collect::<Result<_>>()?;
        let result = self.find_operator(operator)?.call(arguments)?;
        Ok(self.scope.named_in_call(result, operator))
    }

    fn call_function(&mut self, function: &'a Function, call: &Node, arguments: &'a [Argument]) -> Result<Meaning> {
        let words = words_of(self.syntax, &call.kind);
        let mut meanings = Vec::new();
        for argument in arguments {
            let meaning = match self.syntax.name(argument.value) {
                Some(word) if !self.scope.is_defined(&word.text) && words.contains(&argument.value) => {
                    Meaning::Value(Value::Text(word.text.clone()))
                }
                _ => self.take_meaning(argument.value)?,
            };
            meanings.push((argument.keyword.as_ref().map(|keyword| keyword.text.as_str()), meaning));
        }
        self.scope.call_function(function, meanings, &call.span)
    }

    fn take_arguments(&mut self, call: &Node, arguments: &'a [Argument]) -> Result<Arguments<'a>> {
        let words = words_of(self.syntax, &call.kind);
        let mut values = Vec::new();
        for argument in arguments {
            let value = match self.syntax.name(argument.value) {
                Some(word) if words.contains(&argument.value) => self.scope.dtype_named(&word.text),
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
