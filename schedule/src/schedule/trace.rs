//! Traces: the primitives that made a schedule, as text that can be edited and replayed.
//!
//! ```text
//! tenweft-trace 2
//! rewrite merge_equal_stages
//! split c.i 4 -> c.io c.ii    # a comment
//! parallel c.io
//! ```

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use tenweft_abi::{Error, Result, Source, count, ensure, list};

/// The first word of a printed trace. The version of the format follows it.
const MARK: &str = "tenweft-trace";
/// A trace without [`SECOND_VERSION_STEPS`] is printed as version 1, which every release reads.
const VERSIONS: [&str; 2] = ["1", "2"];
const SECOND_VERSION_STEPS: [&str; 4] = ["rewrite", "rfactor_first", "stream", "pipeline"];

/// Each primitive with what it takes and gives. `...` stands for one or more.
const USAGES: [&str; 23] = [
    "rewrite PASS",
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
    "rfactor_first LOOP -> STAGE",
    "compute_inline STAGE",
    "compute_at STAGE LOOP",
    "compute_root STAGE",
    "group STAGE...",
    "cache_read READER SOURCE SCOPE LOOP -> STAGE",
    "cache_write STAGE SCOPE LOOP -> STAGE",
    "storage_align LOOP FACTOR OFFSET",
    "double_buffer STAGE",
    "multi_buffer STAGE SLOTS",
    "stream STAGE TEAMS ROWS TERMS",
    "pipeline STAGE TEAMS COLUMNS SLOTS",
];

/// The primitives that made a schedule, one on each line. A trace prints, parses, and [replays](super::Schedule::replay).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace(Source);

/// One line of a trace.
pub(super) struct Step<'a> {
    pub primitive: &'a str,
    pub arguments: Vec<&'a str>,
    /// The names by which later lines call the results, if the line gives any.
    pub results: Vec<&'a str>,
}

impl Trace {
    /// Reads and parses a file. Errors then name the file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::parse(Source::read(path.as_ref())?)
    }

    /// The trace of a plain schedule, of a graph that these passes have rewritten.
    pub(super) fn starting_with(passes: &[&str]) -> Result<Self> {
        let mut trace = Self(Source::new("trace", &heading(VERSIONS[0]))?);
        for pass in passes {
            trace.push(&format!("rewrite {pass}"));
        }
        Ok(trace)
    }

    pub(super) fn has_heading(&self) -> bool {
        self.0.text().lines().any(|line| line.trim_start().starts_with(MARK))
    }

    pub(super) fn push(&mut self, line: &str) {
        if SECOND_VERSION_STEPS.contains(&primitive_in(line))
            && let Some(steps) = self.0.text().strip_prefix(&heading(VERSIONS[0]))
            && let Ok(source) = Source::new("trace", &(heading(VERSIONS[1]) + steps))
        {
            self.0 = source;
        }
        self.0.push_line(line);
    }

    fn parse(source: Source) -> Result<Self> {
        let trace = Self(source);
        trace.visit_steps(|_| Ok(()))?;
        Ok(trace)
    }

    /// Parses each line, and calls `visit` with it. An error from either points at the line.
    pub(super) fn visit_steps<'a>(&'a self, mut visit: impl FnMut(Step<'a>) -> Result<()>) -> Result<()> {
        let mut line_start = 0;
        for line in self.0.text().split('\n') {
            let code = line.split_once('#').map_or(line, |(code, _comment)| code);
            let start = line_start + code.len() - code.trim_start().len();
            let at_line = |error: Error| self.0.locate(error.with_span(start..start + code.trim().len()));
            if let Some(step) = Step::parse(code).map_err(at_line)? {
                visit(step).map_err(at_line)?;
            }
            line_start += line.len() + 1;
        }
        Ok(())
    }
}

impl<'a> Step<'a> {
    /// `None` for a blank line, and for the heading.
    fn parse(line: &'a str) -> Result<Option<Self>> {
        let Some(step) = Self::split(line) else { return Ok(None) };
        if step.primitive == MARK {
            let is_known = matches!(step.arguments[..], [version] if VERSIONS.contains(&version));
            ensure!(is_known, "this version of tenweft reads only traces of the versions {}", list(VERSIONS));
            return Ok(None);
        }
        step.check_against_usage()?;
        for (position, result) in step.results.iter().enumerate() {
            ensure!(!step.results[..position].contains(result), "two results have the same name");
        }
        Ok(Some(step))
    }

    /// Cuts a line into words, which spaces or commas separate. `None` if it has none.
    fn split(line: &'a str) -> Option<Self> {
        let words = |text: &'a str| -> Vec<&'a str> {
            let is_separator = |character: char| character.is_whitespace() || character == ',';
            text.split(is_separator).filter(|word| !word.is_empty()).collect()
        };
        let (call, results) = line.split_once("->").unwrap_or((line, ""));
        let mut arguments = words(call);
        let results = words(results);
        if arguments.is_empty() && results.is_empty() {
            return None;
        }
        // A line that starts with the arrow is reported as one whose primitive is unknown.
        let primitive = if arguments.is_empty() { "->" } else { arguments.remove(0) };
        Some(Self { primitive, arguments, results })
    }

    fn usage_text(&self) -> Option<&'static str> {
        USAGES.into_iter().find(|usage| primitive_in(usage) == self.primitive)
    }

    /// The usage of a parsed step's primitive, as a step whose words are `LOOP`, `STAGE` and so on.
    pub fn usage(&self) -> Step<'static> {
        self.usage_text().and_then(Step::split).expect("parsing has found the primitive")
    }

    /// The arguments that name a stage or a loop.
    pub fn stages_and_loops(&self) -> impl Iterator<Item = &'a str> {
        let roles = self.usage().arguments;
        let is_name = move |position: usize| {
            let role = roles[position.min(roles.len() - 1)];
            !matches!(
                role,
                "PASS" | "FACTOR" | "BINDING" | "SCOPE" | "OFFSET" | "SLOTS" | "TEAMS" | "ROWS" | "TERMS" | "COLUMNS"
            )
        };
        self.arguments.iter().enumerate().filter(move |&(position, _)| is_name(position)).map(|(_, word)| *word)
    }

    /// A line may leave out the names of its results, but not just some of them.
    fn check_against_usage(&self) -> Result<()> {
        let primitive = self.primitive;
        let Some(usage) = self.usage_text() else {
            let names = USAGES.map(primitive_in);
            let error = Error::invalid(format!("`{primitive}` is not a primitive"));
            return Err(error.help(format!("use {}", list(names))).suggest(primitive, names));
        };
        let expected = self.usage();
        let has_arguments = if usage.ends_with("...") {
            !self.arguments.is_empty()
        } else {
            self.arguments.len() == expected.arguments.len()
        };
        let has_results = self.results.is_empty() || self.results.len() == expected.results.len();
        if has_arguments && has_results {
            return Ok(());
        }
        let given = format!("{} and {}", count(self.arguments.len(), "argument"), count(self.results.len(), "result"));
        Err(Error::invalid(format!("`{primitive}` cannot have {given}")).help(format!("write `{usage}`")))
    }
}

fn heading(version: &str) -> String {
    format!("{MARK} {version}\n")
}

fn primitive_in(usage: &str) -> &str {
    usage.split(' ').next().unwrap_or(usage)
}

impl FromStr for Trace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(Source::new("trace", text)?)
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.text())
    }
}
