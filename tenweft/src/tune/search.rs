//! The tuner's search, which changes one parameter of the best schedule at a time.
//!
//! The search starts with the likeliest options of the kernels that do the most work. A trial builds a candidate,
//! checks its results, and races it briefly against the best schedule. A candidate that looks faster must then win a
//! longer race against both the best schedule and the default schedule, before its change is recorded.

use std::hash::BuildHasher;
use std::time::Instant;

use rustc_hash::{FxBuildHasher, FxHashSet};
use tenweft_runtime::Toolchain;
use tenweft_schedule::{Choices, Decisions, Parameter, auto_with};
use tenweft_te::ir::Graph;

use super::bench::{Bench, Speedups, has_passed};
use super::{Records, Tuning, TuningProgress};
use crate::Lowered;
use crate::prelude::*;

/// The least speedup that counts as a gain. A smaller speedup cannot be told from noise.
const MIN_GAIN: f64 = 1.02;
/// The rounds of the short race that every candidate runs.
const FIRST_ROUNDS: usize = 5;
/// The rounds of the long race that confirms a gain.
const FINAL_ROUNDS: usize = 21;
/// The most rounds of the long race that a winner may lose. A module that is no faster loses so few rounds once in
/// 1,300 races.
const MAX_LOSSES: usize = 3;

/// Searches for faster choices, and records them.
pub(super) fn run(graph: &Graph, device: &Device, toolchain: &Toolchain, tuning: &Tuning) -> Result<()> {
    let records = Records::open(device)?;
    let deadline = Instant::now().checked_add(tuning.time);
    let mut builder = Builder { graph, target: device.target(), toolchain, seen_loops: FxHashSet::default() };
    let default = builder.build(Choices::new())?;

    let recorded = records.read()?;
    let trial_count_key = Records::trial_count_key(&default.decisions);
    let earlier_trials: usize = recorded.get(&trial_count_key).and_then(|trials| trials.parse().ok()).unwrap_or(0);
    if tuning.reuse == Some(true) && earlier_trials >= tuning.trials {
        return Ok(());
    }

    let mut search = Search {
        tuning,
        records: &records,
        deadline,
        builder,
        bench: Bench::new(graph, &default.unbound, device, tuning)?,
        default: default.unbound.clone(),
        best: default,
        progress: TuningProgress { trials: 0, failures: 0, speedup: 1.0 },
    };
    search.resume_from(recorded)?;
    let ending = search.run_trials()?;
    if ending == Ending::Finished && tuning.reuse.is_some() && tuning.trials > earlier_trials {
        records.edit(|choices| {
            choices.insert(trial_count_key, tuning.trials.to_string());
        })?;
    }
    Ok(())
}

/// One option for one parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Change {
    parameter: Parameter,
    option: String,
}

/// A schedule that was built.
struct Candidate {
    choices: Choices,
    /// The parameters that the rules asked about while they made this schedule.
    decisions: Decisions,
    unbound: Module,
}

/// Builds candidates, and remembers their loops. Different choices often give the same loops.
struct Builder<'a> {
    graph: &'a Graph,
    target: &'a Target,
    toolchain: &'a Toolchain,
    /// The hash of the printed loops of each candidate so far.
    seen_loops: FxHashSet<u64>,
}

impl Builder<'_> {
    fn build(&mut self, choices: Choices) -> Result<Candidate> {
        let (lowered, decisions) = self.lower(&choices)?;
        self.seen_loops.insert(hash_loops(&lowered));
        Ok(Candidate { choices, decisions, unbound: Module::compiled(lowered.plan(), self.toolchain)? })
    }

    /// Like [`Self::build`], but gives `None` if the choices lead to loops that were built before.
    fn build_if_new(&mut self, choices: Choices) -> Result<Option<Candidate>> {
        let (lowered, decisions) = self.lower(&choices)?;
        let is_new = self.seen_loops.insert(hash_loops(&lowered));
        if !is_new {
            return Ok(None);
        }
        Ok(Some(Candidate { choices, decisions, unbound: Module::compiled(lowered.plan(), self.toolchain)? }))
    }

    fn lower(&self, choices: &Choices) -> Result<(Lowered, Decisions)> {
        let (schedule, decisions) = auto_with(&self.graph.outputs, self.target, choices)?;
        Ok((lower(&schedule, &self.graph.inputs, self.target)?, decisions))
    }
}

fn hash_loops(lowered: &Lowered) -> u64 {
    FxBuildHasher.hash_one(lowered.to_string())
}

struct Search<'a> {
    tuning: &'a Tuning,
    records: &'a Records,
    deadline: Option<Instant>,
    builder: Builder<'a>,
    bench: Bench<'a>,
    /// The unbound module of the default schedule.
    default: Module,
    /// The fastest schedule so far.
    best: Candidate,
    progress: TuningProgress,
}

#[derive(PartialEq)]
enum Ending {
    /// All trials were made, or no option is left.
    Finished,
    /// The time is up, or the user has stopped the search.
    Interrupted,
}

/// How a candidate fared in the short race against the best schedule.
enum Trial {
    /// The candidate's loops were built before.
    Repeat,
    OutOfTime,
    /// `speedup` is the best schedule's time divided by the candidate's time.
    Timed {
        candidate: Box<Candidate>,
        speedup: f64,
    },
}

