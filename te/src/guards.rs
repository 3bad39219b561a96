//! Guards: conditions on indices around a whole value, which is 0 where a guard fails.
//!
//! The value `(w[k] * x[i - k]).when(i - k >= 0, 0)` has the guard `i - k`, around the product `w[k] * x[i - k]`.
//!
//! The gradient of a window reads copies with zeros around them, so that its loops need no tails. It guards its terms
//! all the same, since 0 times an infinity is NaN. Such a *padding guard* changes a sum only if the sum would be NaN
//! without the guard, so a kernel may leave the guard out, and sum again if it finds a NaN.

use tenweft_abi::{DType, Scalar};

use crate::code::{Builder, Code, Kind, Value};
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Body, Form, Read, Stage};

impl<R: Clone + Eq + std::hash::Hash> Code<R> {
    /// The guards around the code's only result, each of which must be at least 0, and the code of the value inside.
    pub fn split_guards(&self) -> (Vec<Index>, Self) {
        let mut guards = Vec::new();
        let [mut value] = self.results[..] else { return (guards, self.clone()) };
        while let Kind::Apply(Op::Select, operands) = &self.nodes[value.0].kind
            && matches!(self.nodes[operands[2].0].kind, Kind::Constant(zero) if zero == Scalar::Float(0.0))
            && let Some(conditions) = self.conjuncts(operands[0])
        {
            guards.extend(conditions);
            value = operands[1];
        }
        (guards, Self { nodes: self.nodes.clone(), results: vec![value] }.map(Kind::clone))
    }

    /// The indices that are all at least 0 exactly where `condition` holds, or `None` if it is not such a conjunction.
    pub(crate) fn conjuncts(&self, condition: Value) -> Option<Vec<Index>> {
        let mut conjuncts = Vec::new();
        let mut pending = vec![condition];
        while let Some(value) = pending.pop() {
            match &self.nodes[value.0].kind {
                Kind::Holds(index) => conjuncts.push(index.clone()),
                // The limit keeps a DAG of shared operands from unfolding into a huge tree.
                Kind::Apply(Op::And, operands) if conjuncts.len() + pending.len() < self.nodes.len() => {
                    pending.extend(operands)
                }
                _ => return None,
            }
        }
        Some(conjuncts)
    }

    /// The same code, with `guards` around its only result.
    pub fn guarded(&self, guards: &[Index]) -> Self {
        let mut builder = Builder::default();
        let mut value = builder.splice(self, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone()))[0];
        let dtype = builder.node(value).dtype;
        for guard in guards {
            let holds = builder.push(DType::Bool, Kind::Holds(guard.clone()));
            let zero = builder.push(dtype, Kind::Constant(Scalar::Int(0)));
            value = builder.apply(Op::Select, dtype, &[holds, value, zero]);
        }
        builder.finish(vec![value])
    }
}

impl Body {
    /// The code of the value that the result is cast from. It may have dead nodes.
    fn without_casts(&self) -> Self {
        let mut value = self.results[0];
        while let Kind::Apply(Op::Cast, source) = &self.nodes[value.0].kind {
            value = source[0];
        }
        Self { nodes: self.nodes.clone(), results: vec![value] }
    }
}

impl Stage {
    /// `body` without its padding guards, or `None` unless the stage sums products and `body` has such guards.
    ///
    /// `body` is the stage's own body, perhaps with other stages inlined into it.
    pub fn without_padding_guards(&self, body: &Body) -> Option<Body> {
        let Form::Reduce { body: term, combiner, .. } = &self.form else { return None };
        let (term_guards, product) = term.split_guards();
        if term_guards.is_empty() || !combiner.is_sum() || !product.multiplies_two_elements() {
            return None;
        }
        let padding_guards = guards_of_factors(&product);
        let (mut guards, unguarded) = body.split_guards();
        if !guards.iter().any(|guard| padding_guards.contains(guard)) {
            return None;
        }
        guards.retain(|guard| !padding_guards.contains(guard));
        Some(unguarded.guarded(&guards))
    }

    /// `body` as a bare product, if the stage sums it, and it has guards that fail only where both factors leave their tensors.
    ///
    /// `rfactor` makes such guards for a last part that is short. A kernel that reads zeros outside the tensors needs none.
    pub fn without_bounds_guards(&self, body: &Body) -> Option<Body> {
        let (guards, product) = body.split_guards();
        let is_sum = matches!(&self.form, Form::Reduce { combiner, .. } if combiner.is_sum());
        let is_bounded_alike = |read: &Read| {
            let is_inside = Index::inside(&read.indices, &read.tensor.extents());
            guards.iter().chain(&read.checks).all(|condition| is_inside.contains(condition))
        };
        if guards.is_empty() || !is_sum || !product.multiplies_two_elements() || !product.reads().all(is_bounded_alike)
        {
            return None;
        }
        Some(product.map_reads(&mut |read| Read::unchecked(read.tensor.clone(), read.indices.clone())))
    }
}

/// The guards in the definitions of the tensors that `product` reads. Where one of them fails, a factor is 0.
fn guards_of_factors(product: &Body) -> Vec<Index> {
    let mut guards = Vec::new();
    for read in product.reads() {
        if let Form::Map(factor) = &read.tensor.stage().form {
            let (factor_guards, _) = factor.without_casts().split_guards();
            guards.extend(factor_guards.iter().map(|guard| guard.at(&read.indices)));
        }
    }
    guards
}
