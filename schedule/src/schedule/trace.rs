//! Traces: the primitives that made a schedule, as text that can be edited and replayed.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use rustc_hash::FxHashMap;
use tenweft_abi::{Error, Result, Source, bail, count, ensure, list};
use tenweft_te::Tensor;

use super::{Loop, Schedule};

/// The first line of a printed trace. A change to the format gets a new number.
const HEADING: &str = "tenweft-trace 1";

/// Each primitive with what it takes and gives. `...` stands for one or more.
const USAGE: [&str; 19] = [
    "split LOOP FACTOR -> OUTER INNER",
    "tile LOOP LOOP FACTOR FACTOR -> OUTER OUTER INNER INNER",
    "fuse OUTER INNER -> LOOP",
    "reorder LOOP...",
    "unroll LOOP",
    "vectorize LOOP",
    "parallel LOOP",
    "bind LOOP BINDING",
    "tensorize LOOP",
    "rfactor LOOP -> STAGE",
    "compute_inline STAGE",
    "compute_at STAGE LOOP",
    "compute_root STAGE",
    "group STAGE...",
    "cache_read READER SOURCE SCOPE LOOP -> STAGE",
    "cache_write STAGE SCOPE LOOP -> STAGE",
    "storage_align LOOP FACTOR OFFSET",
    "double_buffer STAGE",
    "multi_buffer STAGE SLOTS",
];

/// The primitives that made a schedule, one a line. It prints, parses, and [replays](Schedule::replay).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace(Source);

/// One line of a trace.
struct Step<'a> {
    primitive: &'a str,
    arguments: Vec<&'a str>,
    /// The names that later lines call its results by, if the line gives any.
    results: Vec<&'a str>,
}

impl Trace {
    /// Reads and parses a file. Errors then name the file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::parsed(Source::read(path.as_ref())?)
    }

    pub(super) fn empty() -> Result<Self> {
        Source::new("trace", &format!("{HEADING}\n")).map(Self)
    }

    pub(super) fn push(&mut self, line: &str) {
        self.0.push_line(line);
    }

    fn parsed(source: Source) -> Result<Self> {
        let trace = Self(source);
        trace.for_each_step(|_| Ok(())).map(|()| trace.clone())
    }

    /// An error, from parsing or from `visit`, points at its line.
    fn for_each_step<'a>(&'a self, mut visit: impl FnMut(Step<'a>) -> Result<()>) -> Result<()> {
        let mut start = 0;
        for line in self.0.text().split('\n') {
            let code = line.split('#').next().unwrap_or(line);
            let span = start + code.len() - code.trim_start().len()..start + code.len();
            let blame = |error: Error| self.0.locate(error.with_span(span.start..span.start + code.trim().len()));
            Step::parse(code).and_then(|step| step.map_or(Ok(()), &mut visit)).map_err(blame)?;
            start += line.len() + 1;
        }
        Ok(())
    }
}

impl<'a> Step<'a> {
    fn split(line: &'a str) -> Option<Self> {
        let (call, results) = line.split_once("->").unwrap_or((line, ""));
        let words =
            |text: &'a str| text.split(|it: char| it.is_whitespace() || it == ',').filter(|word| !word.is_empty());
        let mut call = words(call).chain((!results.trim().is_empty() && call.trim().is_empty()).then_some("->"));
        Some(Self { primitive: call.next()?, arguments: call.collect(), results: words(results).collect() })
    }

    /// `None` for a blank line or the heading.
    fn parse(line: &'a str) -> Result<Option<Self>> {
        let Some(step) = Self::split(line) else { return Ok(None) };
        if step.primitive == "tenweft-trace" {
            ensure!(step.arguments == ["1"], "this version of tenweft reads only traces that start with `{HEADING}`");
            return Ok(None);
        }
        let forms = || USAGE.into_iter().filter_map(|usage| Some((usage, Step::split(usage)?)));
        let Some((usage, form)) = forms().find(|(_, form)| form.primitive == step.primitive) else {
            let names = || forms().map(|(_, form)| form.primitive);
            let error = Error::invalid(format!("`{}` is not a primitive", step.primitive));
            return Err(error.help(format!("use {}", list(names()))).suggest(step.primitive, names()));
        };
        let has_arguments = if usage.ends_with("...") {
            !step.arguments.is_empty()
        } else {
            step.arguments.len() == form.arguments.len()
        };
        if !has_arguments || ![0, form.results.len()].contains(&step.results.len()) {
            let given =
                format!("{} and {}", count(step.arguments.len(), "argument"), count(step.results.len(), "result"));
            return Err(
                Error::invalid(format!("`{}` cannot have {given}", step.primitive)).help(format!("write `{usage}`"))
            );
        }
        ensure!(
            (1..step.results.len()).all(|at| !step.results[..at].contains(&step.results[at])),
            "two results have the same name"
        );
        Ok(Some(step))
    }
}

impl FromStr for Trace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parsed(Source::new("trace", text)?)
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.text())
    }
}

