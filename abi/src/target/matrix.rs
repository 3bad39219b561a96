//! The table of matrix instructions.
//!
//! A row describes one instruction for one pair of operand dtypes. The instruction computes
//!
//! ```text
//! fragment[rows, columns] += left[rows, depth] · right[depth, columns]
//! ```
//!
//! A *fragment* is a piece of the accumulator, which stays in the registers of a *team* of threads. A *tile* is an operand or a
//! result in memory. The rules choose tiles from a row, lowering checks a tensorized loop nest against the row, and the printer
//! fills in the row's templates. So a new instruction is a row here, and the routines that its templates call.

use std::hash::{Hash, Hasher};

use super::{Backend, Target};
use crate::DType;

/// One instruction that multiplies small matrices. Two rows are equal if their names are.
#[derive(Debug)]
pub struct MatrixInstruction {
    /// No other row has this name.
    pub name: &'static str,
    /// Whether a target has the instruction.
    pub is_on: fn(&Target) -> bool,
    /// The rows of the fragment and of the left operand.
    pub rows: MatrixExtents,
    /// The columns of the fragment and of the right operand.
    pub columns: MatrixExtents,
    /// The length of the sum.
    pub depth: MatrixExtents,
    /// The operand of rows by depth.
    pub left: MatrixTile,
    /// The operand of depth by columns.
    pub right: MatrixTile,
    /// The accumulator, as a fragment is stored.
    pub result: MatrixTile,
    /// How many threads run the instruction together, and share out a fragment's elements. On a GPU they lie along x.
    pub team: usize,
    /// Whether the product goes on after the instruction, until the team waits for it.
    pub is_asynchronous: bool,
    /// The source that runs the instruction.
    pub template: MatrixTemplate,
}

/// The extents that an instruction allows along one axis: every multiple of `step` from `step` up to `most`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixExtents {
    /// The least extent.
    pub step: usize,
    /// The greatest extent.
    pub most: usize,
}

/// What an instruction needs of an operand or a result in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixTile {
    /// The dtype of the elements.
    pub dtype: DType,
    /// Where the elements lie.
    pub layout: TileLayout,
}

/// How a tile lies in memory. A *line* is a row of a row-major tile, or a column of a column-major one. Sizes count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TileLayout {
    /// Each line is contiguous, and the lines lie a constant stride apart.
    Strided {
        /// Each line starts on a multiple of this.
        alignment: usize,
        /// The stride is at least this.
        least_stride: usize,
        /// Whether the tile may be column-major too.
        may_be_column_major: bool,
    },
    /// The lines are cut into panels, within which the lines follow each other with no gap. The buffer is swizzled, so that
    /// threads which read down a column use different banks.
    SwizzledPanels {
        /// The length of a line within a panel.
        width: usize,
        /// A tile and each of its panels start on a multiple of this many lines, after which the swizzle repeats.
        period: usize,
    },
}

/// Source with `{placeholders}`. The routines that it calls are in the dialect's `support/` folder.
///
/// | placeholder | stands for | in |
/// |---|---|---|
/// | `{fragment}`, `{length}` | the address of a thread's elements of the fragment, and their number | `clear`, `multiply`, `store` |
/// | `{address}`, `{stride}` | a tile's first element, and the distance between its lines or panels | `load`, `operand`, `store` |
/// | `{order}` | `row` for a row-major tile, and else `col` | `load`, `operand`, `store` |
/// | `{dtype}` | the dtype of the tile, or in `multiply` of the left operand | `load`, `operand`, `multiply`, `store` |
/// | `{side}`, `{registers}` | `a` for the left operand and `b` for the right, and a new identifier | `load`, `operand` |
/// | `{left}`, `{right}`, `{left_order}`, `{right_order}` | each `operand`, and its order | `multiply` |
/// | `{left_transposed}`, `{right_transposed}` | 0 if the operand's depth is contiguous, and else 1 | `multiply` |
/// | `{columns}` | the fragment's columns | `multiply` |
#[derive(Clone, Copy, Debug)]
pub struct MatrixTemplate {
    /// The statement that sets a fragment to 0.
    pub clear: &'static str,
    /// The statement that goes before products which follow each other, if they need one.
    pub begin: Option<&'static str>,
    /// The statement that brings an operand into registers, unless the instruction reads memory itself.
    pub load: Option<&'static str>,
    /// The expression that gives an operand to `multiply`.
    pub operand: &'static str,
    /// The statement that adds a product to a fragment.
    pub multiply: &'static str,
    /// The statement that stores a fragment.
    pub store: &'static str,
}

/// Every instruction of every target. The layouts are those of the PTX manual.
static TABLE: [MatrixInstruction; 4] = [
    wmma("wmma.f16", DType::F16, 16),
    wmma("wmma.bf16", DType::BF16, 8),
    wgmma("wgmma.f16", DType::F16),
    wgmma("wgmma.bf16", DType::BF16),
];

