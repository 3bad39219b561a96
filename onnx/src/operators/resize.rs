//! `Resize` and `Upsample`, one axis after another.
//!
//! ONNX has more ways than PyTorch to say where a result lies in the input, so only whole repeats use `topi`. Points are
//! computed in `f32`, as ONNX Runtime does, since their rounding decides which element is the nearest.

use tenweft_te::ir::Known;

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    one(
        "Resize",
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
         keep_aspect_ratio_policy mode nearest_mode",
        resize,
    ),
    one("Upsample", "mode scales", resize),
];

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest,
    Linear,
    Cubic,
}

/// Where a result lies in the input.
#[derive(Clone, Copy, PartialEq)]
enum Placement {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    HalfPixelForNearest,
    Crop,
}

#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
}

/// How one axis changes.
struct Stretch {
    axis: usize,
    old_size: Size,
    new_size: Size,
    scale: Expr,
    /// The new size before it is rounded down.
    exact_size: Expr,
    /// The start and the end of the region to crop, each from 0 to 1.
    region: [Expr; 2],
}

struct Resize<'a> {
    node: &'a Node<'a>,
    filter: Filter,
    placement: Placement,
    rounding: Rounding,
}

fn as_f32(size: impl Into<Expr>) -> Expr {
    size.into().cast(DType::F32)
}

fn resize(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let resize = Resize::of(node)?;
    let mut resized =
        if resize.filter == Filter::Nearest { x.clone() } else { x.cast(x.dtype().floating().arithmetic())? };
    for stretch in resize.stretches(&x)? {
        resized = resize.along(&resized, &stretch)?;
    }
    if resized.dtype() == x.dtype() { Ok(resized) } else { map(&resized, |value| rounded_to(value, x.dtype())) }
}

impl<'a> Resize<'a> {
    fn of(node: &'a Node<'a>) -> Result<Self> {
        let filters = [
            ("nearest", Filter::Nearest),
            ("linear", Filter::Linear),
            ("bilinear", Filter::Linear),
            ("cubic", Filter::Cubic),
        ];
        let filter = node.choice("mode", &filters)?;
        if !node.is_at_least(11) {
            return Ok(Self { node, filter, placement: Placement::Asymmetric, rounding: Rounding::Down });
        }
        let placements = [
            ("half_pixel", Placement::HalfPixel),
            ("half_pixel_symmetric", Placement::HalfPixelSymmetric),
            ("pytorch_half_pixel", Placement::PytorchHalfPixel),
            ("align_corners", Placement::AlignCorners),
            ("asymmetric", Placement::Asymmetric),
            ("tf_half_pixel_for_nn", Placement::HalfPixelForNearest),
            ("tf_crop_and_resize", Placement::Crop),
        ];
        let roundings = [
            ("round_prefer_floor", Rounding::HalfDown),
            ("round_prefer_ceil", Rounding::HalfUp),
            ("floor", Rounding::Down),
            ("ceil", Rounding::Up),
        ];
        let placement = node.choice("coordinate_transformation_mode", &placements)?;
        Ok(Self { node, filter, placement, rounding: node.choice("nearest_mode", &roundings)? })
    }

    fn stretches(&self, x: &Tensor) -> Result<Vec<Stretch>> {
        let node = self.node;
        let axes = positions("resize", x, node.optional_attribute::<Vec<isize>>("axes")?)?;
        let old_sizes: Vec<Size> = axes.iter().map(|&axis| x.shape()[axis].clone()).collect();
        let has_sizes = node.optional_input(3)?.is_some_and(|sizes| sizes.shape() != [0.into()]);
        let growths = if has_sizes { self.to_sizes(&old_sizes)? } else { self.by_scales(&old_sizes)? };
        let region = if self.placement == Placement::Crop { Some(node.input(1)?) } else { None };

        let mut stretches = Vec::new();
        for (n, (new_size, scale)) in growths.into_iter().enumerate() {
            let old_size = old_sizes[n].clone();
            let region = match &region {
                Some(region) => [n, axes.len() + n].map(|position| as_f32(region.at(position))),
                None if scale.as_scalar().is_some_and(|scale| scale.to_f64() == 1.0) => continue,
                None => [0.0, 1.0].map(as_f32),
            };
            let exact_size = if has_sizes { as_f32(&new_size) } else { &scale * as_f32(&old_size) };
            stretches.push(Stretch { axis: axes[n], old_size, new_size, scale, exact_size, region });
        }
        Ok(stretches)
    }

