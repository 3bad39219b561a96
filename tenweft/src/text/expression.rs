//! Evaluates an expression: over tensors in an operator statement, and over elements in an index statement.

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, Error, Result, bail, list};
use tenweft_te::ir::Axis;
use tenweft_te::{Expr, Size};
use tenweft_topi::table::{Argument as Value, Operator, bind};

use super::scope::Scope;
use super::syntax::{Argument, Expression, Name, NodeId, NodeKind, Syntax};

/// An index statement's axes, by name.
pub(super) type Axes<'a> = FxHashMap<&'a str, Axis>;

const METHODS: [&str; 5] = ["when", "call", "cast", "dtype", "val"];

impl<'a> Scope<'a> {
    /// `axes` is given in an index statement.
    pub fn evaluate(&mut self, expression: &Expression, axes: Option<&Axes<'_>>) -> Result<Value> {
        Evaluation::of(self, expression.clone(), axes)?.take(expression.end - 1)
    }

    /// The indices of the read that `target` is.
    pub fn indices(&mut self, target: &Expression, axes: &Axes<'_>) -> Result<Vec<Expr>> {
        let NodeKind::Read(_, indices) = &self.syntax.nodes[target.end - 1].kind else {
            unreachable!("a target is a read")
        };
        let mut evaluation = Evaluation::of(self, target.start..target.end - 1, Some(axes))?;
        indices.iter().map(|&index| evaluation.scalar(index)).collect()
    }

    /// An expression of numbers and named sizes.
    pub fn size(&mut self, expression: &Expression) -> Result<Size> {
        let value = self.evaluate(expression, Some(&Axes::default()))?;
        let size = if let Value::Scalar(scalar) = &value { scalar.as_size() } else { None };
        size.ok_or_else(|| {
            value.unexpected("an integer or a named size").with_span(self.syntax.nodes[expression.end - 1].span.clone())
        })
    }
}

/// The children of a node that are bare names and yet not values: dtypes, and tensors that are asked about.
pub(super) fn bare_words(syntax: &Syntax, kind: &NodeKind) -> Vec<NodeId> {
    let dtype_among = |arguments: &[Argument], position: Option<usize>| {
        let is_dtype = |(own, argument): &(usize, &Argument)| {
            argument.keyword.as_ref().map_or(Some(*own) == position, |it| it.text == "dtype")
        };
        arguments.iter().enumerate().filter(is_dtype).map(|(_, argument)| argument.value).collect()
    };
    let words: Vec<NodeId> = match kind {
        NodeKind::Call(name, arguments) if name.text == "const" => dtype_among(arguments, Some(1)),
        NodeKind::Call(name, arguments) => {
            dtype_among(arguments, Operator::find(&name.text).and_then(|it| it.position("dtype")).ok())
        }
        NodeKind::Method(_, name, arguments) if name.text == "cast" => dtype_among(arguments, Some(0)),
        NodeKind::Method(receiver, name, arguments)
            if name.text == "dtype" || name.text == "val" && !arguments.is_empty() =>
        {
            vec![*receiver]
        }
        _ => Vec::new(),
    };
    words.into_iter().filter(|&id| syntax.name(id).is_some()).collect()
}

struct Evaluation<'a, 'b> {
    scope: &'b mut Scope<'a>,
    syntax: &'a Syntax,
    axes: Option<&'b Axes<'b>>,
    first: NodeId,
    /// `None` for a name, whose meaning depends on what takes it, and for a value that was taken.
    values: Vec<Option<Value>>,
}

impl<'a, 'b> Evaluation<'a, 'b> {
    fn of(scope: &'b mut Scope<'a>, nodes: Expression, axes: Option<&'b Axes<'b>>) -> Result<Self> {
        let syntax = scope.syntax;
        let mut evaluation = Self { scope, syntax, axes, first: nodes.start, values: Vec::new() };
        for node in &syntax.nodes[nodes] {
            let value =
                evaluation.node(&node.kind, node.span.clone()).map_err(|error| error.with_span(node.span.clone()))?;
            evaluation.values.push(value);
        }
        Ok(evaluation)
    }

    fn take(&mut self, id: NodeId) -> Result<Value> {
        match (self.values[id - self.first].take(), self.syntax.name(id)) {
            (Some(value), _) => Ok(value),
            (None, Some(name)) => self.named(name),
            (None, None) => unreachable!("a node has one parent"),
        }
    }

