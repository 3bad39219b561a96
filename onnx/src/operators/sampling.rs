//! Operators that read an image between its elements.

use super::prelude::*;
use super::windows::Window;

pub(super) const TABLE: &[Operator] = &[
    one("GridSample", "align_corners mode padding_mode", grid_sample),
    one("AffineGrid", "align_corners", affine_grid),
    one(
        "RoiAlign",
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
        align_regions,
    ),
    one("DeformConv", "dilations group kernel_shape offset_group pads strides", deformable_convolution),
];

fn grid_sample(node: &Node<'_>) -> Result<Tensor> {
    use topi::Interpolation::{Cubic, Linear, Nearest};
    use topi::PadMode::{Reflect, Replicate, Zeros};
    let modes = [("linear", Linear), ("bilinear", Linear), ("nearest", Nearest), ("cubic", Cubic), ("bicubic", Cubic)];
    let options = topi::GridSampleOptions::new()
        .mode(node.choice("mode", &modes)?)
        .padding_mode(node.choice("padding_mode", &[("zeros", Zeros), ("border", Replicate), ("reflection", Reflect)])?)
        .align_corners(node.flag("align_corners")?);
    topi::grid_sample_with(node.input(0)?, node.input(1)?, options)?.cast(node.input(0)?.dtype())
}

fn affine_grid(node: &Node<'_>) -> Result<Tensor> {
    let matrices = node.input(0)?;
    let sizes = node.sizes(1)?;
    ensure!(sizes.len() > 2, "the size must have a batch, channels and an image");
    let image = &sizes[2..];
    let rank = image.len();
    let aligns_corners = node.flag("align_corners")?;
    let dtype = matrices.dtype();
    compute_dyn("grid", [&sizes[..1], image, &[rank.into()]].concat(), |index| {
        let entry = |column: usize| matrices.at((index[0], index[rank + 1], column));
        let mut point = entry(rank);
        // A point lists its coordinates from the last axis to the first.
        for (column, (place, size)) in index[1..=rank].iter().zip(image).rev().enumerate() {
            let span = if aligns_corners { (size - 1).at_least(1) } else { size.clone() };
            let coordinate =
                (*place * 2 + 1 - size).cast(dtype.arithmetic()) / Expr::from(span).cast(dtype.arithmetic());
            point = point + entry(column) * coordinate;
        }
        point.cast(dtype)
    })
}

/// The four elements of `images[image, channel]` around a point, each times its weight. One that is outside gives 0.
fn weighted_corners(images: &Tensor, image: &Expr, channel: &Expr, point: [Expr; 2]) -> Vec<Expr> {
    let sides = |axis: usize| {
        let low = point[axis].floor();
        let fraction = &point[axis] - &low;
        let low = low.cast(DType::I64);
        [(low.clone(), 1.0 - &fraction), (low + 1, fraction)].map(|(position, weight)| {
            let is_inside = position.greater_equal(0) & position.less(&images.shape()[2 + axis]);
            (position, weight.when(is_inside, 0))
        })
    };
    let mut corners = Vec::new();
    for (row, row_weight) in sides(0) {
        for (column, column_weight) in sides(1) {
            corners.push(images.at_clamped((image, channel, &row, column)) * &row_weight * column_weight);
        }
    }
    corners
}

