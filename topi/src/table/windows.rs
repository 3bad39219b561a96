//! The table of the convolutions and pools, each of which has a name for 1, for 2 and for 3 dimensions.
//!
//! A row is as in [`definitions`](super::definitions), except that it has three names, and is told the rank.

use tenweft_abi::DType;
use tenweft_te::{Size, Tensor};

use super::parameter::{FromArgument, Parameter};
use super::{Argument, BoundArguments, Definition};
use crate::adaptive_pooling::*;
use crate::convolution::*;
use crate::operators::*;
use crate::pooling::*;
use crate::transposed_convolution::*;

macro_rules! definitions_by_rank {
    (@default) => { None };
    (@default $default:expr) => { Some($default) };
    ($(
        $first:ident | $second:ident | $third:ident($($parameter:ident: $type:ty $(= $default:expr)?),+) =>
        |$rank:ident| $call:expr;
    )+) => {
        pub(super) static DEFINITIONS_BY_RANK: &[[Definition; 3]] = &[$({
            const PARAMETERS: &[Parameter] = &[$(Parameter { name: stringify!($parameter), kind: <$type>::KIND }),+];

            fn call($rank: usize, arguments: &mut BoundArguments) -> tenweft_abi::Result<Argument> {
                $(
                    let default = definitions_by_rank!(@default $($default)?);
                    let $parameter: $type = arguments.next(stringify!($parameter), default)?;
                )+
                Ok($call?.into())
            }

            [
                Definition { name: stringify!($first), parameters: PARAMETERS, call: |arguments| call(1, arguments) },
                Definition { name: stringify!($second), parameters: PARAMETERS, call: |arguments| call(2, arguments) },
                Definition { name: stringify!($third), parameters: PARAMETERS, call: |arguments| call(3, arguments) },
            ]
        }),+];
    };
}

definitions_by_rank! {
    conv1d | conv2d | conv3d(
        x: Tensor, weight: Tensor, bias: Option<Tensor> = None, stride: PerAxis = 1.into(),
        padding: Padding = Padding::Valid, dilation: PerAxis = 1.into(), groups: usize = 1,
        padding_mode: PadMode = PadMode::Zeros, out_dtype: Option<DType> = None
    ) => |rank| {
        let options = ConvOptions::new().bias(bias.as_ref()).stride(stride).padding(padding).dilation(dilation);
        conv_nd(rank, &x, &weight, options.groups(groups).padding_mode(padding_mode).out_dtype(out_dtype))
    };
    conv_transpose1d | conv_transpose2d | conv_transpose3d(
        x: Tensor, weight: Tensor, bias: Option<Tensor> = None, stride: PerAxis = 1.into(),
        padding: Padding = Padding::Valid, output_padding: PerAxis = 0.into(), groups: usize = 1,
        dilation: PerAxis = 1.into(), out_dtype: Option<DType> = None
    ) => |rank| {
        let options = ConvOptions::new().bias(bias.as_ref()).stride(stride).padding(padding).dilation(dilation);
        conv_transpose_nd(rank, &x, &weight, options.groups(groups).output_padding(output_padding).out_dtype(out_dtype))
    };
    max_pool1d | max_pool2d | max_pool3d(
        x: Tensor, kernel: PerAxis, stride: PerAxis = kernel, padding: Padding = Padding::Valid,
        ceil_mode: bool = false, dilation: PerAxis = 1.into(), return_indices: bool = false
    ) => |rank| {
        let options = PoolOptions::new().stride(stride).padding(padding).ceil_mode(ceil_mode).dilation(dilation);
        if return_indices {
            max_pool_nd_with_indices(rank, &x, kernel, options).map(Argument::from)
        } else {
            max_pool_nd(rank, &x, kernel, options).map(Argument::from)
        }
    };
    avg_pool1d | avg_pool2d | avg_pool3d(
        x: Tensor, kernel: PerAxis, stride: PerAxis = kernel, padding: Padding = Padding::Valid,
        ceil_mode: bool = false, count_include_pad: bool = true, divisor_override: Option<usize> = None,
        dilation: PerAxis = 1.into()
    ) => |rank| {
        let options = PoolOptions::new().stride(stride).padding(padding).ceil_mode(ceil_mode).dilation(dilation);
        avg_pool_nd(rank, &x, kernel, options.count_include_pad(count_include_pad).divisor_override(divisor_override))
    };
    adaptive_max_pool1d | adaptive_max_pool2d | adaptive_max_pool3d(
        x: Tensor, output_size: Vec<Size>, return_indices: bool = false
    ) => |rank| {
        if return_indices {
            adaptive_max_pool_nd_with_indices(rank, &x, &output_size).map(Argument::from)
        } else {
            adaptive_max_pool_nd(rank, &x, &output_size).map(Argument::from)
        }
    };
    adaptive_avg_pool1d | adaptive_avg_pool2d | adaptive_avg_pool3d(x: Tensor, output_size: Vec<Size>) =>
        |rank| adaptive_avg_pool_nd(rank, &x, &output_size);
}
