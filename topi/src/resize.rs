//! Resizing of the axes after the batch and the channels, as PyTorch's `interpolate`.
//!
//! Each axis is resized on its own. The result `i` lies at a point of the input, which is a fraction of integers, and
//! mixes the elements around that point:
//!
//! ```text
//! point = (slope * i + offset) / divisor
//! y[i]  = sum over t of weights[i, t] * x[floor(point) + t], with the position clamped to the axis
//! ```
//!
//! So the positions are exact, and are the same on every device. With fixed sizes, they need no indices from data.

use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::{self as te, Expr, IndexVar, IntoShape, Size, Tensor, compute, compute_dyn};

use crate::adaptive_pooling::{adaptive_pool, checked_output_size};
use crate::interpolation::{CUBIC_SLOPE, Filter, Interpolation};
use crate::shapes::{as_exprs, remap_axis};
use crate::window::for_each_axis;

/// The batch and the channels come before the axes that are resized.
const OUTER_RANK: usize = 2;
/// The limit on a scale factor, and on its inverse.
const MAX_FACTOR: f64 = 1e6;
/// The limit on both integers of the fraction that stands for a scale factor, which is enough for any `f32` near 1.
const MAX_FRACTION_TERM: f64 = (1 << 24) as f64;
/// The slope of Pillow's cubic filter at a distance of 1, which PyTorch uses with antialiasing.
const ANTIALIASED_CUBIC_SLOPE: f64 = -0.5;

/// The options of [`resize_with`] and [`resize_by_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ResizeOptions {
    mode: Interpolation,
    align_corners: bool,
    antialias: bool,
    recompute_scale_factor: bool,
}

impl Default for ResizeOptions {
    fn default() -> Self {
        Self { mode: Interpolation::Nearest, align_corners: false, antialias: false, recompute_scale_factor: false }
    }
}

impl ResizeOptions {
    /// The default options, with which each result is a copy of one element.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how a point between elements gets its value.
    pub fn mode(self, mode: Interpolation) -> Self {
        Self { mode, ..self }
    }

    /// Sets whether the middles of the first and last results lie on those of the first and last elements. Otherwise
    /// their outer edges do.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// Sets whether the filter widens along an axis that shrinks, so that every element counts, as in Pillow.
    pub fn antialias(self, antialias: bool) -> Self {
        Self { antialias, ..self }
    }

    /// Sets whether the scale factors of [`resize_by`] only choose the sizes, and the points follow from those sizes.
    pub fn recompute_scale_factor(self, recompute_scale_factor: bool) -> Self {
        Self { recompute_scale_factor, ..self }
    }

    /// The filter, or `None` for a mode that has no weights.
    fn filter(self) -> Option<Filter> {
        match self.mode {
            Interpolation::Linear => Some(Filter::Linear),
            Interpolation::Cubic if self.antialias => Some(Filter::Cubic(ANTIALIASED_CUBIC_SLOPE)),
            Interpolation::Cubic => Some(Filter::Cubic(CUBIC_SLOPE)),
            _ => None,
        }
    }
}

/// Resizes the axes of `x: [N, C, ...]` after the first two, as PyTorch's `interpolate`.
///
/// `size` has a size for each of those axes, or one size for all of them. Integers give `f32` if elements are mixed.
pub fn resize(x: impl AsRef<Tensor>, size: impl IntoShape) -> Result<Tensor> {
    resize_with(x, size, ResizeOptions::new())
}

/// Like [`resize`], with options.
pub fn resize_with(x: impl AsRef<Tensor>, size: impl IntoShape, options: ResizeOptions) -> Result<Tensor> {
    ensure!(
        !options.recompute_scale_factor,
        "resize: `recompute_scale_factor` needs a `scale_factor`, and not a `size`"
    );
    resize_to(x.as_ref(), &size.into_shape(), options)
}

fn resize_to(x: &Tensor, new_sizes: &[Size], options: ResizeOptions) -> Result<Tensor> {
    let mut stretches = Vec::new();
    for (axis, new_size) in (OUTER_RANK..).zip(for_each_axis(new_sizes, resized_rank(x)?, "resize", "size")?) {
        stretches.push(Stretch::new(x, axis, &new_size)?);
    }
    stretch_axes(x, stretches, options)
}

/// Like [`resize`], to sizes that are `scale_factor` times as large, rounded down.
pub fn resize_by(x: impl AsRef<Tensor>, scale_factor: &[f64]) -> Result<Tensor> {
    resize_by_with(x, scale_factor, ResizeOptions::new())
}

