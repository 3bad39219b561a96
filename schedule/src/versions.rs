//! Gives a small program with run-time sizes several *versions*, of which each call takes one.
//!
//! ```text
//! y = sum(x, 1) for x: f32[A, B, C]        if C == 1:       vectors along B
//!                                          else if C <= 8:  one vector for each row of C
//!                                          else:            the base version, for the hints
//! ```
//!
//! A version is the same graph with some sizes fixed or hinted otherwise, and goes through the rules like any graph. All
//! versions' launches are in one plan. Those of a version that is not taken have no tasks, and its slots have no bytes.

use std::collections::BTreeSet;
use std::sync::Arc;

use tenweft_abi::plan::{Formula, Launch, Storage};
use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{Atom, Form, Graph, Index, Int, NamedSize};

use crate::estimate::points;
use crate::lower::ir::Stmt;
use crate::lower::lower_graph;
use crate::schedule::{Mode, StageId};
use crate::{Choices, Program, RewrittenGraph, Schedule, auto_from, lower};

/// Up to this, a size fills no vector and no tile.
const FEW: Int = 8;
/// Up to this, the loops around a row take as long as the row itself.
const SHORT: Int = 64;
/// A size of more than this many times its hint is far from it.
const FAR_RATIO: Int = 8;
/// The schedule for a larger hint suits any size above it.
const MAX_LOW_HINT: Int = 256;
/// No further version is tried once the kernels would have more values than this, which take the C compiler a second or two.
const MAX_CODE_SIZE: usize = 4000;
/// Each version has to run through the rules and lowering before its size is known. These two limit the time for that.
const MAX_STAGES: usize = 64;
const MAX_VERSIONS: usize = 12;
/// A stage with this many times fewer points than another gives no reason for a version.
const MINOR_RATIO: usize = 64;
/// With fewer points, any schedule takes only microseconds.
const MIN_POINTS: usize = 1 << 10;
/// Versions are chosen as for this many threads, since the real number must not decide the order of a sum.
const CHOOSING_THREADS: usize = 2;

/// The sizes that a version is for.
struct Version {
    /// A call may take the version if this holds.
    condition: Index,
    /// What stands for some of the sizes. If a size has several entries, the first one counts.
    values: Vec<(Arc<str>, Index)>,
    /// A call tries the versions from the lowest turn up. A version for fewer values of the sizes has a lower turn.
    turn: Int,
}

/// Lowers the default schedule of `graph`. On a CPU, it adds the versions that are worth their time in the compiler.
pub fn lower_with_versions(
    graph: &RewrittenGraph,
    inputs: &[Tensor],
    target: &Target,
    choices: &Choices,
) -> Result<Program> {
    let schedule = auto_from(graph, target, choices)?;
    let base = lower(&schedule, inputs, target)?;
    if target.is_gpu() || base.graph.stages.len() > MAX_STAGES || base.graph.sizes_of_calls().is_empty() {
        return Ok(base);
    }
    let whole = Graph::new(inputs, graph.outputs())?;
    let choosing_target = target.clone().with_threads(CHOOSING_THREADS);
    let mut versions =
        worthwhile_versions(&whole, &auto_from(graph, &choosing_target, choices)?, &choosing_target, choices)?;
    versions.sort_by_key(|version| version.turn);

    let lowered = |version: Version| {
        let program = version.lower(&whole, target, choices).filter(|program| binds_no_more(program, &base))?;
        let is_suited = whole.formula(&(version.condition + 1).greater(0).lesser(1));
        Some((is_suited, program))
    };
    let others = versions.into_iter().filter_map(lowered).collect();
    Ok(merged(base, others))
}

/// The versions that differ from the base `schedule`, as long as there is room for their code.
fn worthwhile_versions(graph: &Graph, schedule: &Schedule, target: &Target, choices: &Choices) -> Result<Vec<Version>> {
    let base = lower(schedule, &graph.inputs, target)?;
    let base_size = code_size(&base);
    let mut room = MAX_CODE_SIZE.saturating_sub(base_size);
    let mut versions = Vec::new();
    for version in candidates(graph, schedule).into_iter().take(MAX_VERSIONS) {
        if room < base_size {
            break;
        }
        let Some(program) = version.lower(graph, target, choices) else { continue };
        let is_worthwhile = program.kernels != base.kernels && binds_no_more(&program, &base);
        tracing::debug!(condition = %version.condition, size = code_size(&program), base_size, is_worthwhile, "version");
        if is_worthwhile {
            room = room.saturating_sub(code_size(&program));
            versions.push(version);
        }
    }
    Ok(versions)
}

