//! The formulas of GGUF's block formats. They are ordinary formulas, and the compiler knows none of them.

pub use tenweft_abi::BlockFormat;
use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::{Expr, IndexVar, Tensor, compute_dyn};

use crate::shapes::as_exprs;

/// The `f32` weights that `bytes` holds. Each row of `bytes`, which is a tensor of `u8`, is whole blocks of `format`.
pub fn dequantize_blocks(bytes: impl AsRef<Tensor>, format: BlockFormat) -> Result<Tensor> {
    let bytes = bytes.as_ref();
    ensure!(bytes.dtype() == DType::U8, "dequantize_blocks: {bytes} must hold u8");
    let Some((length, rows)) = bytes.shape().split_last() else { bail!("dequantize_blocks: {bytes} has rank 0") };
    let blocks = length.divided_evenly(&format.bytes().into(), || {
        format!(
            "dequantize_blocks: a row of {bytes} must be whole blocks of {format}, which have {} bytes",
            format.bytes()
        )
    })?;
    let formula = match format {
        BlockFormat::Q8_0 => q8_0,
        BlockFormat::Q4_0 => q4_0,
        BlockFormat::Q5_0 => q5_0,
        BlockFormat::Q4_K => q4_k,
        BlockFormat::Q6_K => q6_k,
        other => bail!("dequantize_blocks: {other} has no formula"),
    };
    compute_dyn("dequantized", [rows, &[blocks * format.elements()]].concat(), |index| {
        let (row, position) = (&index[..rows.len()], index[rows.len()]);
        let block = Block { bytes, row, start: position.floor_div(format.elements()) * format.bytes() };
        formula(&block, &(position % format.elements()))
    })
}

/// The bytes of one block.
struct Block<'a> {
    bytes: &'a Tensor,
    row: &'a [IndexVar],
    start: Expr,
}

impl Block<'_> {
    fn byte(&self, offset: impl Into<Expr>) -> Expr {
        self.bytes.at([as_exprs(self.row), vec![&self.start + offset.into()]].concat())
    }

    /// So many `bits` of a byte, from the bit `first` up, as an `i32`.
    fn field(&self, offset: Expr, first: Expr, bits: usize) -> Expr {
        self.byte(offset).cast(DType::I32) >> first.cast(DType::I32) & ((1 << bits) - 1)
    }

    /// An `f16`, as an `f32`.
    fn half(&self, offset: usize) -> Expr {
        let bits = self.byte(offset).cast(DType::U16) | self.byte(offset + 1).cast(DType::U16) << 8;
        bits.bitcast(DType::F16).cast(DType::F32)
    }
}

fn float(integer: Expr) -> Expr {
    integer.cast(DType::F32)
}

/// A scale, and 32 bytes.
fn q8_0(block: &Block<'_>, i: &Expr) -> Expr {
    block.half(0) * float(block.byte(i + 2).cast(DType::I8))
}

/// A scale, and 16 bytes whose low nibbles come before their high ones.
fn q4_0(block: &Block<'_>, i: &Expr) -> Expr {
    block.half(0) * float(block.field(i % 16 + 2, i.floor_div(16) * 4, 4) - 8)
}

/// A scale, the 32 top bits, and nibbles as in [`q4_0`].
fn q5_0(block: &Block<'_>, i: &Expr) -> Expr {
    let top = block.field(i.floor_div(8) + 2, i % 8, 1);
    let low = block.field(i % 16 + 6, i.floor_div(16) * 4, 4);
    block.half(0) * float((top << 4 | low) - 16)
}

/// A factor for the scales and one for the minima, 12 bytes with 8 of each in 6 bits, and 4 runs of 32 bytes.
fn q4_k(block: &Block<'_>, i: &Expr) -> Expr {
    let part = i.floor_div(32);
    // The first 4 parts have a byte each. The others have a nibble, and the 2 bits that those bytes have left.
    let six_bits = |first_byte: usize, nibble: usize| {
        let place = &part % 4 + first_byte;
        let late = block.field(place.clone(), 6.into(), 2) << 4 | block.field(&part % 4 + 12, (4 * nibble).into(), 4);
        float(block.field(place, 0.into(), 6).when(part.less(4), late))
    };
    let level = block.field(i.floor_div(64) * 32 + i % 32 + 16, &part % 2 * 4, 4);
    block.half(0) * six_bits(4, 0) * float(level) - block.half(2) * six_bits(8, 1)
}

/// 128 bytes of low nibbles, 64 bytes of top bits, 16 scales, and a factor for those. Each half of the block has half of each.
fn q6_k(block: &Block<'_>, i: &Expr) -> Expr {
    let half = i.floor_div(128);
    let low = block.field(&half * 64 + i % 64, i.floor_div(64) % 2 * 4, 4);
    let top = block.field(&half * 32 + i % 32 + 128, i.floor_div(32) % 4 * 2, 2);
    let scale = block.byte(i.floor_div(16) + 192).cast(DType::I8);
    block.half(208) * float(scale) * float((top << 4 | low) - 32)
}