/// A warp's product, from `sm_80` on. A tile's lines start on multiples of a thread's part of it, which is `alignment` elements
/// of an operand and 8 of the result.
const fn wmma(name: &'static str, dtype: DType, alignment: usize) -> MatrixInstruction {
    let operand =
        MatrixTile { dtype, layout: TileLayout::Strided { alignment, least_stride: 16, may_be_column_major: true } };
    MatrixInstruction {
        name,
        is_on: |target| matches!(target.backend(), Backend::Cuda(80..)),
        rows: MatrixExtents::only(16),
        columns: MatrixExtents::only(16),
        depth: MatrixExtents::only(16),
        left: operand,
        right: operand,
        result: MatrixTile {
            dtype: DType::F32,
            layout: TileLayout::Strided { alignment: 8, least_stride: 16, may_be_column_major: true },
        },
        team: 32,
        is_asynchronous: false,
        template: MatrixTemplate {
            clear: "clear_f32x{length}({fragment});",
            begin: None,
            load: Some("load_wmma_{dtype}({side}, {order}, {registers}, {address}, {stride});"),
            operand: "{registers}",
            multiply: "wmma_{dtype}({left_order}, {right_order}, ({fragment}), {left}, {right});",
            store: "store_wmma({order}, {address}, {stride}, {fragment});",
        },
    }
}

/// The product of a warpgroup, which is four warps. Only `sm_90` has it: later architectures dropped it.
const fn wgmma(name: &'static str, dtype: DType) -> MatrixInstruction {
    // A line of a panel has 128 bytes, which is the span of the swizzle.
    let operand = MatrixTile { dtype, layout: TileLayout::SwizzledPanels { width: 64, period: 8 } };
    MatrixInstruction {
        name,
        is_on: |target| target.backend() == Backend::Cuda(90),
        rows: MatrixExtents::only(64),
        columns: MatrixExtents { step: 8, most: 256 },
        depth: MatrixExtents::only(16),
        left: operand,
        right: operand,
        // Each thread stores pairs of neighbours in a row.
        result: MatrixTile {
            dtype: DType::F32,
            layout: TileLayout::Strided { alignment: 2, least_stride: 16, may_be_column_major: false },
        },
        team: 128,
        is_asynchronous: true,
        template: MatrixTemplate {
            clear: "clear_f32x{length}({fragment});",
            begin: Some("begin_products();"),
            load: None,
            operand: "describe({address}, {stride})",
            multiply: "wgmma_f32x{length}(m64n{columns}k16.f32.{dtype}.{dtype}, {left_transposed}, {right_transposed}, \
                       ({fragment}), {left}, {right});",
            store: "store_wgmma_f32x{length}({address}, {stride}, {fragment});",
        },
    }
}

#[doc(hidden)]
impl Target {
    /// The rows of the table that this target has.
    pub fn matrix_instructions(&self) -> impl Iterator<Item = &'static MatrixInstruction> {
        TABLE.iter().filter(|instruction| (instruction.is_on)(self))
    }
}

impl MatrixInstruction {
    /// Whether an instruction of some target multiplies operands of these dtypes.
    pub fn exists_for(left: DType, right: DType) -> bool {
        TABLE.iter().any(|instruction| instruction.multiplies(left, right))
    }

    /// Whether one instruction can cover loops of these extents.
    pub fn has_shape(&self, rows: usize, columns: usize, depth: usize) -> bool {
        self.rows.allow(rows) && self.columns.allow(columns) && self.depth.allow(depth)
    }

    /// Whether the operands have these dtypes.
    pub fn multiplies(&self, left: DType, right: DType) -> bool {
        self.left.dtype == left && self.right.dtype == right
    }
}

impl PartialEq for MatrixInstruction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for MatrixInstruction {}

impl Hash for MatrixInstruction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl MatrixExtents {
    const fn only(extent: usize) -> Self {
        Self { step: extent, most: extent }
    }

    /// Whether `extent` is one of these.
    pub fn allow(self, extent: usize) -> bool {
        (self.step..=self.most).contains(&extent) && extent.is_multiple_of(self.step)
    }
}

impl TileLayout {
    /// The width of a panel, if the layout has panels.
    pub fn panel_width(self) -> Option<usize> {
        match self {
            Self::Strided { .. } => None,
            Self::SwizzledPanels { width, .. } => Some(width),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(target: &str) -> Vec<&'static str> {
        target.parse::<Target>().unwrap().matrix_instructions().map(|instruction| instruction.name).collect()
    }

    #[test]
    fn each_target_has_its_own_instructions() {
        assert_eq!(names("cuda:sm_90"), ["wmma.f16", "wmma.bf16", "wgmma.f16", "wgmma.bf16"]);
        for target in ["cuda:sm_80", "cuda:sm_120"] {
            assert_eq!(names(target), ["wmma.f16", "wmma.bf16"]);
        }
        for target in ["cuda:sm_75", "rocm", "vulkan", "cpu"] {
            assert!(names(target).is_empty());
        }
    }

    #[test]
    fn names_are_distinct_and_fragments_divide_among_their_teams() {
        for (position, instruction) in TABLE.iter().enumerate() {
            assert!(!TABLE[..position].contains(instruction));
            assert!((instruction.rows.step * instruction.columns.step).is_multiple_of(instruction.team));
        }
    }
}
