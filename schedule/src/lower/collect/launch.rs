//! Makes the launches that `collect` hands to `plan`. Their operands are named arrays, which have no memory yet.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use tenweft_abi::plan::Failures;
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Graph, Index, Recurrence, RecurrenceId};

use super::flatten::{Parameter, Source};
use super::homes::Homes;
use super::independence::has_independent_tasks;
use super::outline::Outline;
use crate::Schedule;
use crate::hoisting::Hoisting;
use crate::lower::ir::BufferId;
use crate::schedule::StageId;

/// Every buffer is a whole number of cache lines of this size.
const CACHE_LINE_BYTES: usize = 64;

pub(crate) struct Launch {
    pub work: Work,
    pub operands: Vec<Operand>,
    /// The launch's stages, their proofs and its loops depend only on params.
    pub can_run_at_bind: bool,
    /// Set if the launch computes an assertion.
    pub failure: Option<Failures>,
    /// The name of the size that the launch measures, if any.
    pub measures: Option<Arc<str>>,
    /// The arithmetic that a profile counts.
    pub operations: Index,
    /// The memory that a profile counts.
    pub bytes: Index,
}

pub(crate) enum Work {
    /// The kernel at this position.
    Kernel(usize),
    /// The collective that makes this tensor.
    Exchange(Tensor),
    /// The launches from here to the matching [`Work::EndOfStep`] are one step of a recurrence.
    ///
    /// Both marks have all operands of those launches, so each array keeps its memory through all steps.
    StartOfStep(Repeated),
    EndOfStep,
}

pub(crate) struct Repeated {
    /// The recurrence's own tensor.
    pub owner: Tensor,
    pub has_independent_tasks: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub array: Array,
    /// Where in the array the kernel's buffer starts.
    pub byte_offset: Index,
    /// The bytes that each step of some recurrences adds to that.
    pub strides: Vec<(RecurrenceId, Index)>,
    pub written: bool,
}

/// An array that launches pass between them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Array {
    Tensor(Tensor),
    /// A sequence or a stack whose rows are `row_bytes` apart.
    Padded {
        tensor: Tensor,
        row_bytes: Index,
    },
    /// One of the two arrays of a state, by the state's current or next tensor.
    State(Tensor),
    /// A global cache. Caches are numbered from 1, in the order in which they are filled.
    Cache {
        number: usize,
        bytes: Index,
    },
}

impl Launch {
    fn without_kernel(work: Work, operands: Vec<Operand>) -> Self {
        Self {
            work,
            operands,
            can_run_at_bind: false,
            failure: None,
            measures: None,
            operations: 0.into(),
            bytes: 0.into(),
        }
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.operands.iter().map(|operand| &operand.array)
    }

    pub fn written_arrays(&self) -> impl Iterator<Item = &Array> {
        self.operands.iter().filter(|operand| operand.written).map(|operand| &operand.array)
    }
}

impl Array {
    pub fn bytes(&self) -> Index {
        match self {
            Self::Tensor(tensor) | Self::State(tensor) => tensor_bytes(tensor),
            Self::Padded { tensor, row_bytes } => {
                aligned_bytes(&[tensor.extents().swap_remove(0), row_bytes.clone()], 1)
            }
            Self::Cache { bytes, .. } => bytes.clone(),
        }
    }
}

fn tensor_bytes(tensor: &Tensor) -> Index {
    aligned_bytes(&tensor.extents(), tensor.dtype().bytes())
}

/// The size of a buffer, rounded up to whole cache lines.
pub(super) fn aligned_bytes(shape: &[Index], element_bytes: usize) -> Index {
    let bytes = shape.iter().fold(Index::from(element_bytes), |bytes, size| bytes * size);
    bytes.ceil_div(CACHE_LINE_BYTES) * CACHE_LINE_BYTES
}

/// One of a root's kernels, with what the root gives it.
#[derive(PartialEq)]
pub(super) struct Run {
    /// The position among the distinct kernels.
    pub kernel: usize,
    /// The run-time sizes that the kernel uses.
    pub kernel_sizes: BTreeSet<Arc<str>>,
    pub parameters: Vec<Parameter>,
    /// The stage that the kernel computes or caches.
    pub stage: StageId,
}

/// The launches so far, in order.
pub(super) struct Launches<'a> {
    schedule: &'a Schedule,
    graph: &'a Graph,
    hoisting: Hoisting,
    homes: Homes<'a>,
    /// The launches of the step of each recurrence that has not been added yet, and under `None` all others.
    lists: FxHashMap<Option<RecurrenceId>, Vec<Launch>>,
    /// The global caches so far, so that products with one weight share its packed copy.
    filled: FxHashMap<Fill, Array>,
    write_counts: FxHashMap<Array, usize>,
}

/// What a global cache holds: the result of a kernel on these operands. The cache itself is among them, with the number 0.
#[derive(PartialEq, Eq, Hash)]
struct Fill {
    kernel: usize,
    operands: Vec<Operand>,
    /// How often each operand's array had been written, since an array can hold a state's old and new values in turn.
    versions: Vec<usize>,
    within: Option<RecurrenceId>,
}

/// The array of each global cache that one root has filled so far.
type Caches = FxHashMap<BufferId, Array>;

