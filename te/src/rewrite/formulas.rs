//! Writes a chain of cheap element-wise stages out as one formula, as the decoding of a quantized weight usually is.

use crate::Tensor;
use crate::code::{Builder, Kind, Node};
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Body, Form, Read, Stage};

/// The most nodes of a formula. Unpacking nibbles with 6-bit scales and minima takes about half as many.
const MAX_NODES: usize = 128;
/// The most stages in a row that a formula is made of.
const MAX_DEPTH: usize = 16;

/// The body of an element-wise stage that reads no padding, looks nothing up, and calls no costly function.
pub(super) fn cheap_body(stage: &Stage) -> Option<&Body> {
    let Form::Map(body) = &stage.form else { return None };
    let is_plain = stage.stored_inputs.is_empty() && !stage.is_read_by_host() && !stage.is_layout;
    (is_plain && is_cheap(body)).then_some(body)
}

/// Whether the code is short, reads no padding, and calls no costly function.
pub(super) fn is_cheap(body: &Body) -> bool {
    let has_padding = body.reads().any(|read| !read.checks.is_empty());
    let is_costly =
        |node: &Node<Read>| matches!(node.kind, Kind::Apply(op, _) if op.is_real_function() || op == Op::Pow);
    !has_padding && body.nodes.len() <= MAX_NODES && !body.nodes.iter().any(is_costly)
}

pub(super) fn has_cheap_body(tensor: &Tensor) -> bool {
    cheap_body(tensor.stage()).is_some()
}

/// `body` with the bodies of the chosen maps in place of their reads, and so on in those. `None` if that formula is long.
///
/// A chosen map must be [cheap](is_cheap). A table that data indexes stays as it is.
pub(super) fn written_out(body: &Body, is_chosen: impl Fn(&Tensor) -> bool) -> Option<Body> {
    let mut formula = body.clone();
    for _ in 0..MAX_DEPTH {
        if formula.nodes.len() > MAX_NODES {
            return None;
        }
        let tables: Vec<&Read> = formula.lookups().collect();
        let is_expanded = |read: &Read| is_chosen(&read.tensor) && !tables.contains(&read);
        if !formula.reads().any(is_expanded) {
            return Some(formula);
        }
        let mut builder = Builder::default();
        let results = builder.splice(&formula, |builder, leaf| match &leaf.kind {
            Kind::Read(read) if is_expanded(read) => {
                let inner = read.tensor.stage().form.bodies()[0];
                builder.splice(inner, |builder, leaf| builder.push(leaf.dtype, placed(leaf, read)))[0]
            }
            other => builder.push(leaf.dtype, other.clone()),
        });
        formula = builder.finish(results);
    }
    None
}

/// A leaf of a formula that has no checks, when the formula computes the element that `element` reads.
pub(super) fn placed(leaf: &Node<Read>, element: &Read) -> Kind<Read> {
    let place = |index: &Index| index.at(&element.indices);
    leaf.kind.map_leaf(place, |read| {
        let indices = read.indices.iter().map(place).collect();
        Kind::Read(Read { tensor: read.tensor.clone(), indices, checks: element.checks.clone() })
    })
}
