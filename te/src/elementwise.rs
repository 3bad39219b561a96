//! Broadcasting, and the arithmetic operators of tensors.

use std::ops;

use tenweft_abi::{DType, Result};

use crate::compute::{Axis, define};
use crate::{Expr, IndexVar, Size, Tensor, same_size};

/// An operand of an element-wise operator: a tensor, a number or a size.
#[derive(Clone, Debug)]
pub struct Operand(Either);

#[derive(Clone, Debug)]
enum Either {
    Tensor(Tensor),
    Scalar(Expr),
}

// For tenweft's own crates.
#[doc(hidden)]
impl Operand {
    pub fn dtype(&self) -> DType {
        match &self.0 {
            Either::Tensor(tensor) => tensor.dtype(),
            Either::Scalar(scalar) => scalar.dtype(),
        }
    }

    pub fn as_scalar(&self) -> Option<Expr> {
        if let Either::Scalar(scalar) = &self.0 { Some(scalar.clone()) } else { None }
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self(Either::Tensor(tensor))
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl<T: Into<Expr>> From<T> for Operand {
    fn from(scalar: T) -> Self {
        Self(Either::Scalar(scalar.into()))
    }
}

/// The shape that NumPy broadcasts these to. A run-time size never broadcasts. `mismatch` makes the error's message.
pub fn broadcast_shapes(shapes: &[&[Size]], mismatch: impl Fn() -> String) -> Result<Vec<Size>> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let mut result = vec![Size::from(1); rank];
    for shape in shapes {
        for (size, own) in result[rank - shape.len()..].iter_mut().zip(*shape) {
            if size.index().is(1) {
                *size = own.clone();
            } else if !own.index().is(1) && size != own {
                *size = same_size(size, own, &mismatch)?;
            }
        }
    }
    Ok(result)
}

/// The element of an array of `shape` that is broadcast to `index`.
pub fn broadcast_index(shape: &[Size], index: &[IndexVar]) -> Vec<Expr> {
    let aligned = shape.iter().zip(&index[index.len() - shape.len()..]);
    aligned.map(|(size, axis)| if size.index().is(1) { 0.into() } else { axis.into() }).collect()
}

/// Broadcasts the operands, and applies `value` to their elements.
pub fn elementwise(name: &str, operands: &[Operand], value: impl FnOnce(&[Expr]) -> Expr) -> Result<Tensor> {
    let tensors =
        || operands.iter().filter_map(|it| if let Either::Tensor(tensor) = &it.0 { Some(tensor) } else { None });
    let shape = broadcast_shapes(&tensors().map(Tensor::shape).collect::<Vec<_>>(), || {
        format!("{name}: {} do not broadcast", tensors().map(Tensor::to_string).collect::<Vec<_>>().join(" and "))
    })?;
    let (axes, index) = Axis::unnamed(shape);
    let element = |operand: &Operand| match &operand.0 {
        Either::Tensor(tensor) => tensor.at(broadcast_index(tensor.shape(), &index)),
        Either::Scalar(scalar) => scalar.clone(),
    };
    define(name, &axes, &value(&operands.iter().map(element).collect::<Vec<_>>())).map_err(|error| error.context(name))
}

#[track_caller]
fn or_panic(result: Result<Tensor>) -> Tensor {
    match result {
        Ok(tensor) => tensor,
        Err(error) => panic!("{error}"),
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $name:literal $value:expr;)+) => {$(
        operators!(@one $trait $method $name $value; [T: Into<Operand>] Tensor, T; [T: Into<Operand>] &Tensor, T;
            [] f64, Tensor; [] f64, &Tensor; [] i64, Tensor; [] i64, &Tensor);
    )+};
    (@one $trait:ident $method:ident $name:literal $value:expr; $([$($generics:tt)*] $left:ty, $right:ty);+) => {$(
        impl<$($generics)*> ops::$trait<$right> for $left {
            type Output = Tensor;
            #[track_caller]
            fn $method(self, other: $right) -> Tensor {
                or_panic(elementwise($name, &[self.into(), other.into()], $value))
            }
        }
    )+};
}

operators! {
    Add add "add" |x| &x[0] + &x[1];
    Sub sub "subtract" |x| &x[0] - &x[1];
    Mul mul "multiply" |x| &x[0] * &x[1];
    Div div "divide" |x| x[0].true_divide(&x[1]);
}

impl ops::Neg for &Tensor {
    type Output = Tensor;
    #[track_caller]
    fn neg(self) -> Tensor {
        or_panic(elementwise("negative", &[self.into()], |x| -&x[0]))
    }
}

impl ops::Neg for Tensor {
    type Output = Tensor;
    #[track_caller]
    fn neg(self) -> Tensor {
        -&self
    }
}
