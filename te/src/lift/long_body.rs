//! Cuts a very long body into stages, since a C compiler's time grows faster than a function's length.
//!
//! ```text
//! y[i] = g(f(x[i]))        =>        y_part[i] = f(x[i])
//!                                    y[i]      = g(y_part[i])
//! ```
//!
//! A part is stored in its own dtype, so no value changes.

use crate::Tensor;
use crate::code::Builder;
use crate::index::Index;
use crate::stage::{Body, Read};

/// gcc takes about 2 s for a body of this many nodes. A shorter body stays whole, so that it needs no temporary array.
const MAX_NODES: usize = 2000;
/// The size of a part, which is about what the rules fuse into one kernel.
const PART_NODES: usize = 400;

/// A body with the same values as `body`, over `rank` axes, which reads its parts from the stages that `store` makes.
pub(super) fn cut(body: Body, rank: usize, store: impl Fn(Body) -> Tensor) -> Body {
    if body.nodes.len() <= MAX_NODES {
        return body;
    }
    let mut builder = Builder::default();
    let mut copies = Vec::new();
    // The weight of a value is the number of nodes that compute it, counted as if no node were shared.
    let mut weights: Vec<usize> = Vec::new();
    for node in &body.nodes {
        let copy = builder.copy_unchanged(node, &copies);
        let weight = 1 + node.operands().iter().map(|operand| weights[operand.0]).sum::<usize>();
        if weight > PART_NODES {
            let part = store(builder.part(copy));
            copies.push(builder.push_read(Read::unchecked(part, Index::axes(rank))));
            weights.push(1);
        } else {
            copies.push(copy);
            weights.push(weight);
        }
    }
    builder.finish_copy(&body, &copies)
}
