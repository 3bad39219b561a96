//! Weights whose levels pick their values from a small table, as those of NF4 do. The table then stays in registers.
//!
//! A lookup at an offset of `u32` says that the offset is less than [`TABLE_LENGTH`], and that so many elements follow.

use tenweft_abi::DType;

use super::ranges::Ranges;
use super::stages::Stages;
use crate::Tensor;
use crate::code::{Builder, Kind, Value};
use crate::graph::Graph;
use crate::index::{Index, Int};
use crate::rewrite::code::code;
use crate::rewrite::formulas::is_cheap;
use crate::stage::{Body, Form, Read};

/// The elements of `f32` that fill two of AVX2's registers.
const TABLE_LENGTH: Int = 16;

/// Whether the tensor is a cheap formula, but for lookups in small tables.
pub(super) fn reads_tables(tensor: &Tensor) -> bool {
    let stage = tensor.stage();
    let Form::Map(body) = &stage.form else { return false };
    let is_table = |read: &Read| {
        let [length] = &read.tensor.extents()[..] else { return false };
        let is_short = length.as_constant().is_some_and(|length| (1..=TABLE_LENGTH).contains(&length));
        is_short && read.indices[0].is(0) && read.tensor.dtype().arithmetic() == DType::F32
    };
    is_cheap(body) && !stage.is_read_by_host() && body.lookups().next().is_some() && body.lookups().all(is_table)
}

/// `formula`, which is `original` written out, with its lookups in whole tables. `None` if an offset may lie outside such a table.
pub(super) fn with_whole_tables(
    formula: &Body,
    original: &Body,
    extents: &[Index],
    ranges: &Ranges,
    stages: &mut Stages,
) -> Option<Body> {
    if formula.lookups().next().is_none() {
        return Some(formula.clone());
    }
    // A bad index must still fail the call, so a table takes over the assertion of the stage that read it. It can hold only one.
    let sources: Vec<Tensor> = original.reads().map(|read| read.tensor.clone()).collect();
    let readers: Vec<Tensor> = Graph::stages_of(&sources).into_iter().filter(reads_tables).collect();
    let [reader] = &readers[..] else { return None };

    let ranges = ranges.of_nodes(formula, extents);
    let mut builder = Builder::default();
    let mut values: Vec<Value> = Vec::new();
    for node in &formula.nodes {
        let Kind::Lookup(start, offset) = &node.kind else {
            values.push(builder.copy_unchanged(node, &values));
            continue;
        };
        if ranges[offset.0].least < 0 || ranges[offset.0].most >= TABLE_LENGTH {
            return None;
        }
        let element = code(|builder| {
            let stored = builder.element(&start.tensor, vec![Index::axis(0).lesser(&start.tensor.extents()[0] - 1)]);
            builder.cast(stored, DType::F32)
        });
        let table =
            stages.checked_layout(start.tensor.name(), vec![TABLE_LENGTH.into()], element, reader.stage().assertion());
        let first = builder.element(&table, vec![0.into()]);
        let offset = builder.cast(values[offset.0], DType::U32);
        let wide = builder.lookup(first, offset);
        values.push(builder.cast(wide, node.dtype));
    }
    Some(builder.finish_copy(formula, &values))
}
