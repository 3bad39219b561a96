//! Finds in a weight's formula the narrow values that it is made from, and stores those in panels.
//!
//! ```text
//! cast(half(bytes[n, k / 32, 0..2]), f32) * cast((bytes[n, k / 32, 2 + k % 16] >> 4 * (k % 32 / 16) & 15) - 8, f32)
//!      `-------- a scale: 16 bits for each 32 ---'  `------------------- the levels: 4 bits for each element ------'
//! ```
//!
//! A value's *period* is for how many elements along the depth it stays the same. The formula is cut at the values that take the
//! fewest bits in all. The rest of it is kept as it is, so the weight keeps every bit.

use rustc_hash::FxHashMap;
use tenweft_abi::DType;

use super::Workshop;
use super::operand::Operand;
use super::panels::{GROUP, Levels, MAX_LEVEL_BITS, Matrix, QUAD, QuadOrder};
use super::ranges::Range;
use super::stages::Stages;
use super::tables::{reads_tables, with_whole_tables};
use crate::Tensor;
use crate::code::{Builder, Kind, Node, Value};
use crate::index::{Facts, Index, Var};
use crate::op::Op;
use crate::rewrite::formulas::{has_cheap_body, written_out};
use crate::stage::{Body, Read};

/// The longest period that is looked for. A value of a longer period is stored this often.
const MAX_PERIOD: usize = 256;
/// The period of a value that does not move along the depth.
const WHOLE_DEPTH: usize = 1 << 40;
/// A weight that takes more bits for each element is not quantized.
const MAX_BITS: f64 = 14.0;

/// A weight's formula in terms of given arrays, and where it is cut.
pub(super) struct Format {
    pub formula: Body,
    /// For each node.
    pub facts: Vec<NodeFacts>,
    /// The one stored value that changes with each element.
    pub levels: Value,
    /// The other stored values.
    scales: Vec<Value>,
}

#[derive(Clone, Copy)]
pub(super) struct NodeFacts {
    pub period: usize,
    pub range: Range,
    /// Whether the value is made from a read that moves along the columns. Any other value is a scalar in a kernel.
    is_of_columns: bool,
    /// The bits for each element of the weight that storing the node takes, or storing what it is made from if that is less.
    bits: f64,
    /// Whether storing the node itself is that least way.
    is_worth_storing: bool,
}

impl Format {
    /// `None` unless the weight is made from integers of up to 8 bits, and from values that whole quads share.
    pub fn of(workshop: &mut Workshop<'_>, matrix: &Matrix<'_>) -> Option<Self> {
        let Operand { formula: original, extents, .. } = matrix.weight;
        let formula = written_out(original, |tensor| has_cheap_body(tensor) || reads_tables(tensor))?;
        let formula = with_whole_tables(&formula, original, extents, &workshop.ranges, &mut workshop.stages)?;
        if formula.reads().any(|read| !read.checks.is_empty()) {
            return None;
        }
        let facts = find_facts(workshop, matrix, &formula);
        let (each_element, scales): (Vec<Value>, Vec<Value>) =
            cut(&formula, &facts).into_iter().partition(|value| facts[value.0].period < QUAD);
        let [levels] = each_element[..] else { return None };
        let are_levels = formula.nodes[levels.0].dtype.is_integer() && facts[levels.0].range.bits() <= MAX_LEVEL_BITS;
        let bits: f64 = scales.iter().chain([&levels]).map(|value| facts[value.0].bits).sum();
        (are_levels && bits <= MAX_BITS && !matrix.would_grow(bits)).then_some(Self { formula, facts, levels, scales })
    }

