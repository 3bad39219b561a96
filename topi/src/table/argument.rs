//! The values that an operator called by name takes and gives.

use tenweft_abi::{DType, Error, Result, Scalar};
use tenweft_te::ir::define;
use tenweft_te::{Expr, Operand, Size, Tensor};

use crate::layout::{Cuts, CutsKind};
use crate::window::{Padding, Pair};

/// An argument or a result.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Argument {
    Tensor(Tensor),
    /// A number or a size; in an index statement, any expression.
    Scalar(Expr),
    List(Vec<Argument>),
    /// A string, or a dtype's name.
    Text(String),
    None,
}

impl Argument {
    /// A scalar, or the fault that it carries.
    pub fn scalar(value: Expr) -> Result<Self> {
        value.check().map(|()| Self::Scalar(value))
    }

    /// The tensor, or a scalar as a tensor of rank 0.
    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Scalar(value) => define("constant", &[], &value),
            // `grad` gives a list even for one tensor.
            Self::List(mut items) if matches!(items[..], [Self::Tensor(_)]) => items.remove(0).into_tensor(),
            other => Err(other.unexpected("a tensor")),
        }
    }

    /// The items of a list, or anything else as a list of one.
    pub fn into_items(self) -> Vec<Self> {
        if let Self::List(items) = self { items } else { vec![self] }
    }

    /// The error for finding this where `expected` belongs.
    pub fn unexpected(&self, expected: &str) -> Error {
        let found = match self {
            Self::Tensor(tensor) => format!("the tensor {tensor}"),
            Self::Scalar(value) => match value.as_scalar() {
                Some(truth) if value.dtype() == DType::Bool => truth.is_true().to_string(),
                Some(number) => number.to_string(),
                None => format!("an expression of dtype {}", value.dtype()),
            },
            Self::List(items) => format!("a list of {}", items.len()),
            Self::Text(text) => format!("the string {text:?}"),
            Self::None => "none".to_owned(),
        };
        Error::invalid(format!("expected {expected}, but found {found}"))
    }

    fn not_whole(&self, expected: &str) -> Error {
        let (error, is_float) = (self.unexpected(expected), self.as_scalar().is_some_and(|it| it.dtype().is_float()));
        if is_float { error.help("`/` gives a float; `//` gives an integer") } else { error }
    }

    fn as_scalar(&self) -> Option<&Expr> {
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

/// What callers need to know of a parameter's type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// A tensor or one element.
    Operand,
    Tensor,
    Tensors,
    /// Tensors that need no brackets around them.
    Variadic,
    Attribute,
}

pub(super) trait FromArgument: Sized {
    const KIND: Kind;

    fn from_argument(argument: Argument) -> Result<Self>;
}

/// The tensors from here to the end of a call, as in `einsum("ij,jk", a, b)`.
pub(super) struct Variadic(pub Vec<Tensor>);

macro_rules! conversions {
    ($($type:ty $(as $kind:ident)? => |$argument:ident| $value:expr;)+) => {$(
        impl FromArgument for $type {
            const KIND: Kind = [$(Kind::$kind,)? Kind::Attribute][0];

            fn from_argument($argument: Argument) -> Result<Self> { $value }
        }
    )+};
}

conversions! {
    Argument as Operand => |argument| Ok(argument);
    Tensor as Tensor => |argument| argument.into_tensor();
    Variadic as Variadic => |argument| Vec::from_argument(argument).map(Variadic);
    Operand as Operand => |argument| argument.as_scalar().cloned().map_or_else(|| Ok(argument.into_tensor()?.into()), |it| Ok(it.into()));
    Size => |argument| argument.as_scalar().and_then(Expr::as_size).ok_or_else(|| argument.not_whole("an integer or a size"));
    isize => |argument| {
        let number = argument.as_scalar().and_then(|value| value.as_index()?.as_constant()?.try_into().ok());
        number.ok_or_else(|| argument.not_whole("an integer"))
    };
    bool => |argument| match argument.as_scalar().and_then(Expr::as_scalar) {
        Some(Scalar::Int(truth @ (0 | 1))) => Ok(truth == 1),
        _ => Err(argument.unexpected("true or false")),
    };
    DType => |argument| if let Argument::Text(name) = &argument { name.parse() } else { Err(argument.unexpected("a dtype")) };
    Expr => |argument| argument.as_scalar().cloned().ok_or_else(|| argument.unexpected("a number"));
    f64 => |argument| argument.as_scalar().and_then(Expr::as_scalar).map(Scalar::to_f64).ok_or_else(|| argument.unexpected("a number"));
    usize => |argument| usize::try_from(isize::from_argument(argument.clone())?).map_err(|_| argument.unexpected("an integer from 0 up"));
    String => |argument| if let Argument::Text(text) = argument { Ok(text) } else { Err(argument.unexpected("a string")) };
    Pair => |argument| match Vec::<usize>::from_argument(argument.clone())?[..] {
        [both] => Ok(both.into()),
        [height, width] => Ok([height, width].into()),
        _ => Err(argument.unexpected("a number or [h, w]")),
    };
    Padding => |argument| match &argument {
        Argument::Text(word) if word.eq_ignore_ascii_case("valid") => Ok(Padding::Valid),
        Argument::Text(word) if word.eq_ignore_ascii_case("same") => Ok(Padding::Same),
        Argument::Text(_) => Err(argument.unexpected("\"valid\", \"same\" or numbers")),
        _ => match Vec::<usize>::from_argument(argument.clone())?[..] {
            [top, left, bottom, right] => Ok([top, left, bottom, right].into()),
            _ => Pair::from_argument(argument).map(Padding::Even),
        },
    };
    Cuts => |argument| Ok(Cuts(match argument {
        Argument::List(_) => CutsKind::Indices(Vec::from_argument(argument)?),
        _ => CutsKind::Sections(Size::from_argument(argument)?),
    }));
}

impl<T: FromArgument> FromArgument for Option<T> {
    const KIND: Kind = T::KIND;

    fn from_argument(argument: Argument) -> Result<Self> {
        if matches!(argument, Argument::None) { Ok(None) } else { T::from_argument(argument).map(Some) }
    }
}

/// One number stands for a list of one. One tensor does not: `concatenate(a, b)` is a mistake.
impl<T: FromArgument> FromArgument for Vec<T> {
    const KIND: Kind = if matches!(T::KIND, Kind::Tensor) { Kind::Tensors } else { Kind::Attribute };

    fn from_argument(argument: Argument) -> Result<Self> {
        match argument {
            Argument::List(items) => items.into_iter().map(T::from_argument).collect(),
            Argument::Scalar(_) => Ok(vec![T::from_argument(argument)?]),
            other => Err(other.unexpected("a list")),
        }
    }
}