    /// The new size and the scale of each axis, from the node's scales.
    fn by_scales(&self, old_sizes: &[Size]) -> Result<Vec<(Size, Expr)>> {
        let node = self.node;
        let position = if node.is_at_least(11) { 2 } else { 1 };
        let scales: Vec<Expr> = if let Some(scales) = node.optional_attribute::<&[f64]>("scales")? {
            scales.iter().map(|&scale| as_f32(scale)).collect()
        } else {
            let scales = node.input(position)?;
            let Some(elements) = node.shapes().elements(&scales)? else {
                bail!("the scales {scales} must have a fixed length")
            };
            let scale = |(n, element): (usize, &Option<Known>)| match element {
                Some(Known::Number(number)) => as_f32(number.to_f64()),
                _ => as_f32(scales.at(n)),
            };
            elements.iter().enumerate().map(scale).collect()
        };
        ensure!(scales.len() == old_sizes.len(), "it has {} scales for {} axes", scales.len(), old_sizes.len());
        old_sizes
            .iter()
            .zip(scales)
            .map(|(size, scale)| Ok((node.size_from((as_f32(size) * &scale).floor())?, scale)))
            .collect()
    }

    /// The new size and the scale of each axis, from the node's sizes.
    fn to_sizes(&self, old_sizes: &[Size]) -> Result<Vec<(Size, Expr)>> {
        let node = self.node;
        let sizes = node.sizes(3)?;
        ensure!(sizes.len() == old_sizes.len(), "it has {} sizes for {} axes", sizes.len(), old_sizes.len());
        let scale = |(new, old): (&Size, &Size)| if new == old { as_f32(1.0) } else { as_f32(new) / as_f32(old) };
        let scales = sizes.iter().zip(old_sizes).map(scale);
        let policies = [("stretch", None), ("not_larger", Some(Reducer::Min)), ("not_smaller", Some(Reducer::Max))];
        let Some(reducer) = node.choice("keep_aspect_ratio_policy", &policies)? else {
            return Ok(sizes.iter().cloned().zip(scales).collect());
        };
        let common =
            scales.fold(reducer.identity(DType::F32), |a, b| if reducer == Reducer::Min { a.min(b) } else { a.max(b) });
        old_sizes
            .iter()
            .map(|size| Ok((node.size_from((as_f32(size) * &common + 0.5).floor())?, common.clone())))
            .collect()
    }

    /// Where the result at `place` lies along the input's axis.
    fn point(&self, stretch: &Stretch, place: IndexVar) -> Expr {
        let Stretch { scale, exact_size, region: [start, end], .. } = stretch;
        let place = as_f32(place);
        let old_size = as_f32(&stretch.old_size);
        let new_size = as_f32(&stretch.new_size);
        let last = &old_size - 1.0;
        let half_pixel = (&place + 0.5) / scale - 0.5;
        let has_several = new_size.greater(1);
        match self.placement {
            Placement::HalfPixel => half_pixel,
            Placement::HalfPixelSymmetric => old_size / 2.0 * (1.0 - new_size / exact_size) + half_pixel,
            Placement::PytorchHalfPixel => half_pixel.when(has_several, 0),
            Placement::AlignCorners => (place * last / (new_size - 1.0)).when(has_several, 0),
            Placement::Asymmetric => place / scale,
            Placement::HalfPixelForNearest => (place + 0.5) / scale,
            Placement::Crop => {
                let spread = start * &last + place * (end - start) * &last / (new_size - 1.0);
                spread.when(has_several, (start + end) * 0.5 * last)
            }
        }
    }