/// The versions, the most valuable first.
fn candidates(graph: &Graph, base: &Schedule) -> Vec<Version> {
    let sizes = graph.sizes_of_calls();
    let hinted_up_to =
        |most: Int| sizes.iter().filter_map(move |size| Some((size, size.hint.filter(|&hint| hint <= most)?)));
    let mut versions = Vec::new();
    let near_hint = |(size, hint): (&NamedSize, Int)| {
        if hint <= FEW { Version::exactly(size, hint) } else { Version::up_to(size, SHORT, hint) }
    };
    let for_small_hints = hinted_up_to(SHORT / 2).map(near_hint).reduce(Version::and);
    versions.extend(for_small_hints.map(|version| Version { turn: 0, ..version }));

    // One size may be far above its hint while the others are as small as their hints say.
    let is_far_above = |(size, hint): (&NamedSize, Int)| with_hint(size, None) - hint * FAR_RATIO - 1;
    for (size, hint) in hinted_up_to(MAX_LOW_HINT) {
        let other_sizes = hinted_up_to(SHORT / 2).filter(|&(other, _)| other != size);
        let Some(others_are_small) = other_sizes.map(near_hint).reduce(Version::and) else { continue };
        let is_large = Version { condition: is_far_above((size, hint)), values: vec![unhinted(size)], turn: -1 };
        versions.push(is_large.and(others_are_small));
    }

    let roles = Roles::of(base);
    let large: Vec<&NamedSize> = sizes.iter().rev().filter(|size| size.hint.is_none_or(|hint| hint > FEW)).collect();
    let with_role =
        |role: &BTreeSet<Arc<str>>| Vec::from_iter(large.iter().copied().filter(|size| role.contains(&size.name)));
    versions.extend(with_role(&roles.tiled).into_iter().map(|size| Version::exactly(size, 1)));
    versions.extend(with_role(&roles.tiled).into_iter().map(|size| Version::up_to(size, FEW, FEW / 2)));

    if let Some(condition) = hinted_up_to(Int::MAX).map(is_far_above).reduce(|any, next| any.or(next)) {
        versions.push(Version { condition, values: sizes.iter().map(unhinted).collect(), turn: Int::MAX });
    }
    for size in with_role(&roles.vectorized) {
        let mut short_rows = vec![Version::up_to(size, SHORT, SHORT / 2)];
        short_rows.extend([3, 2, 4].map(|count| Version::exactly(size, count)));
        for mut version in short_rows {
            // Short rows take long only if there are many of them, whatever the other hints say.
            version.values.extend(hinted_up_to(MAX_LOW_HINT).map(|(other, _)| unhinted(other)));
            versions.push(version);
        }
    }
    versions
}

/// The entry of [`Version::values`] that takes a size's hint away.
fn unhinted(size: &NamedSize) -> (Arc<str>, Index) {
    (size.name.clone(), with_hint(size, None))
}

/// The size, with another hint.
fn with_hint(size: &NamedSize, hint: Option<Int>) -> Index {
    Atom::Size(NamedSize { name: size.name.clone(), hint }).into()
}

/// The sizes that a schedule takes to be large.
#[derive(Default)]
struct Roles {
    /// Those of the axes that have vectors to themselves.
    vectorized: BTreeSet<Arc<str>>,
    /// Those, the sizes of the axes that tiles span, and the depths of reductions.
    tiled: BTreeSet<Arc<str>>,
}

impl Roles {
    fn of(schedule: &Schedule) -> Self {
        let mut roles = Self::default();
        let work = |id: &StageId| points(schedule[*id].stage());
        let most_work = schedule.ids().map(|id| work(&id)).max().unwrap_or(0);
        for id in schedule.ids().filter(|id| work(id) >= most_work / MINOR_RATIO) {
            let (nest, stage) = (&schedule[id].nest, schedule[id].stage());
            let extents = stage.extents();
            for &id in &nest.order {
                let [axis] = nest.axes_of(id)[..] else { continue };
                if matches!(nest[id].mode, Mode::Vectorized | Mode::Unrolled) {
                    roles.tiled.extend(extents[axis].sizes());
                }
                if nest[id].mode == Mode::Vectorized {
                    roles.vectorized.extend(extents[axis].sizes());
                }
            }
            if let Form::Reduce { extents, .. } = &stage.form
                && let [depth] = &extents[..]
            {
                roles.tiled.extend(depth.sizes());
            }
        }
        roles
    }
}

