//! Limits how far functions and loops expand a program, and records the calls and loops that an error passes through.
//!
//! Thirty functions that each call the next twice stand for a billion statements. So the work between braces is counted
//! in *terms* as it is done, and stops at a limit. A term is a node of an expression, a call, a turn of a loop, or an
//! element of a list that is copied.

use tenweft_abi::{Error, Result, bail, ensure};
use tenweft_topi::table::Argument as Value;

use crate::parser::MAX_DEPTH;
use crate::scope::Meaning;
use crate::syntax::Span;

/// A layer of a transformer has about 200 terms.
const MAX_TERMS: usize = 250_000;
/// Each call and each loop recurses once, in the parser and in the scope.
pub(crate) const MAX_NESTING: usize = 32;
/// A string that is copied counts as one term for each run of this many bytes.
const BYTES_PER_TERM: usize = 256;

#[derive(Default)]
pub(crate) struct Expansion {
    /// How many calls and loops enclose the statement that is running.
    depth: usize,
    terms: usize,
    /// A note and a place for each call and loop that an error has left, from the innermost to the outermost.
    pub trail: Vec<(String, Span)>,
}

impl Expansion {
    pub fn is_in_braces(&self) -> bool {
        self.depth > 0
    }

    /// Starts a call, or a turn of a loop.
    pub fn enter(&mut self) -> Result<()> {
        ensure!(self.depth < MAX_NESTING, "calls and loops may not be nested more than {MAX_NESTING} deep");
        self.count(1)?;
        self.depth += 1;
        Ok(())
    }

    /// Ends the call or the turn that is written at `span`. If it failed, the trail gets `note`.
    pub fn leave<T>(&mut self, outcome: Result<T>, span: &Span, note: impl FnOnce() -> String) -> Result<T> {
        self.depth -= 1;
        if outcome.is_err() {
            self.trail.push((note(), span.clone()));
        }
        outcome
    }

    pub fn count(&mut self, terms: usize) -> Result<()> {
        self.terms = self.terms.saturating_add(terms);
        if self.terms > MAX_TERMS {
            let message = format!("with its calls and loops written out, the program has more than {MAX_TERMS} terms");
            return Err(Error::invalid(message).help("repeat less, or work on whole tensors"));
        }
        Ok(())
    }

    /// Counts the copy that is made when a name is read. Lists could otherwise double at each `a = [a, a]`.
    pub fn count_copy_of(&mut self, meaning: &Meaning) -> Result<()> {
        match meaning {
            Meaning::Value(value) => self.count(extra_terms(value)),
            Meaning::Group(_) => Ok(()),
        }
    }

    /// The list that `range(end)` or `range(start, end, step)` gives.
    pub fn range(&mut self, arguments: &[Value]) -> Result<Value> {
        let fixed = |argument: &Value| argument.fixed_integer().map_err(|error| error.context("range"));
        let (start, end, step) = match arguments.iter().map(fixed).collect::<Result<Vec<i128>>>()?[..] {
            [end] => (0, end, 1),
            [start, end] => (start, end, 1),
            [start, end, step] => (start, end, step),
            _ => bail!("range takes `end`, or `start, end`, or `start, end, step`"),
        };
        ensure!(step != 0, "the step of a range must not be 0");
        let length = ((end - start + step - step.signum()) / step).max(0);
        self.count(length.try_into().unwrap_or(usize::MAX))?;
        Ok(Value::List((0..length).map(|turn| Value::Scalar(((start + turn * step) as i64).into())).collect()))
    }
}

/// The terms that a value has beyond its own. [`new_list`] bounds the recursion.
fn extra_terms(value: &Value) -> usize {
    match value {
        Value::List(elements) => elements.len() + elements.iter().map(extra_terms).sum::<usize>(),
        Value::Text(text) => text.len() / BYTES_PER_TERM,
        _ => 0,
    }
}

/// A list of `elements`. Names and calls could nest lists more deeply than the text does, so the depth is checked.
pub(crate) fn new_list(elements: Vec<Value>) -> Result<Value> {
    let list = Value::List(elements);
    ensure!(nesting(&list) <= MAX_DEPTH, "lists may not be nested more than {MAX_DEPTH} deep");
    Ok(list)
}

fn nesting(value: &Value) -> usize {
    let Value::List(elements) = value else { return 0 };
    1 + elements.iter().map(nesting).max().unwrap_or(0)
}
