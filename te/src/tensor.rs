//! The handle that users hold to a node of the graph.
//!
//! A tensor is one output of a [`Stage`]. It keeps that stage alive, and with it every stage that the stage reads, so
//! there is no graph object until a build asks for one. Two tensors are equal if they are the same output of the same
//! stage.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use tenweft_abi::{DType, Error, Result};

use crate::alias::Alias;
use crate::expr::Origin;
use crate::index::Index;
use crate::stage::Stage;
use crate::{Expr, IntoIndices, Size, compute_dyn};

/// An array that is described but not yet computed. Clones are cheap, and equal to the original.
///
/// The operators `+`, `-`, `*` and `/` broadcast their operands. They panic on operands that do not suit: shapes that
/// do not fit, a number that the dtype cannot hold, or `-` of `bool`. Functions such as `topi::add` return an error
/// instead.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) stage: Arc<Stage>,
    output: usize,
    pub(crate) alias: Option<Arc<Alias>>,
}

impl Tensor {
    /// The name that the tensor has in messages, schedules and generated source.
    pub fn name(&self) -> &str {
        &self.stage.name
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.stage.dtypes[self.output]
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[Size] {
        &self.stage.shape
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The shape as an array, or an error if the rank is not `N`.
    pub fn dims<const N: usize>(&self) -> Result<[Size; N]> {
        let wrong_rank = |_| Error::invalid(format!("{self} has rank {}, not {N}", self.rank()));
        self.shape().to_vec().try_into().map_err(wrong_rank)
    }

    /// Reads the element at `indices`. The enclosing [`compute`](crate::compute()) proves that the read is in bounds.
    #[track_caller]
    pub fn at(&self, indices: impl IntoIndices) -> Expr {
        Expr::read(self, &indices.into_indices(), Origin::Caller(Location::caller()))
    }

    /// The same values as another dtype. In a cast to an integer dtype, a float truncates and saturates, and an integer
    /// wraps.
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        if dtype == self.dtype() {
            Ok(self.alias())
        } else {
            compute_dyn("cast", self.shape(), |i| self.at(i).cast(dtype))
        }
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl Tensor {
    /// Like [`Self::at`], for a read that stands at `span` in a program's text.
    pub fn at_span(&self, indices: &[Expr], span: Range<usize>) -> Expr {
        Expr::read(self, indices, Origin::Text(span))
    }

    /// Like [`Self::at`], for indices from data that an operator knows to be in range. They are clamped, not checked.
    #[track_caller]
    pub fn at_clamped(&self, indices: impl IntoIndices) -> Expr {
        Expr::read_clamped(self, &indices.into_indices(), Origin::Caller(Location::caller()))
    }

    /// Like [`Self::at`], for indices from data that are checked elsewhere. A bad one gives some other element.
    #[doc(hidden)]
    #[track_caller]
    pub fn at_checked_elsewhere(&self, indices: impl IntoIndices) -> Expr {
        Expr::read_checked_elsewhere(self, &indices.into_indices(), Origin::Caller(Location::caller()))
    }

    /// The tensor under a new name, if nothing else holds it yet.
    pub fn named(mut self, name: &str) -> Tensor {
        if let Some(stage) = Arc::get_mut(&mut self.stage) {
            name.clone_into(&mut stage.name);
        }
        self
    }

    /// The tensor as a step inside a product of many factors, if nothing else holds it yet. Users must never see it.
    pub fn into_partial_product(mut self) -> Tensor {
        if let Some(stage) = Arc::get_mut(&mut self.stage) {
            stage.is_partial_product = true;
        }
        self
    }

    /// The same values, which [`grad`](crate::grad()) differentiates as it would `surrogate`.
    ///
    /// The surrogate must have the same values as this tensor.
    pub fn differentiated_as(&self, surrogate: Tensor) -> Result<Tensor> {
        let mut copy = self.copy(self.name())?;
        // The copy is new, so nothing else holds its stage.
        if let Some(stage) = Arc::get_mut(&mut copy.stage) {
            stage.surrogate = Some(surrogate);
        }
        Ok(copy)
    }

    /// A new stage with the same values.
    pub fn copy(&self, name: &str) -> Result<Tensor> {
        compute_dyn(name, self.shape(), |i| self.at(i))
    }

    pub fn stage(&self) -> &Stage {
        &self.stage
    }

    /// The position of this tensor among its stage's tensors.
    pub fn output(&self) -> usize {
        self.output
    }

    /// The tensor at position `output` of the same stage.
    pub(crate) fn sibling(&self, output: usize) -> Tensor {
        Self { stage: self.stage.clone(), output, alias: None }
    }

    /// All tensors of the same stage, this tensor among them.
    pub fn siblings(&self) -> Vec<Tensor> {
        (0..self.stage.dtypes.len()).map(|output| self.sibling(output)).collect()
    }

    /// The shape, as indices.
    pub fn extents(&self) -> Vec<Index> {
        self.shape().iter().map(|size| size.index().clone()).collect()
    }

    /// The dtype and the shape as a program declares them, such as `f32[B, 784]`.
    pub fn declaration(&self) -> String {
        format!("{}{:?}", self.dtype(), self.shape())
    }
}

#[doc(hidden)]
impl From<Stage> for Tensor {
    fn from(stage: Stage) -> Self {
        Self { stage: Arc::new(stage), output: 0, alias: None }
    }
}

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Tensor {
        self
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.stage.id, self.output) == (other.stage.id, other.output)
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.stage.id, self.output).hash(state);
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({})", self.name(), self.declaration())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name(), self.declaration())
    }
}

/// The tensors behind what a public function was given, which may be tensors or references to them.
pub fn owned(tensors: impl IntoIterator<Item: AsRef<Tensor>>) -> Vec<Tensor> {
    tensors.into_iter().map(|tensor| tensor.as_ref().clone()).collect()
}
