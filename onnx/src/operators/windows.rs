//! Convolutions and pools.

use super::prelude::*;
use super::scattering::scatter;

pub(super) const CONVOLUTION: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const TABLE: &[Operator] = &[
    one("Conv", CONVOLUTION, |node| convolve(node, &node.input(0)?, &node.input(1)?, node.optional_input(2)?, None)),
    one("ConvTranspose", "auto_pad dilations group kernel_shape pads strides output_padding output_shape", transposed),
    many("CausalConvWithState", "activation dilation", causal_convolution),
    many("MaxPool", "auto_pad ceil_mode dilations kernel_shape pads strides storage_order", max_pool),
    one("AveragePool", "auto_pad ceil_mode dilations kernel_shape pads strides count_include_pad", average_pool),
    one("LpPool", "auto_pad ceil_mode dilations kernel_shape pads strides p", |node| {
        norm(node, |powers| Pool::of(node)?.average(powers, |options| options.divisor_override(1)))
    }),
    one("GlobalAveragePool", "", |node| topi::mean(node.input(0)?, spatial_axes(node)?, true)),
    one("GlobalMaxPool", "", |node| reduce(&node.input(0)?, Reducer::Max, &spatial_axes(node)?, true)),
    one("GlobalLpPool", "p", |node| norm(node, |powers| topi::sum(powers, spatial_axes(node)?, true))),
    one("MaxUnpool", "kernel_shape pads strides", max_unpool),
    one("Col2Im", "dilations pads strides", columns_to_image),
];

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    Stated,
    /// The result has `ceil(size / stride)` places, and an odd element of padding goes at the end.
    SameUpper,
    /// Likewise, with the odd element at the start.
    SameLower,
    Valid,
}

/// The attributes of a window, each with a number for each axis.
pub(super) struct Window {
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    /// The padding before each axis, and then after each axis.
    pub pads: Vec<usize>,
    auto_pad: AutoPad,
}

impl Window {
    pub fn of(node: &Node<'_>, rank: usize) -> Result<Self> {
        ensure!((1..=3).contains(&rank), "a window of {rank} axes is not supported, only one of 1 to 3");
        let list = |name: &str, length: usize, default: usize| {
            let numbers = node.optional_attribute::<Vec<usize>>(name)?.filter(|numbers| !numbers.is_empty());
            let numbers = numbers.unwrap_or_else(|| vec![default; length]);
            ensure!(numbers.len() == length, "`{name}` must have {length} numbers, but is {numbers:?}");
            ensure!(numbers.iter().all(|&number| number >= default), "`{name}` must be positive, but is {numbers:?}");
            Ok(numbers)
        };
        let automatic = [
            ("NOTSET", AutoPad::Stated),
            ("", AutoPad::Stated),
            ("SAME_UPPER", AutoPad::SameUpper),
            ("SAME_LOWER", AutoPad::SameLower),
            ("VALID", AutoPad::Valid),
        ];
        let auto_pad = node.choice("auto_pad", &automatic)?;
        let pads = if auto_pad == AutoPad::Stated { list("pads", 2 * rank, 0)? } else { vec![0; 2 * rank] };
        Ok(Self { strides: list("strides", rank, 1)?, dilations: list("dilations", rank, 1)?, pads, auto_pad })
    }

    fn rank(&self) -> usize {
        self.strides.len()
    }

    /// The distance from a window's first element to its last, both included.
    fn span(&self, axis: usize, kernel: &Size) -> Size {
        (kernel - 1) * self.dilations[axis] + 1
    }

    /// The padding for a `kernel` over the last axes of `x`.
    fn padding(&self, node: &Node<'_>, x: &Tensor, kernel: &[Size]) -> Result<topi::Padding> {
        if self.auto_pad == AutoPad::SameUpper {
            return Ok(topi::Padding::Same);
        }
        let mut pads = self.pads.clone();
        if self.auto_pad == AutoPad::SameLower {
            for (axis, (size, &stride)) in x.shape()[2..].iter().zip(&self.strides).enumerate() {
                let places = (size + (stride - 1)) / stride;
                let total = ((places - 1) * stride + self.span(axis, &kernel[axis]) - size).at_least(0);
                let total = node.shapes().fixed(&total, node.name)? as usize;
                pads[axis] = total.div_ceil(2);
                pads[self.rank() + axis] = total / 2;
            }
        }
        Ok(topi::Padding::Axes(topi::PerAxis::new(&pads)?))
    }

    fn convolution_options(&self, node: &Node<'_>) -> Result<topi::ConvOptions> {
        let options = topi::ConvOptions::new().groups(node.attribute_or("group", 1)?);
        Ok(options.stride(topi::PerAxis::new(&self.strides)?).dilation(topi::PerAxis::new(&self.dilations)?))
    }
}

/// The window of a convolution of `x` with `weight`.
fn window_of_weight(node: &Node<'_>, x: &Tensor, weight: &Tensor) -> Result<Window> {
    ensure!(x.rank() == weight.rank(), "{x} and the weight {weight} must have one rank");
    Window::of(node, x.rank().saturating_sub(2))
}

