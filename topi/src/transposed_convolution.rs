//! Transposed convolution in 1, 2 and 3 dimensions, in which each element spreads over a window of the result.
//!
//! ```text
//! y[n, f, i * stride + p * dilation - padding] += x[n, c, i] * weight[c, f, p]
//! ```
//!
//! With a stride of 2, half of the results meet only the even taps, and the other half only the odd taps. Each half is a
//! *phase*, and is an ordinary convolution with its own taps. So no sum runs over zeros between the elements of `x`:
//!
//! ```text
//! sums[n, f, phase, m] = sum over c, t of weight[c, f, phase + 2 * t] * x[n, c, m - t]
//! y[n, f, j]           = sums[n, f, j % 2, j // 2]
//! ```
//!
//! If the stride does not divide the kernel, the first phases have one tap more than the others. Along each axis the
//! phases so form one or two *bands*, and each choice of a band for every axis is one product.

use tenweft_abi::{DType, Result, count, ensure};
use tenweft_te::ir::{Axis, define_scatter};
use tenweft_te::{Expr, IndexVar, Reducer, Size, Tensor, compute_dyn, same_size};

use crate::convolution::{ConvOptions, checked_filters, convolutions};
use crate::creation::full;
use crate::padding::{PadMode, pad_last_axes};
use crate::product_dtype::ProductDtype;
use crate::shapes::as_exprs;
use crate::window::{WindowAxis, ceil_div, halves};

/// The limit on a stride and a dilation, which keeps the arithmetic of phases within an index.
const MAX_STEP: usize = 1 << 20;

convolutions! {
    conv_transpose_nd;
    /// The transposed convolution of `x: [N, C, L]` with `weight: [C, F, P]`, as PyTorch's `conv_transpose1d`.
    1: conv_transpose1d, conv_transpose1d_with;
    /// The transposed convolution of `x: [N, C, H, W]` with `weight: [C, F, P, Q]`, as PyTorch's `conv_transpose2d`.
    2: conv_transpose2d, conv_transpose2d_with;
    /// The transposed convolution of `x: [N, C, D, H, W]` with `weight: [C, F, P, Q, R]`, as PyTorch's
    /// `conv_transpose3d`.
    3: conv_transpose3d, conv_transpose3d_with;
}

/// The transposed convolution in `rank` dimensions.
#[doc(hidden)]
pub fn conv_transpose_nd(rank: usize, x: &Tensor, weight: &Tensor, options: ConvOptions) -> Result<Tensor> {
    let convolution = TransposedConvolution::new(rank, x, weight, &options)?;
    let mut sums = convolution.by_phases()?;
    if convolution.sum_dtype.is_float() {
        sums = sums.differentiated_as(convolution.by_taps()?)?;
    }

    let mut dtype = x.dtype().try_promote(weight.dtype())?;
    if let Some(bias) = &options.bias {
        dtype = dtype.try_promote(bias.dtype())?;
    }
    compute_dyn(&convolution.name, convolution.shape(), |index| {
        let mut total = sums.at(index);
        if let Some(bias) = &options.bias {
            total = total + bias.at(index[convolution.channel_axis]);
        }
        total.cast(options.out_dtype.unwrap_or(dtype))
    })
}

/// How the elements along one axis of `x` spread over the same axis of the result.
struct Spread {
    window: WindowAxis,
    size: Size,
    /// The number of results that the padding crops from the start.
    before: Size,
    output_size: Size,
    /// The greatest common divisor of the stride and the dilation. Taps reach only one in this many results.
    spacing: usize,
    /// The number of phases. Taps that are this far apart belong to the same phase.
    period: usize,
}

/// Neighbouring phases that have the same number of taps.
#[derive(Clone)]
struct Band {
    first_phase: Size,
    phase_count: Size,
    taps: Size,
}

