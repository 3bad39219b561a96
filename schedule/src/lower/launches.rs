//! Drafts each root's nests in an order that respects their dependencies, and keeps one of each distinct kernel.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tenweft_abi::plan::Failures;
use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Graph, Index};

use super::draft::{Draft, Task};
use super::flatten::{self, aligned_bytes};
use super::gpu;
use super::ir::{Access, BufferId, Kernel};
use super::region::Span;
use crate::Schedule;
use crate::hoisting::Hoisting;
use crate::schedule::{Placement, StageId};

/// An array that launches pass between them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Array {
    Tensor(Tensor),
    /// A global cache: the position of the launch that fills it, and its bytes.
    Cache(usize, Index),
}

impl Array {
    pub fn bytes(&self) -> Index {
        match self {
            Self::Tensor(tensor) => aligned_bytes(&tensor.extents(), tensor.dtype().bytes()),
            Self::Cache(_, bytes) => bytes.clone(),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    pub array: Array,
    pub byte_offset: Index,
    pub written: bool,
}

pub(super) enum Work {
    Kernel(usize),
    /// The collective that makes this tensor.
    Exchange(Tensor),
}

pub(super) struct Launch {
    pub work: Work,
    pub operands: Vec<Operand>,
    /// Its stages, their proofs and its loops depend only on params.
    pub can_run_at_bind: bool,
    /// Set if it computes an assertion.
    pub failure: Option<Failures>,
    pub operations: Index,
}

impl Launch {
    fn of_exchange(result: &Tensor, sources: &[Tensor]) -> Self {
        let operand = |tensor: &Tensor| Operand {
            array: Array::Tensor(tensor.clone()),
            byte_offset: 0.into(),
            written: tensor == result,
        };
        let operands = sources.iter().chain([result]).map(operand).collect();
        Self {
            work: Work::Exchange(result.clone()),
            operands,
            can_run_at_bind: false,
            failure: None,
            operations: Index::default(),
        }
    }
}

pub(super) fn collect(schedule: &Schedule, graph: &Graph, target: &Target) -> Result<(Vec<Kernel>, Vec<Launch>)> {
    let given_sizes = &graph.sizes_of_params;
    let hoisting = Hoisting::of(schedule, graph);

    let mut collector = Collector::default();
    for root in roots_in_order(schedule) {
        if let Form::Exchange { sources, .. } = &schedule[root].stage().form {
            collector.launches.push(Launch::of_exchange(&schedule[root].tensor, sources));
            continue;
        }
        let mut draft = Draft::new(schedule, target);
        draft.threads =
            gpu::threads(schedule, root, target)?.map(|axis| axis.map(|(name, count)| draft.var(&name, count.into())));
        let tasks = draft_root(&mut draft, root);
        draft.refusal.take().map_or(Ok(()), Err)?;
        let mut caches = FxHashMap::default();
        for task in draft.fills.iter().rev().chain(&tasks) {
            let can_run_at_bind = schedule.members(task.stage).all(|id| hoisting.can_run_at_bind(id));
            // A reader's loops say how its cache is cut up, and their sizes may come from an input.
            collector.add(&draft, task, &mut caches, |sizes| {
                can_run_at_bind && sizes.iter().all(|size| given_sizes.contains(size))
            });
        }
        if let Some(last) = collector.launches.last_mut().filter(|_| !tasks.is_empty()) {
            last.operations = super::work::operations(schedule, root);
        }
    }
    Ok((collector.kernels.into_iter().collect(), collector.launches))
}

/// The stages that have kernels or are collectives, each after those that it reads. Collectives keep the graph's order.
fn roots_in_order(schedule: &Schedule) -> Vec<StageId> {
    let has_kernel = |id: &StageId| schedule[*id].placement == Placement::Root && !schedule[*id].stage().is_given();
    let mut stack: Vec<(StageId, bool)> = schedule.ids().rev().filter(has_kernel).map(|id| (id, false)).collect();
    let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
    while let Some((root, entered)) = stack.pop() {
        if entered {
            order.push(root);
        } else if seen.insert(root) {
            let sources = schedule.nested_in(root).into_iter().flat_map(|id| schedule.sources(id));
            let mut needed: Vec<StageId> =
                sources.map(|it| schedule.leader(schedule.id_of(&it))).filter(has_kernel).collect();
            needed.sort_unstable();
            stack.push((root, true));
            stack.extend(needed.into_iter().rev().map(|id| (id, false)));
        }
    }
    order
}

fn draft_root(draft: &mut Draft<'_>, root: StageId) -> Vec<Task> {
    let (schedule, stage) = (draft.schedule, draft.schedule[root].stage());
    let region: Vec<Span> =
        stage.extents().into_iter().take(stage.spatial_rank()).map(|size| Span::fixed(0.into(), size)).collect();
    let outputs: Vec<BufferId> =
        schedule.members(root).flat_map(|id| schedule[id].tensor.siblings()).map(|it| draft.whole(&it)).collect();
    let mut tasks = Vec::new();
    for instance in draft.instances(root, &region, &schedule.resolved(root)) {
        let stores = outputs.iter().map(|&buffer| Access::new(buffer, instance.element.clone())).collect();
        tasks.push(Task {
            stage: root,
            body: draft.loops(&instance, stores),
            grid: instance.grid,
            threads: draft.threads,
        });
    }
    tasks
}

#[derive(Default)]
struct Collector {
    kernels: IndexSet<Kernel, FxBuildHasher>,
    launches: Vec<Launch>,
    /// The cache that a kernel makes from given operands, so that the steps of a recurrence share their packed weights.
    filled: FxHashMap<(usize, Vec<Operand>), Array>,
}

impl Collector {
    /// `caches` holds the draft's global caches so far.
    fn add(
        &mut self,
        draft: &Draft<'_>,
        task: &Task,
        caches: &mut FxHashMap<BufferId, Array>,
        can_run_at_bind: impl FnOnce(&BTreeSet<Arc<str>>) -> bool,
    ) {
        let (kernel, parameters) = flatten::kernel(draft, task);
        let mut sizes = kernel.sizes();
        sizes.extend(parameters.iter().flat_map(|parameter| parameter.byte_offset.sizes()));
        let can_run_at_bind = can_run_at_bind(&sizes);
        let kernel = self.kernels.insert_full(kernel).0;
        let array = |id: BufferId, launch: usize| {
            let buffer = &draft.buffers[id.0];
            let known = buffer.tensor.clone().map(Array::Tensor).or_else(|| caches.get(&id).cloned());
            known.unwrap_or_else(|| Array::Cache(launch, aligned_bytes(&buffer.shape, buffer.dtype.bytes())))
        };
        let operands = |launch: usize| -> Vec<Operand> {
            parameters
                .iter()
                .map(|it| Operand {
                    array: array(it.buffer, launch),
                    byte_offset: it.byte_offset.clone(),
                    written: it.written,
                })
                .collect()
        };
        let failure = draft.schedule[task.stage].tensor.stage().failure.clone();
        let launch = Launch {
            work: Work::Kernel(kernel),
            operands: operands(self.launches.len()),
            can_run_at_bind,
            failure,
            operations: Index::default(),
        };
        if let Some(cache) = launch.operands.iter().position(|it| it.written && matches!(it.array, Array::Cache(..))) {
            let own = &launch.operands[cache].array;
            let first = self.filled.entry((kernel, operands(0))).or_insert_with(|| own.clone());
            caches.insert(parameters[cache].buffer, first.clone());
            if first != own {
                return;
            }
        }
        self.launches.push(launch);
    }
}
