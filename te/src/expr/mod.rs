//! Expressions as users build them. [`lift`](crate::lift) turns them into stages.
//!
//! An expression is a tree of shared nodes, each of which gets its dtype when it is made ([`typing`]). Integer
//! arithmetic on axes and sizes is not kept as a tree, but folded into one [`Index`], which proofs can reason about:
//!
//! ```text
//! x.at(2 * i + 1) * 0.5    is    Apply(Mul) of Read { x, [2 * i + 1] } and Constant(0.5)
//! ```
//!
//! Rust's operators cannot return errors, so a mistake becomes a node of its own, a *fault*. Any operation on a fault
//! gives that fault, and the enclosing definition reports it.

mod flooring;
mod methods;
mod read;
mod typing;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashSet;
use tenweft_abi::{DType, Error, Result, Scalar};

use crate::index::{Index, Var};
use crate::op::Op;
use crate::reduction::Reduction;
use crate::{Size, Tensor};
pub(crate) use flooring::Flooring;
pub(crate) use read::{Origin, out_of_range};

/// The value of one element, in terms of index variables.
///
/// Building an expression never fails. A mistake, such as `&` on floats, is kept in the result and reported by the
/// enclosing [`compute`](crate::compute()). On integers, `/` rounds down. As in Python, `%` takes the sign of the
/// divisor.
#[derive(Clone)]
pub struct Expr(pub(crate) Arc<ExprNode>);

/// A variable that ranges over one axis of a [`compute`](crate::compute()) or of a reduction.
#[derive(Clone, Copy, Debug)]
pub struct IndexVar(pub(crate) Var);

pub(crate) struct ExprNode {
    /// The type of the value. An `f16` or a `bf16` is held as `f32` until it is stored or cast.
    pub dtype: DType,
    pub kind: ExprKind,
    pub operands: Vec<Expr>,
    /// The index variables that occur and that no reduction inside the node binds, sorted.
    pub free: Vec<Var>,
    /// How deep reductions are nested inside the node.
    pub nesting: usize,
    pub flooring: Flooring,
}

/// The identity of a node, which is valid while the node lives.
pub(crate) type NodeKey = *const ExprNode;

pub(crate) enum ExprKind {
    /// A number that takes the dtype of the other operand, as the `2` in `x * 2` does.
    Literal(Scalar),
    /// A number whose dtype is settled.
    Constant(Scalar),
    /// An index as an `i64`.
    Index(Index),
    /// Whether an index is at least 0.
    Holds(Index),
    /// An element. An index that comes from data is 0 in `indices`; all of those make one operand, an offset in
    /// elements.
    Read { tensor: Tensor, indices: Vec<Index>, is_from_data: Vec<bool>, origin: Origin },
    /// The first operand. Where the second operand holds, the call fails with this message and the third operand's
    /// value.
    Checked(String),
    /// An operation on the operands, which are already promoted.
    Apply(Op),
    /// A promotion of the operand, which unlike a cast does not round to `f16` or `bf16`.
    Promote,
    /// One element of a reduction's tuple.
    Reduce(Arc<Reduction>, usize),
    /// An argument of a combiner, by position.
    Argument(usize),
    /// A mistake that was made in building the expression.
    Fault(Error),
}

impl ExprKind {
    /// The indices in the node itself, and not those of its operands.
    pub fn indices(&self) -> &[Index] {
        match self {
            Self::Index(index) | Self::Holds(index) => std::slice::from_ref(index),
            Self::Read { indices, .. } => indices,
            _ => &[],
        }
    }
}

impl ExprNode {
    pub fn key(&self) -> NodeKey {
        self
    }
}

impl IndexVar {
    pub(crate) fn fresh() -> Self {
        // The numbers start above the positions that stages number their axes with.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
        Self(Var(NEXT.fetch_add(1, Ordering::Relaxed)))
    }
}

impl Expr {
    pub(crate) fn new(dtype: DType, kind: ExprKind, operands: Vec<Expr>) -> Self {
        let mut free: Vec<Var> = kind.indices().iter().flat_map(Index::vars).collect();
        let mut nesting = 0;
        if let ExprKind::Reduce(reduction, _) = &kind {
            free = reduction.free();
            nesting = reduction.nesting();
        }
        for operand in &operands {
            free.extend_from_slice(&operand.0.free);
            nesting = nesting.max(operand.0.nesting);
        }
        free.sort();
        free.dedup();
        let flooring = Flooring::of(dtype, &kind, &operands);
        Self(Arc::new(ExprNode { dtype, kind, operands, free, nesting, flooring }))
    }

