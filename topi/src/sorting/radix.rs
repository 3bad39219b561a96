//! Orders long rows by a radix sort: one stable pass for each byte of the keys, from the lowest byte up.
//!
//! A pass cuts each row into chunks, which threads work on side by side:
//!
//! 1. Each chunk counts its digits, and notes for each element how many equal digits came before it in the chunk.
//! 2. Running sums of the counts tell where each chunk's elements with each digit start.
//! 3. Each element moves to that start plus its note.

use tenweft_abi::{DType, Result};
use tenweft_te::ir::Dependence::{Address, Carried};
use tenweft_te::ir::update;
use tenweft_te::{self as te, Expr, Size, Tensor, compute};

use super::POSITION;
use crate::creation::full;

/// The number of values that a digit can have.
const RADIX: usize = 256;

/// Shorter chunks would keep more of a GPU's threads busy, but each chunk costs as much as [`RADIX`] more elements.
const CHUNK_LENGTH: usize = 1024;

/// The longest row whose positions and counts fit [`POSITION`], the padding of its last chunk included.
pub(super) const MAX_LENGTH: usize = (1 << 31) - 2 * CHUNK_LENGTH;

/// An *item* is an `i64` with up to this many bytes of a key in its upper half, and a position in its lower half.
///
/// So a pass moves one array, and reads it in order.
const HALF_BYTES: usize = 4;

pub(super) fn order(keys: &Tensor) -> Result<Tensor> {
    let key_bytes = keys.dtype().bytes();
    let mut items = compute("items", keys.shape(), |[row, i]| item(&keys.at((row, i)), i.into()))?;
    for byte in 0..key_bytes {
        if byte == HALF_BYTES {
            items = compute("items", keys.shape(), |[row, i]| {
                let position = items.at((row, i)).cast(POSITION);
                item(&(keys.at_clamped((row, &position)) >> (8 * HALF_BYTES)), position)
            })?;
        }
        // The highest byte has the sign, and negative keys come first.
        let sign_bit = if byte + 1 == key_bytes { 0x80 } else { 0 };
        let digits = compute("digits", keys.shape(), |[row, i]| {
            (items.at((row, i)) >> (8 * (HALF_BYTES + byte % HALF_BYTES))).cast(DType::U8) ^ sign_bit
        })?;
        items = Pass::new(digits)?.reorder(&items)?;
    }
    items.cast(POSITION)
}

fn item(key: &Expr, position: Expr) -> Expr {
    (key.cast(DType::I64) << (8 * HALF_BYTES)) | position.cast(DType::I64)
}

struct Pass {
    /// The digit of each element, in the order that the passes so far have made.
    digits: Tensor,
    row_count: Size,
    length: Size,
    chunk_count: Size,
    chunk_length: usize,
}

impl Pass {
    fn new(digits: Tensor) -> Result<Self> {
        let [row_count, length] = digits.dims()?;
        let chunk_length = length.as_usize().map_or(CHUNK_LENGTH, |length| length.min(CHUNK_LENGTH));
        let chunk_count = ((&length + (chunk_length - 1)) / chunk_length).at_least(1);
        Ok(Self { digits, row_count, length, chunk_count, chunk_length })
    }

    fn reorder(&self, items: &Tensor) -> Result<Tensor> {
        let tallies = self.tallies()?;
        let starts = self.starts(&tallies)?;
        let reordered = full(items.shape(), 0, DType::I64)?;
        update("items", items.shape(), [Address; 2], |[row, i]| {
            let chunk = i / self.chunk_length;
            let start = starts.at_clamped((row, &chunk, self.digits.at((row, i))));
            let earlier_in_chunk = tallies.at((row, chunk, i % self.chunk_length + RADIX));
            (reordered.at_clamped((row, start + earlier_in_chunk)), items.at((row, i)))
        })
    }

    /// For each chunk, the count of each digit, and after those the note of each element.
    fn tallies(&self) -> Result<Tensor> {
        let Self { row_count, chunk_count, chunk_length, .. } = self;
        let tallies = full((row_count, chunk_count, RADIX + chunk_length), 0, POSITION)?;
        // An update writes one element at a time. So step 0 copies a count to the note, and step 1 raises that count.
        let domain = (row_count, chunk_count, *chunk_length, 2);
        update("tallies", domain, [Address, Address, Carried, Carried], |[row, chunk, i, step]| {
            let position = chunk * *chunk_length + i;
            // The padding gets the last digit, so that it comes after all elements.
            let digit = self.digits.at((row, &position)).when(position.less(&self.length), RADIX - 1);
            let count = tallies.at_clamped((row, chunk, &digit));
            let slot = (i + RADIX).when(step.equal(0), digit);
            (tallies.at_clamped((row, chunk, slot)), count + step.cast(POSITION))
        })
    }

    /// For each chunk and digit, the place of the chunk's first element with that digit.
    fn starts(&self, tallies: &Tensor) -> Result<Tensor> {
        let Self { row_count, chunk_count, .. } = self;
        let add = |total: Expr, count: Expr| total + count;
        let counts = compute("counts", (row_count, chunk_count, RADIX), |index: [_; 3]| tallies.at(index))?;
        let up_to_chunk = te::scan("counts", &counts, 1, add)?;
        let totals =
            compute("totals", (row_count, RADIX), |[row, digit]| up_to_chunk.at((row, chunk_count - 1, digit)))?;
        let ends = te::scan("ends", &totals, 1, add)?;
        compute("starts", counts.shape(), |[row, chunk, digit]| {
            let with_lesser_digit = ends.at((row, digit)) - totals.at((row, digit));
            with_lesser_digit + up_to_chunk.at((row, chunk, digit)) - counts.at((row, chunk, digit))
        })
    }
}
