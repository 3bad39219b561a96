//! Cuts a very long expression into stages, since a C compiler's time grows faster than a function's length.

use crate::Tensor;
use crate::code::{Builder, Kind};
use crate::index::Index;
use crate::stage::{Body, Read};

/// gcc takes about 2 s for a body of this many nodes. A shorter one stays whole, so that it needs no temporary array.
const MAX_NODES: usize = 2000;
/// About what the rules fuse into one kernel.
const PART_NODES: usize = 400;

/// `body`, over `rank` axes, reading parts of itself from the stages that `store` makes of them. No value changes.
pub(crate) fn cut(body: Body, rank: usize, store: impl Fn(Body) -> Tensor) -> Body {
    if body.nodes.len() <= MAX_NODES {
        return body;
    }
    let (mut builder, mut values, mut weights) = (Builder::default(), Vec::new(), Vec::<usize>::new());
    for node in &body.nodes {
        let mut value = builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone()));
        let mut weight = node.operands().iter().fold(1, |total, operand| total + weights[operand.0]);
        if weight > PART_NODES {
            let read = Read { tensor: store(builder.part(value)), indices: Index::axes(rank), checks: Vec::new() };
            (value, weight) = (builder.push(node.dtype, Kind::Read(read)), 1);
        }
        values.push(value);
        weights.push(weight);
    }
    builder.finish(body.results.iter().map(|result| values[result.0]).collect())
}