fn align_regions(node: &Node<'_>) -> Result<Tensor> {
    let images = node.input(0)?;
    let [image_count, channels, _, _] = images.dims()?;
    let regions = node.input(1)?;
    let [region_count, _] = regions.dims()?;
    let owners = node.input(2)?;
    let bins: [usize; 2] = [node.attribute_or("output_height", 1)?, node.attribute_or("output_width", 1)?];
    let scale = node.attribute_or("spatial_scale", 1.0)?;
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let is_centered = node.is_at_least(16) && node.choice("coordinate_transformation_mode", &modes)?;
    let takes_maximum = node.choice("mode", &[("avg", false), ("max", true)])?;
    let stated_samples: usize = node.attribute_or("sampling_ratio", 0)?;

    // A region is `x, y, x, y`, so its rows are its second and fourth numbers.
    let edge =
        |region: IndexVar, column: usize| regions.at((region, column)) * scale - if is_centered { 0.5 } else { 0.0 };
    let bin_length = |region: IndexVar, axis: usize| {
        let length = edge(region, 3 - axis) - edge(region, 1 - axis);
        (if is_centered { length } else { length.max(1) }) / bins[axis] as f64
    };
    let samples = |region: IndexVar, axis: usize| match stated_samples {
        0 => bin_length(region, axis).ceil().cast(DType::I64),
        count => Expr::from(count).cast(DType::I64),
    };
    let most_samples = |axis: usize| match stated_samples {
        0 => {
            node.shapes().changing_size_from(te::max(&region_count, |[region]| samples(region, axis)).max(0), node.name)
        }
        count => Ok(count.into()),
    };
    let extents = [most_samples(0)?, most_samples(1)?];

    compute("regions", (&region_count, channels, bins[0], bins[1]), |[region, channel, i, j]| {
        let reducer = if takes_maximum { Reducer::Max } else { Reducer::Sum };
        let image = owners.at(region).checked_below(&image_count, "the image of a region");
        let total = reducer.over_shape(&extents, |sample| {
            let mut is_taken = Expr::from(true);
            let mut is_near = Expr::from(true);
            let point = [(0, i), (1, j)].map(|(axis, bin)| {
                let count = samples(region, axis);
                let within_bin = (sample[axis].cast(DType::F32) + 0.5) / count.cast(DType::F32);
                let coordinate =
                    edge(region, 1 - axis) + (bin.cast(DType::F32) + within_bin) * bin_length(region, axis);
                let size = Expr::from(&images.shape()[2 + axis]).cast(DType::F32);
                is_taken = &is_taken & sample[axis].less(count);
                is_near = &is_near & coordinate.greater_equal(-1) & coordinate.less_equal(&size);
                coordinate.max(0).min(size - 1)
            });
            let corners = weighted_corners(&images, &image, &channel.into(), point).into_iter();
            let value = corners.reduce(|a, b| if takes_maximum { a.max(b) } else { a + b }).unwrap_or_else(|| 0.into());
            value.when(is_near, 0).when(is_taken, reducer.identity(value.dtype()))
        });
        let count = samples(region, 0).max(0) * samples(region, 1).max(0);
        let pooled = if takes_maximum { total } else { total / count.cast(DType::F32) };
        pooled.when(count.greater(0), 0).cast(images.dtype())
    })
}

fn deformable_convolution(node: &Node<'_>) -> Result<Tensor> {
    let images = node.input(0)?;
    let weight = node.input(1)?;
    let offsets = node.input(2)?;
    let mask = node.optional_input(4)?;
    let [batch, channels, _, _] = images.dims()?;
    let [filters, group_channels, height, width] = weight.dims()?;
    let [_, _, rows, columns] = offsets.dims()?;
    let window = Window::of(node, 2)?;
    let uneven = || format!("{images} and {weight} do not have the channels for their groups");
    let offset_channels = channels.divided_evenly(&node.attribute_or("offset_group", 1_usize)?.into(), uneven)?;

    let samples = compute("samples", (&batch, &channels, &height, &width, &rows, &columns), |[n, c, p, q, i, j]| {
        let tap = (c / &offset_channels * &height + p) * &width + q;
        let point = [(0, i, p), (1, j, q)].map(|(axis, place, own_tap)| {
            let plain = place * window.strides[axis] + own_tap * window.dilations[axis] - window.pads[axis];
            plain.cast(DType::F32) + offsets.at((n, &tap * 2 + axis, i, j))
        });
        let value = weighted_corners(&images, &n.into(), &c.into(), point)
            .into_iter()
            .fold(Expr::from(0), |sum, corner| sum + corner);
        mask.map_or(value.clone(), |mask| value * mask.at((n, tap, i, j))).cast(images.dtype())
    })?;
    // With each window's samples as channels, what is left is a convolution of single elements.
    let stacked = topi::reshape(samples, (batch, channels * &height * &width, rows, columns))?;
    let flat_weight = topi::reshape(&weight, (filters, group_channels * height * width, 1, 1))?;
    let options =
        topi::ConvOptions::new().groups(node.attribute_or("group", 1)?).bias(node.optional_input(3)?.as_ref());
    topi::conv2d_with(stacked, flat_weight, options)
}
