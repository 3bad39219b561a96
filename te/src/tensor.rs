//! The handle that users hold to a node of the graph.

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
/// `+`, `-`, `*` and `/` broadcast, and panic on operands that do not suit: shapes that do not fit, a number that the dtype
/// cannot hold, or `-` of `bool`. `topi::add` and the like return an error.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) stage: Arc<Stage>,
    output: usize,
    pub(crate) alias: Option<Arc<Alias>>,
}

impl Tensor {
    /// The name in messages, schedules and generated source.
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
        self.shape()
            .to_vec()
            .try_into()
            .map_err(|_| Error::invalid(format!("{self} has rank {}, not {N}", self.rank())))
    }

    /// One element. The enclosing [`compute`](crate::compute) proves that it is in bounds.
    #[track_caller]
    pub fn at(&self, indices: impl IntoIndices) -> Expr {
        Expr::read(self, &indices.into_indices(), Origin::Caller(Location::caller()))
    }

    /// The same values as another dtype. Floats truncate and saturate to integers; integers wrap.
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

    /// The tensor under a new name, if nothing else holds it yet.
    pub fn named(mut self, name: &str) -> Tensor {
        if let Some(stage) = Arc::get_mut(&mut self.stage) {
            name.clone_into(&mut stage.name);
        }
        self
    }

    /// The same values, which [`grad`](crate::grad) differentiates as it would `surrogate`. That must be equal to them.
    pub fn differentiated_as(&self, surrogate: Tensor) -> Result<Tensor> {
        let mut copy = self.copy(self.name())?;
        Arc::get_mut(&mut copy.stage).into_iter().for_each(|stage| stage.surrogate = Some(surrogate.clone()));
        Ok(copy)
    }

    /// A new stage with the same values.
    pub fn copy(&self, name: &str) -> Result<Tensor> {
        compute_dyn(name, self.shape(), |i| self.at(i))
    }

    pub fn stage(&self) -> &Stage {
        &self.stage
    }

    /// The position among its stage's tensors.
    pub fn output(&self) -> usize {
        self.output
    }

    /// All tensors of its stage.
    pub fn siblings(&self) -> Vec<Tensor> {
        (0..self.stage.dtypes.len()).map(|output| Self { stage: self.stage.clone(), output, alias: None }).collect()
    }

    pub fn extents(&self) -> Vec<Index> {
        self.shape().iter().map(|size| size.index().clone()).collect()
    }

    /// `f32[B, 784]`.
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
