//! Makes an instance's blocks, of which there are three main kinds:
//!
//! ```text
//! tile[j] = 0                                 identity
//! tile[j] = fma(a[i, k], b[k, j], tile[j])    update
//! c[i, j] = add(tile[j], c[i, j])             merge
//! ```

use tenweft_abi::{DType, Target};
use tenweft_te::ir::{Builder, Code, Index, Kind, Node, Op, Value, Var};

use super::Draft;
use super::instance::Instance;
use super::levels::FullLoop;
use super::symbols::Buffers;
use crate::lower::ir::{Access, Block, Stmt, Teamwork};

/// Where an iteration's results go.
#[derive(Clone)]
pub(super) struct Destination {
    /// There is an access for each value of the stage's tuple.
    pub accesses: Vec<Access>,
    /// The destination holds a partial result, which new values are combined with.
    pub started: bool,
    /// How many accumulators lead to the instance's own output, this destination included. The output has depth 0.
    pub depth: usize,
    /// The loops of the reduction that have partial results of their own: the lanes, and the vectors if they are written out.
    pub partials: Vec<FullLoop>,
}

impl Destination {
    /// A destination that is overwritten.
    pub fn fresh(accesses: Vec<Access>) -> Self {
        Self { accesses, started: false, depth: 0, partials: Vec::new() }
    }

    /// A destination that is combined into.
    pub fn started(accesses: Vec<Access>) -> Self {
        Self { started: true, ..Self::fresh(accesses) }
    }

    pub fn is_accumulator(&self) -> bool {
        self.depth > 0
    }
}

/// Makes the blocks of one instance.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    instance: &'a Instance<'a>,
    buffers: &'a Buffers,
    target: &'a Target,
}

impl<'a> Blocks<'a> {
    pub fn new(draft: &'a Draft<'_>, instance: &'a Instance<'a>) -> Self {
        Self { instance, buffers: &draft.buffers, target: draft.target }
    }

    /// Sets `destination` to the reduction's identity.
    pub fn identity(self, destination: &Destination) -> Stmt {
        let mut builder = Builder::default();
        let identity = self.instance.combiner.iter().flat_map(|combiner| &combiner.identity);
        let mut values = Vec::new();
        for (access, &value) in destination.accesses.iter().zip(identity) {
            values.push(builder.push(self.buffers[access.buffer].dtype, Kind::Constant(value)));
        }
        let teamwork = if destination.is_accumulator() { self.instance.teamwork } else { Teamwork::None };
        self.finish(builder, values, &destination.accesses, teamwork)
    }

    /// Computes the instance's code, and stores it in `destination` or combines it with what is there.
    pub fn update(self, destination: &Destination) -> Stmt {
        let mut builder = Builder::default();
        let values = if destination.started {
            self.add_term(&mut builder, destination)
        } else {
            splice(&mut builder, &self.instance.code)
        };
        self.finish(builder, values, &destination.accesses, self.instance.teamwork)
    }

    /// Combines the `sources`, and stores that in `destination` or combines it with what is there.
    pub fn merge(self, sources: &[&[Access]], destination: &Destination) -> Stmt {
        let mut builder = Builder::default();
        let mut tuples: Vec<Vec<Value>> = sources.iter().map(|source| self.load(&mut builder, source)).collect();
        if destination.started {
            tuples.push(self.load(&mut builder, &destination.accesses));
        }
        // Each combination joins the end of the queue, which makes a balanced tree.
        while tuples.len() > 1 {
            let first = tuples.remove(0);
            let second = tuples.remove(0);
            tuples.push(self.combine(&mut builder, &first, &second));
        }
        self.finish(builder, tuples.remove(0), &destination.accesses, Teamwork::None)
    }

    /// Copies `from` to `to`, with the threads working together as `teamwork` says.
    pub fn copy(self, from: &[Access], to: &[Access], teamwork: Teamwork) -> Stmt {
        let mut builder = Builder::default();
        let values = self.load(&mut builder, from);
        self.finish(builder, values, to, teamwork)
    }

    pub fn load(self, builder: &mut Builder<Access>, accesses: &[Access]) -> Vec<Value> {
        accesses
            .iter()
            .map(|access| builder.push(self.buffers[access.buffer].dtype, Kind::Read(access.clone())))
            .collect()
    }

