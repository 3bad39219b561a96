//! Every operator by name, for `.te` programs and for `topi::call`.
//!
//! A call such as `softmax(x, axis=0)` takes three steps:
//!
//! 1. [`Operator::find`] looks the name up among the element-wise formulas (`elementwise.rs`), and then among the other
//!    definitions (`table/definitions.rs` and `table/windows.rs`).
//! 2. [`bind`] puts the [`Argument`]s in the order of the parameters, as Python does.
//! 3. Each argument is converted to its parameter's Rust type (`table/parameter.rs`), and the operator is called.

mod argument;
mod definitions;
mod parameter;
mod windows;

use tenweft_abi::{Error, Result, bail, ensure, list};
use tenweft_te::{Expr, Operand, elementwise};

pub use argument::Argument;
use definitions::DEFINITIONS;
use parameter::{FromArgument, Kind, Parameter};
use windows::DEFINITIONS_BY_RANK;

use crate::elementwise::FORMULAS;

/// Pairs of a name in NumPy or PyTorch and tenweft's name, where the two are too far apart to be taken for a
/// misspelling.
const FOREIGN_NAMES: [(&str, &str); 17] = [
    ("cat", "concatenate"),
    ("concat", "concatenate"),
    ("clamp", "clip"),
    ("div", "divide"),
    ("dot", "matmul"),
    ("interpolate", "resize"),
    ("linear", "dense"),
    ("mul", "multiply"),
    ("neg", "negative"),
    ("not", "logical_not"),
    ("permute", "transpose"),
    ("pow", "power"),
    ("remainder", "floor_mod"),
    ("select", "where"),
    ("sub", "subtract"),
    ("unsqueeze", "expand_dims"),
    ("view", "reshape"),
];

/// An element-wise operator, which applies to scalars as well as to tensors.
pub(crate) struct Formula {
    pub name: &'static str,
    pub parameters: &'static [FormulaParameter],
    /// Gives one element of the result, from one element of each operand.
    pub value: fn(&[Expr]) -> Expr,
}

pub(crate) struct FormulaParameter {
    pub name: &'static str,
    pub default: Option<f64>,
}

/// Any other operator.
struct Definition {
    name: &'static str,
    parameters: &'static [Parameter],
    call: fn(&mut BoundArguments) -> Result<Argument>,
}

/// The arguments of a call that are not yet converted, in the order of the parameters.
struct BoundArguments {
    operator: &'static str,
    values: std::vec::IntoIter<Option<Argument>>,
}

impl BoundArguments {
    /// Converts the next argument, which is that of `parameter`.
    fn next<T: FromArgument>(&mut self, parameter: &str, default: Option<T>) -> Result<T> {
        match (self.values.next().flatten(), default) {
            (None, Some(default)) => Ok(default),
            (Some(Argument::None), Some(default)) if !T::HAS_NONE => Ok(default),
            (Some(value), _) => {
                T::from_argument(value).map_err(|error| error.context(format!("`{parameter}` of {}", self.operator)))
            }
            (None, None) => bail!("{} needs the argument `{parameter}`", self.operator),
        }
    }
}

/// An operator that can be called by name.
#[derive(Clone, Copy)]
pub struct Operator(Row);

#[derive(Clone, Copy)]
enum Row {
    Formula(&'static Formula),
    Definition(&'static Definition),
}

impl Operator {
    /// Lists every operator.
    pub fn all() -> impl Iterator<Item = Self> {
        let definitions = DEFINITIONS.iter().chain(DEFINITIONS_BY_RANK.as_flattened());
        FORMULAS.iter().map(Row::Formula).chain(definitions.map(Row::Definition)).map(Self)
    }

    /// The operator called `name`, or an error that suggests the nearest name.
    pub fn find(name: &str) -> Result<Self> {
        if let Some(operator) = Self::all().find(|operator| operator.name() == name) {
            return Ok(operator);
        }
        let error = Error::invalid(format!("`{name}` is not an operator"));
        Err(match FOREIGN_NAMES.iter().find(|(foreign_name, _)| *foreign_name == name) {
            Some((_, native_name)) => error.help(format!("did you mean `{native_name}`?")),
            None => error.suggest(name, Self::all().map(Self::name)),
        })
    }

    /// The name that the operator has in `.te` programs.
    pub fn name(self) -> &'static str {
        match self.0 {
            Row::Formula(Formula { name, .. }) | Row::Definition(Definition { name, .. }) => name,
        }
    }

    fn typed_parameters(self) -> Vec<Parameter> {
        match self.0 {
            Row::Formula(formula) => {
                formula.parameters.iter().map(|operand| Parameter { name: operand.name, kind: Kind::Operand }).collect()
            }
            Row::Definition(definition) => definition.parameters.to_vec(),
        }
    }

    /// The names of the operator's parameters, in order.
    pub fn parameters(self) -> Vec<&'static str> {
        self.typed_parameters().iter().map(|parameter| parameter.name).collect()
    }

