//! Changes one parameter at a time, starting with the likeliest options of the kernels that do the most work.

use std::hash::BuildHasher;
use std::time::Instant;

use rustc_hash::{FxBuildHasher, FxHashSet};
use tenweft_schedule::{Choices, Decisions, Parameter, auto_with};
use tenweft_te::ir::Graph;

use super::bench::Bench;
use super::{Records, Tuning, TuningProgress};
use crate::prelude::*;

/// A smaller gain is not told from noise.
const MIN_GAIN: f64 = 1.02;
const FIRST_ROUNDS: usize = 5;
/// A winner must be ahead in all but `MAX_LOSSES` of these. An equal is, once in 1,300 times.
const FINAL_ROUNDS: usize = 21;
const MAX_LOSSES: usize = 3;

/// A schedule that was built.
struct Candidate {
    choices: Choices,
    decisions: Decisions,
    unbound: Module,
}

struct Search<'a> {
    graph: &'a Graph,
    device: &'a Device,
    deadline: Option<Instant>,
    /// The hashes of the loops that were built.
    seen: FxHashSet<u64>,
}

/// How a candidate fared against the best so far.
enum Trial {
    /// It has loops that were built before.
    Repeat,
    OutOfTime,
    /// With the leader's time over its own.
    Timed(Box<Candidate>, f64),
}

pub(super) fn run(graph: &Graph, device: &Device, tuning: &Tuning) -> Result<()> {
    let (records, deadline) = (Records::open(device)?, Instant::now().checked_add(tuning.time));
    let mut search = Search { graph, device, deadline, seen: FxHashSet::default() };
    let default = search.build(Choices::new())?.expect("nothing was seen yet");
    let (mut recorded, mark) = (records.read()?, Records::mark(&default.decisions));
    let searched: usize = recorded.get(&mark).and_then(|trials| trials.parse().ok()).unwrap_or(0);
    if tuning.reuse == Some(true) && searched >= tuning.trials {
        return Ok(());
    }
    let mut bench = Bench::new(graph, &default.unbound, device, tuning)?;
    let (mut progress, plain) = (TuningProgress { trials: 0, failures: 0, speedup: 1.0 }, default.unbound.clone());
    let mut best = default;
    if let Some(earlier) = search.build(recorded.clone())? {
        let speedup = search.contest(&mut bench, [&plain, &earlier.unbound])?.map_or(1.0, |it| median(&it));
        // Records from another machine, or for other sizes, may be worse than none.
        if speedup * MIN_GAIN < 1.0 || tuning.reuse == Some(false) {
            let is_own = |it: &Parameter| earlier.decisions.contains_key(it) || best.decisions.contains_key(it);
            records.edit(|choices| choices.retain(|parameter, _| !is_own(parameter)))?;
            recorded = records.read()?;
            search.seen.clear();
            best = search.build(recorded.clone())?.expect("nothing was seen yet");
        } else {
            (progress.speedup, best) = (speedup, earlier);
        }
    }
    best.choices = recorded;
    let mut leader = bench.bind(&best.unbound)?;
    // The options that were tried: at all, and against the present best.
    let (mut ever, mut lately) = (FxHashSet::default(), FxHashSet::default());
    while progress.trials < tuning.trials {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) || tuning.stop.as_ref().is_some_and(|it| it()) {
            return Ok(());
        }
        let Some(change) = next(&best.decisions, &ever).or_else(|| next(&best.decisions, &lately)) else { break };
        [&mut ever, &mut lately].into_iter().for_each(|tried| _ = tried.insert(change.clone()));
        let mut choices = best.choices.clone();
        choices.insert(change.0.clone(), change.1.clone());
        match search.attempt(&mut bench, &leader, choices) {
            Ok(Trial::Repeat | Trial::OutOfTime) => continue,
            Err(error) => {
                tracing::warn!(?change, %error, "a candidate failed");
                progress.failures += 1;
            }
            Ok(Trial::Timed(candidate, ratio)) => {
                tracing::info!(stage = change.0.stage, name = change.0.name, option = change.1, ratio, "tried");
                if ratio >= MIN_GAIN
                    && let Some(speedup) = search.confirm(&mut bench, [&plain, &best.unbound, &candidate.unbound])?
                {
                    records.edit(|choices| choices.extend([change]))?;
                    (progress.speedup, leader, best) = (speedup, bench.bind(&candidate.unbound)?, *candidate);
                    lately.clear();
                }
            }
        }
        progress.trials += 1;
        tuning.observer.iter().for_each(|observer| observer(&progress));
    }
    if tuning.reuse.is_some() && tuning.trials > searched {
        records.edit(|choices| choices.extend([(mark, tuning.trials.to_string())]))?;
    }
    Ok(())
}

/// The option with the most to gain that is not among those `tried`.
fn next(decisions: &Decisions, tried: &FxHashSet<(Parameter, String)>) -> Option<(Parameter, String)> {
    let all = decisions.iter().flat_map(|(parameter, decision)| {
        let others = decision.options.iter().enumerate().filter(|(rank, _)| *rank != decision.taken);
        others.map(|(rank, option)| (decision.work / rank.max(1), (parameter.clone(), option.clone())))
    });
    all.filter(|(_, change)| !tried.contains(change))
        .rev()
        .max_by_key(|(promise, _)| *promise)
        .map(|(_, change)| change)
}

fn median(sorted: &[f64]) -> f64 {
    sorted[sorted.len() / 2]
}

impl Search<'_> {
    /// `None` if the choices give loops that were built before.
    fn build(&mut self, choices: Choices) -> Result<Option<Candidate>> {
        let (schedule, decisions) = auto_with(&self.graph.outputs, self.device.target(), &choices)?;
        let lowered = lower(&schedule, &self.graph.inputs, self.device.target())?;
        if !self.seen.insert(FxBuildHasher.hash_one(lowered.to_string())) {
            return Ok(None);
        }
        let toolchain = self.device.toolchain().expect("`tune` has refused the evaluator");
        Ok(Some(Candidate { choices, decisions, unbound: Module::compiled(lowered.plan(), toolchain)? }))
    }

    fn attempt(&mut self, bench: &mut Bench<'_>, leader: &Module, choices: Choices) -> Result<Trial> {
        let Some(candidate) = self.build(choices)? else { return Ok(Trial::Repeat) };
        let module = bench.bind(&candidate.unbound)?;
        bench.check(&module)?;
        let ratios = bench.race([leader, &module], FIRST_ROUNDS, self.deadline)?;
        Ok(ratios.map_or(Trial::OutOfTime, |ratios| Trial::Timed(candidate.into(), median(&ratios))))
    }

    /// Races two modules with memory of their own anew, since where that lies is worth a few percent.
    fn contest(&self, bench: &mut Bench<'_>, pair: [&Module; 2]) -> Result<Option<Vec<f64>>> {
        let (old, new) = (bench.bind(pair[0])?, bench.bind(pair[1])?);
        bench.race([&old, &new], FINAL_ROUNDS, self.deadline)
    }

    /// The candidate's gain over the default, if it beats both that and the best so far again.
    fn confirm(&self, bench: &mut Bench<'_>, [default, best, candidate]: [&Module; 3]) -> Result<Option<f64>> {
        let mut gain = None;
        for rival in [best, default] {
            let ratios = self.contest(bench, [rival, candidate])?;
            gain = ratios.filter(|it| it[MAX_LOSSES] > 1.0).map(|it| median(&it)).filter(|&gain| gain >= MIN_GAIN);
            if gain.is_none() {
                break;
            }
        }
        Ok(gain)
    }
}