    fn named(&mut self, name: &'a Name) -> Result<Value> {
        let text = name.text.as_str();
        match (self.axes.map(|axes| axes.get(text)), self.scope.sizes.get(text)) {
            (Some(Some(axis)), _) => Ok(Value::Scalar(axis.var.into())),
            (_, Some(size)) => Ok(Value::Scalar(size.into())),
            (Some(None), None) => Err(name
                .fault("is not a named size")
                .help("a size is named by an input's type, as in `input x: f32[B, 784]`")),
            (None, None) => self.scope.tensor(name).map(Value::Tensor),
        }
    }

    fn scalar(&mut self, id: NodeId) -> Result<Expr> {
        scalar(self.take(id)?).map_err(|error| error.with_span(self.syntax.nodes[id].span.clone()))
    }

    fn node(&mut self, kind: &'a NodeKind, span: std::ops::Range<usize>) -> Result<Option<Value>> {
        let words = bare_words(self.syntax, kind);
        let mut arguments = |arguments: &'a [Argument]| -> Result<Vec<(Option<&'a Name>, Value)>> {
            let mut value = |id: NodeId| match self.syntax.name(id).filter(|_| words.contains(&id)) {
                Some(word) => Ok(Value::Text(word.text.clone())),
                None => self.take(id),
            };
            arguments.iter().map(|argument| Ok((argument.keyword.as_ref(), value(argument.value)?))).collect()
        };
        Ok(Some(match kind {
            NodeKind::Name(_) => return Ok(None),
            NodeKind::Literal(value) => Value::Scalar(value.clone()),
            NodeKind::Text(text) => Value::Text(text.clone()),
            NodeKind::None => Value::None,
            NodeKind::Call(name, given) => {
                let given = arguments(given)?;
                self.call(name, given)?
            }
            NodeKind::Method(receiver, name, given) => {
                let given = arguments(given)?;
                self.method(*receiver, name, given)?
            }
            NodeKind::List(items) => Value::List(items.iter().map(|&item| self.take(item)).collect::<Result<_>>()?),
            // On elements, `/` of two integers floors.
            NodeKind::Symbol("divide", pair) if self.axes.is_some() => {
                Value::scalar(self.scalar(pair[0])? / self.scalar(pair[1])?)?
            }
            NodeKind::Symbol(operator, operands) => {
                let operands =
                    operands.iter().map(|&operand| Ok((None, self.take(operand)?))).collect::<Result<_>>()?;
                self.operator(operator)?.call(operands)?
            }
            NodeKind::Read(name, _) if self.axes.is_none() => {
                return Err(name
                    .fault("is indexed outside an index statement")
                    .help("name the axes on the left too, as in `y[N] = x[N]`"));
            }
            NodeKind::Read(name, indices) => {
                let indices = indices.iter().map(|&index| self.scalar(index)).collect::<Result<Vec<_>>>()?;
                Value::scalar(self.scope.tensor(name)?.at_span(&indices, span))?
            }
        }))
    }

    fn operator(&self, name: &str) -> Result<Operator> {
        let operator = Operator::find(name)?;
        if self.axes.is_some() && !operator.is_elementwise() {
            let error =
                Error::invalid(format!("`{name}` works on whole tensors, so it cannot be in an index statement"));
            return Err(error.help("give it a statement of its own; to reduce, use `+=`, `*=`, `>=` or `<=`"));
        }
        Ok(operator)
    }

    fn call(&self, name: &Name, mut arguments: Vec<(Option<&Name>, Value)>) -> Result<Value> {
        let operator = match (name.text.as_str(), &arguments[..]) {
            ("f_op", _) => {
                return Err(name.fault("is Antares's, and is not supported").help("kernels hold no foreign code"));
            }
            ("const", [(None, _)]) => return Ok(arguments.remove(0).1),
            ("const", _) => "cast",
            (own, _) if self.axes.is_none() => own,
            ("remainder", [(None, Value::Scalar(x))]) => return Value::scalar(x - x.floor()),
            ("remainder", _) => "floor_mod",
            ("max", _) => "maximum",
            ("min", _) => "minimum",
            ("pow", _) => "power",
            ("rfloor", _) => "floor",
            ("rceil", _) => "ceil",
            (own, _) => own,
        };
        let operator = self.operator(operator).map_err(|error| error.with_span(name.span.clone()))?;
        for keyword in arguments.iter().filter_map(|(keyword, _)| *keyword) {
            operator.position(&keyword.text).map_err(|error| error.with_span(keyword.span.clone()))?;
        }
        let is_pair = matches!((operator.name(), &arguments[..]), ("max" | "min", [_, (None, _)]));
        operator.call(by_keyword(arguments)).map_err(|error| match operator.name() {
            own if is_pair => error.help(format!("`{own}` reduces over axes; to compare two values, use `{own}imum`")),
            _ => error,
        })
    }

    fn when(&mut self, receiver: NodeId, arguments: Vec<(Option<&Name>, Value)>) -> Result<Value> {
        let bound = bind("`.when`", &["condition", "other", "merge_op"], by_keyword(arguments))?;
        let [Some(conditions), Some(other), merge] = &bound[..] else { bail!("`.when` needs `condition` and `other`") };
        let any = match merge {
            None => false,
            Some(Value::Text(merge)) if merge == "all" || merge == "any" => merge == "any",
            _ => bail!("`merge_op` must be `all` or `any`"),
        };
        let conditions = conditions.clone().into_items().into_iter().map(|it| Ok(scalar(it)?.cast(DType::Bool)));
        let conditions = conditions.collect::<Result<Vec<_>>>()?;
        let condition = conditions.into_iter().reduce(|a, b| if any { a | b } else { a & b }).unwrap_or((!any).into());
        Value::scalar(self.scalar(receiver)?.when(condition, scalar(other.clone())?))
    }

    fn method(&mut self, receiver: NodeId, name: &Name, arguments: Vec<(Option<&Name>, Value)>) -> Result<Value> {
        let subject = self.syntax.name(receiver);
        let axis = subject.and_then(|subject| self.axes?.get(subject.text.as_str()));
        match (name.text.as_str(), &arguments[..], subject, axis) {
            ("val", [], _, Some(axis)) => Ok(Value::Scalar((&axis.extent).into())),
            ("val", [], Some(size), None) if self.scope.sizes.contains_key(size.text.as_str()) => self.take(receiver),
            ("val", [(None, Value::Scalar(dimension))], Some(subject), _) => {
                let tensor = self.scope.tensor(subject)?;
                let position = dimension
                    .as_index()
                    .and_then(|it| it.as_constant())
                    .map(|it| if it < 0 { it + tensor.rank() as i128 } else { it });
                let size = position.and_then(|it| tensor.shape().get(usize::try_from(it).ok()?));
                Ok(Value::Scalar(size.ok_or_else(|| Error::invalid(format!("{tensor} has no such dimension")))?.into()))
            }
            ("dtype", [], Some(subject), None) => Ok(Value::Text(self.scope.tensor(subject)?.dtype().to_string())),
            ("dtype", [], ..) => match self.take(receiver)? {
                Value::Tensor(tensor) => Ok(Value::Text(tensor.dtype().to_string())),
                other => Ok(Value::Text(scalar(other)?.dtype().to_string())),
            },
            ("cast", ..) => {
                let receiver = (None, self.take(receiver)?);
                self.call(name, [receiver].into_iter().chain(arguments).collect())
            }
            ("call", [(None, Value::Text(function)), rest @ ..], ..) => {
                let mut operands = vec![(None, self.take(receiver)?)];
                for (keyword, value) in rest {
                    operands.extend(value.clone().into_items().into_iter().map(|item| (*keyword, item)));
                }
                match self.call(&Name { text: function.clone(), span: name.span.clone() }, operands)? {
                    // As in Antares.
                    Value::Scalar(whole) if function == "floor" || function == "ceil" => {
                        Value::scalar(whole.cast(if whole.dtype().bytes() == 8 { DType::I64 } else { DType::I32 }))
                    }
                    other => Ok(other),
                }
            }
            ("when", ..) => self.when(receiver, arguments),
            ("alter", ..) => Err(name
                .fault("is Antares's, and is not supported")
                .help("use a named size, as in `input x: f32[B, 784]`")),
            (own, ..) if METHODS.contains(&own) => {
                let usage = ".when(condition, other), .call(`f`, [arguments]), .cast(dtype), .dtype(), axis.val(), tensor.val(dimension)";
                Err(name.fault("cannot be called like this").help(format!("the methods are {usage}")))
            }
            (own, ..) if Operator::find(own).is_ok() => {
                Err(name.fault("is not a method").help(format!("write `{own}(x, ...)`")))
            }
            (own, ..) => Err(name
                .fault("is not a method")
                .help(format!("the methods are {}", list(METHODS)))
                .suggest(own, METHODS)),
        }
    }
}

pub(super) fn scalar(value: Value) -> Result<Expr> {
    if let Value::Scalar(scalar) = value { Ok(scalar) } else { Err(value.unexpected("one element")) }
}

fn by_keyword(arguments: Vec<(Option<&Name>, Value)>) -> Vec<(Option<&str>, Value)> {
    arguments.into_iter().map(|(keyword, value)| (keyword.map(|it| it.text.as_str()), value)).collect()
}
