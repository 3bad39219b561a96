//! Random numbers, as pure functions of a seed and a position.
//!
//! The seed is the key of [Philox](crate::philox), and the number of a block is its counter. A block has four words, and
//! they go to one column of four rows. So neighbours in a row come from neighbouring blocks, as a vector's lanes need:
//!
//! ```text
//! row 0:  word 0 of block 0    word 0 of block 1    word 0 of block 2
//! row 1:  word 1 of block 0    word 1 of block 1    word 1 of block 2
//! ...
//! row 4:  word 0 of block 3    word 0 of block 4    word 0 of block 5
//! ```
//!
//! Users record seeds to repeat their runs, so the numbers that a seed gives must stay.

use std::array;
use std::f64::consts::PI;

use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::{self as te, Expr, IndexVar, IntoShape, Operand, Size, Tensor, compute, compute_dyn};

use crate::philox;
use crate::shapes::element_count;

/// A vector is cut into rows of this length, which is a multiple of every target's lanes.
const VECTOR_ROW_LENGTH: usize = 64;
/// A block's number is one word of the counter.
const MAX_BLOCKS: i64 = 1 << 32;
/// The third word of the counter keeps the blocks that become seeds apart from those that become numbers.
const FOR_NUMBERS: u32 = 0;
const FOR_SEEDS: u32 = 1;

/// A new seed, of the type `u32[2]`, whose numbers are independent of those of `seed` and of its other streams.
///
/// A seed is an integer, an integer tensor of rank 0, or a `u32[2]` that holds the low and the high half of an integer.
/// `stream` may be any of those too, such as the number of a layer or a tensor that counts training steps.
pub fn derive_seed(seed: impl Into<Operand>, stream: impl Into<Operand>) -> Result<Tensor> {
    let key = halves("derive_seed", "seed", &seed.into())?;
    let [low, high] = halves("derive_seed", "stream", &stream.into())?;
    let [first, second, ..] = philox::block(key, [low, high, FOR_SEEDS.into(), 0.into()]);
    compute("derive_seed", 2, |[half]| first.when(half.less(1), second))
}

/// Random `u32` values. [`derive_seed`] says what a seed is. A seed and a shape give the same bits on every device.
pub fn random_bits(shape: impl IntoShape, seed: impl Into<Operand>) -> Result<Tensor> {
    draw("random_bits", &shape.into_shape(), &seed.into(), DType::U32, |words| words)
}

/// Random floats from 0 up to, but not including, 1. [`derive_seed`] says what a seed is.
///
/// A seed and a shape give the same bits on every device.
pub fn uniform(shape: impl IntoShape, seed: impl Into<Operand>, dtype: DType) -> Result<Tensor> {
    let shape = shape.into_shape();
    // A fraction has only the bits that the dtype holds, so that none is rounded up to 1.
    let precision = match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F32 => 24,
        DType::F64 => {
            let fractions = |[a, b, c, d]: [Expr; 4]| [wide_fraction(&a, &b), wide_fraction(&c, &d)];
            return draw("uniform", &shape, &seed.into(), dtype, fractions);
        }
        _ => bail!("uniform: the dtype must be a float, not {dtype}"),
    };
    draw("uniform", &shape, &seed.into(), dtype, |words| words.map(|word| fraction(&word, precision)))
}

/// Random floats from the normal distribution with mean 0 and variance 1. [`derive_seed`] says what a seed is.
pub fn normal(shape: impl IntoShape, seed: impl Into<Operand>, dtype: DType) -> Result<Tensor> {
    let shape = shape.into_shape();
    ensure!(dtype.is_float(), "normal: the dtype must be a float, not {dtype}");
    if dtype == DType::F64 {
        let pair = |[a, b, c, d]: [Expr; 4]| box_muller(1.0 - wide_fraction(&a, &b), wide_fraction(&c, &d));
        return draw("normal", &shape, &seed.into(), dtype, pair);
    }
    // Small fractions keep more than 24 bits, which takes the tails out to 6.6.
    let pair = |a: &Expr, b: &Expr| box_muller(fraction(a, 31) + 0.5_f64.powi(32), fraction(b, 24));
    draw("normal", &shape, &seed.into(), dtype, |[a, b, c, d]| {
        let [first, second] = pair(&a, &b);
        let [third, fourth] = pair(&c, &d);
        [first, second, third, fourth]
    })
}

