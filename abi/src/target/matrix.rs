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
    /// The types in the instruction's PTX name, for [`MatrixTemplate`]'s `{types}`.
    pub types: &'static str,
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
    /// The dtype of the elements. An operand of `f32` is rounded to TF32.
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
/// | `{fragment}`, `{length}` | the address of a thread's elements of the fragment, and their number | `clear`, `settle`, `multiply`, `store` |
/// | `{address}`, `{stride}` | a tile's first element, and the distance between its lines or panels | `load`, `operand`, `store` |
/// | `{transposed}` | 0 if an operand's depth or a result's row is contiguous, and else 1 | `load`, `operand`, `store` |
/// | `{dtype}` | the dtype of the tile, or elsewhere of the fragment | all |
/// | `{is_right}`, `{registers}` | 0 for the left operand and 1 for the right, and a new identifier | `load`, `operand` |
/// | `{left}`, `{right}`, `{left_transposed}`, `{right_transposed}` | each `operand`, and its `{transposed}` | `multiply` |
/// | `{columns}`, `{depth}`, `{types}` | the instruction's shape, and [its types](MatrixInstruction::types) | `multiply` |
#[derive(Clone, Copy, Debug)]
pub struct MatrixTemplate {
    /// The statement that sets a fragment to 0.
    pub clear: &'static str,
    /// The statement that keeps the compiler from moving a thread's own use of a fragment across it.
    pub settle: &'static str,
    /// The statement that goes before products which follow each other, if they need one.
    pub begin: Option<&'static str>,
    /// The statement that brings an operand into registers, unless the instruction reads memory itself.
    pub load: Option<&'static str>,
    /// The expression that gives an operand to `multiply`.
    pub operand: &'static str,
    /// The statement that adds a product to a fragment.
    pub multiply: &'static str,
    /// The statement that stands for `load` if the left operand is *held*: if it is in registers, and laid out as a fragment.
    pub load_held: &'static str,
    /// The statement that stands for `multiply` then. Its `{left}` is the `{registers}` of `load_held`.
    pub multiply_held: &'static str,
    /// The statement that stores a fragment.
    pub store: &'static str,
}

/// Every instruction of every target. The layouts are those of the PTX manual.
static TABLE: [MatrixInstruction; 9] = [
    mma("mma.f16", [DType::F16, DType::F16], "f32.f16.f16.f32"),
    mma("mma.bf16", [DType::BF16, DType::BF16], "f32.bf16.bf16.f32"),
    mma("mma.tf32", [DType::F32, DType::F32], "f32.tf32.tf32.f32"),
    mma("mma.i8.i8", [DType::I8, DType::I8], "s32.s8.s8.s32"),
    mma("mma.i8.u8", [DType::I8, DType::U8], "s32.s8.u8.s32"),
    mma("mma.u8.i8", [DType::U8, DType::I8], "s32.u8.s8.s32"),
    mma("mma.u8.u8", [DType::U8, DType::U8], "s32.u8.u8.s32"),
    wgmma("wgmma.f16", DType::F16, "f32.f16.f16"),
    wgmma("wgmma.bf16", DType::BF16, "f32.bf16.bf16"),
];

/// `ldmatrix` reads lines of this many bytes, which must be aligned.
const LDMATRIX_LINE_BYTES: usize = 16;

/// A warp's product, from `sm_80` on. It is two of PTX's `mma.sync` side by side, or four for TF32.
const fn mma(name: &'static str, [left, right]: [DType; 2], types: &'static str) -> MatrixInstruction {
    let element_bytes = left.bytes();
    let is_of_bytes = element_bytes == 1;
    let layout = TileLayout::Strided {
        alignment: LDMATRIX_LINE_BYTES / element_bytes,
        least_stride: 16,
        may_be_column_major: true,
    };
    let multiply = match left {
        DType::F32 => "mma_twice({types}, ({fragment}), {left}, {right});",
        _ => "mma_{dtype}(m16n8k{depth}.row.col.{types}, ({fragment}), {left}, {right});",
    };
    MatrixInstruction {
        name,
        types,
        is_on: |target| matches!(target.backend(), Backend::Cuda(80..)),
        rows: MatrixExtents::only(16),
        columns: MatrixExtents::only(16),
        depth: MatrixExtents::only(if is_of_bytes { 32 } else { 16 }),
        left: MatrixTile { dtype: left, layout },
        right: MatrixTile { dtype: right, layout },
        // Each thread stores pairs of neighbours in a row.
        result: MatrixTile {
            dtype: if is_of_bytes { DType::I32 } else { DType::F32 },
            layout: TileLayout::Strided { alignment: 2, least_stride: 16, may_be_column_major: true },
        },
        team: 32,
        is_asynchronous: false,
        template: MatrixTemplate {
            clear: "clear_{dtype}x{length}({fragment});",
            settle: "settle_{dtype}x{length}({fragment});",
            begin: None,
            load: Some("const auto {registers} = load_operand_{dtype}<{is_right}, {transposed}>({address}, {stride});"),
            operand: "{registers}.lanes",
            multiply,
            load_held: "const auto {registers} = held_operand_{dtype}({address});",
            multiply_held: multiply,
            store: "store_fragment_{dtype}x{length}<{transposed}>({address}, {stride}, {fragment});",
        },
    }
}

/// The product of a warpgroup, which is four warps. Only `sm_90` has it: later architectures dropped it.
const fn wgmma(name: &'static str, dtype: DType, types: &'static str) -> MatrixInstruction {
    // A line of a panel has 128 bytes, which is the span of the swizzle.
    let operand = MatrixTile { dtype, layout: TileLayout::SwizzledPanels { width: 64, period: 8 } };
    MatrixInstruction {
        name,
        types,
        is_on: |target| target.backend() == Backend::Cuda(90),
        rows: MatrixExtents::only(64),
        columns: MatrixExtents { step: 8, most: 256 },
        depth: MatrixExtents::only(16),
        left: operand,
        right: operand,
        result: MatrixTile {
            dtype: DType::F32,
            layout: TileLayout::Strided { alignment: 2, least_stride: 16, may_be_column_major: false },
        },
        team: 128,
        is_asynchronous: true,
        template: MatrixTemplate {
            clear: "clear_f32x{length}({fragment});",
            settle: "settle_f32x{length}({fragment});",
            begin: Some("begin_products();"),
            load: None,
            operand: "describe({address}, {stride})",
            multiply: "wgmma_f32x{length}(m64n{columns}k16.{types}, {left_transposed}, {right_transposed}, \
                       ({fragment}), {left}, {right});",
            load_held: "const auto {registers} = held_operand_{dtype}({address});",
            multiply_held: "wgmma_held_f32x{length}(m64n{columns}k16.{types}, {right_transposed}, ({fragment}), {left}, {right});",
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
    /// Whether an instruction of some target sums products of operands of these dtypes, in the dtype `sum`.
    pub fn exists_for(left: DType, right: DType, sum: DType) -> bool {
        TABLE.iter().any(|instruction| instruction.multiplies(left, right) && instruction.result.dtype == sum)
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
        let of_warps = ["mma.f16", "mma.bf16", "mma.tf32", "mma.i8.i8", "mma.i8.u8", "mma.u8.i8", "mma.u8.u8"];
        assert_eq!(names("cuda:sm_90"), [&of_warps[..], &["wgmma.f16", "wgmma.bf16"]].concat());
        for target in ["cuda:sm_80", "cuda:sm_120"] {
            assert_eq!(names(target), of_warps);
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