impl Version {
    fn exactly(size: &NamedSize, count: Int) -> Self {
        let excess = with_hint(size, None) - count;
        Self { condition: excess.and(-&excess), values: vec![(size.name.clone(), count.into())], turn: count }
    }

    /// The size is written as its minimum with `most`, which tells the rules and the prover of its limit.
    fn up_to(size: &NamedSize, most: Int, hint: Int) -> Self {
        let bounded = with_hint(size, Some(hint)).lesser(most);
        Self { condition: -with_hint(size, None) + most, values: vec![(size.name.clone(), bounded)], turn: most }
    }

    fn and(self, other: Self) -> Self {
        Self {
            condition: self.condition.and(other.condition),
            values: [self.values, other.values].concat(),
            turn: self.turn,
        }
    }

    /// `None` if the graph can have no such version, or would have too little work in it.
    fn lower(&self, graph: &Graph, target: &Target, choices: &Choices) -> Option<Program> {
        let value_of =
            |size: &NamedSize| self.values.iter().find(|(name, _)| *name == size.name).map(|(_, value)| value.clone());
        let resized = graph.resized(&value_of)?;
        if resized.stages.iter().all(|tensor| points(tensor.stage()) < MIN_POINTS) {
            return None;
        }
        let lowered = RewrittenGraph::as_written(&resized.outputs)
            .and_then(|graph| auto_from(&graph, target, choices))
            .and_then(|schedule| lower_graph(&schedule, resized, target));
        // The base serves these sizes too, so only tests should stop here.
        debug_assert!(lowered.is_ok(), "{:?}", lowered.as_ref().err());
        lowered.ok()
    }
}

fn code_size(program: &Program) -> usize {
    program.kernels.iter().flat_map(|kernel| Stmt::blocks(&kernel.body)).map(|block| block.code.nodes.len()).sum()
}

/// Whether the version reads only such params, packed or not, as the base keeps anyway.
fn binds_no_more(version: &Program, base: &Program) -> bool {
    let recipes = |program: &Program| Vec::from_iter(program.preparations.iter().map(|part| part.recipe.clone()));
    let is_read_by_base = |storage: Storage| base.call.storages().any(|kept| kept == storage);
    recipes(version) == recipes(base)
        && version.bind.storages().eq(base.bind.storages())
        && version.call.storages().all(|storage| !matches!(storage, Storage::Param(_)) || is_read_by_base(storage))
}

/// One program that runs the first of the `others` whose formula is 1, or else the base.
fn merged(base: Program, others: Vec<(Formula, Program)>) -> Program {
    if others.is_empty() {
        return base;
    }
    let mut program = Program { kernels: Vec::new(), is_taken: Vec::new(), call: Default::default(), ..base.clone() };
    program.bind.launches = add_launches(&mut program, &base, &base.bind.launches, &Formula::Constant(1));

    let mut none_so_far = Vec::new();
    for (holds, version) in others.into_iter().chain([(Formula::Constant(1), base)]) {
        let is_taken = Formula::Product([&none_so_far[..], std::slice::from_ref(&holds)].concat());
        none_so_far
            .push(Formula::Sum(vec![Formula::Constant(1), Formula::Product(vec![Formula::Constant(-1), holds])]));

        let mut launches = add_launches(&mut program, &version, &version.call.launches, &is_taken);
        for argument in launches.iter_mut().flat_map(|launch| &mut launch.arguments) {
            if let Storage::Temporary(slot) = &mut argument.storage {
                *slot += program.call.slots.len();
            }
        }
        program.call.launches.extend(launches);
        let if_taken = |bytes: Formula| Formula::Product(vec![is_taken.clone(), bytes]);
        program.call.slots.extend(version.call.slots.into_iter().map(if_taken));
    }
    program
}

/// Adds the kernels of some `launches` of `source`. Gives the launches with their kernels' new positions.
fn add_launches(program: &mut Program, source: &Program, launches: &[Launch], is_taken: &Formula) -> Vec<Launch> {
    let used = Vec::from_iter(BTreeSet::from_iter(launches.iter().map(|launch| launch.kernel)));
    let first = program.kernels.len();
    for &kernel in &used {
        program.kernels.push(source.kernels[kernel].clone());
        program.is_taken.push(is_taken.clone());
    }
    let moved = |launch: &Launch| Launch {
        kernel: first + used.partition_point(|&kernel| kernel < launch.kernel),
        ..launch.clone()
    };
    launches.iter().map(moved).collect()
}