impl Spread {
    fn new(operator: &str, x: &Tensor, size: &Size, window: WindowAxis, output_padding: usize) -> Result<Self> {
        let WindowAxis { stride, dilation, .. } = window;
        ensure!(stride.max(dilation) <= MAX_STEP, "{operator}: stride and dilation must be at most {MAX_STEP}");
        ensure!(
            output_padding < stride.max(dilation),
            "{operator}: `output_padding` is {output_padding}, and must be less than the stride or the dilation"
        );
        let overhang = &window.span + output_padding - stride;
        let (before, after) = window.padding.clone().unwrap_or_else(|| halves(&overhang));
        let output_size = size * stride + overhang - &before - after;
        let output_size =
            output_size.requiring(&output_size, || format!("{operator}: the padding is too large for {x}"))?;
        let spacing = num_integer::gcd(stride, dilation);
        Ok(Self { window, size: size.clone(), before, output_size, spacing, period: stride / spacing })
    }

    /// The bands that may have any phases and taps.
    fn bands(&self) -> Vec<Band> {
        let fewest_taps = &self.window.kernel / self.period;
        let longer_count = Size::from(self.window.kernel.index().floor_mod(self.period));
        let longer = Band { first_phase: 0.into(), phase_count: longer_count.clone(), taps: &fewest_taps + 1 };
        let shorter_count = Size::from(self.period) - &longer_count;
        let shorter = Band { first_phase: longer_count, phase_count: shorter_count, taps: fewest_taps };
        let mut bands = vec![longer, shorter];
        bands.retain(|band| !band.phase_count.index().is(0) && !band.taps.index().is(0));
        bands
    }

    /// The number of results of each phase, rounded up.
    fn place_count(&self) -> Size {
        ceil_div(&self.output_size, self.window.stride)
    }

    /// The result of `phase` at the place `m` has the element `m - lag` of `x` under the phase's first tap.
    fn lag(&self, phase: &Size) -> Size {
        (phase * self.window.dilation - &self.before) / self.window.stride
    }

    /// The position in `x` that `tap` of `phase` of `band` reads for the result at `place`.
    fn source(&self, band: &Band, phase: IndexVar, place: IndexVar, tap: IndexVar) -> Expr {
        let WindowAxis { stride, dilation, .. } = self.window;
        let first_lag = self.lag(&band.first_phase);
        // If the phases all have one lag, they read the same elements, and a tile of the product can share them.
        let lag = if first_lag == self.lag(&(&band.first_phase + &band.phase_count - 1)) {
            Expr::from(first_lag)
        } else {
            ((phase + &band.first_phase) * dilation - &self.before).floor_div(stride)
        };
        place - lag - tap * (dilation / self.spacing)
    }

    /// How far [`Self::source`] may lie before the start of `x`, and past its end.
    fn reach(&self) -> (Size, Size) {
        let mut before = Size::from(0);
        for band in self.bands() {
            let last_lag = self.lag(&(&band.first_phase + &band.phase_count - 1));
            before = before.at_least(last_lag + (band.taps - 1) * (self.window.dilation / self.spacing));
        }
        (before, (self.place_count() - self.lag(&0.into()) - &self.size).at_least(0))
    }

    /// The phase of the result at `position`, and whether the spacing lets taps reach that result.
    fn phase_of(&self, position: IndexVar) -> (Expr, Expr) {
        // The phase solves `phase * dilation = uncropped` modulo the stride.
        let uncropped = position + &self.before;
        let step = self.window.dilation / self.spacing;
        let inverse = (1..self.period).find(|inverse| inverse * step % self.period == 1).unwrap_or(1);
        let is_reached = if self.spacing == 1 { true.into() } else { (&uncropped % self.spacing).less(1) };
        (uncropped.floor_div(self.spacing) * inverse % self.period, is_reached)
    }
}

/// The operands of a transposed convolution, and their checked sizes.
struct TransposedConvolution<'a> {
    name: String,
    x: &'a Tensor,
    weight: &'a Tensor,
    /// The axis of the channels is 1, or 0 without a batch.
    channel_axis: usize,
    groups: usize,
    group_channels: Size,
    filters: Size,
    spreads: Vec<Spread>,
    sum_dtype: DType,
}

