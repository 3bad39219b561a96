//! The table of the operators that are not plain element-wise formulas, with their parameters and defaults.
//!
//! The row `softmax(x: Tensor, axis: isize = -1);` converts a call's arguments to those types, in order, and passes
//! them to the Rust function `softmax`. A row that ends in `=> call` evaluates that expression instead.

use tenweft_abi::{DType, Error};
use tenweft_te::{Expr, Operand, Size, Tensor};

use super::parameter::{FromArgument, Parameter, Seed, Variadic};
use super::{Argument, Definition, apply_formula};
use crate::elementwise::{approximate_gelu, at_least, at_most, clipped, exact_gelu};
use crate::loss::DEFAULT_IGNORE_INDEX;
use crate::operators::*;

/// Some axes, or `None` for all.
type Axes = Option<Vec<isize>>;

macro_rules! definitions {
    (@default) => { None };
    (@default $default:expr) => { Some($default) };
    (@call $name:ident($($parameter:ident),+)) => { $name($($parameter),+) };
    (@call $name:ident($($parameter:ident),+) $call:expr) => { $call };
    ($($name:ident($($parameter:ident: $type:ty $(= $default:expr)?),+) $(=> $call:expr)?;)+) => {
        pub(super) static DEFINITIONS: &[Definition] = &[$(Definition {
            name: stringify!($name),
            parameters: &[$(Parameter { name: stringify!($parameter), kind: <$type>::KIND }),+],
            call: |arguments| {
                $(
                    let default = definitions!(@default $($default)?);
                    let $parameter: $type = arguments.next(stringify!($parameter), default)?;
                )+
                Ok(definitions!(@call $name($($parameter),+) $($call)?)?.into())
            },
        }),+];
    };
}

