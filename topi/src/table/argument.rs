//! The values that an operator called by name takes and gives.

use tenweft_abi::{DType, Error, Result};
use tenweft_te::ir::define;
use tenweft_te::{Expr, Size, Tensor};

use super::parameter::FromArgument;

/// An argument of an operator that is called by name, or the result of such a call.
#[derive(Clone, Debug)]
pub enum Argument {
    /// A tensor.
    Tensor(Tensor),
    /// A number or a size. In an index statement such as `s[N] += x[N, K]`, it may be any expression.
    Scalar(Expr),
    /// A list, such as a shape or the parts of a concatenation.
    List(Vec<Argument>),
    /// A string, or the name of a dtype.
    Text(String),
    /// No value, which stands for the default of a parameter that has a default.
    None,
}

impl Argument {
    /// The expression as an argument, or the error that the expression carries.
    pub fn scalar(value: Expr) -> Result<Self> {
        value.check()?;
        Ok(Self::Scalar(value))
    }

    /// The argument as a tensor. A scalar becomes a tensor of rank 0, and a list of one tensor becomes that tensor.
    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            // Despite its name, which traces hold, this is a computed stage of rank 0.
            Self::Scalar(value) => define("constant", &[], &value),
            // `grad` gives a list even for one tensor.
            Self::List(mut elements) if matches!(elements[..], [Self::Tensor(_)]) => elements.remove(0).into_tensor(),
            other => Err(other.unexpected("a tensor")),
        }
    }

    /// The argument as an operator's parameter of type [`Size`] takes it.
    #[doc(hidden)]
    pub fn into_size(self) -> Result<Size> {
        Size::from_argument(self)
    }

    /// The argument as an operator's parameter of type `bool` takes it.
    #[doc(hidden)]
    pub fn into_truth(self) -> Result<bool> {
        bool::from_argument(self)
    }

    /// The elements of a list. Any other argument counts as a list that holds only that argument.
    pub fn into_items(self) -> Vec<Self> {
        if let Self::List(elements) = self { elements } else { vec![self] }
    }

    /// The error for finding this argument where `expected` belongs.
    pub fn unexpected(&self, expected: &str) -> Error {
        let found = match self {
            Self::Tensor(tensor) => format!("the tensor {tensor}"),
            Self::Scalar(value) => match value.as_scalar() {
                Some(truth) if value.dtype() == DType::Bool => truth.is_true().to_string(),
                Some(number) => number.to_string(),
                None => format!("an expression of dtype {}", value.dtype()),
            },
            Self::List(elements) => format!("a list of {}", elements.len()),
            Self::Text(text) => format!("the string {text:?}"),
            Self::None => "none".to_owned(),
        };
        let error = Error::invalid(format!("expected {expected}, but found {found}"));
        match self {
            Self::Tensor(tensor) if tensor.rank() == 0 && tensor.stage().within.is_some() => {
                error.help("a value of a loop's step is data, so index with it: `x[t + arange(2)]`, or `index_add`")
            }
            Self::Tensor(tensor) if tensor.rank() == 0 && !tensor.stage().is_given() => {
                error.help("in a program, `n = 4` makes a tensor, and `const n = 4` names the number")
            }
            Self::Tensor(tensor) if tensor.rank() == 0 => {
                error.help("in a program, `input n: size` declares a number that can be a size")
            }
            _ => error,
        }
    }

    /// The argument as an integer that no run-time size affects.
    pub fn fixed_integer(&self) -> Result<i128> {
        match self.as_expr().and_then(Expr::as_size) {
            Some(size) => size.index().as_constant().ok_or_else(|| {
                Error::invalid(format!("expected a fixed integer, but `{size}` is known only at run time"))
            }),
            None => Err(self.not_an_integer("a fixed integer")),
        }
    }

    /// Like [`Self::unexpected`], where `expected` is an integer.
    pub fn not_an_integer(&self, expected: &str) -> Error {
        let error = self.unexpected(expected);
        let is_float = self.as_expr().is_some_and(|value| value.dtype().is_float());
        if is_float { error.help("`/` gives a float; `//` gives an integer") } else { error }
    }

    pub(super) fn as_expr(&self) -> Option<&Expr> {
        if let Self::Scalar(value) = self { Some(value) } else { None }
    }
}

impl From<Tensor> for Argument {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<Vec<Tensor>> for Argument {
    fn from(tensors: Vec<Tensor>) -> Self {
        Self::List(tensors.into_iter().map(Self::Tensor).collect())
    }
}

impl From<(Tensor, Tensor)> for Argument {
    fn from((first, second): (Tensor, Tensor)) -> Self {
        vec![first, second].into()
    }
}
