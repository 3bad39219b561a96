//! Gives each array its storage. An input, a param or an output has its own, and any other array a slot of its phase's arena.
//!
//! An array holds its slot from the launch that first uses it to the launch that last does:
//!
//! ```text
//! a = f(x)        a takes slot 0
//! b = g(a)        b takes slot 1, and then slot 0 is free
//! c = h(b)        c takes slot 0
//! ```

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::plan::{self, Argument, Assertion, Exchange, Formula, Loop, Measurement, Phase, Storage, Stride};
use tenweft_te::Tensor;
use tenweft_te::ir::{Facts, Form, Graph, Index, Recurrence, RecurrenceId};

use crate::lower::collect::{Array, Launch, Repeated, Work};

/// How many free slots are tried for an array, which keeps planning linear.
const SEARCHED_SLOTS: usize = 16;

/// Plans `bind` and then the call. Time counts launches through both.
pub(super) struct Planner<'a> {
    graph: &'a Graph,
    storage: FxHashMap<Array, Storage>,
    last_use: FxHashMap<&'a Array, usize>,
    time: usize,
    /// The position in its phase of each recurrence's loop.
    loop_positions: FxHashMap<RecurrenceId, usize>,
    /// The positions of the loops around the launch that is being planned.
    open_loops: Vec<usize>,
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, at_bind: &[&'a Launch], in_call: &[&'a Launch]) -> Self {
        let mut planner = Self {
            graph,
            storage: FxHashMap::default(),
            last_use: FxHashMap::default(),
            time: 0,
            loop_positions: FxHashMap::default(),
            open_loops: Vec::new(),
        };
        planner.add_ports(&graph.inputs, Storage::Input);
        planner.add_ports(&graph.fixed(), Storage::Param);
        planner.add_ports(&graph.outputs, Storage::Output);
        for (time, launch) in at_bind.iter().chain(in_call).enumerate() {
            for array in launch.arrays() {
                planner.last_use.insert(array, time);
            }
        }
        planner
    }

    fn add_ports(&mut self, tensors: &[Tensor], storage: fn(usize) -> Storage) {
        for (position, tensor) in tensors.iter().enumerate() {
            self.storage.insert(Array::Tensor(tensor.clone()), storage(position));
        }
    }

    /// `in_slot` names a slot of this phase. The `lasting` arrays outlive the phase, so each gets a new slot of just its size.
    pub fn phase(&mut self, launches: &[&Launch], in_slot: fn(usize) -> Storage, lasting: &FxHashSet<&Array>) -> Phase {
        let mut phase = Phase::default();
        let mut slots = Slots::default();
        // The slots that will be free after their arrays' last use.
        let mut borrowed: FxHashMap<&Array, usize> = FxHashMap::default();
        for launch in launches {
            for array in launch.arrays() {
                if !self.storage.contains_key(array) {
                    // The slots of a state trade their memory, so they must keep one size, and are never shared.
                    let is_state = matches!(array, Array::State(_));
                    let is_new = is_state || lasting.contains(array);
                    let slot = if is_new { slots.add(array.bytes()) } else { slots.take(array.bytes()) };
                    if !is_state {
                        borrowed.insert(array, slot);
                    }
                    self.storage.insert(array.clone(), in_slot(slot));
                }
            }
            if launch.failure.is_some() {
                // A GPU reads assertions only at the end, so that nothing waits between its kernels.
                for array in launch.written_arrays() {
                    borrowed.remove(array);
                }
            }
            for array in launch.arrays() {
                if self.last_use[array] == self.time
                    && let Some(slot) = borrowed.remove(array)
                {
                    slots.free.push(slot);
                }
            }

            match &launch.work {
                Work::Kernel(kernel) => phase.launches.push(self.launch(*kernel, launch)),
                Work::Exchange(result) => phase.exchanges.push(self.exchange(result, launch, phase.launches.len())),
                Work::StartOfStep(repeated) => self.start_loop(repeated, &mut phase),
                Work::EndOfStep => {
                    if let Some(position) = self.open_loops.pop() {
                        phase.loops[position].launches.end = phase.launches.len();
                    }
                }
            }
            if let Some(name) = &launch.measures {
                slots.sealed = slots.bytes.len();
                phase.measurements.push(Measurement {
                    launch: phase.launches.len() - 1,
                    argument: launch.operands.iter().position(|operand| operand.written).unwrap_or_default(),
                    size: self.graph.size_position(name),
                    slots: slots.sealed,
                });
            }
            self.time += 1;
        }
        phase.slots = self.formulas(&slots.bytes);
        phase
    }

    fn start_loop(&mut self, repeated: &Repeated, phase: &mut Phase) {
        let recurrence = Recurrence::of(&repeated.owner);
        // A state that has no elements may have no launch, and so no slot.
        let slot = |tensor: &Tensor| match self.storage.get(&Array::State(tensor.clone())) {
            Some(&Storage::Temporary(slot)) => Some(slot),
            _ => None,
        };
        let swaps = recurrence.states.iter().filter_map(|state| Some([slot(&state.current)?, slot(&state.next)?]));
        phase.loops.push(Loop {
            launches: phase.launches.len()..phase.launches.len(),
            steps: self.graph.formula(&recurrence.length),
            swaps: swaps.collect(),
            running: self.graph.flag_to_stop_by(&repeated.owner).and_then(slot),
            has_independent_tasks: repeated.has_independent_tasks,
        });
        self.loop_positions.insert(recurrence.id, phase.loops.len() - 1);
        self.open_loops.push(phase.loops.len() - 1);
    }

    fn formulas(&self, indices: &[Index]) -> Vec<Formula> {
        indices.iter().map(|index| self.graph.formula(index)).collect()
    }

    fn arguments(&self, launch: &Launch) -> Vec<Argument> {
        let stride = |(recurrence, bytes): &(RecurrenceId, Index)| Stride {
            of_loop: self.loop_positions[recurrence],
            bytes: self.graph.formula(bytes),
        };
        let mut arguments = Vec::new();
        for operand in &launch.operands {
            let constant = operand.byte_offset.constant();
            let by_sizes = &operand.byte_offset - constant;
            arguments.push(Argument {
                storage: self.storage[&operand.array],
                offset: constant as i64,
                sized_offset: (!by_sizes.is(0)).then(|| self.graph.formula(&by_sizes)),
                strides: operand.strides.iter().map(stride).collect(),
            });
        }
        arguments
    }

    fn launch(&self, kernel: usize, launch: &Launch) -> plan::Launch {
        let written = launch.operands.iter().position(|operand| operand.written);
        let assertion =
            written.zip(launch.failure.clone()).map(|(argument, failures)| Assertion::Code { argument, failures });

        plan::Launch {
            kernel,
            arguments: self.arguments(launch),
            assertion,
            operations: self.graph.formula(&launch.operations),
            bytes: self.graph.formula(&launch.bytes),
        }
    }

    /// The collective that makes `result`, and runs before the launch at `position`.
    fn exchange(&self, result: &Tensor, launch: &Launch, position: usize) -> Exchange {
        let Form::Exchange { collective, party, sources } = &result.stage().form else {
            unreachable!("only a collective is launched as an exchange")
        };
        Exchange {
            position,
            collective: *collective,
            members: party.members.clone(),
            purpose: party.purpose.map(|size| self.graph.formula(size)),
            dtype: result.dtype(),
            arguments: self.arguments(launch),
            source_shape: self.formulas(&sources[0].extents()),
            result_shape: self.formulas(&result.extents()),
        }
    }
}