    /// Stores the weight for dots, with its levels in quads.
    pub fn store_in_quads(self, stages: &mut Stages, matrix: &Matrix<'_>) -> PackedWeight {
        let range = self.facts[self.levels.0].range;
        let from_zero = self.formula.of_value(self.levels).followed_by(|builder, value| {
            let wide = builder.cast(value, DType::U32);
            builder.with_number(Op::Sub, wide, range.least)
        });
        let quads = Levels::store(stages, matrix, &from_zero, range.span(), QuadOrder { block: self.block() });
        let whole_values = self.store_whole(stages, matrix, &self.scales);
        PackedWeight { format: self, quads: Some(quads), whole_values }
    }

    /// Stores the weight to be decoded element by element. Levels that fill a byte stay bytes, which one load widens.
    pub fn store_for_decoding(self, stages: &mut Stages, matrix: &Matrix<'_>) -> PackedWeight {
        let range = self.facts[self.levels.0].range;
        if Levels::stored_bits(range.bits()) < MAX_LEVEL_BITS || !(range.fits(DType::I8) || range.fits(DType::U8)) {
            return self.store_in_quads(stages, matrix);
        }
        let whole_values = self.store_whole(stages, matrix, &[&self.scales[..], &[self.levels]].concat());
        PackedWeight { format: self, quads: None, whole_values }
    }

    fn store_whole(&self, stages: &mut Stages, matrix: &Matrix<'_>, values: &[Value]) -> FxHashMap<Value, Tensor> {
        let mut panels = FxHashMap::default();
        for &value in values {
            let NodeFacts { period, range, .. } = self.facts[value.0];
            let dtype = stored_dtype(&self.formula.nodes[value.0], range);
            let narrowed = self.formula.of_value(value).followed_by(|builder, value| builder.cast(value, dtype));
            panels.insert(value, matrix.store_values(stages, &narrowed, period));
        }
        panels
    }

    /// The elements over which no scale changes, up to a group.
    pub fn block(&self) -> usize {
        self.scales.iter().map(|scale| self.facts[scale.0].period).fold(GROUP, usize::min)
    }
}

/// The narrowest dtype that holds the node's values.
fn stored_dtype(node: &Node<Read>, range: Range) -> DType {
    let narrow = [DType::U8, DType::I8, DType::U16, DType::I16];
    narrow.into_iter().find(|&dtype| node.dtype.is_integer() && range.fits(dtype)).unwrap_or(node.dtype)
}

fn find_facts(workshop: &mut Workshop<'_>, matrix: &Matrix<'_>, formula: &Body) -> Vec<NodeFacts> {
    let weight = matrix.weight;
    let ranges = workshop.ranges.of_nodes(formula, &weight.extents);
    let mut facts: Vec<NodeFacts> = Vec::new();
    for (node, range) in formula.nodes.iter().zip(ranges) {
        let operands = || node.operands().iter().map(|operand| facts[operand.0]);
        let (indices, is_of_columns) = match &node.kind {
            Kind::Read(read) => (&read.indices[..], read.moves_with(matrix.column)),
            Kind::Index(index) | Kind::Holds(index) => (std::slice::from_ref(index), false),
            _ => (&[][..], operands().any(|operand| operand.is_of_columns)),
        };
        let of_indices = indices.iter().map(|index| workshop.periods.of(index, &weight.extents, weight.depth));
        let period = of_indices.chain(operands().map(|operand| operand.period)).fold(WHOLE_DEPTH, usize::min);

        let own_bits = if period < QUAD && node.dtype.is_integer() && range.bits() <= MAX_LEVEL_BITS {
            Levels::stored_bits(range.bits()) as f64
        } else {
            (8 * stored_dtype(node, range).bytes()) as f64 / period as f64
        };
        let operand_bits = if matches!(node.kind, Kind::Read(_)) {
            f64::INFINITY
        } else {
            operands().map(|operand| operand.bits).sum()
        };
        let is_worth_storing = is_of_columns && own_bits <= operand_bits && node.dtype != DType::Bool;
        let bits = if is_of_columns { own_bits.min(operand_bits) } else { 0.0 };
        facts.push(NodeFacts { period, range, is_of_columns, bits, is_worth_storing });
    }
    facts
}

