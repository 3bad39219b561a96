//! Unrolls a short reduction into one expression, so that it can be computed where it is read.
//!
//! ```text
//! y[i] = sum over k < 3 of x[i + k]    =>    y[i] = 0 + x[i] + x[i + 1] + x[i + 2]
//! ```

use super::{Body, Form, Stage};
use crate::code::{Builder, Kind};
use crate::index::{Index, Int};

/// A reduction with more terms is better off in a loop.
const MAX_TERMS: Int = 16;

impl Stage {
    /// The code of one element, if the stage reduces single values over a small and fixed number of terms.
    pub fn written_out(&self) -> Option<Body> {
        let Form::Reduce { extents, body, combiner } = &self.form else { return None };
        let &[dtype] = &self.dtypes[..] else { return None };
        let mut term_count: Int = 1;
        for extent in extents {
            term_count = term_count.saturating_mul(extent.as_constant()?);
        }
        if self.control.is_some() || term_count > MAX_TERMS {
            return None;
        }
        let mut builder = Builder::default();
        let mut total = builder.push(dtype, Kind::Constant(combiner.identity[0]));
        for number in 0..term_count {
            let point = [Index::axes(self.shape.len()), Index::unravel(&number.into(), extents)].concat();
            let term = builder.splice_placed(body, &|index| index.at(&point), &[])[0];
            total = builder.call(&combiner.code, &[total, term])[0];
        }
        Some(builder.finish(vec![total]).with_fused_products())
    }
}
