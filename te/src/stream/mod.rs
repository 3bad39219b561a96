//! Reads a reduction as a *stream*: one whose terms are made from short products, which a kernel computes a tile at a time.
//!
//! ```text
//! s[i, j] = sum over d of q[i, d] * k[j, d]                an inner product, with the operands q and k
//! r[i]    = max over j of f(s[i, j])                       a statistic of the row i
//! y[i, e] = sum over j of g(s[i, j]) * v[j, e]             an outer product, with the weights g(s) and the operand v
//! ```
//!
//! Here `i` is the axis of the *rows*, `j` that of the *terms*, and `e` that of the *width*. The axes `d` and `e` are an operand's
//! *features*. A stream's tuple may have several results of both kinds, and may be [`online`].
//!
//! The rewrite `stream_products` makes streams, the rules choose their tiles, and lowering builds their kernels.

pub(crate) mod online;

use tenweft_abi::DType;

use crate::Tensor;
use crate::code::{Builder, Kind, Value};
use crate::contraction_order::ASSUMED_SIZE;
use crate::index::{Facts, Index, Var};
use crate::op::Op;
use crate::product::Product;
use crate::stage::{Body, Combiner, Form, Read, Stage};

/// The most features of an operand. A warp keeps 16 rows of so many sums in half of its registers.
const MAX_FEATURES: usize = 256;
/// With this many bytes for one row of each operand, or two if it moves with the terms, tiles of 16 rows fit every CUDA GPU.
const MAX_ROW_BYTES: usize = 5 << 10;
/// What padding may add to the features of a row.
const PADDING_FEATURES: usize = 24;

/// A reduction, seen as a stream.
pub struct Stream<'a> {
    /// The code of one term.
    pub body: &'a Body,
    /// The extent of each axis: first those of the result, and then those that are reduced.
    pub extents: Vec<Index>,
    /// The axis of the result along which most results share the operands that move with the terms.
    pub rows: Option<usize>,
    /// The axis of the result that no inner product moves with.
    pub width: Option<usize>,
    /// The longest of the reduced axes.
    pub terms: usize,
    /// Unless these conditions hold, a term is the combiner's identity. They are the same for all rows, and all along the width.
    pub guards: Vec<Index>,
    /// The distinct operands of all products.
    pub operands: Vec<StreamOperand>,
    /// The products that the terms are made from.
    pub inner_products: Vec<InnerProduct<'a>>,
    /// There is one for each of the stage's tensors.
    pub results: Vec<StreamResult>,
    /// Set for an online stream, whose first result is the peak. It is the node of `body` that is relative to the peak.
    pub exponential: Option<Value>,
    /// How the statistics are combined, apart from an online stream's peak.
    pub statistics_combiner: Combiner,
}

/// A matrix that a kernel keeps a tile of.
#[derive(PartialEq)]
pub struct StreamOperand {
    /// An element, over the stream's axes and then one more for the features.
    pub element: Body,
    /// The extent of the features.
    pub features: usize,
    /// Whether the matrix has a line for each term. Otherwise it has one for each row.
    pub moves_with_terms: bool,
}

/// What a factor has been rounded to, and so which matrix instruction can take it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Digits {
    /// The factor is any `f32`.
    All,
    /// The factor is an `f16` or a `bf16` that is widened, or for `f32` is rounded to TF32.
    Of(DType),
}

/// One factor of a product.
#[derive(Clone, Copy)]
pub struct StreamFactor {
    /// The position among the stream's operands.
    pub operand: usize,
    /// How the operand's elements become the factor.
    pub digits: Digits,
}

/// A read of a product that the kernel computes.
pub struct InnerProduct<'a> {
    /// The product's stage.
    pub tensor: &'a Tensor,
    /// The node of the stream's body that reads it.
    pub value: Value,
    /// The factor that has a line for each row.
    pub left: StreamFactor,
    /// The factor that has a line for each term.
    pub right: StreamFactor,
}

/// One element of a stream's tuple. Its values are nodes of the stream's body.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum StreamResult {
    /// A result that is the same all along the width.
    Statistic { term: Value },
    /// A sum of weights times an operand. `weight` is the value before it is widened or rounded as `digits` says.
    Product { weight: Value, digits: Digits, right: StreamFactor },
}

impl Digits {
    /// The digits of the factor `value`, and the value that it is widened or rounded from.
    pub(crate) fn of(body: &Body, value: Value) -> (Self, Value) {
        match &body.nodes[value.0].kind {
            Kind::Apply(Op::Tf32, source) => (Self::Of(DType::F32), source[0]),
            Kind::Apply(Op::Cast, source) => match body.nodes[source[0].0].dtype {
                half @ (DType::F16 | DType::BF16) => (Self::Of(half), source[0]),
                _ => (Self::All, value),
            },
            _ => (Self::All, value),
        }
    }
}

