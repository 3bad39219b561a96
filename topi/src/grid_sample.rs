//! Reads an image at points that come from data, as PyTorch's `grid_sample`.
//!
//! For each axis of the image, a table holds the positions of the elements around each point, and another table holds
//! their weights. All channels share those tables:
//!
//! ```text
//! y[n, i, j, c] = sum over p, q of row_weights[n, p, i, j] * column_weights[n, q, i, j]
//!                                  * image[n, rows[n, p, i, j], columns[n, q, i, j], c]
//! ```
//!
//! The channels are moved to the last axis and back, so that one position from data gives a whole vector of elements.
//! The gradient reaches the grid through the weights.

use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::{Expr, IndexVar, Reducer, Size, Tensor, compute_dyn, same_size};

use crate::interpolation::{CUBIC_SLOPE, Filter, Interpolation};
use crate::layout::transpose;
use crate::padding::PadMode;
use crate::shapes::as_exprs;

/// The position that stands for an element outside the image.
const OUTSIDE: i32 = -1;

/// The options of [`grid_sample_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GridSampleOptions {
    mode: Interpolation,
    padding_mode: PadMode,
    align_corners: bool,
}

impl Default for GridSampleOptions {
    fn default() -> Self {
        Self { mode: Interpolation::Linear, padding_mode: PadMode::Zeros, align_corners: false }
    }
}

impl GridSampleOptions {
    /// The default options: linear interpolation, with zeros outside the image.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how a point between elements gets its value: from the nearest element, or by a linear or a cubic filter.
    pub fn mode(self, mode: Interpolation) -> Self {
        Self { mode, ..self }
    }

    /// Sets what lies outside the image: zeros, its replicated border, or its reflection.
    pub fn padding_mode(self, padding_mode: PadMode) -> Self {
        Self { padding_mode, ..self }
    }

    /// Sets whether -1 and 1 are the middles of the first and last elements. Otherwise they are their outer edges.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }
}

/// Reads the images `x: [N, C, H, W]` at the points `grid: [N, P, Q, 2]`, which gives `[N, C, P, Q]`.
///
/// A point is a column and then a row, each of which goes from -1 to 1 across the image. Volumes and signals work
/// likewise, with three coordinates or one.
pub fn grid_sample(x: impl AsRef<Tensor>, grid: impl AsRef<Tensor>) -> Result<Tensor> {
    grid_sample_with(x, grid, GridSampleOptions::new())
}

/// Like [`grid_sample`], with options for the interpolation and for what lies outside the image.
pub fn grid_sample_with(x: impl AsRef<Tensor>, grid: impl AsRef<Tensor>, options: GridSampleOptions) -> Result<Tensor> {
    let sampler = Sampler::new(x.as_ref(), grid.as_ref(), options)?;
    let samples = match options.mode {
        Interpolation::Nearest => sampler.nearest()?,
        Interpolation::Linear => sampler.interpolated(Filter::Linear)?,
        Interpolation::Cubic => sampler.interpolated(Filter::Cubic(CUBIC_SLOPE))?,
        _ => bail!("grid_sample: the `mode` must be nearest, linear or cubic"),
    };
    let last_axis = samples.rank() as isize - 1;
    let channels_first: Vec<isize> = [0, last_axis].into_iter().chain(1..last_axis).collect();
    Ok(transpose(samples, channels_first)?.named("grid_sample"))
}

/// The operands of [`grid_sample`], and their checked sizes. An `axis` counts from the first axis after the channels.
struct Sampler<'a> {
    x: &'a Tensor,
    /// The elements of `x`, with the channels last.
    image: Tensor,
    grid: &'a Tensor,
    options: GridSampleOptions,
    batch: Size,
    /// The number of coordinates of a point.
    rank: usize,
    /// The dtype of coordinates and weights.
    dtype: DType,
}

impl<'a> Sampler<'a> {
    fn new(x: &'a Tensor, grid: &'a Tensor, options: GridSampleOptions) -> Result<Self> {
        ensure!(options.padding_mode != PadMode::Circular, "grid_sample: the `padding_mode` cannot be circular");
        ensure!(x.rank() > 2, "grid_sample: {x} must have a batch, channels, and at least one axis to sample");
        ensure!(grid.rank() == x.rank(), "grid_sample: {x} and the grid {grid} must have the same rank");
        ensure!(grid.dtype().is_float(), "grid_sample: the grid {grid} must hold floats");
        let rank = x.rank() - 2;
        let other_batch = || format!("grid_sample: {x} and the grid {grid} must have the same batch size");
        let other_rank = || format!("grid_sample: the last axis of the grid {grid} must have size {rank}");
        let coordinate_count = same_size(&grid.shape()[rank + 1], &rank.into(), other_rank)?;
        let mut batch = same_size(&x.shape()[0], &grid.shape()[0], other_batch)?.checked_with(&coordinate_count);
        for size in &x.shape()[2..] {
            batch = batch.requiring(&(size - 1), || format!("grid_sample: {x} has an empty axis to sample"))?;
        }
        let dtype = x.dtype().promote(grid.dtype()).arithmetic();
        let channels_last: Vec<isize> = [0].into_iter().chain(2..x.rank() as isize).chain([1]).collect();
        let image = transpose(x, channels_last)?.named("grid_sample_image");
        Ok(Self { x, image, grid, options, batch, rank, dtype })
    }

    fn nearest(&self) -> Result<Tensor> {
        let mut positions = Vec::new();
        for axis in 0..self.rank {
            positions.push(compute_dyn("grid_sample_positions", self.table_shape(1), |index| {
                self.position(axis, &self.folded(axis, self.coordinate(axis, index)).round())
            })?);
        }
        compute_dyn("grid_sample_samples", self.samples_shape(), |index| {
            let positions: Vec<Expr> = positions.iter().map(|table| table.at(with_tap(index, 0.into()))).collect();
            self.element(index, &positions)
        })
    }

