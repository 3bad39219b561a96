//! Broadcasting, and the arithmetic operators of tensors.
//!
//! Shapes are aligned at their last axes, as in NumPy, and an axis of size 1 is read at index 0. For `a: [n, 1]` and
//! `b: [4]`, the sum is `y[i, j] = a[i, 0] + b[j]`. Only the number 1 broadcasts, and never a run-time size that
//! happens to be 1.

use std::ops;

use tenweft_abi::{DType, Result};

use crate::compute::{Axis, define};
use crate::{Expr, IndexVar, Size, Tensor, same_size};

/// An operand of an element-wise operator: a tensor, a number or a size.
#[derive(Clone, Debug)]
pub struct Operand(OperandKind);

#[derive(Clone, Debug)]
enum OperandKind {
    Tensor(Tensor),
    Scalar(Expr),
}

// For tenweft's own crates.
#[doc(hidden)]
impl Operand {
    pub fn dtype(&self) -> DType {
        match &self.0 {
            OperandKind::Tensor(tensor) => tensor.dtype(),
            OperandKind::Scalar(scalar) => scalar.dtype(),
        }
    }

    /// The value, if the operand is not a tensor.
    pub fn as_scalar(&self) -> Option<Expr> {
        if let OperandKind::Scalar(scalar) = &self.0 { Some(scalar.clone()) } else { None }
    }

    /// The tensor, if the operand is one.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let OperandKind::Tensor(tensor) = &self.0 { Some(tensor) } else { None }
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self(OperandKind::Tensor(tensor))
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl<T: Into<Expr>> From<T> for Operand {
    fn from(scalar: T) -> Self {
        Self(OperandKind::Scalar(scalar.into()))
    }
}

/// The shape that NumPy broadcasts `shapes` to. A run-time size never broadcasts. `mismatch` makes an error's message.
pub fn broadcast_shapes(shapes: &[&[Size]], mismatch: impl Fn() -> String) -> Result<Vec<Size>> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let mut result = vec![Size::from(1); rank];
    for shape in shapes {
        for (common, size) in result[rank - shape.len()..].iter_mut().zip(*shape) {
            if common.index().is(1) {
                *common = size.clone();
            } else if !size.index().is(1) && common != size {
                *common = same_size(common, size, &mismatch)?;
            }
        }
    }
    Ok(result)
}

/// The index, in an array of `shape`, of the element that broadcasting puts at `index`.
pub fn broadcast_index(shape: &[Size], index: &[IndexVar]) -> Vec<Expr> {
    let aligned = shape.iter().zip(&index[index.len() - shape.len()..]);
    aligned.map(|(size, axis)| if size.index().is(1) { 0.into() } else { axis.into() }).collect()
}

/// Defines a tensor by broadcasting the operands to one shape, and applying `value` to their elements at each index.
pub fn elementwise(name: &str, operands: &[Operand], value: impl FnOnce(&[Expr]) -> Expr) -> Result<Tensor> {
    let (axes, elements) = broadcast_elements(name, operands)?;
    define(name, &axes, &value(&elements)).map_err(|error| error.context(name))
}

/// New axes over the operands' common shape, and each operand's element at those axes.
fn broadcast_elements(name: &str, operands: &[Operand]) -> Result<(Vec<Axis>, Vec<Expr>)> {
    let tensors: Vec<&Tensor> = operands.iter().filter_map(Operand::as_tensor).collect();
    let shapes: Vec<&[Size]> = tensors.iter().map(|tensor| tensor.shape()).collect();
    let shape = broadcast_shapes(&shapes, || {
        let descriptions: Vec<String> = tensors.iter().map(|tensor| tensor.to_string()).collect();
        format!("{name}: {} do not broadcast", descriptions.join(" and "))
    })?;
    let (axes, index) = Axis::unnamed(shape);
    let element = |operand: &Operand| match &operand.0 {
        OperandKind::Tensor(tensor) => tensor.at(broadcast_index(tensor.shape(), &index)),
        OperandKind::Scalar(scalar) => scalar.clone(),
    };
    Ok((axes, operands.iter().map(element).collect()))
}

/// Rust's operators cannot return an error, so the operators of [`Tensor`] panic, as its documentation says.
#[track_caller]
fn or_panic(result: Result<Tensor>) -> Tensor {
    match result {
        Ok(tensor) => tensor,
        Err(error) => panic!("{error}"),
    }
}

/// Each row `Trait method "stage name" formula;` implements an operator with a tensor on the left, or with a number on
/// the left and a tensor on the right.
macro_rules! operators {
    ($($trait:ident $method:ident $name:literal $value:expr;)+) => {$(
        operators!(@pairs $trait $method $name $value; [T: Into<Operand>] Tensor, T; [T: Into<Operand>] &Tensor, T;
            [] f64, Tensor; [] f64, &Tensor; [] i64, Tensor; [] i64, &Tensor);
    )+};
    (@pairs $trait:ident $method:ident $name:literal $value:expr; $([$($generics:tt)*] $left:ty, $right:ty);+) => {$(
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