/// Multiplies each element of `x` by 0 with the probability `p`, and otherwise by `1 / (1 - p)`.
///
/// [`derive_seed`] says what a seed is. The gradient reads the stored choices, and draws nothing again.
pub fn dropout(x: impl AsRef<Tensor>, p: f64, seed: impl Into<Operand>) -> Result<Tensor> {
    let x = x.as_ref();
    ensure!(x.dtype().is_float(), "dropout: {x} must hold floats");
    ensure!((0.0..=1.0).contains(&p), "dropout: the probability `p` is {p}, and must be from 0 to 1");
    let key = halves("dropout", "seed", &seed.into())?;
    if p == 0.0 {
        return Ok(x.alias());
    }
    let layout = Layout::new("dropout", x.shape(), 4)?;
    let least_kept = (p * 2.0_f64.powi(32)) as u32;
    // Bit `n` tells whether the element with the block's word `n` is kept.
    let kept = compute("dropout_kept", &layout.block_count, |[block]| {
        let words = numbered_block(key, block);
        let bit = |part: usize| Expr::from(1 << part).cast(DType::U32).when(words[part].greater_equal(least_kept), 0);
        bit(0) | bit(1) | bit(2) | bit(3)
    })?;
    let scale = if p == 1.0 { 0.0 } else { 1.0 / (1.0 - p) };
    let scale = Expr::from(scale).promoted(x.dtype())?;
    compute_dyn("dropout", x.shape(), |index| {
        let Source { block, part } = layout.source(index);
        let bit = Expr::from(1) << part.cast(DType::U32);
        x.at(index) * scale.when(kept.at(block) & bit, 0.0)
    })
}

/// A tensor of `dtype` whose elements are the `N` values that `convert` makes of each block.
fn draw<const N: usize>(
    name: &str,
    shape: &[Size],
    seed: &Operand,
    dtype: DType,
    convert: impl FnOnce([Expr; 4]) -> [Expr; N],
) -> Result<Tensor> {
    let key = halves(name, "seed", seed)?;
    let layout = Layout::new(name, shape, N)?;
    // Only a reduction gives several tensors from one body. A reduction of one term lets the values share their block.
    let parts = te::compute_tuple(&format!("{name}_blocks"), &layout.block_count, |[block]| {
        let values = |[_]: [IndexVar; 1]| convert(numbered_block(key, block));
        te::reduce(1, values, array::from_fn(|_| 0.into()), |a, b| array::from_fn(|part| &a[part] + &b[part]))
    })?;
    compute_dyn(name, shape, |index| {
        let Source { block, part } = layout.source(index);
        let mut value = parts[0].at(&block);
        for (number, tensor) in parts.iter().enumerate().skip(1) {
            value = tensor.at(&block).when(part.greater_equal(number), value);
        }
        value.cast(dtype)
    })
}

fn numbered_block(key: [Expr; 2], number: IndexVar) -> [Expr; 4] {
    philox::block(key, [number.into(), 0.into(), FOR_NUMBERS.into(), 0.into()])
}

/// Which block each element of a shape comes from. The table at the top of this file shows the layout.
struct Layout<'a> {
    shape: &'a [Size],
    /// The number of values that a block gives, and so of rows that share blocks.
    part_count: usize,
    block_count: Size,
}

/// Where an element comes from.
struct Source {
    block: Expr,
    /// The position among the block's values.
    part: Expr,
}

