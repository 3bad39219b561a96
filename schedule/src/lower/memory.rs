//! Sorts launches into the two phases, and gives each temporary array a slot for its lifetime.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Target;
use tenweft_abi::plan::{self, Argument, Assertion, Exchange, Phase, Preparation, Storage};
use tenweft_te::Tensor;
use tenweft_te::ir::{Facts, Form, Graph, Index};

use super::ir::Kernel;
use super::launches::{Array, Launch, Operand, Work};
use super::preparations;

/// The bind phase, its parts, and the call phase.
pub(super) fn plan(
    graph: &Graph,
    kernels: &[Kernel],
    launches: &[Launch],
    target: &Target,
) -> (Phase, Vec<Preparation>, Phase) {
    let mut storage: FxHashMap<Array, Storage> = FxHashMap::default();
    let mut name = |tensors: &[Tensor], place: fn(usize) -> Storage| {
        storage.extend(
            tensors.iter().enumerate().map(|(position, tensor)| (Array::Tensor(tensor.clone()), place(position))),
        );
    };
    name(&graph.inputs, Storage::Input);
    name(&graph.fixed(), Storage::Param);
    name(&graph.outputs, Storage::Output);

    // An output is written on every call, and so is whatever is made from one.
    let mut per_call: FxHashSet<&Array> =
        storage.iter().filter(|(_, it)| !matches!(it, Storage::Param(_))).map(|it| it.0).collect();
    let mut settled = false;
    let is_bound = |launch: &Launch, per_call: &FxHashSet<&Array>| {
        launch.can_run_at_bind && launch.operands.iter().all(|it| !per_call.contains(&it.array))
    };
    while !settled {
        let before = per_call.len();
        for launch in launches {
            if !is_bound(launch, &per_call) {
                per_call.extend(launch.operands.iter().filter(|it| it.written).map(|it| &it.array));
            }
        }
        // Pieces write one array from several launches, which must all be in one phase.
        settled = per_call.len() == before;
    }
    let (bind, call): (Vec<&Launch>, Vec<&Launch>) = launches.iter().partition(|launch| is_bound(launch, &per_call));

    let read_by_calls: FxHashSet<&Array> =
        call.iter().flat_map(|launch| &launch.operands).map(|operand| &operand.array).collect();
    let groups = preparations::independent_groups(&bind);
    let preparations =
        groups.iter().map(|group| preparations::describe(group, kernels, &read_by_calls, target)).collect();
    let bind = groups.concat();

    let in_order = bind.iter().chain(&call).enumerate();
    let last_use =
        in_order.flat_map(|(time, launch)| launch.operands.iter().map(move |it| (&it.array, time))).collect();
    let mut planner = Planner { graph, storage, last_use, time: 0 };
    let bind = planner.phase(&bind, Storage::Bound, &read_by_calls);
    (bind, preparations, planner.phase(&call, Storage::Temporary, &FxHashSet::default()))
}

struct Planner<'a> {
    graph: &'a Graph,
    storage: FxHashMap<Array, Storage>,
    last_use: FxHashMap<&'a Array, usize>,
    time: usize,
}

impl Planner<'_> {
    /// The `lasting` arrays outlive the phase, so each gets a slot of its own, of just its size.
    fn phase(&mut self, launches: &[&Launch], place: fn(usize) -> Storage, lasting: &FxHashSet<&Array>) -> Phase {
        let mut slots = Slots::default();
        let mut held: FxHashMap<&Array, usize> = FxHashMap::default();
        let mut phase = Phase::default();
        for launch in launches {
            let mut arguments = Vec::new();
            for operand in &launch.operands {
                let storage = *self.storage.entry(operand.array.clone()).or_insert_with(|| {
                    let bytes = operand.array.bytes();
                    let slot = if lasting.contains(&operand.array) { slots.add(bytes) } else { slots.take(bytes) };
                    held.insert(&operand.array, slot);
                    place(slot)
                });
                arguments.push(self.argument(storage, &operand.byte_offset));
            }
            // A GPU reads assertions only at the end, so that nothing waits between its kernels.
            let is_asserted = |operand: &Operand| operand.written && launch.failure.is_some();
            launch.operands.iter().filter(|it| is_asserted(it)).for_each(|it| _ = held.remove(&it.array));
            let finished = launch.operands.iter().filter(|operand| self.last_use[&operand.array] == self.time);
            slots.free.extend(finished.filter_map(|operand| held.remove(&operand.array)));
            match &launch.work {
                Work::Kernel(kernel) => phase.launches.push(self.launch(*kernel, launch, arguments)),
                Work::Exchange(result) => {
                    phase.exchanges.extend(self.exchange(result, phase.launches.len(), arguments))
                }
            }
            self.time += 1;
        }
        Phase { slots: slots.bytes.iter().map(|bytes| self.graph.formula(bytes)).collect(), ..phase }
    }

    fn argument(&self, storage: Storage, byte_offset: &Index) -> Argument {
        let by_sizes = byte_offset - byte_offset.constant();
        let sized_offset = (!by_sizes.is(0)).then(|| self.graph.formula(&by_sizes));
        Argument { storage, offset: byte_offset.constant() as i64, sized_offset }
    }

    fn launch(&self, kernel: usize, launch: &Launch, arguments: Vec<Argument>) -> plan::Launch {
        let written = launch.operands.iter().position(|operand| operand.written);
        let assertion =
            written.zip(launch.failure.clone()).map(|(argument, failures)| Assertion::Code { argument, failures });
        let touched = launch.operands.iter().fold(Index::default(), |total, it| total + it.array.bytes());
        let [operations, bytes] = [&launch.operations, &touched].map(|amount| self.graph.formula(amount));
        plan::Launch { kernel, arguments, assertion, operations, bytes }
    }

    fn exchange(&self, result: &Tensor, position: usize, arguments: Vec<Argument>) -> Option<Exchange> {
        let Form::Exchange { collective, party, sources } = &result.stage().form else { return None };
        let shape = |tensor: &Tensor| tensor.extents().iter().map(|size| self.graph.formula(size)).collect();
        Some(Exchange {
            position,
            collective: *collective,
            members: party.members.clone(),
            purpose: party.purpose.map(|size| self.graph.formula(size)),
            dtype: result.dtype(),
            arguments,
            source_shape: shape(&sources[0]),
            result_shape: shape(result),
        })
    }
}

#[derive(Default)]
struct Slots {
    bytes: Vec<Index>,
    /// The one that was freed last, which is the likeliest to be in a cache, is at the end.
    free: Vec<usize>,
}

impl Slots {
    /// How many free slots are tried, which keeps planning linear.
    const SEARCHED: usize = 16;

    fn add(&mut self, bytes: Index) -> usize {
        self.bytes.push(bytes);
        self.bytes.len() - 1
    }

    fn take(&mut self, bytes: Index) -> usize {
        let facts = Facts::default();
        let recent = || (0..self.free.len()).rev().take(Self::SEARCHED);
        let size = |position: &usize| &self.bytes[self.free[*position]];
        let equal = recent().find(|position| *size(position) == bytes);
        let larger = || recent().find(|position| facts.proves(&(size(position) - &bytes)));
        let smaller = || recent().find(|position| facts.proves(&(&bytes - size(position))));
        let Some(position) = equal.or_else(larger).or_else(smaller) else { return self.add(bytes) };
        let slot = self.free.remove(position);
        self.bytes[slot] = facts.simplify(&self.bytes[slot].greater(bytes));
        slot
    }
}
