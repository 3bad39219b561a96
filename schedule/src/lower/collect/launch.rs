//! Makes the launches that `collect` hands to `plan`. Their operands are named arrays, which have no memory yet.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenweft_abi::plan::Failures;
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Graph, Index};

use super::flatten::{Parameter, Source};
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
    /// The arithmetic that a profile counts.
    pub operations: Index,
}

pub(crate) enum Work {
    /// The kernel at this position.
    Kernel(usize),
    /// The collective that makes this tensor.
    Exchange(Tensor),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub array: Array,
    /// Where in the array the kernel's buffer starts.
    pub byte_offset: Index,
    pub written: bool,
}

/// An array that launches pass between them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Array {
    Tensor(Tensor),
    /// A global cache, which is known by the position of the launch that fills it.
    Cache {
        filled_by: usize,
        bytes: Index,
    },
}

impl Launch {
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
            Self::Tensor(tensor) => aligned_bytes(&tensor.extents(), tensor.dtype().bytes()),
            Self::Cache { bytes, .. } => bytes.clone(),
        }
    }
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
    launches: Vec<Launch>,
    /// The global caches so far, so that the steps of a recurrence share their packed weights.
    filled: FxHashMap<Fill, Array>,
}

/// What a global cache holds: the result of a kernel on these operands. The cache itself is among them, as filled by launch 0.
#[derive(PartialEq, Eq, Hash)]
struct Fill {
    kernel: usize,
    operands: Vec<Operand>,
}

/// The array of each global cache that one root has filled so far.
type Caches = FxHashMap<BufferId, Array>;

impl<'a> Launches<'a> {
    pub fn new(schedule: &'a Schedule, graph: &'a Graph) -> Self {
        Self {
            schedule,
            graph,
            hoisting: Hoisting::of(schedule, graph),
            launches: Vec::new(),
            filled: FxHashMap::default(),
        }
    }

    pub fn finish(self) -> Vec<Launch> {
        self.launches
    }

    pub fn add_exchange(&mut self, root: StageId) {
        let result = &self.schedule[root].tensor;
        let Form::Exchange { sources, .. } = &result.stage().form else {
            unreachable!("a root without loops is a collective")
        };
        let operand = |tensor: &Tensor| Operand {
            array: Array::Tensor(tensor.clone()),
            byte_offset: 0.into(),
            written: tensor == result,
        };
        self.launches.push(Launch {
            work: Work::Exchange(result.clone()),
            operands: sources.iter().chain([result]).map(operand).collect(),
            can_run_at_bind: false,
            failure: None,
            operations: Index::default(),
        });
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
            self.launches.push(Launch {
                work: Work::Kernel(run.kernel),
                operands: operands(run, &caches),
                can_run_at_bind: self.can_run_at_bind(run),
                failure: self.schedule[run.stage].tensor.stage().failure.clone(),
                operations: if is_last { outline.operations.clone() } else { Index::default() },
            });
        }
    }

    /// If `run` fills a global cache, adds the cache's array to `caches`. Returns whether that array is filled already.
    fn reuse_cache(&mut self, run: &Run, caches: &mut Caches) -> bool {
        for parameter in &run.parameters {
            if let Source::Cache { id, bytes } = &parameter.source
                && parameter.written
            {
                let new = Array::Cache { filled_by: self.launches.len(), bytes: bytes.clone() };
                let fill = Fill { kernel: run.kernel, operands: operands(run, caches) };
                let array = self.filled.entry(fill).or_insert_with(|| new.clone());
                caches.insert(*id, array.clone());
                return *array != new;
            }
        }
        false
    }

    fn can_run_at_bind(&self, run: &Run) -> bool {
        // A reader's loops say how its cache is cut up, and their sizes may come from an input.
        let is_known_at_bind = |size: &Arc<str>| self.graph.sizes_of_params.contains(size);
        self.schedule.members(run.stage).all(|member| self.hoisting.can_run_at_bind(member))
            && run.kernel_sizes.iter().all(is_known_at_bind)
            && run.parameters.iter().all(|parameter| parameter.byte_offset.sizes().iter().all(is_known_at_bind))
    }
}

/// A global cache that is not yet among the `caches` shows as filled by launch 0.
fn operands(run: &Run, caches: &Caches) -> Vec<Operand> {
    let mut operands = Vec::new();
    for Parameter { source, byte_offset, written } in &run.parameters {
        let array = match source {
            Source::Tensor(tensor) => Array::Tensor(tensor.clone()),
            Source::Cache { id, bytes } => {
                caches.get(id).cloned().unwrap_or_else(|| Array::Cache { filled_by: 0, bytes: bytes.clone() })
            }
        };
        operands.push(Operand { array, byte_offset: byte_offset.clone(), written: *written });
    }
    operands
}