pub(super) fn convolve(
    node: &Node<'_>,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<Tensor>,
    out_dtype: Option<DType>,
) -> Result<Tensor> {
    let window = window_of_weight(node, x, weight)?;
    let options = window.convolution_options(node)?.padding(window.padding(node, x, &weight.shape()[2..])?);
    topi::conv_nd(window.rank(), x, weight, options.bias(bias.as_ref()).out_dtype(out_dtype))
}

/// The whole result is computed, and then cropped or padded with zeros.
fn transposed(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let weight = node.input(1)?;
    let window = window_of_weight(node, &x, &weight)?;
    let rank = window.rank();
    let whole = topi::conv_transpose_nd(rank, &x, &weight, window.convolution_options(node)?)?;
    let extra: Vec<usize> = node.attribute_or("output_padding", vec![0; rank])?;
    let stated_shape = node.optional_attribute::<Vec<usize>>("output_shape")?;
    let has_lengths = extra.len() == rank && stated_shape.as_ref().is_none_or(|shape| shape.len() >= rank);
    ensure!(has_lengths, "`output_padding` and `output_shape` must have a number for each axis");

    let mut before = vec![Size::from(0); 2];
    let mut after = before.clone();
    for axis in 0..rank {
        let size = match (&stated_shape, window.auto_pad) {
            (Some(shape), _) => Some(Size::from(shape[shape.len() - rank + axis])),
            (None, AutoPad::SameUpper | AutoPad::SameLower) => Some(&x.shape()[2 + axis] * window.strides[axis]),
            (None, _) => None,
        };
        let (cropped_before, cropped_after) = match size {
            Some(size) => {
                let total = &whole.shape()[2 + axis] + extra[axis] - size;
                let half = total.at_least(0) / 2;
                let start = if window.auto_pad == AutoPad::SameUpper { half } else { total.at_least(0) - half };
                (start.clone(), total - start)
            }
            None => (window.pads[axis].into(), window.pads[rank + axis].into()),
        };
        before.push(cropped_before * -1);
        after.push(Size::from(extra[axis]) - cropped_after);
    }
    let cropped = topi::pad(whole, before, after, 0)?;
    let Some(bias) = node.optional_input(2)? else { return Ok(cropped) };
    topi::add(cropped, along_axis(&bias, 1, x.rank())?)
}

fn causal_convolution(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let weight = node.input(1)?;
    let [batch, channels, length] = x.dims()?;
    let [filters, _, taps] = weight.dims()?;
    let dilation: usize = node.attribute_or("dilation", 1)?;
    let channels = same_size(&channels, &filters, || format!("{weight} must have a filter for each channel of {x}"))?;
    let history = (&taps - 1) * dilation;
    let past = node.optional_input(3)?.map_or_else(|| topi::full((&batch, &channels, &history), 0, x.dtype()), Ok)?;
    let all = topi::concatenate([past, x.clone()], 2)?;
    let wide = x.dtype().arithmetic();
    let mut y = compute("convolution", (&batch, &channels, &length), |[n, c, t]| {
        te::sum(&taps, |[j]| weight.at((c, 0, j)).cast(wide) * all.at((n, c, t + j * dilation)))
    })?;
    if let Some(bias) = node.optional_input(2)? {
        y = topi::add(y, along_axis(&bias, 1, 3)?)?;
    }
    if node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? {
        y = topi::silu(y)?;
    }
    Ok(vec![y.cast(x.dtype())?, part(&all, 2, length, history)?])
}

struct Pool {
    window: Window,
    kernel: topi::PerAxis,
    options: topi::PoolOptions,
    rounds_up: bool,
}

impl Pool {
    fn of(node: &Node<'_>) -> Result<Self> {
        let x = node.input(0)?;
        let kernel: Vec<usize> = node.attribute("kernel_shape")?;
        let window = Window::of(node, kernel.len())?;
        ensure!(x.rank() == kernel.len() + 2, "{x} must have two axes more than the window {kernel:?}");
        let sizes: Vec<Size> = kernel.iter().map(|&taps| taps.into()).collect();
        let rounds_up = node.flag("ceil_mode")? && window.auto_pad == AutoPad::Stated;
        let options = topi::PoolOptions::new()
            .stride(topi::PerAxis::new(&window.strides)?)
            .dilation(topi::PerAxis::new(&window.dilations)?)
            .padding(window.padding(node, &x, &sizes)?)
            .ceil_mode(rounds_up);
        Ok(Self { window, kernel: topi::PerAxis::new(&kernel)?, options, rounds_up })
    }

    fn average(&self, x: &Tensor, adjust: impl FnOnce(topi::PoolOptions) -> topi::PoolOptions) -> Result<Tensor> {
        self.trimmed(x, topi::avg_pool_nd(self.window.rank(), x, self.kernel, adjust(self.options))?)
    }