/// Like [`resize_by`], with options.
pub fn resize_by_with(x: impl AsRef<Tensor>, scale_factor: &[f64], options: ResizeOptions) -> Result<Tensor> {
    let x = x.as_ref();
    let mut stretches = Vec::new();
    for (axis, factor) in (OUTER_RANK..).zip(for_each_axis(scale_factor, resized_rank(x)?, "resize", "scale_factor")?) {
        ensure!(
            (1.0 / MAX_FACTOR..=MAX_FACTOR).contains(&factor),
            "resize: `scale_factor` is {factor}, and must lie between 1e-6 and 1e6"
        );
        let (results, elements) = as_fraction(factor);
        let size = &x.shape()[axis];
        let new_size = match size.as_usize() {
            // PyTorch rounds the product in `f64` first, so 100 elements times 0.29 give 28.
            Some(size) => Size::from((size as f64 * factor) as usize),
            None => size * results / elements,
        };
        let mut stretch = Stretch::new(x, axis, &new_size)?;
        if !options.recompute_scale_factor {
            let mut distance = Size::from(elements);
            // PyTorch's linear and antialiased filters leave an axis alone if a small factor adds no element to it.
            if (options.mode == Interpolation::Linear || options.antialias) && 1.0 < factor && factor < 2.0 {
                let one_if_unchanged = (size + 1 - &new_size).at_least(0);
                distance = distance + one_if_unchanged * (results - elements);
            }
            stretch.step = (distance, results.into());
        }
        stretches.push(stretch);
    }
    stretch_axes(x, stretches, options)
}

fn resized_rank(x: &Tensor) -> Result<usize> {
    ensure!(x.rank() > OUTER_RANK, "resize: {x} must have a batch, channels, and at least one axis to resize");
    Ok(x.rank() - OUTER_RANK)
}

/// The numerator and the denominator of a simple fraction that rounds to `number`, or else that is very near it.
fn as_fraction(number: f64) -> (usize, usize) {
    // These are the last two convergents of the continued fraction.
    let mut previous = (1.0, 0.0);
    let mut current = (number.floor(), 1.0);
    let mut rest = number.fract();
    while current.0 / current.1 != number {
        let inverse = rest.recip();
        let next = (inverse.floor() * current.0 + previous.0, inverse.floor() * current.1 + previous.1);
        if next.0.max(next.1) > MAX_FRACTION_TERM {
            break;
        }
        previous = current;
        current = next;
        rest = inverse.fract();
    }
    (current.0 as usize, current.1 as usize)
}

/// The resizing of one axis.
struct Stretch {
    axis: usize,
    size: Size,
    new_size: Size,
    /// The numerator and the denominator of the distance in the input from one result to the next.
    step: (Size, Size),
}

/// The result `i` lies at the point `(slope * i + offset) / divisor` of the input, where element `j` lies at `j`.
struct Points {
    slope: Size,
    offset: Size,
    divisor: Size,
}

impl Points {
    /// Whether the points depend on no run-time size.
    fn are_fixed(&self) -> bool {
        [&self.slope, &self.offset, &self.divisor].iter().all(|size| size.index().as_constant().is_some())
    }

    /// The point of the result `i`, times the divisor.
    ///
    /// With run-time sizes this is a value and not an index, since proofs about such products take very long.
    fn scaled(&self, i: IndexVar) -> Expr {
        let i = if self.are_fixed() { i.into() } else { i.cast(DType::I64) };
        i * &self.slope + &self.offset
    }
}

fn stretch_axes(x: &Tensor, mut stretches: Vec<Stretch>, options: ResizeOptions) -> Result<Tensor> {
    let filter = options.filter();
    if filter.is_none() && (options.align_corners || options.antialias) {
        bail!("resize: `align_corners` and `antialias` need a linear or a cubic `mode`");
    }
    if options.mode == Interpolation::Area {
        let new_sizes: Vec<Size> = stretches.into_iter().map(|stretch| stretch.new_size).collect();
        return adaptive_pool("resize".to_owned(), new_sizes.len(), x, &new_sizes)?.average(None);
    }

    // The last axis is the slowest to resize, since its reads are not whole vectors. It goes when the tensor is smallest.
    if stretches.last().is_some_and(|stretch| !stretch.shrinks()) {
        stretches.reverse();
    }
    let mut resized = x.alias();
    for stretch in stretches.iter().filter(|stretch| !stretch.is_identity()) {
        let points = stretch.points(options);
        resized = match filter {
            Some(filter) if options.antialias => stretch.antialiased(&resized, &points, filter)?,
            Some(filter) => stretch.interpolated(&resized, &points, filter)?,
            None => remap_axis("resize", &resized, stretch.axis, stretch.new_size.clone(), |i| {
                (i * &points.slope + &points.offset).floor_div(&points.divisor)
            })?,
        };
    }
    if filter.is_some() { resized.cast(x.dtype().floating()) } else { Ok(resized) }
}

impl Stretch {
    fn new(x: &Tensor, axis: usize, new_size: &Size) -> Result<Self> {
        let size = x.shape()[axis].clone();
        let new_size = checked_output_size("resize", x, &size, new_size)?;
        // A whole ratio, as from `n` to `2 * n`, needs no division by a run-time size.
        let whole_ratio =
            |a: &Size, b: &Size| a.index().exact_div(b.index()).filter(|ratio| !ratio.is(0)).map(Size::from);
        let step = match (whole_ratio(&size, &new_size), whole_ratio(&new_size, &size)) {
            (Some(elements), _) => (elements, 1.into()),
            (_, Some(results)) => (1.into(), results),
            _ => (size.clone(), new_size.clone()),
        };
        Ok(Self { axis, size, new_size, step })
    }