impl<'a> TransposedConvolution<'a> {
    fn new(rank: usize, x: &'a Tensor, weight: &'a Tensor, options: &ConvOptions) -> Result<Self> {
        let name = format!("conv_transpose{rank}d");
        let window = options.window(&name, rank, x, weight)?;
        ensure!(options.padding_mode == PadMode::Zeros, "{name}: a transposed convolution takes no `padding_mode`");
        let channel_axis = x.rank() - rank - 1;

        let groups = options.groups;
        let mismatch = || {
            let groups = count(groups, "group");
            format!(
                "{name}: {x} and the weight {weight} do not have the channels for {groups}; the weight's first axis is the input's channels"
            )
        };
        ensure!(groups > 0, "{}", mismatch());
        let channels = same_size(&x.shape()[channel_axis], &weight.shape()[0], mismatch)?;
        let group_channels = channels.divided_evenly(&groups.into(), mismatch)?;
        let filters = checked_filters(&name, &(&weight.shape()[1] * groups), weight, options.bias.as_ref())?;

        let output_padding = options.output_padding.expanded(rank, &name, "output_padding")?;
        let mut spreads = Vec::new();
        for (axis, window) in window.axes(&name)?.into_iter().enumerate() {
            spreads.push(Spread::new(&name, x, &x.shape()[channel_axis + 1 + axis], window, output_padding[axis])?);
        }
        let operands: Vec<&Tensor> = [x, weight].into_iter().chain(&options.bias).collect();
        let dtype = ProductDtype::new(&name, &operands, options.out_dtype)?;
        let zero_term = dtype.widen(Expr::from(0).cast(x.dtype().try_promote(weight.dtype())?));
        let sum_dtype = zero_term.dtype().arithmetic();
        let filters = filters.checked_with(&group_channels);
        Ok(Self { name, x, weight, channel_axis, groups, group_channels, filters, spreads, sum_dtype })
    }

    fn shape(&self) -> Vec<Size> {
        self.shape_with(self.spreads.iter().map(|spread| spread.output_size.clone()).collect())
    }

    /// The batch and the filters, followed by `sizes`.
    fn shape_with(&self, sizes: Vec<Size>) -> Vec<Size> {
        [self.x.shape()[..self.channel_axis].to_vec(), vec![self.filters.clone()], sizes].concat()
    }

    /// One product of `image`, which is `x` or a padded copy, and the weight. `index` starts with the batch and the filter.
    fn term(&self, image: &Tensor, index: &[IndexVar], channel: IndexVar, places: Vec<Expr>, taps: Vec<Expr>) -> Expr {
        let mut channel = Expr::from(channel);
        let mut filter = Expr::from(index[self.channel_axis]);
        if self.groups > 1 {
            let group_filters = &self.weight.shape()[1];
            channel = filter.floor_div(group_filters) * &self.group_channels + channel;
            filter = filter % group_filters;
        }
        let coefficient = self.weight.at([vec![channel.clone(), filter], taps].concat());
        let element = image.at([as_exprs(&index[..self.channel_axis]), vec![channel], places].concat());
        coefficient.cast(self.sum_dtype) * element.cast(self.sum_dtype)
    }

    /// The result without its bias, in which the results of the phases take turns.
    fn by_phases(&self) -> Result<Tensor> {
        let reaches: Vec<(Size, Size)> = self.spreads.iter().map(Spread::reach).collect();
        let padded = pad_last_axes(&self.name, self.x, &reaches, PadMode::Zeros)?;
        let mut products = Vec::new();
        for bands in self.choices_of_bands() {
            products.push((self.sums_of_bands(&padded, &reaches, &bands)?, bands));
        }

        compute_dyn(&format!("{}_phases", self.name), self.shape(), |index| {
            let (batch_and_filter, positions) = index.split_at(self.channel_axis + 1);
            let mut result = Expr::from(0).cast(self.sum_dtype);
            for (sums, bands) in &products {
                let mut phases = Vec::new();
                let mut places = Vec::new();
                let mut is_in_bands = Expr::from(true);
                for ((spread, band), &position) in self.spreads.iter().zip(bands).zip(positions) {
                    let (phase, is_reached) = spread.phase_of(position);
                    let phase = phase - &band.first_phase;
                    is_in_bands = is_in_bands & is_reached & phase.greater_equal(0) & phase.less(&band.phase_count);
                    // The clamp keeps the read in bounds where another band is chosen, so that the read needs no check.
                    phases.push(phase.min(&band.phase_count - 1).max(0));
                    places.push(position.floor_div(spread.window.stride));
                }
                result = sums.at([as_exprs(batch_and_filter), phases, places].concat()).when(is_in_bands, result);
            }
            result
        })
    }

