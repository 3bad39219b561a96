//! Finds the masks that are made of positions alone, and writes them as conditions on indices.
//!
//! ```text
//! seen[i, j] = positions[j] <= positions[i]
//! y[i, j]    = select(seen[i, j], x[i, j], -inf)        y[i, j] = select(i - j >= 0, x[i, j], -inf)
//! ```

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, Scalar};

use crate::code::{Builder, Kind, Node, Value};
use crate::contraction_order::ASSUMED_SIZE;
use crate::index::{Index, Int};
use crate::op::Op;
use crate::rewrite::Dataflow;
use crate::stage::{Body, Form, Read, Stage};

/// Along a shorter axis, a mask hides too few whole tiles.
const MIN_EXTENT: Int = 128;
/// Sums of a few positions and of numbers up to this cannot wrap.
const MAX_OFFSET: Int = 1 << 32;

/// A value that depends only on the position.
#[derive(Clone)]
enum Positional {
    Number(Index),
    /// A `bool` that is true where all of the conditions hold.
    All(Vec<Index>),
    /// A `bool` that is false there.
    NotAll(Vec<Index>),
}

/// The bodies of a graph's maps and dense reductions.
#[derive(Default)]
pub(in crate::rewrite) struct Bodies {
    changed: FxHashMap<u64, Body>,
    has_masks: bool,
}

impl Bodies {
    pub fn has_masks(&self) -> bool {
        self.has_masks
    }

    pub fn is_changed(&self, stage: &Stage) -> bool {
        self.changed.contains_key(&stage.id)
    }

    pub fn of<'a>(&'a self, stage: &'a Stage) -> Option<&'a Body> {
        match &stage.form {
            Form::Map(body) | Form::Reduce { body, .. } if stage.control.is_none() => {
                Some(self.changed.get(&stage.id).unwrap_or(body))
            }
            _ => None,
        }
    }
}

/// Rewrites each select by a mask, so that it takes its first side where some conditions all hold.
pub(in crate::rewrite) fn bodies_with_plain_masks(graph: &Dataflow) -> Bodies {
    let mut bodies = Bodies::default();
    let mut of_stages: FxHashMap<u64, Positional> = FxHashMap::default();
    for stage in graph.stages.iter().map(|tensor| tensor.stage()) {
        let Some(body) = bodies.of(stage) else { continue };
        let mut formulas: Vec<Option<Positional>> = Vec::new();
        for node in &body.nodes {
            formulas.push(formula(node, &formulas, &of_stages));
        }
        if let (Form::Map(_), Some(result)) = (&stage.form, &formulas[body.results[0].0]) {
            of_stages.insert(stage.id, result.clone());
        } else if let Some(plain) = with_plain_masks(body, &formulas, stage) {
            if plain != *body {
                bodies.changed.insert(stage.id, plain);
            }
            bodies.has_masks = true;
        }
    }
    bodies
}

/// The conditions under which a select in `body` takes its first side, if they are those of a mask.
pub(super) fn mask_of_select(body: &Body, condition: Value, stage: &Stage) -> Option<Vec<Index>> {
    body.conjuncts(condition).filter(|conditions| is_mask(conditions, stage))
}

/// Whether each condition compares two long axes, as `j <= i + 3` does.
fn is_mask(conditions: &[Index], stage: &Stage) -> bool {
    let extents = stage.extents();
    let is_diagonal = |condition: &Index| {
        let vars = condition.vars();
        vars.len() == 2
            && vars.into_iter().all(|var| {
                let has_unit_stride = condition.stride(var).is_some_and(|stride| stride.is(1) || stride.is(-1));
                has_unit_stride && extents[var.0 as usize].expected(ASSUMED_SIZE as Int) >= MIN_EXTENT
            })
    };
    // Any other size, such as a window's width, may be so large that the comparison as an index would overflow.
    let lengths: Vec<Arc<str>> = extents.iter().flat_map(Index::sizes).collect();
    let has_only_lengths = |condition: &Index| condition.sizes().iter().all(|size| lengths.contains(size));
    !conditions.is_empty() && conditions.iter().all(|condition| is_diagonal(condition) && has_only_lengths(condition))
}

