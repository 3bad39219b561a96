//! The Rust types that an operator's parameters can have, and how an [`Argument`] converts to each of them.
//!
//! For example, a parameter of type [`Padding`] accepts `"same"`, `1`, `[1, 2]` and `[1, 2, 1, 2]`.

use tenweft_abi::{DType, Result, Scalar};
use tenweft_te::{Expr, Operand, Size, Tensor};

use super::Argument;
use crate::interpolation::Interpolation;
use crate::loss::LossReduction;
use crate::padding::PadMode;
use crate::scattering::ScatterReduction;
use crate::slicing::{Cuts, CutsKind};
use crate::window::{Padding, PerAxis};

#[derive(Clone, Copy)]
pub(super) struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
}

/// What callers need to know of a parameter's type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// A tensor or one element.
    Operand,
    Tensor,
    /// A list of tensors.
    Tensors,
    /// A list of tensors that needs no brackets around it.
    Variadic,
    /// Anything that is not a tensor, such as an axis or a shape.
    Attribute,
}

/// A type that a parameter can have.
pub(super) trait FromArgument: Sized {
    const KIND: Kind = Kind::Attribute;
    /// Whether `none` is one of the type's values, and so does not stand for the parameter's default.
    const HAS_NONE: bool = false;

    fn from_argument(argument: Argument) -> Result<Self>;
}

/// The tensors from here to the end of a call, as in `einsum("ij,jk", a, b)`.
pub(super) struct Variadic(pub Vec<Tensor>);

impl FromArgument for Variadic {
    const KIND: Kind = Kind::Variadic;

    fn from_argument(argument: Argument) -> Result<Self> {
        Vec::from_argument(argument).map(Variadic)
    }
}

/// The operator itself tells a tensor from an element.
impl FromArgument for Argument {
    const KIND: Kind = Kind::Operand;

    fn from_argument(argument: Argument) -> Result<Self> {
        Ok(argument)
    }
}

impl FromArgument for Operand {
    const KIND: Kind = Kind::Operand;

    fn from_argument(argument: Argument) -> Result<Self> {
        match argument {
            Argument::Scalar(value) => Ok(value.into()),
            other => Ok(other.into_tensor()?.into()),
        }
    }
}

/// A number or a tensor. Unlike an [`Operand`] in first place, it does not make its operator element-wise.
pub(super) struct Seed(pub Operand);

impl FromArgument for Seed {
    fn from_argument(argument: Argument) -> Result<Self> {
        Operand::from_argument(argument).map(Self)
    }
}

impl FromArgument for Tensor {
    const KIND: Kind = Kind::Tensor;

    fn from_argument(argument: Argument) -> Result<Self> {
        argument.into_tensor()
    }
}

impl FromArgument for Expr {
    fn from_argument(argument: Argument) -> Result<Self> {
        argument.as_expr().cloned().ok_or_else(|| argument.unexpected("a number"))
    }
}

impl FromArgument for Size {
    fn from_argument(argument: Argument) -> Result<Self> {
        argument.as_expr().and_then(Expr::as_size).ok_or_else(|| argument.not_an_integer("an integer or a size"))
    }
}

impl FromArgument for isize {
    fn from_argument(argument: Argument) -> Result<Self> {
        let number = argument.as_expr().and_then(|value| value.as_index()?.as_constant()?.try_into().ok());
        number.ok_or_else(|| argument.not_an_integer("an integer"))
    }
}

impl FromArgument for usize {
    fn from_argument(argument: Argument) -> Result<Self> {
        let number = isize::from_argument(argument.clone())?;
        usize::try_from(number).map_err(|_| argument.unexpected("an integer from 0 up"))
    }
}

impl FromArgument for f64 {
    fn from_argument(argument: Argument) -> Result<Self> {
        match argument.as_expr().and_then(Expr::as_scalar) {
            Some(number) => Ok(number.to_f64()),
            None => Err(argument.unexpected("a number")),
        }
    }
}

impl FromArgument for bool {
    fn from_argument(argument: Argument) -> Result<Self> {
        match argument.as_expr().and_then(Expr::as_scalar) {
            Some(Scalar::Int(0)) => Ok(false),
            Some(Scalar::Int(1)) => Ok(true),
            _ => Err(argument.unexpected("true or false")),
        }
    }
}

impl FromArgument for String {
    fn from_argument(argument: Argument) -> Result<Self> {
        match argument {
            Argument::Text(text) => Ok(text),
            other => Err(other.unexpected("a string")),
        }
    }
}

