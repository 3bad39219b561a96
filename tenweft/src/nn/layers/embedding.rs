//! The table of vectors that integers look up.

use ndarray::Axis;
use tenweft_abi::ensure;

use super::member;
use crate::nn::{Init, Params};
use crate::prelude::*;

/// The options of [`Embedding::new_with`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct EmbeddingOptions {
    padding_idx: Option<isize>,
    init: Option<Init>,
}

impl EmbeddingOptions {
    /// The default options: all rows are trained, and start as standard normal values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names a row that starts as zeros, and gets no gradient from the layer. A negative number counts from the end.
    pub fn padding_idx(self, row: isize) -> Self {
        Self { padding_idx: Some(row), ..self }
    }

    /// Sets the initial values of the weight.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }
}

/// A layer that maps each integer to a row of its weight, as PyTorch's `Embedding` does.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Tensor,
    padding_row: Option<usize>,
}

impl Embedding {
    /// Adds the parameter `name.weight: [rows, width]`.
    pub fn new(params: &mut Params, name: &str, rows: usize, width: usize) -> Result<Self> {
        Self::new_with(params, name, rows, width, EmbeddingOptions::new())
    }

    /// Like [`Self::new`], with a row for padding or other initial values.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        rows: usize,
        width: usize,
        options: EmbeddingOptions,
    ) -> Result<Self> {
        let mut padding_row = None;
        if let Some(index) = options.padding_idx {
            let row = if index < 0 { rows.checked_add_signed(index) } else { usize::try_from(index).ok() };
            padding_row = row.filter(|&row| row < rows);
            ensure!(padding_row.is_some(), "`{name}`: the padding index {index} is not among the {rows} rows");
        }
        let init = options.init.unwrap_or(Init::Normal(0.0, 1.0));
        let weight = params.add(&member(name, "weight"), (rows, width), init)?;
        if let Some(row) = padding_row {
            let mut values = params.get(weight.name())?;
            values.index_axis_mut(Axis(0), row).fill(0.0);
            params.set(weight.name(), &values)?;
        }
        Ok(Self { weight, padding_row })
    }

    /// Maps integers `[...]` to their rows `[..., width]`.
    ///
    /// An index that is negative, or not below the number of rows, fails the call.
    pub fn forward(&self, indices: impl AsRef<Tensor>) -> Result<Tensor> {
        let indices = indices.as_ref();
        let is_integer = indices.dtype().is_integer();
        ensure!(is_integer, "embedding: the indices {indices} must be integers");
        let [rows, width] = self.weight.dims()?;
        let subject = format!("an index of {}", self.weight);
        te::compute_dyn("embedding", [indices.shape(), &[width]].concat(), |index| {
            let (position, feature) = index.split_at(indices.rank());
            let row = indices.at(position).checked_below(&rows, &subject);
            let value = self.weight.at((&row, feature[0]));
            match self.padding_row {
                Some(padding_row) => value.with_slopes([(&value, row.not_equal(padding_row))]),
                None => value,
            }
        })
    }

    /// The weight, whose shape is `[rows, width]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }
}