impl<'a> Launches<'a> {
    pub fn new(schedule: &'a Schedule, graph: &'a Graph, homes: Homes<'a>) -> Self {
        Self {
            schedule,
            graph,
            hoisting: Hoisting::of(schedule, graph),
            homes,
            lists: FxHashMap::default(),
            filled: FxHashMap::default(),
            write_counts: FxHashMap::default(),
        }
    }

    pub fn finish(mut self) -> Vec<Launch> {
        self.lists.remove(&None).unwrap_or_default()
    }

    /// Adds a launch where the stage `id` is computed. So a cache of a weight is filled before the steps that read it.
    fn push(&mut self, id: StageId, launch: Launch) {
        for operand in launch.operands.iter().filter(|operand| operand.written) {
            *self.write_counts.entry(operand.array.clone()).or_default() += 1;
        }
        self.lists.entry(self.schedule.within(id)).or_default().push(launch);
    }

    pub fn add_exchange(&mut self, root: StageId) {
        let result = &self.schedule[root].tensor;
        let Form::Exchange { sources, .. } = &result.stage().form else { unreachable!("the root is a collective") };
        let operand = |tensor: &Tensor| self.homes.operand(tensor, 0.into(), tensor == result);
        let operands = sources.iter().chain([result]).map(operand).collect();
        self.push(root, Launch::without_kernel(Work::Exchange(result.clone()), operands));
    }

    /// Adds the launches of a recurrence's step, which must all be known, between two marks.
    pub fn add_recurrence(&mut self, root: StageId) {
        let owner = self.schedule[root].tensor.clone();
        let recurrence = Recurrence::of(&owner);
        let Some(step) = self.lists.remove(&Some(recurrence.id)) else { return };
        let has_independent_tasks = has_independent_tasks(self.schedule, recurrence);
        let operands: Vec<Operand> = step.iter().flat_map(|launch| launch.operands.iter().cloned()).collect();
        let start = Work::StartOfStep(Repeated { owner, has_independent_tasks });
        self.push(root, Launch::without_kernel(start, operands.clone()));
        for launch in step {
            self.push(root, launch);
        }
        self.push(root, Launch::without_kernel(Work::EndOfStep, operands));
    }

    /// Adds a launch for each of a root's `runs`, except where an earlier launch has filled an equal global cache.
    pub fn add_root(&mut self, runs: &[Run], outline: &Outline) {
        let mut caches = Caches::default();
        for (position, run) in runs.iter().enumerate() {
            if self.reuse_cache(run, &mut caches) {
                continue;
            }
            // A profile counts all of a root's arithmetic in its last launch.
            let is_last = position + 1 == runs.len();
            let bytes_of = |parameter: &Parameter| match &parameter.source {
                Source::Tensor(tensor) => tensor_bytes(tensor),
                Source::Cache { bytes, .. } => bytes.clone(),
            };
            let launch = Launch {
                work: Work::Kernel(run.kernel),
                operands: self.operands(run, &caches),
                can_run_at_bind: self.can_run_at_bind(run),
                failure: self.schedule[run.stage].tensor.stage().failure.clone(),
                measures: self.schedule[run.stage].tensor.stage().measures.as_ref().map(|size| size.name.clone()),
                operations: if is_last { outline.operations.clone() } else { Index::default() },
                bytes: run.parameters.iter().fold(Index::default(), |total, parameter| total + bytes_of(parameter)),
            };
            self.push(run.stage, launch);
        }
    }

    /// If `run` fills a global cache, adds the cache's array to `caches`. Returns whether that array is filled already.
    fn reuse_cache(&mut self, run: &Run, caches: &mut Caches) -> bool {
        for parameter in &run.parameters {
            if let Source::Cache { id, bytes } = &parameter.source
                && parameter.written
            {
                let new = Array::Cache { number: self.filled.len() + 1, bytes: bytes.clone() };
                let within = self.schedule.within(run.stage);
                let operands = self.operands(run, caches);
                let version = |operand: &Operand| self.write_counts.get(&operand.array).copied().unwrap_or(0);
                let fill =
                    Fill { kernel: run.kernel, versions: operands.iter().map(version).collect(), operands, within };
                let array = self.filled.entry(fill).or_insert_with(|| new.clone());
                caches.insert(*id, array.clone());
                return *array != new;
            }
        }
        false
    }

    /// A global cache that is not yet among the `caches` has the number 0.
    fn operands(&self, run: &Run, caches: &Caches) -> Vec<Operand> {
        let mut operands = Vec::new();
        for Parameter { source, byte_offset, written } in &run.parameters {
            operands.push(match source {
                Source::Tensor(tensor) => self.homes.operand(tensor, byte_offset.clone(), *written),
                Source::Cache { id, bytes } => {
                    let array =
                        caches.get(id).cloned().unwrap_or_else(|| Array::Cache { number: 0, bytes: bytes.clone() });
                    Operand { array, byte_offset: byte_offset.clone(), strides: Vec::new(), written: *written }
                }
            });
        }
        operands
    }

    fn can_run_at_bind(&self, run: &Run) -> bool {
        // A reader's loops say how its cache is cut up, and their sizes may come from an input.
        let is_known_at_bind = |size: &Arc<str>| self.graph.sizes_of_params.contains(size);
        self.schedule.members(run.stage).all(|member| self.hoisting.can_run_at_bind(member))
            && run.kernel_sizes.iter().all(is_known_at_bind)
            && run.parameters.iter().all(|parameter| parameter.byte_offset.sizes().iter().all(is_known_at_bind))
    }
}