definitions! {
    cast(x: Argument, dtype: DType) => match x {
        Argument::Scalar(scalar) => Ok(Argument::Scalar(scalar.cast(dtype))),
        other => cast(Tensor::from_argument(other)?, dtype).map(Argument::from),
    };
    bitcast(x: Argument, dtype: DType) => match x {
        Argument::Scalar(scalar) => Argument::scalar(scalar.bitcast(dtype)),
        other => bitcast(Tensor::from_argument(other)?, dtype).map(Argument::from),
    };
    clip(x: Operand, min: Option<Operand> = None, max: Option<Operand> = None) => match (min, max) {
        (Some(min), Some(max)) => apply_formula("clip", &[x, min, max], clipped),
        (Some(min), None) => apply_formula("clip", &[x, min], |operands| at_least(&operands[0], &operands[1])),
        (None, Some(max)) => apply_formula("clip", &[x, max], |operands| at_most(&operands[0], &operands[1])),
        (None, None) => apply_formula("clip", &[x], |operands| operands[0].clone()),
    };

    sum(x: Tensor, axis: Axes = None, keepdims: bool = false);
    mean(x: Tensor, axis: Axes = None, keepdims: bool = false);
    prod(x: Tensor, axis: Axes = None, keepdims: bool = false);
    max(x: Tensor, axis: Axes = None, keepdims: bool = false);
    min(x: Tensor, axis: Axes = None, keepdims: bool = false);
    all(x: Tensor, axis: Axes = None, keepdims: bool = false);
    any(x: Tensor, axis: Axes = None, keepdims: bool = false);
    argmax(x: Tensor, axis: Axes = None, keepdims: bool = false);
    argmin(x: Tensor, axis: Axes = None, keepdims: bool = false);
    var(x: Tensor, axis: Axes = None, keepdims: bool = false, correction: f64 = 1.0);
    std(x: Tensor, axis: Axes = None, keepdims: bool = false, correction: f64 = 1.0);
    logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = false);
    cumsum(x: Tensor, axis: isize);
    cumprod(x: Tensor, axis: isize);
    cummax(x: Tensor, axis: isize);
    cummin(x: Tensor, axis: isize);
    logcumsumexp(x: Tensor, axis: isize);

    reshape(x: Tensor, shape: Vec<Size>);
    flatten(x: Tensor);
    transpose(x: Tensor, axes: Axes = None);
    expand_dims(x: Tensor, axis: isize);
    broadcast_to(x: Tensor, shape: Vec<Size>);
    flip(x: Tensor, axis: Axes = None);
    roll(x: Tensor, shifts: Vec<Size>, axis: Axes = None);
    tril(x: Tensor, diagonal: Size = 0.into());
    triu(x: Tensor, diagonal: Size = 0.into());
    repeat(x: Tensor, repeats: Size, axis: isize);
    concatenate(parts: Vec<Tensor>, axis: isize = 0);
    split(x: Tensor, indices_or_sections: Cuts, axis: isize = 0);
    squeeze(x: Tensor, axis: Axes = None);
    stack(parts: Vec<Tensor>, axis: isize = 0);
    strided_slice(x: Tensor, begin: Vec<Size>, end: Vec<Size>, strides: Vec<Size> = Vec::new(), axes: Axes = None);
    pad(x: Tensor, before: Vec<Size>, after: Vec<Size>, value: Expr = 0.into(), mode: PadMode = PadMode::Zeros) =>
        match mode {
            PadMode::Zeros => pad(x, before, after, value),
            _ if value.as_scalar().is_some_and(|number| !number.is_true()) => pad_mode(x, before, after, mode),
            _ => Err(Error::invalid("pad: only the mode \"constant\" takes a `value`")),
        };
    tile(x: Tensor, reps: Vec<Size>);
    slice_scatter(x: Tensor, source: Tensor, axis: isize = 0, start: Size = 0.into());
    take(x: Tensor, indices: Tensor, axis: Axes = None);
    gather(x: Tensor, axis: isize, indices: Tensor);
    scatter(x: Tensor, axis: isize, indices: Tensor, src: Operand);
    scatter_add(x: Tensor, axis: isize, indices: Tensor, src: Operand);
    scatter_reduce(
        x: Tensor, axis: isize, indices: Tensor, src: Operand, reduce: ScatterReduction, include_self: bool = true
    );
    index_add(x: Tensor, axis: isize, indices: Tensor, src: Tensor, alpha: Expr = 1.into());

    sort(x: Tensor, axis: isize = -1, descending: bool = false);
    argsort(x: Tensor, axis: isize = -1, descending: bool = false);
    topk(x: Tensor, k: Size, axis: isize = -1, largest: bool = true);

    full(shape: Vec<Size>, value: Expr, dtype: DType = DType::F32);
    arange(start: Option<Expr> = None, end: Option<Expr> = None, step: Expr = 1.into()) => match (start, end) {
        (Some(start), Some(end)) => arange(start, end, step),
        (Some(end), None) | (None, Some(end)) => arange(0, end, step),
        (None, None) => Err(Error::invalid("arange needs the argument `end`")),
    };
    one_hot(indices: Tensor, depth: Size);

    derive_seed(seed: Seed, stream: Seed) => derive_seed(seed.0, stream.0);
    random_bits(shape: Vec<Size>, seed: Operand);
    uniform(shape: Vec<Size>, seed: Operand, dtype: DType = DType::F32);
    normal(shape: Vec<Size>, seed: Operand, dtype: DType = DType::F32);
    dropout(x: Tensor, p: f64, seed: Operand);

    matmul(
        a: Tensor, b: Tensor, transpose_a: bool = false, transpose_b: bool = false, out_dtype: Option<DType> = None
    ) => matmul_with(a, b, MatmulOptions::new().transpose_a(transpose_a).transpose_b(transpose_b).out_dtype(out_dtype));
    dense(x: Tensor, weight: Tensor, bias: Option<Tensor> = None, out_dtype: Option<DType> = None) =>
        dense_with(x, weight, LinearOptions::new().bias(bias.as_ref()).out_dtype(out_dtype));
    einsum(equation: String, operands: Variadic) => einsum(&equation, operands.0);
    sparse_matmul(values: Tensor, columns: Tensor, row_starts: Tensor, dense: Tensor);

    quantize(x: Tensor, bits: usize = 8, block: Option<usize> = None, axis: isize = -1);
    dequantize(integers: Tensor, scales: Tensor, zero_point: Option<Tensor> = None) =>
        dequantize(integers, scales, zero_point.as_ref());
    dequantize_blocks(bytes: Tensor, format: String) => dequantize_blocks(bytes, format.parse()?);

    resize(
        x: Tensor, size: Option<Vec<Size>> = None, scale_factor: Option<Vec<f64>> = None,
        mode: Interpolation = Interpolation::Nearest, align_corners: bool = false,
        recompute_scale_factor: bool = false, antialias: bool = false
    ) => {
        let options = ResizeOptions::new().mode(mode).align_corners(align_corners).antialias(antialias);
        let options = options.recompute_scale_factor(recompute_scale_factor);
        match (size, scale_factor) {
            (Some(size), None) => resize_with(x, size, options),
            (None, Some(factors)) => resize_by_with(x, &factors, options),
            _ => Err(Error::invalid("resize needs either `size` or `scale_factor`, and not both")),
        }
    };
    grid_sample(
        x: Tensor, grid: Tensor, mode: Interpolation = Interpolation::Linear, padding_mode: PadMode = PadMode::Zeros,
        align_corners: bool = false
    ) => {
        let options = GridSampleOptions::new().mode(mode).padding_mode(padding_mode).align_corners(align_corners);
        grid_sample_with(x, grid, options)
    };

    batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor, epsilon: f64 = 1e-5);
    layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: f64 = 1e-5);
    group_norm(
        x: Tensor, groups: Size, gamma: Option<Tensor> = None, beta: Option<Tensor> = None, epsilon: f64 = 1e-5
    ) => group_norm(x, groups, gamma.as_ref(), beta.as_ref(), epsilon);
    instance_norm(x: Tensor, gamma: Option<Tensor> = None, beta: Option<Tensor> = None, epsilon: f64 = 1e-5) =>
        instance_norm(x, gamma.as_ref(), beta.as_ref(), epsilon);
    rms_norm(x: Tensor, gamma: Tensor, epsilon: f64 = 1e-5);
    l2_normalize(x: Tensor, axis: isize = -1, epsilon: f64 = 1e-12);
    gelu(x: Operand, approximate: String = "none".into()) => match approximate.as_str() {
        "none" => apply_formula("gelu", &[x], exact_gelu),
        "tanh" => apply_formula("gelu", &[x], approximate_gelu),
        other => Err(Error::invalid(format!("`approximate` of gelu must be \"none\" or \"tanh\", not {other:?}"))),
    };
    glu(x: Tensor, axis: isize = -1);
    prelu(x: Tensor, slope: Tensor, axis: isize = 1);
    softmax(x: Tensor, axis: isize = -1);
    log_softmax(x: Tensor, axis: isize = -1);
    attention(
        q: Tensor, k: Tensor, v: Tensor, mask: Option<Tensor> = None, causal: bool = false, scale: Option<f64> = None
    ) => attention_with(q, k, v, AttentionOptions::new().mask(mask.as_ref()).causal(causal).scale(scale));
    softmax_cross_entropy(logits: Tensor, targets: Tensor);
    cross_entropy(
        logits: Tensor, targets: Tensor, weight: Option<Tensor> = None,
        ignore_index: isize = DEFAULT_IGNORE_INDEX as isize, reduction: LossReduction = LossReduction::Mean,
        label_smoothing: f64 = 0.0
    ) => {
        let options = CrossEntropyOptions::new().weight(weight.as_ref()).ignore_index(ignore_index as i64);
        cross_entropy_with(logits, targets, options.reduction(reduction).label_smoothing(label_smoothing))
    };

    grad(y: Tensor, inputs: Vec<Tensor>) => tenweft_te::grad(y, inputs);
    assign(state: Tensor, value: Tensor) => tenweft_te::assign(state, value);
}
