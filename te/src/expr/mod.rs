//! Expressions as users build them. [`lift`](crate::lift) turns them into stages.

mod flooring;
mod methods;
mod typing;

use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tenweft_abi::{DType, Error, Result, Scalar};

use crate::index::{Index, Var};
use crate::op::Op;
use crate::reduction::Reduction;
use crate::{Size, Tensor};
pub(crate) use flooring::Flooring;

/// The value of one element, in terms of index variables.
///
/// Building one never fails. A fault, such as `&` on floats, is kept in the result and reported by the
/// enclosing [`compute`](crate::compute). As in Python, `%` takes the sign of the divisor; `/` on integers floors.
#[derive(Clone)]
pub struct Expr(pub(crate) Arc<ExprNode>);

/// A variable that ranges over one axis.
#[derive(Clone, Copy, Debug)]
pub struct IndexVar(pub(crate) Var);

pub(crate) struct ExprNode {
    /// For `f16` and `bf16`, the value is held as `f32` until it is stored or cast.
    pub dtype: DType,
    pub kind: ExprKind,
    pub operands: Vec<Expr>,
    /// The index variables that no reduction inside binds, sorted.
    pub free: Vec<Var>,
    /// How deep reductions are nested inside.
    pub nesting: usize,
    pub flooring: Flooring,
}

pub(crate) enum ExprKind {
    /// A number that takes the dtype of the other operand.
    Literal(Scalar),
    Constant(Scalar),
    Index(Index),
    /// Whether an index is at least 0.
    Holds(Index),
    /// An index that comes from data is 0 here; all of those make one operand, an offset in elements.
    Read {
        tensor: Tensor,
        indices: Vec<Index>,
        is_from_data: Vec<bool>,
        origin: Origin,
    },
    /// The first operand. Where the second holds, the call fails with this message, followed by the third.
    Checked(String),
    Apply(Op),
    /// A promotion, which unlike a cast does not round to `f16` or `bf16`.
    Promote,
    /// One element of a reduction's tuple.
    Reduce(Arc<Reduction>, usize),
    /// An argument of a combiner, by position.
    Argument(usize),
    Fault(Error),
}

impl ExprKind {
    pub fn indices(&self) -> &[Index] {
        match self {
            Self::Index(index) | Self::Holds(index) => std::slice::from_ref(index),
            Self::Read { indices, .. } => indices,
            _ => &[],
        }
    }
}

/// Where a read was written.
#[derive(Clone)]
pub(crate) enum Origin {
    Caller(&'static Location<'static>),
    Text(Range<usize>),
    /// The definition as a whole.
    Whole,
}

impl Origin {
    pub fn blame(&self, error: Error) -> Error {
        match self {
            Self::Caller(location) => error.with_place(location),
            Self::Text(span) => error.with_span(span.clone()),
            Self::Whole => error,
        }
    }
}

impl IndexVar {
    pub(crate) fn fresh() -> Self {
        // Starts above the positions that stages number their axes with.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
        Self(Var(NEXT.fetch_add(1, Ordering::Relaxed)))
    }
}

impl Expr {
    pub(crate) fn new(dtype: DType, kind: ExprKind, operands: Vec<Expr>) -> Self {
        let (mut free, nesting) = match &kind {
            ExprKind::Reduce(reduction, _) => (reduction.free(), reduction.nesting()),
            _ => {
                let inherited = operands.iter().flat_map(|operand| &operand.0.free).copied();
                let free: Vec<Var> = inherited.chain(kind.indices().iter().flat_map(Index::vars)).collect();
                (free, operands.iter().map(|operand| operand.0.nesting).max().unwrap_or(0))
            }
        };
        free.sort();
        free.dedup();
        let flooring = Flooring::of(dtype, &kind, &operands);
        Self(Arc::new(ExprNode { dtype, kind, operands, free, nesting, flooring }))
    }

    pub(crate) fn leaf(dtype: DType, kind: ExprKind) -> Self {
        Self::new(dtype, kind, Vec::new())
    }

    /// The expression, or one that carries the error.
    pub(crate) fn or_fault(build: impl FnOnce() -> Result<Expr>) -> Self {
        build().unwrap_or_else(|error| Self::leaf(DType::F32, ExprKind::Fault(error)))
    }

