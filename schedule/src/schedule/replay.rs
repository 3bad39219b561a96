//! Makes a schedule from a trace, by calling the primitive that each line names.

use rustc_hash::FxHashMap;
use tenweft_abi::{Error, Result, bail, count, ensure, list, warn};
use tenweft_te::Tensor;
use tenweft_te::ir::owned;
use tenweft_te::rewrite::{PASSES, Pass};

use super::trace::Step;
use super::{Loop, RewrittenGraph, Schedule, Trace};

impl Schedule {
    /// The schedule that applying `trace` to [`Schedule::new`] gives. Each step is checked like any other.
    ///
    /// A trace that an earlier release printed may name a stage that an operator no longer has. Then this warns, and
    /// gives a schedule that is built with the default rules.
    pub fn replay(outputs: impl IntoIterator<Item: AsRef<Tensor>>, trace: &Trace) -> Result<Self> {
        let outputs = owned(outputs);
        let graph = RewrittenGraph::after(&outputs, listed_passes(trace)?)?;
        let mut replay = Replay::new(graph.plain_schedule()?);
        let Err(error) = trace.visit_steps(|step| replay.apply(&step)) else { return Ok(replay.schedule) };

        // Namesakes of a removed stage get other numbers, so the first step to fail need not be one that names it.
        let removed = trace.removed_stages(&graph.plain_schedule()?);
        let Some(first) = removed.first() else { return Err(error) };
        warn(&format!(
            "the trace names {} that the program lacks, such as `{first}`, so the default rules are used. \
             The first step to fail: {error}",
            count(removed.len(), "stage")
        ));
        Ok(Self { awaits_rules: true, ..Self::new(outputs)? })
    }
}

/// The passes that the trace's `rewrite` lines name.
fn listed_passes(trace: &Trace) -> Result<Vec<&'static Pass>> {
    let mut passes = Vec::new();
    let mut has_primitives = false;
    trace.visit_steps(|step| {
        if step.primitive != "rewrite" {
            has_primitives = true;
            return Ok(());
        }
        ensure!(!has_primitives, "`rewrite` must come before every other step");
        let name = step.arguments[0];
        let Some(pass) = PASSES.iter().find(|pass| pass.name == name) else {
            let names = || PASSES.iter().map(|pass| pass.name);
            let error = Error::invalid(format!("`{name}` is not a rewrite")).help(format!("use {}", list(names())));
            return Err(error.suggest(name, names()));
        };
        passes.push(pass);
        Ok(())
    })?;
    Ok(passes)
}

/// A schedule, with the names that a trace has given to results after `->`.
///
/// Those names hide the schedule's own, so that an edit which changes the schedule's names breaks no later line.
struct Replay<'a> {
    schedule: Schedule,
    loops: FxHashMap<&'a str, Loop>,
    stages: FxHashMap<&'a str, Tensor>,
}

impl<'a> Replay<'a> {
    fn new(schedule: Schedule) -> Self {
        Self { schedule, loops: FxHashMap::default(), stages: FxHashMap::default() }
    }