    /// The block that stores `values`.
    pub fn finish(self, builder: Builder<Access>, values: Vec<Value>, stores: &[Access], teamwork: Teamwork) -> Stmt {
        Stmt::Block(Block { teamwork, ..Block::new(builder.finish(values), stores.to_vec(), self.instance.owner) })
    }

    /// Returns the partial result in `destination`, combined with one more term.
    fn add_term(self, builder: &mut Builder<Access>, destination: &Destination) -> Vec<Value> {
        let instance = self.instance;
        // A guarded product is still one multiply-add, whose result is dropped where a guard fails.
        let (guards, term) =
            if instance.sums_products { instance.code.split_guards() } else { (Vec::new(), instance.code.clone()) };
        let ends_in_dot = matches!(term.nodes[term.results[0].0].kind, Kind::Apply(Op::Dot(_), _));
        // A chain of dots is added once its start is known, so that its nodes keep their order.
        let new = if ends_in_dot { Vec::new() } else { splice(builder, &term) };
        let old = self.load(builder, &destination.accesses);
        let mut combined = match new.first().map(|&value| builder.node(value).clone()) {
            None => vec![dots_added_to(builder, &term, old[0])],
            Some(Node { dtype, kind: Kind::Apply(Op::Mul, factors) }) if instance.sums_products => {
                vec![builder.apply(Op::Fma, dtype, &[factors[0], factors[1], old[0]])]
            }
            _ => self.combine(builder, &old, &new),
        };
        for condition in self.lane_tails(&term, destination).into_iter().chain(&guards) {
            let holds = builder.push(DType::Bool, Kind::Holds(condition.clone()));
            for (value, &old) in combined.iter_mut().zip(&old) {
                *value = builder.apply(Op::Select, builder.node(old).dtype, &[holds, *value, old]);
            }
        }
        combined
    }

    /// The conditions outside which a lane must keep its partial result, since an accumulator is stored without a mask.
    fn lane_tails(self, term: &Code<Access>, destination: &Destination) -> Vec<&'a Index> {
        let Some(lanes) = destination.partials.last() else { return Vec::new() };
        // Masked loads give 0, and so does a product of them.
        if self.instance.sums_products && !self.target.is_gpu() && has_only_masked_factors(term, lanes.var) {
            return Vec::new();
        }
        self.instance.nest.conditions.iter().filter(|condition| condition.uses(lanes.var)).collect()
    }

    fn combine(self, builder: &mut Builder<Access>, first: &[Value], second: &[Value]) -> Vec<Value> {
        let Some(combiner) = self.instance.combiner else { unreachable!("only a reduction has values to combine") };
        let arguments = [first, second].concat();
        builder.splice(&combiner.code, |builder, leaf| match leaf.kind {
            Kind::Read(position) => arguments[position],
            _ => {
                builder.push(leaf.dtype, leaf.kind.map_leaf(Index::clone, |_| unreachable!("reads are handled above")))
            }
        })
    }
}

/// Adds `code` to `builder` as it is, and returns its results.
fn splice(builder: &mut Builder<Access>, code: &Code<Access>) -> Vec<Value> {
    builder.splice(code, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone()))
}

/// Adds `term`, which is a chain of dots that starts from 0, with `sum` in place of that 0.
fn dots_added_to(builder: &mut Builder<Access>, term: &Code<Access>, sum: Value) -> Value {
    let mut first = term.results[0];
    let sum_before = |dot: Value| term.nodes[dot.0].operands()[2];
    while matches!(term.nodes[sum_before(first).0].kind, Kind::Apply(Op::Dot(_), _)) {
        first = sum_before(first);
    }
    let mut values: Vec<Value> = Vec::new();
    for (position, node) in term.nodes.iter().enumerate() {
        values.push(match &node.kind {
            Kind::Apply(op, words) if position == first.0 => {
                builder.apply(*op, node.dtype, &[values[words[0].0], values[words[1].0], sum])
            }
            _ => builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone())),
        });
    }
    values[term.results[0].0]
}

/// Whether each factor of `product` is a load that moves along with `lane`, and so gets a mask in a tail.
fn has_only_masked_factors(product: &Code<Access>, lane: Var) -> bool {
    let factors = product.nodes[product.results[0].0].operands();
    factors.iter().all(|factor| match &product.nodes[factor.0].kind {
        Kind::Read(load) => load.indices.iter().any(|index| index.stride(lane).is_some_and(|stride| stride.is(1))),
        _ => false,
    })
}