impl Search<'_> {
    /// Replaces the default schedule, as the best so far, by the schedule that the `recorded` choices give.
    ///
    /// This program's records are dropped instead if they make it slower, or if the user has asked for that.
    fn resume_from(&mut self, recorded: Choices) -> Result<()> {
        let Some(earlier) = self.builder.build_if_new(recorded.clone())? else {
            self.best.choices = recorded;
            return Ok(());
        };
        let speedups = long_race(&mut self.bench, &self.default, &earlier.unbound, self.deadline)?;
        let speedup = speedups.map_or(1.0, |speedups| speedups.median());
        // Records from another machine, or for other sizes, may be worse than no records.
        let is_slower = speedup * MIN_GAIN < 1.0;
        if is_slower || self.tuning.reuse == Some(false) {
            let is_of_this_program = |parameter: &Parameter| {
                earlier.decisions.contains_key(parameter) || self.best.decisions.contains_key(parameter)
            };
            self.records.edit(|choices| choices.retain(|parameter, _| !is_of_this_program(parameter)))?;
            self.builder.seen_loops.clear();
            self.best = self.builder.build(self.records.read()?)?;
        } else {
            self.progress.speedup = speedup;
            self.best = earlier;
        }
        Ok(())
    }

    fn run_trials(&mut self) -> Result<Ending> {
        let mut bound_best = self.bench.bind(&self.best.unbound)?;
        let mut tried_at_all = FxHashSet::default();
        let mut tried_against_best = FxHashSet::default();
        while self.progress.trials < self.tuning.trials {
            if has_passed(self.deadline) || self.tuning.stop.as_ref().is_some_and(|should_stop| should_stop()) {
                return Ok(Ending::Interrupted);
            }
            // Once every change has been tried, a change that lost against an earlier best schedule gets another trial.
            let untried = most_promising(&self.best.decisions, &tried_at_all);
            let Some(change) = untried.or_else(|| most_promising(&self.best.decisions, &tried_against_best)) else {
                break;
            };
            tried_at_all.insert(change.clone());
            tried_against_best.insert(change.clone());

            match self.try_change(&change, &bound_best) {
                Ok(Trial::Repeat | Trial::OutOfTime) => continue,
                Err(error) => {
                    tracing::warn!(?change, %error, "a candidate failed");
                    self.progress.failures += 1;
                }
                Ok(Trial::Timed { candidate, speedup }) => {
                    let Parameter { stage, name } = &change.parameter;
                    tracing::info!(stage, name, option = change.option, ratio = speedup, "tried");
                    if speedup >= MIN_GAIN && self.adopt_if_confirmed(*candidate, change)? {
                        bound_best = self.bench.bind(&self.best.unbound)?;
                        tried_against_best.clear();
                    }
                }
            }
            self.progress.trials += 1;
            if let Some(observer) = &self.tuning.observer {
                observer(&self.progress);
            }
        }
        Ok(Ending::Finished)
    }

    /// Builds the best schedule with one change, checks the results, and runs the short race.
    fn try_change(&mut self, change: &Change, bound_best: &Module) -> Result<Trial> {
        let mut choices = self.best.choices.clone();
        choices.insert(change.parameter.clone(), change.option.clone());
        let Some(candidate) = self.builder.build_if_new(choices)? else { return Ok(Trial::Repeat) };
        let module = self.bench.bind(&candidate.unbound)?;
        self.bench.check(&module)?;
        match self.bench.race(bound_best, &module, FIRST_ROUNDS, self.deadline)? {
            Some(speedups) => Ok(Trial::Timed { candidate: Box::new(candidate), speedup: speedups.median() }),
            None => Ok(Trial::OutOfTime),
        }
    }

    /// If the candidate wins long races against both the best schedule and the default schedule, records its change and
    /// makes it the best schedule. Says whether the candidate won.
    fn adopt_if_confirmed(&mut self, candidate: Candidate, change: Change) -> Result<bool> {
        let against_best = long_race(&mut self.bench, &self.best.unbound, &candidate.unbound, self.deadline)?;
        if clear_gain(against_best).is_none() {
            return Ok(false);
        }
        let against_default = long_race(&mut self.bench, &self.default, &candidate.unbound, self.deadline)?;
        let Some(speedup) = clear_gain(against_default) else { return Ok(false) };
        self.records.edit(|choices| {
            choices.insert(change.parameter, change.option);
        })?;
        self.progress.speedup = speedup;
        self.best = candidate;
        Ok(true)
    }
}

/// Races two unbound modules. Both are bound afresh, since where a module's memory lies is worth a few percent.
fn long_race(bench: &mut Bench<'_>, old: &Module, new: &Module, deadline: Option<Instant>) -> Result<Option<Speedups>> {
    let old = bench.bind(old)?;
    let new = bench.bind(new)?;
    bench.race(&old, &new, FINAL_ROUNDS, deadline)
}

/// The median speedup, if the long race was finished and the new module has clearly won.
fn clear_gain(race: Option<Speedups>) -> Option<f64> {
    let speedups = race?;
    if speedups.losses() <= MAX_LOSSES && speedups.median() >= MIN_GAIN { Some(speedups.median()) } else { None }
}

/// The change with the most to gain that has not been `tried`. Among equals, the first change wins.
///
/// A change promises more if its parameter applies to more work, and if its option is earlier in the rule's list.
fn most_promising(decisions: &Decisions, tried: &FxHashSet<Change>) -> Option<Change> {
    let mut best_change = None;
    let mut best_promise = 0;
    for (parameter, decision) in decisions {
        for (position, option) in decision.options.iter().enumerate() {
            let change = Change { parameter: parameter.clone(), option: option.clone() };
            if position == decision.taken || tried.contains(&change) {
                continue;
            }
            let promise = decision.work / position.max(1);
            if best_change.is_none() || promise > best_promise {
                best_change = Some(change);
                best_promise = promise;
            }
        }
    }
    best_change
}