/// The two factors of a stage that can be an inner product: a plain sum in `f32` over a few features.
pub(crate) fn inner_factors(stage: &Stage) -> Option<(usize, [Value; 2])> {
    let product = Product::of(stage)?;
    product.factors()?;
    let [features] = &product.extents()[stage.shape.len()..] else { return None };
    let is_plain = stage.dtypes == [DType::F32] && stage.stored_inputs.is_empty() && stage.control.is_none();
    let body = stage.form.bodies()[0];
    let factors = body.nodes[body.results[0].0].operands();
    is_plain.then_some((feature_count(features)?, [factors[0], factors[1]]))
}

fn feature_count(extent: &Index) -> Option<usize> {
    usize::try_from(extent.as_constant()?).ok().filter(|count| (2..=MAX_FEATURES).contains(count))
}

/// The one of `axes` that is expected to have the most iterations.
pub(crate) fn longest(axes: impl Iterator<Item = usize>, extents: &[Index]) -> Option<usize> {
    axes.max_by_key(|&axis| extents[axis].expected(ASSUMED_SIZE))
}

impl<'a> Stream<'a> {
    /// `None` unless the stage reduces [transient](Stage::is_transient) products, in a way that a GPU has room for.
    pub fn of(stage: &'a Stage) -> Option<Self> {
        let Form::Reduce { body, combiner, .. } = &stage.form else { return None };
        let inner_reads: Vec<&Read> = body.reads().filter(|read| read.tensor.stage().is_transient).collect();
        if inner_reads.is_empty() {
            return None;
        }
        let extents = stage.extents();
        let rank = stage.shape.len();
        let is_shared_by_products = |&axis: &usize| inner_reads.iter().all(|read| !read.moves_with(axis));
        let mut stream = Self {
            body,
            rows: None,
            width: (0..rank).filter(|&axis| !extents[axis].is(1)).rfind(is_shared_by_products),
            terms: longest(rank..extents.len(), &extents)?,
            extents,
            guards: Vec::new(),
            operands: Vec::new(),
            inner_products: Vec::new(),
            results: Vec::new(),
            exponential: None,
            statistics_combiner: combiner.clone(),
        };
        for read in inner_reads {
            stream.add_inner_product(read, rank)?;
        }
        stream.add_results(combiner, rank)?;

        let is_row_axis = |&axis: &usize| Some(axis) != stream.width && stream.shares_terms_along(axis);
        stream.rows = longest((0..rank).filter(is_row_axis), &stream.extents);
        stream.fits().then_some(stream)
    }

    /// The extent of the width, which is 1 if there is no such axis.
    pub fn width_extent(&self) -> usize {
        self.width.and_then(|axis| feature_count(&self.extents[axis])).unwrap_or(1)
    }

    /// How many of the results are outer products.
    pub fn outer_product_count(&self) -> usize {
        self.results.iter().filter(|result| matches!(result, StreamResult::Product { .. })).count()
    }

    /// The digits of the two factors of each product, inner or outer.
    pub fn digits_of_products(&self) -> Vec<[Digits; 2]> {
        let mut all: Vec<[Digits; 2]> =
            self.inner_products.iter().map(|inner| [inner.left.digits, inner.right.digits]).collect();
        for result in &self.results {
            if let StreamResult::Product { digits, right, .. } = result {
                all.push([*digits, right.digits]);
            }
        }
        all
    }

    /// Whether the operands so far that move with the terms are the same all along an `axis` of the result, which has several iterations.
    fn shares_terms_along(&self, axis: usize) -> bool {
        let mut moving = self.operands.iter().filter(|operand| operand.moves_with_terms);
        !self.extents[axis].is(1) && moving.all(|operand| !operand.element.uses_axis(axis))
    }

    fn add_inner_product(&mut self, read: &'a Read, rank: usize) -> Option<()> {
        let stage = read.tensor.stage();
        let (features, factors) = inner_factors(stage)?;
        let mut axes = read.indices.clone();
        axes.push(Index::axis(self.extents.len()));

        let mut sides = factors.map(|factor| {
            let (digits, stored) = Digits::of(stage.form.bodies()[0], factor);
            let mut builder = Builder::default();
            let element =
                builder.splice_placed(&stage.form.bodies()[0].of_value(stored), &|index| index.at(&axes), &read.checks);
            (digits, builder.finish(element))
        });
        // The read's checks may use any axis, so the sides are told apart by where their elements are.
        let moves_with = |element: &Body, axis: usize| {
            element.reads().any(|read| read.moves_with(axis))
                || element.index_values().any(|index| index.uses(Var(axis as u64)))
        };
        sides.sort_by_key(|(_, element)| moves_with(element, self.terms));
        let [(left_digits, left), (right_digits, right)] = sides;
        let left = left.map_reads(&mut |element| {
            let checks = element
                .checks
                .iter()
                .filter(|check| !read.checks.contains(check) || !check.uses(Var(self.terms as u64)));
            Read { checks: checks.cloned().collect(), ..element.clone() }
        });
        let left = self.add_operand(&left, features, left_digits, false);
        if (rank..self.extents.len()).any(|axis| self.operands[left.operand].element.uses_axis(axis)) {
            return None;
        }
        let right = self.add_operand(&right, features, right_digits, true);
        let value = Value(self.body.nodes.iter().position(|node| node.read() == Some(read))?);
        self.inner_products.push(InnerProduct { tensor: &read.tensor, value, left, right });
        Some(())
    }