    /// A result of pooling `x`, without the windows that rounding up made start in the padding at the end.
    fn trimmed(&self, x: &Tensor, mut pooled: Tensor) -> Result<Tensor> {
        for (axis, &stride) in self.window.strides.iter().enumerate().filter(|_| self.rounds_up) {
            let most = (&x.shape()[2 + axis] + self.window.pads[axis] + (stride - 1)) / stride;
            pooled = part(&pooled, 2 + axis, 0, pooled.shape()[2 + axis].at_most(most))?;
        }
        Ok(pooled)
    }
}

fn average_pool(node: &Node<'_>) -> Result<Tensor> {
    let pool = Pool::of(node)?;
    let counts_padding = node.flag("count_include_pad")?;
    // ONNX's reference counts the taps that hang over the end of a dilated window, and ONNX Runtime does not.
    let is_dilated = pool.window.dilations.iter().any(|&dilation| dilation > 1);
    ensure!(
        !(counts_padding && pool.rounds_up && is_dilated),
        "dilations are not supported with both `ceil_mode` and `count_include_pad`, since runtimes differ on the divisor"
    );
    pool.average(&node.input(0)?, |options| options.count_include_pad(counts_padding))
}

fn max_pool(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let pool = Pool::of(node)?;
    let rank = pool.window.rank();
    if !node.has_output(1) {
        return Ok(vec![pool.trimmed(&x, topi::max_pool_nd(rank, &x, pool.kernel, pool.options)?)?]);
    }
    let (maxima, places) = topi::max_pool_nd_with_indices(rank, &x, pool.kernel, pool.options)?;
    let image = &x.shape()[2..];
    let is_column_major = node.flag("storage_order")?;
    // An index counts through the whole tensor, and not only through one image.
    let indices = compute_dyn("indices", places.shape(), |index| {
        let place = if is_column_major { column_major(places.at(index), image) } else { places.at(index) };
        (index[0] * &x.shape()[1] + index[1]) * element_count(image) + place
    })?;
    Ok(vec![pool.trimmed(&x, maxima)?, pool.trimmed(&x, indices)?])
}

fn column_major(mut row_major: Expr, shape: &[Size]) -> Expr {
    let mut place = Expr::from(0);
    for size in shape.iter().rev() {
        place = place * size + &row_major % size;
        row_major = row_major.floor_div(size);
    }
    place
}

fn spatial_axes(node: &Node<'_>) -> Result<Vec<usize>> {
    Ok((2..node.input(0)?.rank()).collect())
}

/// The `p`-norms of the windows that `sum` adds up.
fn norm(node: &Node<'_>, sum: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let x = node.input(0)?;
    let order = node.attribute_or("p", 2_usize)? as f64;
    let sums = sum(&map(&widened(&x)?, |x| x.abs().pow(order))?)?;
    map(&sums, |sum| sum.pow(1.0 / order).cast(x.dtype()))
}

/// The indices count through the tensor that was pooled. A stated shape only adds zeros at its ends.
fn max_unpool(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let indices = node.input(1)?;
    let kernel: Vec<usize> = node.attribute("kernel_shape")?;
    let window = Window::of(node, kernel.len())?;
    ensure!(x.rank() == kernel.len() + 2, "{x} must have two axes more than the window {kernel:?}");
    let mut shape = x.shape().to_vec();
    for (axis, size) in shape[2..].iter_mut().enumerate() {
        *size =
            (&*size - 1) * window.strides[axis] + kernel[axis] - window.pads[axis] - window.pads[kernel.len() + axis];
    }
    if node.has_input(2) {
        shape = node.sizes(2)?;
    }
    let zeros = topi::full(element_count(&shape), 0, x.dtype())?;
    topi::reshape(scatter(&zeros, &x, &|index| vec![indices.at(index)], None)?, shape)
}

fn columns_to_image(node: &Node<'_>) -> Result<Tensor> {
    let columns = node.input(0)?;
    let [batch, depth, _] = columns.dims()?;
    let image = node.sizes(1)?;
    let block = node.sizes(2)?;
    let rank = image.len();
    ensure!(block.len() == rank, "the image and the block differ in their number of axes");
    let window = Window::of(node, rank)?;
    let channels =
        depth.divided_evenly(&element_count(&block), || format!("{columns} has no whole blocks of {block:?}"))?;
    let padded: Vec<Size> = (0..rank).map(|axis| &image[axis] + window.pads[axis] + window.pads[rank + axis]).collect();
    let places: Vec<Size> =
        (0..rank).map(|axis| (&padded[axis] - window.span(axis, &block[axis])) / window.strides[axis] + 1).collect();
    let outer = vec![batch, channels];
    let updates = topi::reshape(&columns, [&outer[..], &block, &places].concat())?;
    let target = |index: &[IndexVar]| {
        let place =
            |axis: usize| index[2 + axis] * window.dilations[axis] + index[2 + rank + axis] * window.strides[axis];
        [as_exprs(&index[..2]), (0..rank).map(place).collect()].concat()
    };
    let zeros = topi::full([outer, padded].concat(), 0, columns.dtype())?;
    let mut sums = scatter(&zeros, &updates, &target, Some(Reducer::Sum))?;
    for (axis, size) in image.iter().enumerate() {
        sums = part(&sums, 2 + axis, window.pads[axis], size)?;
    }
    Ok(sums)
}