    pub(crate) fn leaf(dtype: DType, kind: ExprKind) -> Self {
        Self::new(dtype, kind, Vec::new())
    }

    /// The expression that `build` gives, or a fault that carries its error.
    #[doc(hidden)]
    pub fn or_fault(build: impl FnOnce() -> Result<Expr>) -> Self {
        build().unwrap_or_else(|error| Self::leaf(DType::F32, ExprKind::Fault(error)))
    }

    /// Whether the value depends on `var`.
    pub(crate) fn uses(&self, var: IndexVar) -> bool {
        self.0.free.contains(&var.0)
    }

    /// The dtype of the value. A number on its own is an `f32`, an `i64`, or a `u64` if only that holds it.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl Expr {
    /// A number that takes the dtype of the other operand.
    pub fn literal(value: Scalar) -> Self {
        let dtype_alone = match value {
            Scalar::Int(_) => DType::I64,
            Scalar::Large(_) => DType::U64,
            Scalar::Float(_) => DType::F32,
        };
        Self::leaf(dtype_alone, ExprKind::Literal(value))
    }

    /// The error that the expression carries, if it is a fault.
    pub fn check(&self) -> Result<()> {
        if let ExprKind::Fault(error) = &self.0.kind { Err(error.clone()) } else { Ok(()) }
    }

    /// The number, if the expression is a number.
    pub fn as_scalar(&self) -> Option<Scalar> {
        match &self.0.kind {
            ExprKind::Literal(value) | ExprKind::Constant(value) => Some(*value),
            ExprKind::Index(index) => Some(Scalar::Int(index.as_constant()?.try_into().ok()?)),
            _ => None,
        }
    }

    /// The number, if the expression is a number that takes the dtype of the other operand.
    pub fn as_literal(&self) -> Option<Scalar> {
        if let ExprKind::Literal(value) = self.0.kind { Some(value) } else { None }
    }

    /// Whether [`Self::as_literal`] gives a number.
    pub fn is_literal(&self) -> bool {
        self.as_literal().is_some()
    }

    /// The index, if the expression is made of axes, sizes and integers.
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
        if self.0.free.is_empty() { self.as_index().map(Size::from) } else { None }
    }
}

/// Each node of `roots` once, after its operands. The walk does not enter reductions.
pub(crate) fn in_order(roots: &[Expr]) -> Vec<&ExprNode> {
    enum Step<'a> {
        Enter(&'a ExprNode),
        Leave(&'a ExprNode),
    }
    let mut order = Vec::new();
    let mut seen: FxHashSet<NodeKey> = FxHashSet::default();
    let mut steps: Vec<Step<'_>> = roots.iter().rev().map(|root| Step::Enter(&root.0)).collect();
    while let Some(step) = steps.pop() {
        match step {
            Step::Enter(node) => {
                if seen.insert(node.key()) {
                    steps.push(Step::Leave(node));
                    steps.extend(node.operands.iter().rev().map(|operand| Step::Enter(&operand.0)));
                }
            }
            Step::Leave(node) => order.push(node),
        }
    }
    order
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

/// Each row `Types => |value| expression;` implements `From` for [`Expr`] from each of the types.
macro_rules! conversions {
    ($($($type:ty),+ => |$value:ident| $expr:expr;)+) => {$($(
        impl From<$type> for Expr {
            fn from($value: $type) -> Self { $expr }
        }
    )+)+};
}

conversions! {
    f64 => |value| Self::literal(Scalar::Float(value));
    i64 => |value| Self::literal(Scalar::Int(value));
    u64 => |value| Self::literal(value.into());
    f32 => |value| f64::from(value).into();
    i8, i16, i32, u8, u16, u32 => |value| i64::from(value).into();
    usize, isize => |value| Self::or_fault(|| {
        i64::try_from(value).map(Self::from).map_err(|_| Error::invalid(format!("{value} does not fit in i64")))
    });
    bool => |value| Self::leaf(DType::Bool, ExprKind::Constant(value.into()));
    IndexVar, &IndexVar => |axis| Self::leaf(DType::I64, ExprKind::Index(axis.0.into()));
    Size, &Size => |size| Self::leaf(DType::I64, ExprKind::Index(size.index().clone()));
    &Expr => |expr| expr.clone();
}