impl FromArgument for DType {
    fn from_argument(argument: Argument) -> Result<Self> {
        match argument {
            Argument::Text(name) => name.parse(),
            other => Err(other.unexpected("a dtype")),
        }
    }
}

impl FromArgument for PerAxis {
    fn from_argument(argument: Argument) -> Result<Self> {
        PerAxis::new(&Vec::from_argument(argument)?)
    }
}

impl FromArgument for Padding {
    fn from_argument(argument: Argument) -> Result<Self> {
        match &argument {
            Argument::Text(word) if word.eq_ignore_ascii_case("valid") => Ok(Padding::Valid),
            Argument::Text(word) if word.eq_ignore_ascii_case("same") => Ok(Padding::Same),
            Argument::Text(_) => Err(argument.unexpected("\"valid\", \"same\" or numbers")),
            _ => match Vec::<usize>::from_argument(argument.clone())?[..] {
                [top, left, bottom, right] => Ok([top, left, bottom, right].into()),
                _ => PerAxis::from_argument(argument).map(Padding::Axes),
            },
        }
    }
}

impl FromArgument for LossReduction {
    const HAS_NONE: bool = true;

    fn from_argument(argument: Argument) -> Result<Self> {
        match &argument {
            Argument::Text(word) if word == "mean" => Ok(Self::Mean),
            Argument::Text(word) if word == "sum" => Ok(Self::Sum),
            Argument::Text(word) if word == "none" => Ok(Self::None),
            Argument::None => Ok(Self::None),
            _ => Err(argument.unexpected("\"mean\", \"sum\" or \"none\"")),
        }
    }
}

impl FromArgument for ScatterReduction {
    fn from_argument(argument: Argument) -> Result<Self> {
        match String::from_argument(argument.clone())?.as_str() {
            "sum" => Ok(Self::Sum),
            "prod" => Ok(Self::Prod),
            "mean" => Ok(Self::Mean),
            "amax" | "max" => Ok(Self::Max),
            "amin" | "min" => Ok(Self::Min),
            _ => Err(argument.unexpected("\"sum\", \"prod\", \"mean\", \"amax\" or \"amin\"")),
        }
    }
}

/// PyTorch's `pad`, convolutions and `grid_sample` have different words for the same modes. Each takes them all here.
impl FromArgument for PadMode {
    fn from_argument(argument: Argument) -> Result<Self> {
        match String::from_argument(argument.clone())?.as_str() {
            "zeros" | "constant" => Ok(Self::Zeros),
            "reflect" | "reflection" => Ok(Self::Reflect),
            "replicate" | "border" => Ok(Self::Replicate),
            "circular" => Ok(Self::Circular),
            _ => Err(argument.unexpected(r#""constant", "zeros", "reflect", "replicate", "border" or "circular""#)),
        }
    }
}

impl FromArgument for Interpolation {
    fn from_argument(argument: Argument) -> Result<Self> {
        match String::from_argument(argument.clone())?.as_str() {
            "nearest" => Ok(Self::Nearest),
            "nearest-exact" => Ok(Self::NearestExact),
            "linear" | "bilinear" | "trilinear" => Ok(Self::Linear),
            "cubic" | "bicubic" => Ok(Self::Cubic),
            "area" => Ok(Self::Area),
            _ => Err(argument.unexpected(r#""nearest", "nearest-exact", "linear", "cubic" or "area""#)),
        }
    }
}

impl FromArgument for Cuts {
    fn from_argument(argument: Argument) -> Result<Self> {
        Ok(Cuts(match argument {
            Argument::List(_) => CutsKind::Indices(Vec::from_argument(argument)?),
            _ => CutsKind::Sections(Size::from_argument(argument)?),
        }))
    }
}

impl<T: FromArgument> FromArgument for Option<T> {
    const KIND: Kind = T::KIND;

    fn from_argument(argument: Argument) -> Result<Self> {
        match argument {
            Argument::None => Ok(None),
            other => T::from_argument(other).map(Some),
        }
    }
}

/// A single number stands for a list of that number. A single tensor does not, since `concatenate(a, b)` is a mistake.
impl<T: FromArgument> FromArgument for Vec<T> {
    const KIND: Kind = if matches!(T::KIND, Kind::Tensor) { Kind::Tensors } else { Kind::Attribute };

    fn from_argument(argument: Argument) -> Result<Self> {
        match argument {
            Argument::List(elements) => elements.into_iter().map(T::from_argument).collect(),
            Argument::Scalar(_) => Ok(vec![T::from_argument(argument)?]),
            other => Err(other.unexpected("a list")),
        }
    }
}