    fn along(&self, x: &Tensor, stretch: &Stretch) -> Result<Tensor> {
        if let Some(repeats) = self.whole_repeats(stretch) {
            return topi::repeat(x, repeats, stretch.axis);
        }
        let axis = stretch.axis;
        let points = compute("points", &stretch.new_size, |[place]| self.point(stretch, place))?;
        let shape: Vec<Size> = with_element(x.shape(), axis, &stretch.new_size);
        let element = |index: &[IndexVar], source: Expr| x.at_clamped(with_element::<Expr, _>(index, axis, source));
        let resized = if self.filter == Filter::Nearest {
            let nearest = map(&points, |point| self.rounded(point).cast(DType::I64))?;
            compute_dyn("nearest", &shape, |index| element(index, nearest.at(index[axis])))?
        } else {
            let (firsts, weights) = self.taps(stretch, &points)?;
            compute_dyn("mixed", &shape, |index| {
                let place = index[axis];
                te::sum(&weights.shape()[1], |[tap]| weights.at((place, tap)) * element(index, firsts.at(place) + tap))
            })?
        };
        if self.placement != Placement::Crop {
            return Ok(resized);
        }
        let outside = Expr::from(self.node.attribute_or("extrapolation_value", 0.0)?).cast(x.dtype());
        compute_dyn("cropped", shape, |index| {
            let point = points.at(index[axis]);
            outside.when(point.less(0) | point.greater(as_f32(&stretch.old_size - 1)), resized.at(index))
        })
    }

    /// How often each element is repeated, if that is all that happens.
    fn whole_repeats(&self, stretch: &Stretch) -> Option<usize> {
        let repeats = Size::from(stretch.new_size.index().exact_div(stretch.old_size.index())?).as_usize()?;
        let is_that_scale = |scale: tenweft_abi::Scalar| scale.to_f64() == repeats as f64;
        let has_that_scale = stretch.scale.as_scalar().map_or(self.node.has_input(3), is_that_scale);
        let takes_own_element = matches!(
            (self.placement, self.rounding),
            (Placement::Asymmetric, Rounding::Down) | (Placement::HalfPixel, Rounding::HalfDown | Rounding::HalfUp)
        );
        (self.filter == Filter::Nearest && takes_own_element && has_that_scale).then_some(repeats)
    }

    fn rounded(&self, point: &Expr) -> Expr {
        match self.rounding {
            Rounding::HalfDown => (point - 0.5).ceil(),
            Rounding::HalfUp => (point + 0.5).floor(),
            Rounding::Down => point.floor(),
            Rounding::Up => point.ceil(),
        }
    }

    /// For each result, the position of the first element that it mixes, and the weights from there on.
    fn taps(&self, stretch: &Stretch, points: &Tensor) -> Result<(Tensor, Tensor)> {
        let node = self.node;
        let radius = if self.filter == Filter::Linear { 1.0 } else { 2.0 };
        let narrowing = if node.flag("antialias")? { stretch.scale.min(1.0) } else { as_f32(1.0) };
        let reach = node.size_from((radius / &narrowing).ceil())?;
        let firsts = map(points, |point| point.floor().cast(DType::I64) - &reach + 1)?;
        let slope = node.attribute_or("cubic_coeff_a", -0.75)?;
        let excludes_outside = node.flag("exclude_outside")?;
        let weights = compute("weights", (&stretch.new_size, reach * 2), |[place, tap]| {
            let source = firsts.at(place) + tap;
            let distance = (as_f32(&source) - points.at(place)).abs() * narrowing;
            let weight =
                if self.filter == Filter::Linear { (1.0 - distance).max(0) } else { cubic_weight(&distance, slope) };
            weight.when((source.greater_equal(0) & source.less(&stretch.old_size)) | !excludes_outside, 0)
        })?;
        let needs_normalizing = excludes_outside || node.flag("antialias")?;
        Ok((firsts, if needs_normalizing { topi::divide(&weights, topi::sum(&weights, 1, true)?)? } else { weights }))
    }
}

/// Keys's cubic, which has `slope` at a distance of 1.
fn cubic_weight(distance: &Expr, slope: f64) -> Expr {
    let near = (distance * (slope + 2.0) - (slope + 3.0)) * distance * distance + 1.0;
    let far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * slope;
    near.when(distance.less_equal(1), far.when(distance.less(2), 0))
}
