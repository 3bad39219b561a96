//! Drafts and flattens every root, and keeps one of each distinct kernel.
//!
//! A flat kernel has no names and no base offsets, so kernels that differ only in their arrays are equal. All steps of an
//! unrolled LSTM thus become launches of the same few kernels, and the later passes run once for each of those.

mod flatten;
mod launch;
mod operations;
mod order;

use flatten::{FlatKernel, Source};
use indexmap::IndexSet;
pub(super) use launch::{Array, Launch, Operand, Work};
use rustc_hash::{FxBuildHasher, FxHashMap};
use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Graph, Index};

use super::ir::{BufferId, Kernel, Maturity, assert_valid};
use super::{DRAFT, FLATTEN, draft};
use crate::hoisting::Hoisting;
use crate::schedule::StageId;
use crate::{Schedule, parallel};

/// This many roots are drafted at once. Their kernels all take memory until the repeats among them are dropped.
const BATCH: usize = 256;

/// The distinct kernels, and all launches in an order that respects their dependencies.
pub(super) fn kernels_and_launches(
    schedule: &Schedule,
    graph: &Graph,
    target: &Target,
) -> Result<(Vec<Kernel>, Vec<Launch>)> {
    let mut collector = Collector {
        schedule,
        graph,
        hoisting: Hoisting::of(schedule, graph),
        kernels: IndexSet::default(),
        launches: Vec::new(),
        filled: FxHashMap::default(),
    };
    for roots in order::roots(schedule).chunks(BATCH) {
        for lowered in parallel::map(roots.len(), target, &|number| lower_root(schedule, roots[number], target)) {
            collector.add_root(lowered?);
        }
    }
    Ok((collector.kernels.into_iter().collect(), collector.launches))
}

/// Every nest as it is drafted, for printing.
pub(super) fn previews(schedule: &Schedule, target: &Target) -> Result<Vec<Kernel>> {
    let mut previews = Vec::new();
    for root in order::roots(schedule) {
        if schedule[root].stage().has_loops() {
            let (draft, kernels) = draft::draft_root(schedule, root, target)?;
            previews.extend(kernels.iter().map(|kernel| kernel.preview(&draft)));
        }
    }
    Ok(previews)
}

enum LoweredRoot {
    Exchange(Launch),
    Kernels {
        root: StageId,
        /// In the order in which they run.
        kernels: Vec<FlatKernel>,
        /// The arithmetic of all of them, as a profile counts it.
        operations: Index,
    },
}

/// All the work for one root that needs no other root.
fn lower_root(schedule: &Schedule, root: StageId, target: &Target) -> Result<LoweredRoot> {
    if let Form::Exchange { sources, .. } = &schedule[root].stage().form {
        return Ok(LoweredRoot::Exchange(Launch::of_exchange(&schedule[root].tensor, sources)));
    }
    let (draft, drafted) = draft::draft_root(schedule, root, target)?;
    let mut kernels = Vec::new();
    for nest in &drafted {
        if cfg!(debug_assertions) {
            assert_valid(&nest.preview(&draft), Maturity::Drafted, DRAFT);
        }
        let flat = flatten::run(&draft, nest);
        assert_valid(&flat.kernel, Maturity::Flat, FLATTEN);
        kernels.push(flat);
    }
    Ok(LoweredRoot::Kernels { root, kernels, operations: operations::of_root(schedule, root) })
}

struct Collector<'a> {
    schedule: &'a Schedule,
    graph: &'a Graph,
    hoisting: Hoisting,
    kernels: IndexSet<Kernel, FxBuildHasher>,
    launches: Vec<Launch>,
    /// The global caches so far, so that the steps of a recurrence share their packed weights.
    filled: FxHashMap<Fill, Array>,
}

/// What a global cache holds: the result of a kernel on these operands. The cache itself is among them, with the number 0.
#[derive(PartialEq, Eq, Hash)]
struct Fill {
    kernel: usize,
    operands: Vec<Operand>,
}

impl Collector<'_> {
    fn add_root(&mut self, lowered: LoweredRoot) {
        match lowered {
            LoweredRoot::Exchange(launch) => self.launches.push(launch),
            LoweredRoot::Kernels { root, kernels, operations } => {
                // A root with no elements has no kernel.
                let has_kernel = kernels.last().is_some_and(|flat| flat.stage == root);
                let mut caches = FxHashMap::default();
                for flat in kernels {
                    self.add_kernel(flat, &mut caches);
                }
                if has_kernel && let Some(last) = self.launches.last_mut() {
                    last.operations = operations;
                }
            }
        }
    }

    /// Adds a launch, unless it would fill a global cache with what an earlier cache holds.
    ///
    /// `caches` has the array of each global cache that the same root has filled so far.
    fn add_kernel(&mut self, flat: FlatKernel, caches: &mut FxHashMap<BufferId, Array>) {
        let can_run_at_bind = self.can_run_at_bind(&flat);
        let FlatKernel { kernel, parameters, stage, .. } = flat;
        let (kernel, _) = self.kernels.insert_full(kernel);
        let operands_with = |new_cache: usize| -> Vec<Operand> {
            parameters.iter().map(|parameter| parameter.operand(caches, new_cache)).collect()
        };
        let operands = operands_with(self.launches.len());

        for (parameter, operand) in parameters.iter().zip(&operands) {
            if let Source::Cache { id, .. } = parameter.source
                && parameter.written
            {
                let fill = Fill { kernel, operands: operands_with(0) };
                let first = self.filled.entry(fill).or_insert_with(|| operand.array.clone());
                caches.insert(id, first.clone());
                if *first != operand.array {
                    return;
                }
                break;
            }
        }
        self.launches.push(Launch {
            work: Work::Kernel(kernel),
            operands,
            can_run_at_bind,
            failure: self.schedule[stage].tensor.stage().failure.clone(),
            operations: Index::default(),
        });
    }

    fn can_run_at_bind(&self, flat: &FlatKernel) -> bool {
        // A reader's loops say how its cache is cut up, and their sizes may come from an input.
        self.schedule.members(flat.stage).all(|member| self.hoisting.can_run_at_bind(member))
            && flat.sizes().iter().all(|size| self.graph.sizes_of_params.contains(size))
    }
}