impl Schedule {
    /// The schedule that applying `trace` to [`Schedule::new`] gives. Each step is checked like any other.
    pub fn replay(outputs: impl IntoIterator<Item: AsRef<Tensor>>, trace: &Trace) -> Result<Self> {
        let (mut schedule, mut replay) = (Self::new(outputs)?, Replay::default());
        trace.for_each_step(|step| replay.step(&mut schedule, &step))?;
        Ok(schedule)
    }
}

/// The names after `->` come first, so that an edit which changes the schedule's own names breaks no later line.
#[derive(Default)]
struct Replay<'a> {
    loops: FxHashMap<&'a str, Loop>,
    stages: FxHashMap<&'a str, Tensor>,
}

impl<'a> Replay<'a> {
    /// `name`, or `name:1` for the second tensor of a tuple.
    fn stage(&self, s: &Schedule, word: &str) -> Result<Tensor> {
        let (name, output) = word.split_once(':').unwrap_or((word, "0"));
        let first = self.stages.get(name).cloned().map_or_else(|| s.stage(name), Ok)?;
        let tensor = output.parse().ok().and_then(|output: usize| first.siblings().get(output).cloned());
        tensor.ok_or_else(|| Error::invalid(format!("`{name}` has no tensor number `{output}`")))
    }

    fn named_loop(&self, s: &Schedule, word: &str) -> Result<Loop> {
        if let Some(&handle) = self.loops.get(word) {
            return Ok(handle);
        }
        let Some((stage, name)) = word.split_once('.') else {
            bail!("`{word}` is not a loop; one is written STAGE.LOOP")
        };
        let id = s.with_loops(&self.stage(s, stage)?)?;
        let live = || s[id].nest.order.iter().map(|&own| s[id].nest[own].name.as_str());
        let unknown = || {
            Error::invalid(format!("`{stage}` has no loop `{name}`")).help(format!("its loops are {}", list(live())))
        };
        Ok(s.handle(id, s[id].nest.named(name).ok_or_else(unknown)?))
    }

    fn step(&mut self, s: &mut Schedule, step: &Step<'a>) -> Result<()> {
        let words = &step.arguments;
        let factor = |word: &str| {
            word.parse().map_err(|_| Error::invalid(format!("the factor `{word}` is not an integer from 1 to 2^48")))
        };
        let number = |word: &str| word.parse().map_err(|_| Error::invalid(format!("`{word}` is not a whole number")));
        let (mut new_loops, mut new_stage) = (Vec::new(), None);
        let (own, stage) = (
            |s: &Schedule, at: usize| self.named_loop(s, words[at]),
            |s: &Schedule, at: usize| self.stage(s, words[at]),
        );
        match step.primitive {
            "split" => new_loops.extend(<[Loop; 2]>::from(s.split(own(s, 0)?, factor(words[1])?)?)),
            "tile" => new_loops.extend(<[Loop; 4]>::from(s.tile(
                own(s, 0)?,
                own(s, 1)?,
                factor(words[2])?,
                factor(words[3])?,
            )?)),
            "fuse" => new_loops.push(s.fuse(own(s, 0)?, own(s, 1)?)?),
            "reorder" => s.reorder((0..words.len()).map(|at| own(s, at)).collect::<Result<Vec<_>>>()?)?,
            "unroll" => s.unroll(own(s, 0)?)?,
            "vectorize" => s.vectorize(own(s, 0)?)?,
            "parallel" => s.parallel(own(s, 0)?)?,
            "bind" => s.bind(own(s, 0)?, words[1].parse()?)?,
            "tensorize" => s.tensorize(own(s, 0)?)?,
            "storage_align" => s.storage_align(own(s, 0)?, factor(words[1])?, number(words[2])?)?,
            "double_buffer" => s.double_buffer(stage(s, 0)?)?,
            "multi_buffer" => s.multi_buffer(stage(s, 0)?, number(words[1])?)?,
            "rfactor" => new_stage = Some(s.rfactor(own(s, 0)?)?),
            "compute_inline" => s.compute_inline(stage(s, 0)?)?,
            "compute_at" => s.compute_at(stage(s, 0)?, own(s, 1)?)?,
            "compute_root" => s.compute_root(stage(s, 0)?)?,
            "group" => s.group((0..words.len()).map(|at| stage(s, at)).collect::<Result<Vec<_>>>()?)?,
            "cache_read" => {
                new_stage = Some(s.cache_read(stage(s, 0)?, stage(s, 1)?, words[2].parse()?, own(s, 3)?)?)
            }
            "cache_write" => new_stage = Some(s.cache_write(stage(s, 0)?, words[1].parse()?, own(s, 2)?)?),
            other => unreachable!("`{other}` is in the usage table, and is not replayed"),
        }
        self.loops.extend(step.results.iter().copied().zip(new_loops));
        self.stages.extend(step.results.iter().copied().zip(new_stage));
        Ok(())
    }
}
