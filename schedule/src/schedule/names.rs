//! The names by which traces and messages refer to stages and loops. Stored traces depend on them.

use tenweft_abi::plan::identifier;
use tenweft_abi::{Error, Result};
use tenweft_te::Tensor;

use super::{Loop, Schedule, StageId};

impl Schedule {
    /// A stage by the name that the schedule prints for it. This reaches the stages inside an operator.
    pub fn stage(&self, name: &str) -> Result<Tensor> {
        self.names.get(name).cloned().ok_or_else(|| {
            Error::invalid(format!("no stage is called `{name}`")).suggest(name, self.names.keys().map(String::as_str))
        })
    }

    /// The first tensor of every stage, inputs included: the graph's in order, and then those that primitives returned.
    pub fn stages(&self) -> Vec<Tensor> {
        self.names.values().cloned().collect()
    }

    /// Gives the tensor a unique name, and makes both lead to the stage `id`.
    pub(super) fn register(&mut self, tensor: &Tensor, id: StageId) -> String {
        let name = self.unused_name(&identifier(tensor.name()));
        self.names.insert(name.clone(), tensor.clone());
        self.by_stage.insert(tensor.stage().id, id);
        name
    }

    /// `stem`, or else `stem_2` and so on. Only namesakes count, so that other stages can change under a stored trace.
    fn unused_name(&self, stem: &str) -> String {
        let numbered = |number: usize| if number == 1 { stem.to_owned() } else { format!("{stem}_{number}") };
        let is_taken = |number: usize| {
            let name = numbered(number);
            name.is_empty() || self.names.contains_key(&name)
        };
        // A long program has thousands of namesakes, so the first free number is found by bisection.
        let mut taken = 0;
        let mut free = 1;
        while is_taken(free) {
            taken = free;
            free *= 2;
        }
        while free - taken > 1 {
            let middle = taken.midpoint(free);
            if is_taken(middle) {
                taken = middle;
            } else {
                free = middle;
            }
        }
        numbered(free)
    }

    /// How a trace writes a tensor: `name`, or `name:1` for the second tensor of a tuple.
    pub(super) fn tensor_name(&self, tensor: &Tensor) -> String {
        let stage = &self[self.id_of(tensor)];
        let name = stage.accumulator_of(tensor).map_or(&stage.name, |accumulator| &accumulator.name);
        match tensor.output() {
            0 => name.clone(),
            position => format!("{name}:{position}"),
        }
    }

    /// How a trace writes a loop: `stage.loop`.
    pub(super) fn loop_name(&self, handle: Loop) -> String {
        let stage = &self[handle.stage];
        format!("{}.{}", stage.name, stage.nest[handle.id].name)
    }

    pub(super) fn loop_names(&self, loops: &[Loop]) -> String {
        loops.iter().map(|&handle| self.loop_name(handle)).collect::<Vec<_>>().join(" ")
    }
}