/// The slots of one phase.
#[derive(Default)]
struct Slots {
    /// The size of each slot.
    bytes: Vec<Index>,
    /// The slot that was freed last, which is the likeliest to be in a cache, is at the end.
    free: Vec<usize>,
    /// The slots before this one have got their memory before the last measurement, and so cannot grow.
    sealed: usize,
}

impl Slots {
    fn add(&mut self, bytes: Index) -> usize {
        self.bytes.push(bytes);
        self.bytes.len() - 1
    }

    /// Takes a free slot of this size, or else a larger one, or else a smaller one, which grows. Failing that it adds a slot.
    fn take(&mut self, bytes: Index) -> usize {
        let facts = Facts::default();
        let position = self
            .find_free(&|slot| self.bytes[slot] == bytes)
            .or_else(|| self.find_free(&|slot| facts.proves(&(&self.bytes[slot] - &bytes))))
            .or_else(|| self.find_free(&|slot| slot >= self.sealed && facts.proves(&(&bytes - &self.bytes[slot]))));
        let Some(position) = position else { return self.add(bytes) };
        let slot = self.free.remove(position);
        if slot >= self.sealed {
            self.bytes[slot] = facts.simplify(&self.bytes[slot].greater(bytes));
        }
        slot
    }

    /// The position in `free` of the most recently freed slot that `suits`.
    fn find_free(&self, suits: &dyn Fn(usize) -> bool) -> Option<usize> {
        (0..self.free.len()).rev().take(SEARCHED_SLOTS).find(|&position| suits(self.free[position]))
    }
}
