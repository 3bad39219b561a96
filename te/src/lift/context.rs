//! Finds what the selects around a value say about indices wherever that value is used.
//!
//! In `x[i - 1].when((i >= 1) & ((j < 2) | (j > 5)), 0)`, the read is used only in one of two cases:
//!
//! ```text
//! i - 1 >= 0 and 1 - j >= 0        or        i - 1 >= 0 and j - 6 >= 0
//! ```
//!
//! A condition on data says nothing about indices. Saying less is always safe: it can refuse a right program, but it
//! cannot admit a wrong program.

use std::hash::Hash;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenweft_abi::DType;

use crate::Expr;
use crate::expr::{ExprKind, ExprNode, NodeKey};
use crate::index::Index;
use crate::op::Op;
use crate::reduction::Reduction;

/// With more cases than this, a context keeps only the conditions that all of its cases share.
const MAX_CASES: usize = 64;
/// A case keeps only this many of its innermost conditions.
const MAX_CONDITIONS: usize = 64;
/// The most nodes of a select's condition that are looked at.
const MAX_VISITS: usize = 4 * MAX_CONDITIONS;

/// What is known where a value is used: in at least one of the cases, all conditions hold.
#[derive(Clone)]
pub(super) struct Context {
    cases: Rc<[Vec<Index>]>,
}

impl Context {
    /// The context in which nothing is known.
    pub fn anywhere() -> Self {
        Self { cases: [Vec::new()].into() }
    }

    /// The context of a value that is never used.
    fn nowhere() -> Self {
        Self { cases: [].into() }
    }

    pub fn cases(&self) -> &[Vec<Index>] {
        &self.cases
    }

    /// What follows about indices where `condition` has the value `truth`. Each node that is looked at costs a visit.
    fn of_condition(condition: &Expr, truth: bool, visits_left: &mut usize) -> Self {
        if *visits_left == 0 || condition.dtype() != DType::Bool {
            return Self::anywhere();
        }
        *visits_left -= 1;
        let operands = &condition.0.operands;
        match &condition.0.kind {
            ExprKind::Constant(value) if value.is_true() != truth => Self::nowhere(),
            ExprKind::Holds(index) => {
                Self { cases: [vec![if truth { index.clone() } else { index.complement() }]].into() }
            }
            ExprKind::Apply(Op::Not) => Self::of_condition(&operands[0], !truth, visits_left),
            ExprKind::Apply(op @ (Op::And | Op::Or)) => {
                let left = Self::of_condition(&operands[0], truth, visits_left);
                let right = Self::of_condition(&operands[1], truth, visits_left);
                // A true `and`, or a false `or`, fixes both of its operands.
                if (*op == Op::And) == truth { left.and(&right) } else { left.or(&right) }
            }
            _ => Self::anywhere(),
        }
    }

    fn and(&self, inner: &Self) -> Self {
        let mut cases = Vec::new();
        for outer_case in self.cases() {
            for inner_case in inner.cases() {
                cases.push(inner_case.iter().chain(outer_case).take(MAX_CONDITIONS).cloned().collect());
            }
        }
        Self::from_cases(cases)
    }

    fn or(&self, other: &Self) -> Self {
        if Rc::ptr_eq(&self.cases, &other.cases) {
            return self.clone();
        }
        Self::from_cases([self.cases(), other.cases()].concat())
    }

    fn from_cases(mut cases: Vec<Vec<Index>>) -> Self {
        cases.sort();
        cases.dedup();
        // A case without conditions sorts first, and makes the other cases needless.
        if cases.first().is_some_and(Vec::is_empty) {
            return Self::anywhere();
        }
        if cases.len() > MAX_CASES {
            let shared = cases[0].iter().filter(|condition| cases.iter().all(|case| case.contains(condition)));
            return Self { cases: [shared.cloned().collect()].into() };
        }
        Self { cases: cases.into() }
    }
}

/// The context of each node of an expression, and of each reduction in it.
pub(super) struct Contexts {
    nodes: FxHashMap<NodeKey, Context>,
    /// One reduction can have several nodes: one for each use of an element of its tuple.
    reductions: FxHashMap<*const Reduction, Context>,
}

impl Contexts {
    /// `order` has all nodes of `roots`, each after its operands. The roots are used in the context `outer`.
    pub fn new(order: &[&ExprNode], roots: &[Expr], outer: &Context) -> Self {
        let mut nodes: FxHashMap<NodeKey, Context> = roots.iter().map(|root| (root.0.key(), outer.clone())).collect();
        let mut reductions = FxHashMap::default();
        // In reverse order, all users of a node come before the node.
        for &node in order.iter().rev() {
            let context = nodes[&node.key()].clone();
            if let ExprKind::Reduce(reduction, _) = &node.kind {
                add_use(&mut reductions, Arc::as_ptr(reduction), context.clone());
            }
            for (position, operand) in node.operands.iter().enumerate() {
                add_use(&mut nodes, operand.0.key(), operand_context(node, position, &context));
            }
        }
        Self { nodes, reductions }
    }

    pub fn of_node(&self, node: &ExprNode) -> &Context {
        &self.nodes[&node.key()]
    }

    pub fn of_reduction(&self, reduction: &Arc<Reduction>) -> &Context {
        &self.reductions[&Arc::as_ptr(reduction)]
    }
}

/// Where `node` uses its operand at `position`, if the node itself is used in `context`.
fn operand_context(node: &ExprNode, position: usize, context: &Context) -> Context {
    if !matches!(node.kind, ExprKind::Apply(Op::Select)) || position == 0 {
        return context.clone();
    }
    let is_true_side = position == 1;
    let mut visits_left = MAX_VISITS;
    context.and(&Context::of_condition(&node.operands[0], is_true_side, &mut visits_left))
}

/// Records that the value `key` is used in `context`, as well as wherever it was used before.
fn add_use<K: Eq + Hash>(contexts: &mut FxHashMap<K, Context>, key: K, context: Context) {
    contexts.entry(key).and_modify(|known| *known = known.or(&context)).or_insert(context);
}
