//! Finds the `bf16` values that are only widened again, as between fused operators. They are rounded in their lanes of 32 bits,
//! which saves packing and unpacking those.

use tenweft_abi::DType;
use tenweft_schedule::ir::Access;
use tenweft_te::ir::{Code, Kind, Node, Op, Value};

/// For each node, the `f32` that it rounds, if it is such a value.
pub(super) fn rounded_sources(code: &Code<Access>) -> Vec<Option<Value>> {
    let cast_source = |node: &Node<Access>, to: DType| match &node.kind {
        Kind::Apply(Op::Cast, source) if node.dtype == to => Some(source[0]),
        _ => None,
    };
    let mut other_uses = code.use_counts();
    for widened in code.nodes.iter().filter_map(|node| cast_source(node, DType::F32)) {
        other_uses[widened.0] -= 1;
    }
    let rounded = |(node, other_uses): (&Node<Access>, usize)| {
        cast_source(node, DType::BF16).filter(|source| other_uses == 0 && code.nodes[source.0].dtype == DType::F32)
    };
    code.nodes.iter().zip(other_uses).map(rounded).collect()
}