    /// The trace has checked the number of the step's arguments.
    fn apply(&mut self, step: &Step<'a>) -> Result<()> {
        let mut new_loops = Vec::new();
        let mut new_stage = None;
        match (step.primitive, &step.arguments[..]) {
            // The schedule has started from the rewritten graph.
            ("rewrite", _) => {}
            ("split", [parent, factor]) => {
                let (outer, inner) = self.schedule.split(self.find_loop(parent)?, parse_factor(factor)?)?;
                new_loops = vec![outer, inner];
            }
            ("tile", [first, second, first_factor, second_factor]) => {
                let first = self.find_loop(first)?;
                let second = self.find_loop(second)?;
                let loops =
                    self.schedule.tile(first, second, parse_factor(first_factor)?, parse_factor(second_factor)?)?;
                new_loops = <[Loop; 4]>::from(loops).to_vec();
            }
            ("fuse", [outer, inner]) => {
                new_loops = vec![self.schedule.fuse(self.find_loop(outer)?, self.find_loop(inner)?)?];
            }
            ("reorder", words) => {
                let loops = words.iter().map(|word| self.find_loop(word)).collect::<Result<Vec<_>>>()?;
                self.schedule.reorder(loops)?;
            }
            ("unroll", [word]) => self.schedule.unroll(self.find_loop(word)?)?,
            ("vectorize", [word]) => self.schedule.vectorize(self.find_loop(word)?)?,
            ("parallel", [word]) => self.schedule.parallel(self.find_loop(word)?)?,
            ("bind", [word, binding]) => self.schedule.bind(self.find_loop(word)?, binding.parse()?)?,
            ("tensorize", [rows]) => self.schedule.tensorize(self.find_loop(rows)?)?,
            ("rfactor", [factored]) => new_stage = Some(self.schedule.rfactor(self.find_loop(factored)?)?),
            ("rfactor_first", [factored]) => new_stage = Some(self.schedule.rfactor_first(self.find_loop(factored)?)?),
            ("compute_inline", [stage]) => self.schedule.compute_inline(self.find_tensor(stage)?)?,
            ("compute_at", [stage, at]) => self.schedule.compute_at(self.find_tensor(stage)?, self.find_loop(at)?)?,
            ("compute_root", [stage]) => self.schedule.compute_root(self.find_tensor(stage)?)?,
            ("group", words) => {
                let stages = words.iter().map(|word| self.find_tensor(word)).collect::<Result<Vec<_>>>()?;
                self.schedule.group(stages)?;
            }
            ("cache_read", [reader, source, scope, at]) => {
                let reader = self.find_tensor(reader)?;
                let source = self.find_tensor(source)?;
                new_stage = Some(self.schedule.cache_read(reader, source, scope.parse()?, self.find_loop(at)?)?);
            }
            ("cache_write", [stage, scope, at]) => {
                let stage = self.find_tensor(stage)?;
                new_stage = Some(self.schedule.cache_write(stage, scope.parse()?, self.find_loop(at)?)?);
            }
            ("storage_align", [padded, factor, offset]) => {
                self.schedule.storage_align(self.find_loop(padded)?, parse_factor(factor)?, parse_number(offset)?)?;
            }
            ("double_buffer", [cache]) => self.schedule.double_buffer(self.find_tensor(cache)?)?,
            ("multi_buffer", [cache, slots]) => {
                self.schedule.multi_buffer(self.find_tensor(cache)?, parse_number(slots)?)?;
            }
            ("stream", [stage, teams, rows, terms]) => {
                let stage = self.find_tensor(stage)?;
                self.schedule.stream(stage, parse_number(teams)?, parse_number(rows)?, parse_number(terms)?)?;
            }
            ("pipeline", [stage, teams, columns, slots]) => {
                let stage = self.find_tensor(stage)?;
                self.schedule.pipeline(stage, parse_number(teams)?, parse_number(columns)?, parse_number(slots)?)?;
            }
            (other, _) => unreachable!("`{other}` has a usage, and is not replayed"),
        }
        self.loops.extend(step.results.iter().copied().zip(new_loops));
        self.stages.extend(step.results.iter().copied().zip(new_stage));
        Ok(())
    }

    /// `name`, or `name:1` for the second tensor of a tuple.
    fn find_tensor(&self, word: &str) -> Result<Tensor> {
        let (name, position) = word.split_once(':').unwrap_or((word, "0"));
        let first = match self.stages.get(name) {
            Some(tensor) => tensor.clone(),
            None => self.schedule.stage(name)?,
        };
        let tensor = position.parse().ok().and_then(|position: usize| first.siblings().get(position).cloned());
        tensor.ok_or_else(|| Error::invalid(format!("`{name}` has no tensor number `{position}`")))
    }

    /// `stage.loop`, or a name that an earlier line gave.
    fn find_loop(&self, word: &str) -> Result<Loop> {
        if let Some(&handle) = self.loops.get(word) {
            return Ok(handle);
        }
        let Some((stage, name)) = word.split_once('.') else {
            bail!("`{word}` is not a loop; one is written STAGE.LOOP")
        };
        let id = self.schedule.with_loops(&self.find_tensor(stage)?)?;
        let nest = &self.schedule[id].nest;
        let Some(found) = nest.named(name) else {
            let live_loops = list(nest.order.iter().map(|&live| &nest[live].name));
            let error = Error::invalid(format!("`{stage}` has no loop `{name}`"));
            return Err(error.help(format!("its loops are {live_loops}")));
        };
        Ok(self.schedule.handle(id, found))
    }
}

fn parse_factor(word: &str) -> Result<usize> {
    word.parse().map_err(|_| Error::invalid(format!("the factor `{word}` is not an integer from 1 to 2^48")))
}

fn parse_number(word: &str) -> Result<usize> {
    word.parse().map_err(|_| Error::invalid(format!("`{word}` is not a whole number")))
}