    pub(crate) fn read(tensor: &Tensor, indices: &[Expr], origin: Origin) -> Self {
        let refuse = |message: String| Err(origin.blame(Error::invalid(message)));
        Self::or_fault(|| {
            if indices.len() != tensor.rank() {
                return refuse(format!(
                    "{tensor} has rank {}, but the number of indices is {}",
                    tensor.rank(),
                    indices.len()
                ));
            }
            let (mut fixed, mut offset, mut stride) = (Vec::new(), None::<Expr>, Size::from(1));
            for (index, size) in indices.iter().zip(tensor.shape()).rev() {
                index.check()?;
                if index.dtype().is_float() || index.dtype() == DType::Bool {
                    return refuse(format!(
                        "an index of `{}` is {}, and must be an integer",
                        tensor.name(),
                        index.dtype()
                    ));
                }
                fixed.insert(0, index.as_index());
                if fixed[0].is_none() {
                    let step = index.as_position(tensor, size) * &stride;
                    offset = Some(offset.map_or(step.clone(), |offset| offset + step));
                }
                stride = stride * size;
            }
            let (is_from_data, indices) =
                fixed.into_iter().map(|index| (index.is_none(), index.unwrap_or_default())).unzip();
            let kind = ExprKind::Read { tensor: tensor.clone(), indices, is_from_data, origin: origin.clone() };
            Ok(Self::new(tensor.dtype(), kind, offset.into_iter().collect()))
        })
    }

    /// The dtype. For a number alone it is `i64` or `f32`.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl Expr {
    /// The fault that the expression carries, if any.
    pub fn check(&self) -> Result<()> {
        if let ExprKind::Fault(error) = &self.0.kind { Err(error.clone()) } else { Ok(()) }
    }

    /// The number, if the expression is one.
    pub fn as_scalar(&self) -> Option<Scalar> {
        match &self.0.kind {
            ExprKind::Literal(value) | ExprKind::Constant(value) => Some(*value),
            ExprKind::Index(index) => Some(Scalar::Int(index.as_constant()?.try_into().ok()?)),
            _ => None,
        }
    }

    pub fn as_index(&self) -> Option<Index> {
        match &self.0.kind {
            ExprKind::Index(index) => Some(index.clone()),
            ExprKind::Literal(Scalar::Int(value)) => Some((*value).into()),
            ExprKind::Constant(Scalar::Int(value)) if self.dtype() != DType::Bool => Some((*value).into()),
            _ => None,
        }
    }

    /// The size, if the expression is made of sizes and integers.
    pub fn as_size(&self) -> Option<Size> {
        self.as_index().filter(|_| self.0.free.is_empty()).map(Size::from)
    }
}

/// A long expression would overflow the stack if each node dropped its operands.
impl Drop for ExprNode {
    fn drop(&mut self) {
        while let Some(operand) = self.operands.pop() {
            if let Some(mut node) = Arc::into_inner(operand.0) {
                self.operands.append(&mut node.operands);
            }
        }
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Expr<{}>", self.dtype())
    }
}

macro_rules! conversions {
    ($($($type:ty),+ => |$value:ident| $expr:expr;)+) => {$($(
        impl From<$type> for Expr {
            fn from($value: $type) -> Self { $expr }
        }
    )+)+};
}

conversions! {
    f64 => |value| Self::leaf(DType::F32, ExprKind::Literal(Scalar::Float(value)));
    i64 => |value| Self::leaf(DType::I64, ExprKind::Literal(Scalar::Int(value)));
    f32 => |value| f64::from(value).into();
    i8, i16, i32, u8, u16, u32 => |value| i64::from(value).into();
    usize, isize, u64 => |value| Self::or_fault(|| {
        i64::try_from(value).map(Self::from).map_err(|_| Error::invalid(format!("{value} does not fit in i64")))
    });
    bool => |value| Self::leaf(DType::Bool, ExprKind::Constant(value.into()));
    IndexVar, &IndexVar => |axis| Self::leaf(DType::I64, ExprKind::Index(axis.0.into()));
    Size, &Size => |size| Self::leaf(DType::I64, ExprKind::Index(size.index().clone()));
    &Expr => |expr| expr.clone();
}