    /// Every way to choose a band for each axis.
    fn choices_of_bands(&self) -> Vec<Vec<Band>> {
        let mut choices = vec![Vec::new()];
        for spread in &self.spreads {
            let mut longer_choices = Vec::new();
            for band in spread.bands() {
                for choice in &choices {
                    longer_choices.push([choice.clone(), vec![band.clone()]].concat());
                }
            }
            choices = longer_choices;
        }
        choices
    }

    /// The sums of the phases of `bands`, with the axes `[batch, filter, phases..., places...]`.
    ///
    /// `padded` is `x` with zeros as far as `reaches`.
    fn sums_of_bands(&self, padded: &Tensor, reaches: &[(Size, Size)], bands: &[Band]) -> Result<Tensor> {
        let mut sizes: Vec<Size> = bands.iter().map(|band| band.phase_count.clone()).collect();
        sizes.extend(self.spreads.iter().map(Spread::place_count));
        let mut depth = vec![&self.group_channels];
        depth.extend(bands.iter().map(|band| &band.taps));

        compute_dyn(&format!("{}_sum", self.name), self.shape_with(sizes), |index| {
            let (phases, places) = index[self.channel_axis + 1..].split_at(bands.len());
            Reducer::Sum.over_shape(depth, |channel_and_taps| {
                let mut padded_positions = Vec::new();
                let mut weight_taps = Vec::new();
                let mut is_inside = Expr::from(true);
                for (axis, (spread, band)) in self.spreads.iter().zip(bands).enumerate() {
                    let tap = channel_and_taps[1 + axis];
                    let position = spread.source(band, phases[axis], places[axis], tap);
                    let (before, after) = &reaches[axis];
                    if !before.index().is(0) || !after.index().is(0) {
                        is_inside = is_inside & position.greater_equal(0) & position.less(&spread.size);
                    }
                    padded_positions.push(position + before);
                    weight_taps.push(phases[axis] + &band.first_phase + tap * spread.period);
                }
                let term = self.term(padded, index, channel_and_taps[0], padded_positions, weight_taps);
                // The guard keeps the zeros from meeting an infinite weight. A kernel leaves it out unless it finds a NaN.
                if self.sum_dtype.is_float() { term.when(is_inside, 0) } else { term }
            })
        })
    }

    /// The same values as [`Self::by_phases`], as a scatter of what each element gives through each tap.
    ///
    /// This form is never computed. Its gradient is an ordinary convolution, with no phases.
    fn by_taps(&self) -> Result<Tensor> {
        let rank = self.spreads.len();
        let outer_rank = self.channel_axis + 1;
        let mut sizes: Vec<Size> = self.spreads.iter().map(|spread| spread.size.clone()).collect();
        sizes.extend(self.spreads.iter().map(|spread| spread.window.kernel.clone()));
        let terms = compute_dyn(&format!("{}_terms", self.name), self.shape_with(sizes), |index| {
            let (places, taps) = index[outer_rank..].split_at(rank);
            Reducer::Sum.over_shape(&self.group_channels, |channel| {
                self.term(self.x, index, channel[0], as_exprs(places), as_exprs(taps))
            })
        })?;

        let (axes, index) = Axis::unnamed(terms.shape());
        let mut target = as_exprs(&index[..outer_rank]);
        let mut uncropped_sizes = Vec::new();
        let mut crops = Vec::new();
        for (axis, Spread { window, size, before, output_size, .. }) in (outer_rank..).zip(&self.spreads) {
            target.push(index[axis] * window.stride + index[axis + rank] * window.dilation);
            let uncropped_size = ((size - 1) * window.stride + &window.span).at_least(0);
            crops.push((before * -1, output_size + before - &uncropped_size));
            uncropped_sizes.push(uncropped_size);
        }
        let zeros = full(self.shape_with(uncropped_sizes), 0, self.sum_dtype)?;
        let uncropped = define_scatter(
            &format!("{}_spread", self.name),
            &zeros,
            &axes,
            &target,
            &terms.at(&index),
            Some(Reducer::Sum),
        )?;
        pad_last_axes(&self.name, &uncropped, &crops, PadMode::Zeros)
    }
}
