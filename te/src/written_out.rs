//! A short reduction as one expression, so that it can be computed where it is read.

use crate::code::{Builder, Kind, Value};
use crate::index::{Index, Int};
use crate::stage::{Body, Form, Read, Stage};

/// More terms are better off in a loop.
const MAX_TERMS: Int = 16;

impl Stage {
    /// The code of one element, if this reduces single values over a few terms, and their number is fixed.
    pub fn written_out(&self) -> Option<Body> {
        let (Form::Reduce { extents, body, combiner }, None, [dtype]) = (&self.form, &self.control, &self.dtypes[..])
        else {
            return None;
        };
        let extents: Vec<Int> = extents.iter().map(Index::as_constant).collect::<Option<_>>()?;
        let terms = extents.iter().copied().fold(1, Int::saturating_mul);
        if terms > MAX_TERMS {
            return None;
        }
        let mut builder = Builder::default();
        let mut total = builder.push(*dtype, Kind::Constant(combiner.identity[0]));
        for number in 0..terms {
            let mut point = Index::axes(self.shape.len());
            let mut rest = number;
            for extent in extents.iter().rev() {
                point.insert(self.shape.len(), (rest % extent).into());
                rest /= extent;
            }
            let pair = [total, term_at(&mut builder, body, &point)];
            total = builder.splice(&combiner.code, |builder, node| match node.kind {
                Kind::Read(position) => pair[position],
                _ => builder.push(node.dtype, node.kind.map_leaf(Index::clone, |_| unreachable!("it is not a read"))),
            })[0];
        }
        Some(builder.finish(vec![total]).with_fused_products())
    }
}

fn term_at(builder: &mut Builder<Read>, body: &Body, point: &[Index]) -> Value {
    let place = |indices: &[Index]| indices.iter().map(|index| index.at(point)).collect();
    let placed = |read: &Read| {
        Kind::Read(Read { tensor: read.tensor.clone(), indices: place(&read.indices), checks: place(&read.checks) })
    };
    builder.splice(body, |builder, node| builder.push(node.dtype, node.kind.map_leaf(|index| index.at(point), placed)))
        [0]
}