/// The values to store: going down from the result, the first ones that are worth it.
fn cut(formula: &Body, facts: &[NodeFacts]) -> Vec<Value> {
    let mut is_needed = vec![false; formula.nodes.len()];
    is_needed[formula.results[0].0] = true;
    let mut stored = Vec::new();
    for (position, node) in formula.nodes.iter().enumerate().rev() {
        if !is_needed[position] || !facts[position].is_of_columns {
            continue;
        }
        if facts[position].is_worth_storing || matches!(node.kind, Kind::Read(_)) {
            stored.push(Value(position));
            continue;
        }
        for operand in node.operands() {
            is_needed[operand.0] = true;
        }
    }
    stored
}

/// The periods that have been found. A model's layers have the same few indices, and each search takes several proofs.
#[derive(Default)]
pub(super) struct Periods(FxHashMap<(Index, Vec<Index>, usize), usize>);

impl Periods {
    /// The longest power of two for which `index` stays the same along the axis `depth`, from any multiple of that on.
    fn of(&mut self, index: &Index, extents: &[Index], depth: usize) -> usize {
        let depth_var = Var(depth as u64);
        if !index.uses(depth_var) {
            return WHOLE_DEPTH;
        }
        let (block, place) = (Var(extents.len() as u64), Var(extents.len() as u64 + 1));
        let stays_the_same = |period: &usize| {
            let facts = Facts::of_axes(&[extents, &[extents[depth].ceil_div(*period), (*period).into()]].concat());
            !facts.simplify(&index.with(depth_var, Index::from(block) * *period + place)).uses(place)
        };
        let search = || (1..=MAX_PERIOD.ilog2()).map(|power| 1 << power).rfind(stays_the_same).unwrap_or(1);
        *self.0.entry((index.clone(), extents.to_vec(), depth)).or_insert_with(search)
    }
}

/// A weight whose narrow values are in panels.
pub(super) struct PackedWeight {
    pub format: Format,
    pub quads: Option<Levels>,
    /// The panels of the values that are not in quads.
    whole_values: FxHashMap<Value, Tensor>,
}

impl PackedWeight {
    /// Adds the formula at `own_axes`, and gives the value of each of its nodes. Those that are not used leave no trace.
    pub fn add_nodes(&self, builder: &mut Builder<Read>, matrix: &Matrix<'_>, own_axes: &[Index]) -> Vec<Value> {
        let Format { formula, facts, levels, .. } = &self.format;
        let place = |index: &Index| index.at(own_axes);
        let mut values: Vec<Value> = Vec::new();
        for (position, node) in formula.nodes.iter().enumerate() {
            let stored = if let Some(quads) = self.quads.as_ref().filter(|_| Value(position) == *levels) {
                let from_zero = quads.add_level(builder, matrix, own_axes);
                let wide = builder.cast(from_zero, if node.dtype.bytes() > 4 { node.dtype } else { DType::I32 });
                Some(builder.with_number(Op::Add, wide, facts[position].range.least))
            } else {
                let line = own_axes[matrix.weight.depth].floor_div(facts[position].period);
                self.whole_values.get(&Value(position)).map(|panels| matrix.load(builder, panels, own_axes, line))
            };
            values.push(match stored {
                Some(stored) => builder.cast(stored, node.dtype),
                None => builder.copy(node, &values, |builder, leaf| {
                    builder.push(leaf.dtype, leaf.kind.map_leaf(place, |read| Kind::Read(read.map_indices(&place))))
                }),
            });
        }
        values
    }

    /// Adds the weight's element at `own_axes`.
    pub fn add_element(&self, builder: &mut Builder<Read>, matrix: &Matrix<'_>, own_axes: &[Index]) -> Value {
        self.add_nodes(builder, matrix, own_axes)[self.format.formula.results[0].0]
    }
}
