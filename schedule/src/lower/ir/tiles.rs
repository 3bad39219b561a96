//! Reads the three tensorized loops of a CPU's kernel as one product of matrices of words.
//!
//! With `i`, `j` and `k` as the rows, the columns and the depth, the term is a dot of two words, or a product of two of their parts:
//!
//! ```text
//! c[32 * i + j] = dot_bf16(a[50 * i + k], b[64 * k + j], c[32 * i + j])
//! c[32 * i + j] = fma(cast(a[100 * i + k]), cast(b[128 * (k / 2) + 2 * j + k % 2]), c[32 * i + j])
//! ```

use tenweft_abi::Dot;
use tenweft_te::ir::{Code, Factor, Facts, Index, Kind, Op, Value, Var};

use super::{Access, Axis, Block, BufferId, Mask, Teamwork};

/// `sums[rows, columns] += left[rows, depth] · right[depth, columns]`.
pub struct TileProduct {
    /// What the words of the left and the right operand hold.
    pub dot: Dot,
    /// The sums, the left operand and the right operand.
    pub matrices: [WordMatrix; 3],
    /// The rows, the columns, and the words along the depth.
    pub extents: [Index; 3],
}

/// A matrix whose rows are words that follow each other. Both numbers count elements of the buffer.
#[allow(missing_docs)]
pub struct WordMatrix {
    pub buffer: BufferId,
    pub start: Index,
    /// From one row to the next.
    pub stride: Index,
}

impl TileProduct {
    /// The size of a word, and of a sum.
    pub const WORD_BYTES: usize = 4;

    /// `None` if the block is not tensorized for a CPU, or if its matrices do not lie as the instructions need them.
    pub fn of(block: &Block) -> Option<Self> {
        let Teamwork::Tile(axes @ [rows, columns, depth]) = block.teamwork else { return None };
        let [sums] = &block.stores[..] else { return None };
        let (dot, [left, right]) = term(&block.code, sums, columns.var)?;
        let parts = if block.code.dot_count() > 0 { 1 } else { dot.parts() };

        // Each check on the sums must be the tail of one axis.
        let uses_one_axis = |check: &Index| axes.iter().filter(|axis| check.uses(axis.var)).count() == 1;
        let extent = |axis: Axis| {
            let mask = Mask::of(&sums.checks, axis)?;
            (mask.first.is(0) && sums.checks.iter().all(uses_one_axis)).then_some(mask.end)
        };
        let [row_count, column_count, length] = [extent(rows)?, extent(columns)?, extent(depth)?];
        // The length is the least of some options, each of which must be whole words.
        if !length.conjuncts().iter().all(|option| option.floor_mod(parts).is(0)) {
            return None;
        }
        let words = length.floor_div(parts);

        // The depth becomes the number of a word, and the part of that word.
        let (word, part) = (Var(u64::MAX), Var(u64::MAX - 1));
        let facts = Facts::default().within(word, &depth.count.into()).within(part, &parts.into());
        let part = if parts == 1 { Index::default() } else { part.into() };
        let matrix = |access: &Access, down: Var, along_row: Index| {
            let offset = facts.simplify(&access.offset().with(depth.var, Index::from(word) * parts + &part));
            let stride = offset.stride(down)?;
            let start = offset - &stride * down - along_row;
            let moves = |var: &Var| facts.declares(*var) || axes.iter().any(|axis| axis.var == *var);
            let is_fixed = !start.vars().iter().chain(&stride.vars()).any(moves);
            is_fixed.then_some(WordMatrix { buffer: access.buffer, start, stride })
        };
        let matrices = [
            matrix(sums, rows.var, columns.var.into())?,
            matrix(left, rows.var, Index::from(word) * parts + &part)?,
            matrix(right, word, Index::from(columns.var) * parts + &part)?,
        ];
        Some(Self { dot, matrices, extents: [row_count, column_count, words] })
    }
}

/// The dot, and its left and its right operand, if `code` adds their product to `sums`. An instruction cannot test checks.
fn term<'a>(code: &'a Code<Access>, sums: &Access, column: Var) -> Option<(Dot, [&'a Access; 2])> {
    let load = |value: Value| if let Kind::Read(load) = &code.nodes[value.0].kind { Some(load) } else { None };
    let result = code.results[0];
    let Kind::Apply(op, operands) = &code.nodes[result.0].kind else { return None };
    let (old, mut factors) = match (*op, &operands[..]) {
        (Op::Dot(dot), &[first, second, old]) => {
            (old, [(load(first)?, dot.part_dtypes()[0]), (load(second)?, dot.part_dtypes()[1])])
        }
        (Op::Fma, &[_, _, old]) => (old, Factor::cast_pair(code, result)?),
        (Op::Add, &[old, product]) => (old, Factor::cast_pair(code, product)?),
        _ => return None,
    };
    factors.sort_by_key(|(load, _)| load.offset().uses(column));
    let [(left, left_dtype), (right, right_dtype)] = factors;
    let dot = Dot::of(left_dtype, right_dtype).filter(|dot| dot.sum_dtype() == code.nodes[result.0].dtype)?;
    let old = load(old)?;
    let adds_to_sums = old.buffer == sums.buffer && old.indices == sums.indices;
    (adds_to_sums && code.reads().all(|load| load.checks.is_empty())).then_some((dot, [left, right]))
}