impl<'a> Layout<'a> {
    fn new(name: &str, shape: &'a [Size], part_count: usize) -> Result<Self> {
        let (row_count, row_length) = match shape {
            [] => (1.into(), 1.into()),
            [length] => ((length + (VECTOR_ROW_LENGTH - 1)) / VECTOR_ROW_LENGTH, VECTOR_ROW_LENGTH.into()),
            [outer @ .., last] => (element_count(outer), last.clone()),
        };
        let count: Size = (row_count + (part_count - 1)) / part_count * row_length;
        let too_large = || format!("{name}: the shape {shape:?} needs more than the 2^32 blocks that a seed has");
        let block_count = count.requiring(&(Size::from(MAX_BLOCKS) - &count), too_large)?;
        Ok(Self { shape, part_count, block_count })
    }

    fn source(&self, index: &[IndexVar]) -> Source {
        let (row, column, row_length) = match index {
            [] => (0.into(), 0.into(), 1.into()),
            [i] => (i.floor_div(VECTOR_ROW_LENGTH), *i % VECTOR_ROW_LENGTH, VECTOR_ROW_LENGTH.into()),
            [outer @ .., last] => {
                let row = outer.iter().zip(self.shape).fold(Expr::from(0), |row, (i, size)| row * size + i);
                (row, last.into(), Expr::from(&self.shape[outer.len()]))
            }
        };
        let row: Expr = row;
        let column: Expr = column;
        Source { block: row.floor_div(self.part_count) * row_length + column, part: row % self.part_count }
    }
}

/// The low and the high 32 bits of an operand that is a seed or a stream. `role` names the parameter.
fn halves(name: &str, role: &str, operand: &Operand) -> Result<[Expr; 2]> {
    let is_integer = operand.dtype().is_integer();
    let Some(tensor) = operand.as_tensor() else {
        let Some(number) = operand.as_scalar().filter(|_| is_integer) else {
            bail!("{name}: the {role} must be an integer, not {}", operand.dtype())
        };
        return Ok(halves_of(&number));
    };
    if tensor.dtype() == DType::U32 && tensor.shape() == [Size::from(2)] {
        return Ok([tensor.at(0), tensor.at(1)]);
    }
    ensure!(is_integer && tensor.rank() == 0, "{name}: the {role} {tensor} must be an integer of rank 0, or a u32[2]");
    // A stage of its own keeps 64-bit values out of the loop over blocks, where they would halve the lanes.
    let [low, high] = halves_of(&tensor.at(()));
    let both = compute(&format!("{name}_{role}"), 2, |[half]| low.when(half.less(1), high))?;
    Ok([both.at(0), both.at(1)])
}

/// A shift by the whole width leaves only the sign, so equal integers of any two dtypes have equal halves.
fn halves_of(integer: &Expr) -> [Expr; 2] {
    [integer.cast(DType::U32), (integer >> 32).cast(DType::U32)]
}

/// The first `bit_count` bits of `word`, as an `f32` from 0 to 1.
fn fraction(word: &Expr, bit_count: i32) -> Expr {
    // Processors convert signed integers faster.
    (word >> (32 - bit_count)).cast(DType::I32) * 0.5_f64.powi(bit_count)
}

/// The first 53 bits of two words, as an `f64` from 0 up to, but not including, 1.
fn wide_fraction(high: &Expr, low: &Expr) -> Expr {
    let digits = |word: &Expr, bit_count: i32| (word >> (32 - bit_count)).cast(DType::I32).cast(DType::F64);
    digits(high, 27) * 0.5_f64.powi(27) + digits(low, 26) * 0.5_f64.powi(53)
}

/// Two independent normal values from two uniform fractions. `height` must not be 0.
fn box_muller(height: Expr, turn: Expr) -> [Expr; 2] {
    let radius = (-2.0 * height.log()).sqrt();
    let angle = (turn - 0.5) * (2.0 * PI);
    [&radius * angle.cos(), radius * angle.sin()]
}