    /// Whether any operator takes a list of tensors for a parameter of this name.
    pub fn takes_list(parameter: &str) -> bool {
        let mut all_parameters = DEFINITIONS.iter().flat_map(|definition| definition.parameters);
        all_parameters
            .any(|&Parameter { name, kind }| name == parameter && matches!(kind, Kind::Tensors | Kind::Variadic))
    }

    /// Whether the operator maps each element, so that it applies to scalars too.
    pub fn is_elementwise(self) -> bool {
        self.typed_parameters()[0].kind == Kind::Operand
    }

    /// The position of the parameter called `keyword`.
    pub fn position(self, keyword: &str) -> Result<usize> {
        parameter_position(self.name(), &self.parameters(), keyword)
    }

    /// Calls the operator. Each argument comes with its keyword, and an argument without a keyword goes by its
    /// position.
    pub fn call(self, mut arguments: Vec<(Option<&str>, Argument)>) -> Result<Argument> {
        self.pack_variadic(&mut arguments);
        let values = bind(self.name(), &self.parameters(), arguments)?.into_iter();
        let mut arguments = BoundArguments { operator: self.name(), values };
        match self.0 {
            Row::Definition(definition) => (definition.call)(&mut arguments),
            Row::Formula(formula) => {
                let mut operands = Vec::new();
                for parameter in formula.parameters {
                    operands.push(arguments.next(parameter.name, parameter.default.map(Operand::from))?);
                }
                apply_formula(formula.name, &operands, formula.value)
            }
        }
    }

    /// Turns `einsum(equation, a, b)` into `einsum(equation, [a, b])`.
    fn pack_variadic(self, arguments: &mut Vec<(Option<&str>, Argument)>) {
        if let Some(first) = self.typed_parameters().iter().position(|parameter| parameter.kind == Kind::Variadic)
            && matches!(arguments.get(first), Some((None, Argument::Tensor(_))))
        {
            let positional_count = arguments.iter().take_while(|(keyword, _)| keyword.is_none()).count();
            let operands = arguments.drain(first..positional_count.max(first)).map(|(_, operand)| operand).collect();
            arguments.insert(first, (None, Argument::List(operands)));
        }
    }
}

fn parameter_position(callee: &str, parameters: &[&str], keyword: &str) -> Result<usize> {
    parameters.iter().position(|parameter| *parameter == keyword).ok_or_else(|| {
        let usual_name = if keyword == "dim" { "axis" } else { keyword };
        let error = Error::invalid(format!("{callee} has no parameter `{keyword}`"));
        error.help(format!("it takes {}", list(parameters))).suggest(usual_name, parameters.iter().copied())
    })
}

/// The argument, if any, for each of the `parameters` of `callee`. An argument without a keyword goes by its position.
pub fn bind<T: Clone>(callee: &str, parameters: &[&str], arguments: Vec<(Option<&str>, T)>) -> Result<Vec<Option<T>>> {
    let mut values = vec![None; parameters.len()];
    for (position_in_call, (keyword, value)) in arguments.into_iter().enumerate() {
        let position = match keyword {
            Some(keyword) => parameter_position(callee, parameters, keyword)?,
            None => position_in_call,
        };
        ensure!(!parameters.is_empty(), "{callee} takes no arguments");
        let Some(slot) = values.get_mut(position) else { bail!("{callee} takes only {}", list(parameters)) };
        if slot.replace(value).is_some() {
            bail!("{callee} is given `{}` twice", parameters[position]);
        }
    }
    Ok(values)
}

/// Applies `formula` to scalars, or to each element if there is a tensor among the operands.
fn apply_formula(name: &str, operands: &[Operand], formula: fn(&[Expr]) -> Expr) -> Result<Argument> {
    let scalars: Option<Vec<Expr>> = operands.iter().map(Operand::as_scalar).collect();
    match scalars {
        Some(scalars) => Argument::scalar(formula(&scalars)),
        None => elementwise(name, operands, formula).map(Argument::from),
    }
}
