//! Keeps a large product with a short depth out of memory, if all that comes of it is reductions.
//!
//! ```text
//! s[i, j] += q[i, d] * k[j, d]                    s[i, j] += q[i, d] * k[j, d]         computed by tiles, inside `t`
//! m[i]     = max over j of s[i, j]                t[i, e]  = online sum over j of (s[i, j], 1, v[j, e])
//! p[i, j]  = exp(s[i, j] - m[i])                  y[i, e]  = t.2[i, e] / t.1[i, e]
//! l[i]    += p[i, j]
//! y[i, e] += p[i, j] / l[i] * v[j, e]
//! ```
//!
//! A [`region`] is such a product, the element-wise stages that follow it, and the reductions that they end in, which are its
//! *sinks*. Each sink's [`term`] is written out in full. Sinks then form [`group`]s, each of which becomes one
//! [`Stream`](crate::ir::Stream) with a copy of the product. A sum that needs a maximum joins that maximum's group if its
//! exponential can be [factored](factoring).

mod by_rows;
mod factoring;
mod group;
mod hidden;
mod region;
mod term;

use rustc_hash::FxHashSet;
use tenweft_abi::Result;

use super::masks::conditions::{Bodies, bodies_with_plain_masks};
use super::rounding::Rounder;
use super::{Dataflow, Readers, Replacements};
use crate::Tensor;
use crate::contraction_order::{ASSUMED_SIZE, expected_volume};
use crate::index::{Index, Int};
use crate::stream::inner_factors;
use group::Grouping;
use region::Region;
use term::Term;

/// With fewer terms, most of a tile would be padding.
const MIN_TERMS: Int = 32;
/// A smaller product stays in a GPU's L2 cache. Only saving several launches then pays for a stream.
const MIN_ELEMENTS: f64 = (1 << 22) as f64;

/// What the pass knows of the graph.
struct Context<'a> {
    graph: &'a Dataflow,
    readers: Readers<'a>,
    masks: Bodies,
    made_from_params: FxHashSet<&'a Tensor>,
    /// The sinks that have been replaced so far.
    replaced: FxHashSet<Tensor>,
}

impl Context<'_> {
    /// Whether a stream may compute the tensor by tiles. A product of params is better computed once.
    fn can_be_inner(&self, tensor: &Tensor) -> bool {
        inner_factors(tensor.stage()).is_some()
            && !self.made_from_params.contains(tensor)
            && !self.replaced.contains(tensor)
    }
}

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let mut replacements = Replacements::default();
    let mut products: Vec<&Tensor> =
        graph.stages.iter().filter(|tensor| inner_factors(tensor.stage()).is_some()).collect();
    if products.is_empty() {
        return Ok(replacements);
    }
    products.sort_by(|a, b| expected_volume(&b.extents()).total_cmp(&expected_volume(&a.extents())));
    let mut context = Context {
        graph,
        readers: Readers::of(graph),
        masks: bodies_with_plain_masks(graph),
        made_from_params: graph.weights(),
        replaced: FxHashSet::default(),
    };
    let mut rounder = Rounder::default();
    for product in products {
        if let Some(found) = replace_sinks(&context, product, &mut rounder) {
            context.replaced.extend(found.keys().cloned());
            replacements.extend(found);
        }
    }
    Ok(replacements)
}

/// `None` unless every sink can be a stream, since the product would otherwise be stored anyway.
fn replace_sinks(context: &Context<'_>, product: &Tensor, rounder: &mut Rounder) -> Option<Replacements> {
    let region = Region::find(context, product)?;
    let terms: Vec<Term> = region.sinks.iter().map(|sink| Term::of(context, &region, sink)).collect::<Option<_>>()?;
    let shortest = terms.iter().map(Term::expected_count).min()?;
    if shortest < MIN_TERMS {
        return None;
    }
    let (features, _) = inner_factors(product.stage())?;
    let is_large = expected_volume(&product.extents()) >= MIN_ELEMENTS && shortest >= 2 * features as Int;

    let mut grouping = Grouping::new(context, &region, rounder);
    let mut partials = Vec::new();
    for (sink, term) in region.sinks.iter().zip(terms) {
        if grouping.add(term).is_none() {
            let partial = by_rows::partial(sink)?;
            grouping.add(Term::of(context, &region, &partial)?)?;
            partials.push((sink, partial));
        }
    }
    if !is_large && !grouping.has_online_product() {
        return None;
    }
    let mut replacements = grouping.replacements();
    for (sink, partial) in partials {
        let values: Vec<Tensor> =
            partial.siblings().iter().map(|tensor| replacements.remove(tensor)).collect::<Option<_>>()?;
        replacements.extend(sink.siblings().into_iter().zip(by_rows::total(sink, &values).siblings()));
    }
    Some(replacements)
}

fn expected(extent: &Index) -> Int {
    extent.expected(ASSUMED_SIZE).max(0)
}