    fn interpolated(&self, filter: Filter) -> Result<Tensor> {
        let taps = 2 * filter.radius();
        let mut positions = Vec::new();
        let mut weights = Vec::new();
        for axis in 0..self.rank {
            positions.push(compute_dyn("grid_sample_positions", self.table_shape(taps), |index| {
                self.tap(filter, axis, index).0
            })?);
            weights.push(compute_dyn("grid_sample_weights", self.table_shape(taps), |index| {
                self.tap(filter, axis, index).1
            })?);
        }
        compute_dyn("grid_sample_samples", self.samples_shape(), |index| {
            let total = Reducer::Sum.over_shape(vec![taps; self.rank], |taps| {
                let read = |tables: &[Tensor], axis: usize| tables[axis].at(with_tap(index, taps[axis].into()));
                let positions: Vec<Expr> = (0..self.rank).map(|axis| read(&positions, axis)).collect();
                let weight = (1..self.rank).fold(read(&weights, 0), |weight, axis| weight * read(&weights, axis));
                weight * self.element(index, &positions)
            });
            total.cast(self.x.dtype().floating())
        })
    }

    /// The batch, the taps, and the axes of the grid's points.
    fn table_shape(&self, taps: usize) -> Vec<Size> {
        [&[self.batch.clone(), taps.into()], &self.grid.shape()[1..=self.rank]].concat()
    }

    /// The batch, the axes of the grid's points, and the channels.
    fn samples_shape(&self) -> Vec<&Size> {
        [&self.batch].into_iter().chain(&self.grid.shape()[1..=self.rank]).chain([&self.x.shape()[1]]).collect()
    }

    /// The position along `axis` and the weight of the tap that a table has at `index`.
    fn tap(&self, filter: Filter, axis: usize, index: &[IndexVar]) -> (Expr, Expr) {
        // PyTorch folds a linear filter's point into the image, but each of a cubic filter's taps.
        let folds_point = matches!(filter, Filter::Linear);
        let mut point = self.coordinate(axis, index);
        if folds_point {
            point = self.folded(axis, point);
        }
        let steps = index[1] - (filter.radius() - 1);
        let mut place = point.floor() + steps.cast(self.dtype);
        if !folds_point {
            place = self.folded(axis, place);
        }
        // With `abs`, a point that lies exactly on an element would lose that element's share of the gradient.
        let signed_distance = steps.cast(self.dtype) - (&point - point.floor());
        let distance = signed_distance.when(steps.greater(0), -&signed_distance);
        (self.position(axis, &place), filter.weight(&distance))
    }

    /// The coordinate along `axis` of the point at a table's `index`, on a scale where the element `j` lies at `j`.
    fn coordinate(&self, axis: usize, index: &[IndexVar]) -> Expr {
        let source = [as_exprs(&index[..1]), as_exprs(&index[2..]), vec![(self.rank - 1 - axis).into()]].concat();
        let (start, length) = self.extent(axis);
        (self.grid.at(source).cast(self.dtype) + 1.0) * (length * 0.5) + start
    }

    /// The coordinate that -1 stands for along `axis`, and the distance from there to the coordinate of 1.
    fn extent(&self, axis: usize) -> (f64, Expr) {
        if self.options.align_corners { (0.0, self.last(axis)) } else { (-0.5, self.last(axis) + 1.0) }
    }

    /// The coordinate of the last element along `axis`.
    fn last(&self, axis: usize) -> Expr {
        Expr::from(&self.x.shape()[2 + axis] - 1).cast(self.dtype)
    }

    /// The coordinate inside the image that the padding mode reads for `coordinate`.
    fn folded(&self, axis: usize, mut coordinate: Expr) -> Expr {
        if self.options.padding_mode == PadMode::Zeros {
            return coordinate;
        }
        if self.options.padding_mode == PadMode::Reflect {
            let (start, length) = self.extent(axis);
            // A single element may have no length. Any period then does, since the clamp below gives 0.
            let period = length.max(1.0) * 2.0;
            let distance = (coordinate - start).abs() % &period;
            coordinate = distance.when(distance.less(length), period - &distance) + start;
        }
        // As in PyTorch, a coordinate that lies exactly on the border has no gradient.
        let last = self.last(axis);
        Expr::from(0.0).when(coordinate.less_equal(0.0), last.when(coordinate.greater_equal(&last), &coordinate))
    }

    /// The whole `coordinate` as a position along `axis`, or [`OUTSIDE`].
    fn position(&self, axis: usize, coordinate: &Expr) -> Expr {
        let is_inside = coordinate.greater_equal(0.0) & coordinate.less_equal(self.last(axis));
        coordinate.cast(DType::I32).when(is_inside, OUTSIDE)
    }

    /// The element of `x` at `positions`, in the batch and the channel of a sample's `index`. It is 0 outside the image.
    fn element(&self, index: &[IndexVar], positions: &[Expr]) -> Expr {
        let mut source = as_exprs(&index[..1]);
        let mut is_inside = Expr::from(true);
        for position in positions {
            is_inside = is_inside & position.not_equal(OUTSIDE);
            source.push(position.max(0));
        }
        source.push(index[self.rank + 1].into());
        self.image.at(source).when(is_inside, Expr::from(0).cast(self.x.dtype()))
    }
}

/// The index into a table of `tap` of the sample at `index`.
fn with_tap(index: &[IndexVar], tap: Expr) -> Vec<Expr> {
    let mut source = as_exprs(&index[..index.len() - 1]);
    source.insert(1, tap);
    source
}
