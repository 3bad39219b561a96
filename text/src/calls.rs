//! Calls of operators and methods. An operator is a row of `topi`'s table; the methods are Antares's.

use tenweft_abi::{DType, Error, Result, bail, list};
use tenweft_te::Expr;
use tenweft_topi::table::{Argument as Value, Operator, bind};

use crate::expression::{Arguments, Evaluation, into_element};
use crate::syntax::{Name, NodeId};

const METHODS: [&str; 5] = ["when", "call", "cast", "dtype", "val"];
const METHOD_USAGE: &str =
    ".when(condition, other), .call(`f`, [arguments]), .cast(dtype), .dtype(), axis.val(), tensor.val(dimension)";

/// The operator that a function of elements stands for, by the name that Antares gives the function.
fn operator_on_elements(function: &str) -> &str {
    match function {
        "remainder" => "floor_mod",
        "max" => "maximum",
        "min" => "minimum",
        "pow" => "power",
        "rfloor" => "floor",
        "rceil" => "ceil",
        other => other,
    }
}

impl<'a> Evaluation<'a, '_> {
    pub fn find_operator(&self, name: &str) -> Result<Operator> {
        let functions = self.syntax.functions.keys().map(String::as_str);
        let operator = Operator::find(name).map_err(|error| error.suggest(name, functions))?;
        if self.axes.is_some() && !operator.is_elementwise() {
            let message = format!("`{name}` works on whole tensors, so it cannot be in an index statement");
            let advice = "give it a statement of its own; to reduce, use `+=`, `*=`, `>=` or `<=`";
            return Err(Error::invalid(message).help(advice));
        }
        Ok(operator)
    }

    pub fn call(&mut self, function: &Name, mut arguments: Arguments<'_>) -> Result<Value> {
        let name = match (function.text.as_str(), &arguments[..]) {
            ("f_op", _) => return Err(unsupported(function).help("kernels hold no foreign code")),
            ("range", _) if arguments.iter().all(|(keyword, _)| keyword.is_none()) => {
                let bounds: Vec<Value> = arguments.into_iter().map(|(_, bound)| bound).collect();
                return self.scope.expansion.range(&bounds);
            }
            ("const", [(None, _)]) => return Ok(arguments.remove(0).1),
            ("const", _) => "cast",
            (name, _) if self.axes.is_none() => name,
            ("remainder", [(None, Value::Scalar(x))]) => return Value::scalar(x - x.floor()),
            (name, _) => operator_on_elements(name),
        };
        let operator = self.find_operator(name).map_err(|error| error.with_span(function.span.clone()))?;
        for keyword in arguments.iter().filter_map(|(keyword, _)| *keyword) {
            operator.position(&keyword.text).map_err(|error| error.with_span(keyword.span.clone()))?;
        }

        let name = operator.name();
        let may_mean_comparison = matches!(name, "max" | "min") && matches!(arguments[..], [_, (None, _)]);
        match operator.call(with_plain_keywords(arguments)) {
            Err(error) if may_mean_comparison => {
                Err(error.help(format!("`{name}` reduces over axes; to compare two values, use `{name}imum`")))
            }
            outcome => outcome,
        }
    }

    pub fn method(&mut self, receiver: NodeId, method: &Name, mut arguments: Arguments<'a>) -> Result<Value> {
        match (method.text.as_str(), &arguments[..]) {
            ("val", []) => self.extent_of_axis(receiver, method),
            ("val", [(None, Value::Scalar(dimension))]) => self.size_of_dimension(receiver, method, dimension),
            ("dtype", []) => Ok(Value::Text(self.dtype_of(receiver)?.to_string())),
            ("cast", _) => {
                arguments.insert(0, (None, self.take(receiver)?));
                self.call(method, arguments)
            }
            ("call", [(None, Value::Text(function)), rest @ ..]) => {
                self.call_by_name(receiver, &Name { text: function.clone(), span: method.span.clone() }, rest)
            }
            ("when", _) => self.when(receiver, arguments),
            ("alter", _) => Err(unsupported(method).help("use a named size, as in `input x: f32[B, 784]`")),
            (name, _) if METHODS.contains(&name) => Err(misused(method)),
            (name, _) if Operator::find(name).is_ok() => {
                Err(method.fault("is not a method").help(format!("write `{name}(x, ...)`")))
            }
            (name, _) => {
                let error = method.fault("is not a method").help(format!("the methods are {}", list(METHODS)));
                Err(error.suggest(name, METHODS))
            }
        }
    }

    /// `axis.val()`. A named size gives itself.
    fn extent_of_axis(&self, receiver: NodeId, method: &Name) -> Result<Value> {
        let name = self.syntax.name(receiver).ok_or_else(|| misused(method))?.text.as_str();
        match self.axes.and_then(|axes| axes.get(name)) {
            Some(axis) => Ok(Value::Scalar((&axis.extent).into())),
            None => Ok(Value::Scalar(self.scope.named_size(name).ok_or_else(|| misused(method))?.into())),
        }
    }

    /// `tensor.val(dimension)`. A negative dimension counts from the end.
    fn size_of_dimension(&mut self, receiver: NodeId, method: &Name, dimension: &Expr) -> Result<Value> {
        let name = self.syntax.name(receiver).ok_or_else(|| misused(method))?;
        let tensor = self.scope.tensor(name)?;
        let missing = || Error::invalid(format!("{tensor} has no such dimension"));
        let mut position = dimension.as_index().and_then(|index| index.as_constant()).ok_or_else(missing)?;
        if position < 0 {
            position += tensor.rank() as i128;
        }
        let size = usize::try_from(position).ok().and_then(|position| tensor.shape().get(position));
        Ok(Value::Scalar(size.ok_or_else(missing)?.into()))
    }

    /// `value.dtype()`. Here a tensor needs no indices, even in an index statement.
    fn dtype_of(&mut self, receiver: NodeId) -> Result<DType> {
        let meaning = self.take_whole(receiver)?;
        match self.scope.value_of(meaning)? {
            Value::Tensor(tensor) => Ok(tensor.dtype()),
            other => Ok(into_element(other)?.dtype()),
        }
    }

    /// ``value.call(`function`, [arguments])``.
    fn call_by_name(&mut self, receiver: NodeId, function: &Name, rest: &[(Option<&Name>, Value)]) -> Result<Value> {
        let mut arguments = vec![(None, self.take(receiver)?)];
        for (keyword, value) in rest {
            for element in value.clone().into_items() {
                arguments.push((*keyword, element));
            }
        }
        match self.call(function, arguments)? {
            // In Antares these two give integers.
            Value::Scalar(rounded) if matches!(function.text.as_str(), "floor" | "ceil") => {
                let dtype = if rounded.dtype().bytes() == 8 { DType::I64 } else { DType::I32 };
                Value::scalar(rounded.cast(dtype))
            }
            other => Ok(other),
        }
    }

    /// `value.when(conditions, other, merge_op)`.
    fn when(&mut self, receiver: NodeId, arguments: Arguments<'_>) -> Result<Value> {
        let bound = bind("`.when`", &["condition", "other", "merge_op"], with_plain_keywords(arguments))?;
        let [Some(conditions), Some(other), merge_op] = &bound[..] else {
            bail!("`.when` needs `condition` and `other`")
        };
        let needs_all = match merge_op {
            None => true,
            Some(Value::Text(word)) if word == "all" => true,
            Some(Value::Text(word)) if word == "any" => false,
            _ => bail!("`merge_op` must be `all` or `any`"),
        };
        let mut merged: Option<Expr> = None;
        for condition in conditions.clone().into_items() {
            let condition = into_element(condition)?.cast(DType::Bool);
            merged = Some(match merged {
                None => condition,
                Some(earlier) if needs_all => earlier & condition,
                Some(earlier) => earlier | condition,
            });
        }
        let condition = merged.unwrap_or(needs_all.into());
        Value::scalar(self.take_element(receiver)?.when(condition, into_element(other.clone())?))
    }
}

fn unsupported(name: &Name) -> Error {
    name.fault("is Antares's, and is not supported")
}

fn misused(method: &Name) -> Error {
    method.fault("cannot be called like this").help(format!("the methods are {METHOD_USAGE}"))
}

fn with_plain_keywords(arguments: Arguments<'_>) -> Vec<(Option<&str>, Value)> {
    arguments.into_iter().map(|(keyword, value)| (keyword.map(|name| name.text.as_str()), value)).collect()
}
