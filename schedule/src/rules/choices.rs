//! The rules' parameters, which a tuner may set. Each belongs to a kind of stage, and has named options.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use indexmap::IndexMap;
use tenweft_abi::fingerprint;
use tenweft_te::ir::{Form, Index, Kind, Node, Read};

use super::inline::Fusion;
use crate::Schedule;
use crate::estimate::points;
use crate::schedule::{Placement, StageId};

/// One parameter of all stages that compute the same thing from operands of the same shapes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Parameter {
    /// The stage's extents, and a hash of its code. It has no spaces.
    pub stage: String,
    /// `tile`, `fuse` and so on.
    pub name: String,
}

/// Options that replace the defaults. One that a rule does not offer is ignored.
pub type Choices = BTreeMap<Parameter, String>;

/// What a rule could have chosen for a parameter.
#[derive(Clone, Debug)]
pub struct Decision {
    /// The default, and then the rest, likeliest first.
    pub options: Vec<String>,
    /// The position of the one that was taken.
    pub taken: usize,
    /// The scalar instructions of the stages that it applies to.
    pub work: usize,
}

/// The parameters that a schedule depended on.
pub type Decisions = IndexMap<Parameter, Decision>;

/// Answers the rules' questions, and notes them.
#[derive(Default)]
pub(super) struct Picker<'a> {
    choices: Option<&'a Choices>,
    /// The key and the work of each stored stage. Empty if all defaults are taken.
    stages: Vec<(String, usize)>,
    decisions: RefCell<Decisions>,
}

impl<'a> Picker<'a> {
    pub fn new(schedule: &Schedule, fusion: &Fusion, choices: &'a Choices) -> Self {
        let describe = |id: StageId| match schedule[id].stage() {
            stage if !stage.has_loops() || schedule[id].placement != Placement::Root => Default::default(),
            stage => (key(schedule, fusion, id), points(stage).saturating_mul(fusion.cost[id.0].max(2))),
        };
        Self { choices: Some(choices), stages: schedule.ids().map(describe).collect(), ..Self::default() }
    }

    /// `default`, unless one of the `others` was chosen.
    pub fn pick<T: Display>(&self, id: StageId, name: &str, default: T, others: impl IntoIterator<Item = T>) -> T {
        let (Some(choices), Some((stage, work))) = (self.choices, self.stages.get(id.0)) else { return default };
        let mut options: IndexMap<String, T> = IndexMap::new();
        [default].into_iter().chain(others).for_each(|option| _ = options.insert(option.to_string(), option));
        let (names, mut options): (Vec<String>, Vec<T>) = options.into_iter().unzip();
        let parameter = Parameter { stage: stage.clone(), name: name.to_owned() };
        let taken = names.iter().position(|name| Some(name) == choices.get(&parameter)).unwrap_or(0);
        if let Some(option) = choices.get(&parameter) {
            tracing::debug!(stage, name, option, is_offered = names[taken] == *option, "chosen by the tuner");
        }
        let mut decisions = self.decisions.borrow_mut();
        let decision = decisions.entry(parameter).or_insert(Decision { options: names, taken, work: 0 });
        decision.work = decision.work.saturating_add(*work);
        options.swap_remove(taken)
    }

    /// `amount`, or else a chosen multiple or fraction of it.
    pub fn scale(&self, id: StageId, name: &str, amount: usize) -> usize {
        let percent = self.pick(id, name, 100, [50, 200, 25, 400]);
        (amount.saturating_mul(percent) / 100).max(1)
    }

    pub fn into_decisions(self) -> Decisions {
        self.decisions.into_inner()
    }
}

/// Records are kept under this, so it is made from text that does not depend on names, or on Rust's hashing.
fn key(schedule: &Schedule, fusion: &Fusion, id: StageId) -> String {
    let (stage, mut text) = (schedule[id].stage(), String::new());
    for body in schedule.resolved(id) {
        describe(&mut text, &body.nodes, |Read { tensor, indices, .. }| {
            let indices: Vec<Index> = indices.iter().map(|index| index - index.constant()).collect();
            format!("{:?}{indices:?}{}", tensor.extents(), fusion.is_weight[schedule.id_of(tensor).0])
        });
    }
    if let Form::Reduce { combiner, .. } = &stage.form {
        describe(&mut text, &combiner.code.nodes, usize::to_string);
    }
    let extents = stage.extents();
    let sizes: Vec<String> =
        extents.iter().map(|it| it.as_constant().map_or("n".into(), |it| it.to_string())).collect();
    format!("{}:{:016x}", sizes.join("x"), fingerprint(&text))
}

/// Constants are left out, as those in indices are, since they change no loop.
fn describe<R>(text: &mut String, nodes: &[Node<R>], read: impl Fn(&R) -> String) {
    for node in nodes {
        let what = match &node.kind {
            Kind::Constant(_) => String::new(),
            Kind::Index(index) | Kind::Holds(index) => index.to_string(),
            Kind::Read(own) | Kind::Lookup(own, _) => read(own),
            Kind::Apply(op, _) => op.name(),
        };
        let _ = write!(text, "{} {what} {:?};", node.dtype, node.operands().iter().map(|it| it.0).collect::<Vec<_>>());
    }
}