/// `None` if the body has no select by a mask. `formulas` has the formula of each node that has one.
fn with_plain_masks(body: &Body, formulas: &[Option<Positional>], stage: &Stage) -> Option<Body> {
    let mask_of = |node: &Node<Read>| {
        let Kind::Apply(Op::Select, operands) = &node.kind else { return None };
        let (conditions, sides) = match formulas[operands[0].0].as_ref()? {
            Positional::All(conditions) => (conditions.clone(), [operands[1], operands[2]]),
            Positional::NotAll(conditions) => (conditions.clone(), [operands[2], operands[1]]),
            Positional::Number(_) => return None,
        };
        let hides_first_side = matches!(body.nodes[sides[0].0].kind, Kind::Constant(_));
        let (conditions, sides) = match &conditions[..] {
            [only] if hides_first_side => (vec![only.complement()], [sides[1], sides[0]]),
            _ => (conditions, sides),
        };
        is_mask(&conditions, stage).then_some((conditions, sides))
    };
    body.nodes.iter().find_map(mask_of)?;

    let mut builder = Builder::default();
    let mut copies: Vec<Value> = Vec::new();
    for node in &body.nodes {
        let Some((conditions, [taken, other])) = mask_of(node) else {
            copies.push(builder.copy_unchanged(node, &copies));
            continue;
        };
        let mut all_hold = builder.push(DType::Bool, Kind::Constant(true.into()));
        for condition in conditions {
            let holds = builder.push(DType::Bool, Kind::Holds(condition));
            all_hold = builder.apply(Op::And, DType::Bool, &[all_hold, holds]);
        }
        copies.push(builder.apply(Op::Select, node.dtype, &[all_hold, copies[taken.0], copies[other.0]]));
    }
    Some(builder.finish_copy(body, &copies))
}

fn formula(
    node: &Node<Read>,
    earlier: &[Option<Positional>],
    of_stages: &FxHashMap<u64, Positional>,
) -> Option<Positional> {
    if !matches!(node.dtype, DType::I64 | DType::Bool) {
        return None;
    }
    let formula = match &node.kind {
        Kind::Constant(value) if node.dtype == DType::Bool => {
            Positional::All(Vec::new()).negated_unless(value.is_true())
        }
        Kind::Constant(Scalar::Int(number)) => Positional::Number(Int::from(*number).into()),
        Kind::Index(index) => Positional::Number(index.clone()),
        Kind::Holds(condition) => Positional::All(condition.conjuncts()),
        Kind::Read(read) if read.checks.is_empty() => of_stages.get(&read.tensor.stage().id)?.at(&read.indices),
        Kind::Apply(op, operands) => {
            let operands: Vec<&Positional> =
                operands.iter().map(|operand| earlier[operand.0].as_ref()).collect::<Option<_>>()?;
            apply(*op, &operands)?
        }
        _ => return None,
    };
    formula.is_simple().then_some(formula)
}

fn apply(op: Op, operands: &[&Positional]) -> Option<Positional> {
    use Positional::{All, NotAll, Number};
    let either = |a: &Positional, b: &Positional| {
        Some(NotAll([a.clone().negated().as_all()?, b.clone().negated().as_all()?].concat()))
    };
    Some(match (op, operands) {
        (Op::Add, [Number(a), Number(b)]) => Number(a + b),
        (Op::Sub, [Number(a), Number(b)]) => Number(a - b),
        (Op::Neg, [Number(a)]) => Number(-a),
        (Op::Le, [Number(a), Number(b)]) => All(vec![b - a]),
        (Op::Lt, [Number(a), Number(b)]) => All(vec![b - a - 1]),
        (Op::Not, [truth @ (All(_) | NotAll(_))]) => (*truth).clone().negated(),
        (Op::And, [a, b]) => All([a.as_all()?, b.as_all()?].concat()),
        (Op::Or, [a, b]) => either(a, b)?,
        // This is how `tril` and `triu` mask an array of `bool`.
        (Op::Select, [a, b, NotAll(never)]) if never.is_empty() => All([a.as_all()?, b.as_all()?].concat()),
        _ => return None,
    })
}

impl Positional {
    fn negated(self) -> Self {
        match self {
            Self::All(conditions) => Self::NotAll(conditions),
            Self::NotAll(conditions) => Self::All(conditions),
            Self::Number(_) => self,
        }
    }

    fn negated_unless(self, keeps: bool) -> Self {
        if keeps { self } else { self.negated() }
    }

    /// The conditions that all hold where the formula is true.
    fn as_all(&self) -> Option<Vec<Index>> {
        match self {
            Self::All(conditions) => Some(conditions.clone()),
            Self::NotAll(conditions) if conditions.len() == 1 => Some(vec![conditions[0].complement()]),
            _ => None,
        }
    }

    fn at(&self, indices: &[Index]) -> Self {
        let placed = |conditions: &[Index]| conditions.iter().map(|condition| condition.at(indices)).collect();
        match self {
            Self::Number(index) => Self::Number(index.at(indices)),
            Self::All(conditions) => Self::All(placed(conditions)),
            Self::NotAll(conditions) => Self::NotAll(placed(conditions)),
        }
    }

    /// Whether the formula is short, and its constants are too small to wrap.
    fn is_simple(&self) -> bool {
        let indices = match self {
            Self::Number(index) => std::slice::from_ref(index),
            Self::All(conditions) | Self::NotAll(conditions) => conditions,
        };
        let is_small = |index: &Index| {
            let are_plain = index.terms().iter().all(|term| term.coefficient.abs() == 1 && term.atoms.len() == 1);
            are_plain && index.weight() <= 4 && index.constant().abs() < MAX_OFFSET
        };
        indices.len() <= 4 && indices.iter().all(is_small)
    }
}
