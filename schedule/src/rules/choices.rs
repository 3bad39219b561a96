//! The rules' parameters, which a tuner may set. Each belongs to a kind of stage, and has named options.
//!
//! Wherever a rule has a choice, it gives the [`Picker`] its default and the other options. Without a tuner the picker returns
//! the default, and does not even look at the others.
//!
//! Tuning records store a parameter's key, its name and the printed form of an option. So none of those three may change.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use indexmap::IndexMap;
use tenweft_abi::fingerprint;
use tenweft_te::ir::{Form, Index, Kind, Node, Read};

use super::fusion::Fusion;
use crate::Schedule;
use crate::estimate::estimate;
use crate::schedule::{Placement, StageId};

/// The percentages of a default amount that [`Picker::scale`] offers, likeliest first.
const OTHER_PERCENTAGES: [usize; 4] = [50, 200, 25, 400];

/// One parameter of all stages that compute the same thing from operands of the same shapes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Parameter {
    /// The stage's extents, and a hash of its code. It has no spaces.
    pub stage: String,
    /// `tile`, `fuse` and so on.
    pub name: String,
}

/// Options that replace the defaults. An option that a rule does not offer is ignored.
pub type Choices = BTreeMap<Parameter, String>;

/// What a rule could have chosen for a parameter.
#[derive(Clone, Debug)]
pub struct Decision {
    /// The default, and then the rest, likeliest first.
    pub options: Vec<String>,
    /// The position of the option that was taken.
    pub taken: usize,
    /// The scalar instructions of the stages that the parameter applies to.
    pub work: usize,
}

/// The parameters that a schedule depended on.
pub type Decisions = IndexMap<Parameter, Decision>;

/// Answers the rules' questions, and notes them. The default picker takes every default, and notes nothing.
#[derive(Default)]
pub(super) struct Picker<'a> {
    choices: Option<&'a Choices>,
    /// For each stage. It is empty if there are no choices.
    stages: Vec<TunedStage>,
    decisions: RefCell<Decisions>,
}

/// What a tuner is told of a stage. A stage without loops of its own has the default, since no rule asks about it.
#[derive(Default)]
struct TunedStage {
    key: String,
    work: usize,
}

impl<'a> Picker<'a> {
    pub fn new(schedule: &Schedule, fusion: &Fusion, choices: &'a Choices) -> Self {
        let mut stages = Vec::new();
        for id in schedule.ids() {
            if schedule[id].stage().has_loops() && matches!(schedule[id].placement, Placement::Root | Placement::At(..))
            {
                let work = fusion.work(schedule, id).saturating_mul(estimate(&schedule.repeats(id)));
                stages.push(TunedStage { key: key(schedule, fusion, id), work });
            } else {
                stages.push(TunedStage::default());
            }
        }
        Self { choices: Some(choices), stages, decisions: RefCell::default() }
    }

    /// Whether anything but a default can be picked.
    pub fn is_tuning(&self) -> bool {
        self.choices.is_some()
    }

    /// `default`, unless one of the `others` was chosen for the parameter `name` of the stage `id`.
    pub fn pick<T: Display>(&self, id: StageId, name: &str, default: T, others: impl IntoIterator<Item = T>) -> T {
        let Some(stage) = self.stages.get(id.0) else { return default };
        let mut options: Vec<T> = vec![default];
        options.extend(others);
        let printed = options.iter().map(T::to_string).collect();
        options.swap_remove(self.decide(stage, name, printed))
    }

    /// Notes a decision among the `printed` options, and gives the position of the option to take.
    fn decide(&self, stage: &TunedStage, name: &str, printed: Vec<String>) -> usize {
        // Options that print alike are one option to the tuner.
        let mut positions: IndexMap<String, usize> = IndexMap::new();
        for (position, option) in printed.into_iter().enumerate() {
            positions.insert(option, position);
        }
        let parameter = Parameter { stage: stage.key.clone(), name: name.to_owned() };
        let mut taken = 0;
        if let Some(option) = self.choices.and_then(|choices| choices.get(&parameter)) {
            let offered = positions.get_index_of(option);
            tracing::debug!(stage = stage.key, name, option, is_offered = offered.is_some(), "chosen by the tuner");
            taken = offered.unwrap_or(0);
        }
        let position = positions[taken];

        let mut decisions = self.decisions.borrow_mut();
        let options = positions.into_keys().collect();
        let decision = decisions.entry(parameter).or_insert(Decision { options, taken, work: 0 });
        decision.work = decision.work.saturating_add(stage.work);
        position
    }

    /// `amount`, or else a chosen multiple or fraction of it. The result is at least 1.
    pub fn scale(&self, id: StageId, name: &str, amount: usize) -> usize {
        let percentage = self.pick(id, name, 100, OTHER_PERCENTAGES);
        (amount.saturating_mul(percentage) / 100).max(1)
    }

    pub fn into_decisions(self) -> Decisions {
        self.decisions.into_inner()
    }
}

/// The key of a stage's parameters. Records are kept under it, so it depends neither on names nor on Rust's hashing.
fn key(schedule: &Schedule, fusion: &Fusion, id: StageId) -> String {
    let stage = schedule[id].stage();
    let describe_read = |read: &Read| {
        let indices: Vec<Index> = read.indices.iter().map(|index| index - index.constant()).collect();
        format!("{:?}{indices:?}{}", read.tensor.extents(), fusion.is_weight(schedule.id_of(&read.tensor)))
    };
    let mut text = String::new();
    for body in schedule.resolved(id) {
        describe(&mut text, &body.nodes, &describe_read);
    }
    if let Form::Reduce { combiner, .. } = &stage.form {
        describe(&mut text, &combiner.code.nodes, &usize::to_string);
    }
    let describe_extent = |extent: &Index| extent.as_constant().map_or("n".to_owned(), |size| size.to_string());
    let extents: Vec<String> = stage.extents().iter().map(describe_extent).collect();
    format!("{}:{:016x}", extents.join("x"), fingerprint(&text))
}

/// Appends `nodes` to `text`. Constants are left out, as those in the indices of reads are, since they change no loop.
fn describe<R>(text: &mut String, nodes: &[Node<R>], describe_read: &dyn Fn(&R) -> String) {
    for node in nodes {
        let kind = match &node.kind {
            Kind::Constant(_) => String::new(),
            Kind::Index(index) | Kind::Holds(index) => index.to_string(),
            Kind::Read(read) | Kind::Lookup(read, _) => describe_read(read),
            Kind::Apply(op, _) => op.name(),
        };
        let operands: Vec<usize> = node.operands().iter().map(|operand| operand.0).collect();
        let _ = write!(text, "{} {kind} {operands:?};", node.dtype);
    }
}