    /// `element` is over the stream's axes and the features.
    fn add_operand(&mut self, element: &Body, features: usize, digits: Digits, moves_with_terms: bool) -> StreamFactor {
        let extents = [&self.extents[..], &[features.into()]].concat();
        let element = element.at(&Index::axes(extents.len()), &Facts::of_axes(&extents));
        let operand = StreamOperand { element, features, moves_with_terms };
        let known = self.operands.iter().position(|other| *other == operand);
        let position = known.unwrap_or(self.operands.len());
        if known.is_none() {
            self.operands.push(operand);
        }
        StreamFactor { operand: position, digits }
    }

    fn add_results(&mut self, combiner: &Combiner, rank: usize) -> Option<()> {
        let terms = self.strip_guards(combiner, rank);
        let is_online = terms.len() > 1 && *combiner == online::combiner(terms.len() - 1);
        if is_online {
            self.exponential = Some(online::find_exponential(self.body, terms[0])?);
        }
        let adds = is_online || *combiner == Combiner::of_sums(terms.len());
        for term in terms {
            let result = match self.width.filter(|&width| self.body.of_value(term).uses_axis(width)) {
                Some(width) if adds => self.outer_product(term, width)?,
                Some(_) => return None,
                None => StreamResult::Statistic { term },
            };
            self.results.push(result);
        }
        if adds {
            let sums = self.results.len() - self.outer_product_count() - usize::from(is_online);
            self.statistics_combiner = Combiner::of_sums(sums);
        }
        (self.width.is_none() || self.outer_product_count() > 0).then_some(())
    }

    /// Notes the conditions around all of the body's results, which `rfactor` puts there. Returns the values inside them.
    ///
    /// A kernel also applies those to the operands that its rows share, so a mask of the rows or the width stays in the terms.
    fn strip_guards(&mut self, combiner: &Combiner, rank: usize) -> Vec<Value> {
        let nodes = &self.body.nodes;
        let mut terms = self.body.results.clone();
        loop {
            let guarded = terms.iter().zip(&combiner.identity).map(|(term, &identity)| {
                let Kind::Apply(Op::Select, operands) = &nodes[term.0].kind else { return None };
                let Kind::Holds(guard) = &nodes[operands[0].0].kind else { return None };
                (nodes[operands[2].0].kind == Kind::Constant(identity)).then_some((guard, operands[1]))
            });
            let Some(guarded) = guarded.collect::<Option<Vec<_>>>() else { return terms };
            let guard = guarded[0].0;
            let varies_in_block = (0..rank).any(|axis| guard.uses(Var(axis as u64)) && self.shares_terms_along(axis));
            if varies_in_block || guarded.iter().any(|(other, _)| *other != guard) {
                return terms;
            }
            self.guards.push(guard.clone());
            terms = guarded.into_iter().map(|(_, term)| term).collect();
        }
    }

    fn outer_product(&mut self, term: Value, width: usize) -> Option<StreamResult> {
        let Kind::Apply(Op::Mul, factors) = &self.body.nodes[term.0].kind else { return None };
        let uses_width = |factor: Value| self.body.of_value(factor).uses_axis(width);
        let (weight, right) = match [uses_width(factors[0]), uses_width(factors[1])] {
            [false, true] => (factors[0], factors[1]),
            [true, false] => (factors[1], factors[0]),
            _ => return None,
        };
        let (digits, weight) = Digits::of(self.body, weight);
        let (right_digits, right) = Digits::of(self.body, right);
        let element = self.body.of_value(right);
        if element.reads().any(|read| read.tensor.stage().is_transient) {
            return None;
        }
        let mut axes = Index::axes(self.extents.len());
        axes[width] = Index::axis(self.extents.len());
        let element = element.at(&axes, &Facts::default());
        let right = self.add_operand(&element, feature_count(&self.extents[width])?, right_digits, true);
        Some(StreamResult::Product { weight, digits, right })
    }

    /// Whether the smallest tile fits the registers and the shared memory.
    fn fits(&self) -> bool {
        let mut row_bytes = 0;
        for operand in &self.operands {
            let copies = if operand.moves_with_terms { 2 } else { 1 };
            row_bytes += copies * (operand.features + PADDING_FEATURES) * operand.element.dtype().bytes();
        }
        row_bytes <= MAX_ROW_BYTES && self.outer_product_count() * self.width_extent() <= MAX_FEATURES
    }
}
