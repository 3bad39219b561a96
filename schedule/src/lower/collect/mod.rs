//! Turns every root into launches, and keeps one of each distinct kernel.
//!
//! Repeats are found twice. Of the roots with the same [`outline`], only the first is drafted and flattened. And a flat kernel has
//! no names and no base offsets, so kernels that differ only in their arrays are equal, even if their roots were not. All steps
//! of an unrolled LSTM thus become launches of the same few kernels, and the later passes run once for each of those.

mod flatten;
mod homes;
mod in_place;
mod independence;
mod launch;
mod next_states;
mod operations;
mod order;
mod outline;

use flatten::FlatKernel;
use homes::Homes;
use in_place::InPlace;
use indexmap::IndexSet;
pub(super) use launch::{Array, Launch, Repeated, Work};
use launch::{Launches, Run};
use outline::Outline;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Graph};

use super::ir::{Kernel, Maturity, assert_valid};
use super::{DRAFT, FLATTEN, draft};
use crate::schedule::StageId;
use crate::{Schedule, parallel};

/// This many roots are drafted at once. Their kernels all take memory until the repeats among them are dropped.
const BATCH: usize = 256;

/// With debug assertions, this many repeats of each outline are drafted anyway, to check that they give the original's kernels.
const CHECKED_REPEATS: usize = if cfg!(debug_assertions) { 4 } else { 0 };

/// The distinct kernels, and all launches in an order that respects their dependencies.
pub(super) fn kernels_and_launches(
    schedule: &Schedule,
    graph: &Graph,
    target: &Target,
) -> Result<(Vec<Kernel>, Vec<Launch>)> {
    let InPlace { mut roots, shared_arrays, mut homes } = InPlace::of(schedule, order::roots(schedule));
    let next_states = next_states::sources_and_copies(schedule);
    let needless_copies: FxHashSet<StageId> = next_states.iter().map(|(_, copy)| schedule.id_of(copy)).collect();
    roots.retain(|root| !needless_copies.contains(root));
    homes.extend(next_states);
    let schedule = if shared_arrays.is_empty() { schedule } else { &schedule.with_shared_arrays(&shared_arrays) };
    let mut collector = Collector {
        schedule,
        target,
        kernels: IndexSet::default(),
        counts: FxHashMap::default(),
        originals: FxHashMap::default(),
        launches: Launches::new(schedule, graph, Homes::new(schedule, target, &homes)),
    };
    for roots in roots.chunks(BATCH) {
        collector.add_roots(roots)?;
    }
    Ok((collector.kernels.into_iter().collect(), collector.launches.finish()))
}

/// Every root's nests as they are drafted, for printing.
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

/// The kernels of one root, in the order in which they run.
fn draft_and_flatten(schedule: &Schedule, root: StageId, target: &Target) -> Result<Vec<FlatKernel>> {
    let (draft, nests) = draft::draft_root(schedule, root, target)?;
    let mut kernels = Vec::new();
    for nest in &nests {
        if cfg!(debug_assertions) {
            assert_valid(&nest.preview(&draft), Maturity::Drafted, DRAFT);
        }
        let flat = flatten::run(&draft, nest);
        assert_valid(&flat.kernel, Maturity::Flat, FLATTEN);
        kernels.push(flat);
    }
    Ok(kernels)
}

struct Collector<'a> {
    schedule: &'a Schedule,
    target: &'a Target,
    kernels: IndexSet<Kernel, FxBuildHasher>,
    /// How many roots have had each outline.
    counts: FxHashMap<blake3::Hash, usize>,
    originals: FxHashMap<blake3::Hash, Original>,
    launches: Launches<'a>,
}

/// The first root with some outline.
struct Original {
    outline: Outline,
    runs: Vec<Run>,
}

impl Collector<'_> {
    fn add_roots(&mut self, roots: &[StageId]) -> Result<()> {
        let Self { schedule, target, .. } = *self;
        let outlines = parallel::map(roots.len(), target, &|number| Outline::of(schedule, roots[number], target));

        let mut to_draft = Vec::new();
        for (&root, outline) in roots.iter().zip(&outlines) {
            if schedule[root].stage().has_loops() && self.count(outline) <= 1 + CHECKED_REPEATS {
                to_draft.push(root);
            }
        }
        let drafted =
            parallel::map(to_draft.len(), target, &|number| draft_and_flatten(schedule, to_draft[number], target));
        let mut drafted: FxHashMap<StageId, _> = to_draft.into_iter().zip(drafted).collect();

        for (&root, outline) in roots.iter().zip(outlines) {
            match &schedule[root].stage().form {
                Form::Exchange { .. } => self.launches.add_exchange(root),
                Form::Recurrence(_) => self.launches.add_recurrence(root),
                _ if schedule[root].stage().has_loops() => self.add_root(outline, drafted.remove(&root).transpose()?),
                _ => {}
            }
        }
        Ok(())
    }

    /// Counts a root, and returns how many roots have had its outline, itself included.
    fn count(&mut self, outline: &Outline) -> usize {
        let Some(digest) = outline.digest else { return 1 };
        let count = self.counts.entry(digest).or_default();
        *count += 1;
        *count
    }

    /// `drafted` has the root's kernels, unless the root is a repeat that is not checked.
    fn add_root(&mut self, outline: Outline, drafted: Option<Vec<FlatKernel>>) {
        let drafted = drafted.map(|kernels| kernels.into_iter().map(|flat| self.keep_kernel(flat)).collect::<Vec<_>>());
        if let Some(original) = outline.digest.and_then(|digest| self.originals.get(&digest)) {
            let runs = original.runs_for(&outline);
            assert!(drafted.is_none_or(|drafted| drafted == runs), "roots with equal outlines gave different kernels");
            self.launches.add_root(&runs, &outline);
            return;
        }
        let runs = drafted.expect("the first root with each outline is drafted");
        self.launches.add_root(&runs, &outline);
        if let Some(digest) = outline.digest {
            self.originals.insert(digest, Original { outline, runs });
        }
    }

    /// Adds a kernel unless an equal kernel is there.
    fn keep_kernel(&mut self, flat: FlatKernel) -> Run {
        let FlatKernel { kernel, parameters, stage } = flat;
        let kernel_sizes = kernel.sizes();
        Run { kernel: self.kernels.insert_full(kernel).0, kernel_sizes, parameters, stage }
    }
}

impl Original {
    /// The same kernels, on the arrays of a `repeat` of this root.
    fn runs_for(&self, repeat: &Outline) -> Vec<Run> {
        let translate = |run: &Run| {
            let position = self.outline.stages.iter().position(|&stage| stage == run.stage);
            Run {
                kernel: run.kernel,
                kernel_sizes: run.kernel_sizes.clone(),
                parameters: run.parameters.iter().map(|parameter| repeat.translate(parameter, &self.outline)).collect(),
                stage: repeat.stages[position.expect("a root's kernels compute its own stages")],
            }
        };
        self.runs.iter().map(translate).collect()
    }
}