    fn is_identity(&self) -> bool {
        self.size == self.new_size && self.step.0 == self.step.1
    }

    /// Whether the axis is known to get shorter.
    fn shrinks(&self) -> bool {
        (&self.step.0 - &self.step.1).as_usize().is_some_and(|difference| difference > 0)
    }

    /// Where the results lie. The modes that copy an element take the last element at or before the point.
    fn points(&self, options: ResizeOptions) -> Points {
        let (mut elements, mut results) = self.step.clone();
        if options.align_corners {
            // A single result lies on the first element, and its step is 0.
            let gaps = &self.new_size - 1;
            elements = (&self.size - 1).at_least(0);
            if options.antialias {
                elements = elements * gaps.at_least(0).at_most(1);
            }
            results = gaps.at_least(1);
        }
        match options.mode {
            Interpolation::Nearest => Points { slope: elements, offset: 0.into(), divisor: results },
            Interpolation::NearestExact => Points { slope: &elements * 2, offset: elements, divisor: results * 2 },
            // With antialiasing, PyTorch takes only the step from `align_corners`.
            _ if options.align_corners && !options.antialias => {
                Points { slope: elements, offset: 0.into(), divisor: results }
            }
            _ => Points { slope: &elements * 2, offset: elements - &results, divisor: results * 2 },
        }
    }

    /// Mixes the two or four elements of `x` around each point.
    fn interpolated(&self, x: &Tensor, points: &Points, filter: Filter) -> Result<Tensor> {
        let radius = filter.radius();
        let position = |i: IndexVar, tap: IndexVar| points.scaled(i).floor_div(&points.divisor) + tap - (radius - 1);
        // The results are the last axis, so that a vector of results has a vector of weights.
        let weights = compute("resize_weights", (2 * radius, &self.new_size), |[tap, i]| {
            let scaled_distance = position(i, tap) * &points.divisor - points.scaled(i);
            filter.weight(&ratio(&scaled_distance, &points.divisor, x.dtype()).abs())
        })?;
        self.mixed(x, points, &weights, &position, |weight, element| weight * element)
    }

    /// Mixes the elements of `x` under a filter that is at least one step wide. Elements past the ends do not count.
    fn antialiased(&self, x: &Tensor, points: &Points, filter: Filter) -> Result<Tensor> {
        // These two are distances in the input, times the divisor.
        let unit = points.slope.at_least(&points.divisor);
        let reach = &unit * filter.radius();
        let taps = ((&reach * 2 + &points.divisor - 1) / &points.divisor).at_least(0);
        let position = |i: IndexVar, tap: IndexVar| (points.scaled(i) - &reach).floor_div(&points.divisor) + 1 + tap;

        let shares = compute("resize_shares", (&taps, &self.new_size), |[tap, i]| {
            let position = position(i, tap);
            let scaled_distance = &position * &points.divisor - points.scaled(i);
            let counts = position.greater_equal(0) & position.less(&self.size) & scaled_distance.less(&reach);
            filter.weight(&ratio(&scaled_distance, &unit, x.dtype()).abs()).when(counts, 0)
        })?;
        let weights = compute("resize_weights", shares.shape(), |[tap, i]| {
            shares.at((tap, i)) / te::sum(&shares.shape()[0], |[other]| shares.at((other, i)))
        })?;
        // A tap that lies outside the filter must not pass on an infinity or a NaN.
        self.mixed(x, points, &weights, &position, |weight, element| (weight * element).when(weight.not_equal(0), 0))
    }

    /// The sum over the taps of `term` of `weights[tap, i]` and the element of `x` nearest to `position(i, tap)`.
    fn mixed(
        &self,
        x: &Tensor,
        points: &Points,
        weights: &Tensor,
        position: &dyn Fn(IndexVar, IndexVar) -> Expr,
        term: fn(&Expr, Expr) -> Expr,
    ) -> Result<Tensor> {
        let clamped = |i: IndexVar, tap: IndexVar| position(i, tap).max(0).min(&self.size - 1);
        // A table spares each element a division by a run-time size.
        let mut table = None;
        if !points.are_fixed() {
            table = Some(compute("resize_positions", weights.shape(), |[tap, i]| clamped(i, tap))?);
        }
        let mut shape = x.shape().to_vec();
        shape[self.axis] = self.new_size.clone();
        compute_dyn("resize", shape, |index| {
            let i = index[self.axis];
            te::sum(&weights.shape()[0], |[tap]| {
                let mut source = as_exprs(index);
                source[self.axis] = match table {
                    Some(table) => table.at((tap, i)),
                    None => clamped(i, tap),
                };
                term(&weights.at((tap, i)), x.at(source))
            })
        })
    }
}

/// The quotient of two integers, in the dtype in which elements of `dtype` are mixed.
fn ratio(numerator: &Expr, denominator: &Size, dtype: DType) -> Expr {
    let dtype = dtype.floating().arithmetic();
    numerator.cast(dtype) / Expr::from(denominator).cast(dtype)
}
