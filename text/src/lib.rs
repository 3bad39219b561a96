//! The `.te` language: a front end that only parses, and calls `te` and `topi`. Users import the `tenweft` crate instead.
//!
//! Text goes through `lexer` and `parser` to a `syntax` tree. `statements` then runs the statements in order, while
//! `scope` keeps what each name means: `expression` evaluates each right side, and `index_statement` finds the axes of a
//! statement such as `y[I] += x[I, K]`. Calls of `functions` and loops are written out, within the limits of `expansion`.

mod by_name;
mod calls;
mod expansion;
mod expression;
mod functions;
mod given;
mod index_statement;
mod inputs;
mod lexer;
mod parser;
mod recur;
mod scope;
mod statements;
mod subscripts;
mod syntax;
mod words;

use std::path::Path;

use tenweft_abi::{DType, Error, Result, Source};
use tenweft_te::Tensor;

pub use by_name::call;
pub use given::Given;
use syntax::{Span, Statement, Syntax};

/// An error shows this many of the innermost calls and loops that led to it, and as many of the outermost.
const SHOWN_CALLS: usize = 3;

/// A parsed program.
pub struct Program {
    source: Source,
    syntax: Syntax,
    hints: Vec<(String, usize)>,
}

/// What the caller supplies for an input.
#[derive(Clone, Copy, Debug)]
pub enum Supply<'a> {
    /// A tensor that stands for the input.
    Tensor(&'a Tensor),
    /// The dtype and shape of the array that the input will be given.
    Type(DType, &'a [usize]),
    /// Likewise, where the shape is also a hint for each run-time size that the input is declared with.
    Typical(DType, &'a [usize]),
}

/// The tensors of a program.
#[derive(Clone, Debug)]
pub struct Graph {
    inputs: Vec<Tensor>,
    params: Vec<Tensor>,
    outputs: Vec<Tensor>,
    output_names: Vec<String>,
    exported_names: Vec<String>,
}

impl Program {
    /// Parses a program's text.
    pub fn parse(text: &str) -> Result<Self> {
        Self::from_source(Source::new("program", text)?)
    }

    /// Reads and parses a file. Errors then name the file.
    pub fn load(path: &Path) -> Result<Self> {
        Self::from_source(Source::read(path)?)
    }

    fn from_source(source: Source) -> Result<Self> {
        let syntax = parser::parse(source.text()).map_err(|error| source.locate(error))?;
        Ok(Self { source, syntax, hints: Vec::new() })
    }

    /// The program as it was written.
    pub fn text(&self) -> &str {
        self.source.text()
    }

    /// Gives the run-time size `name` a hint, which goes before that of any supplied array.
    pub fn set_hint(&mut self, name: &str, hint: usize) {
        self.hints.push((name.to_owned(), hint));
    }

    /// Runs the statements, with inputs supplied by name.
    pub fn graph(&self, supplied: Vec<(String, Supply<'_>)>) -> Result<Graph> {
        let mut scope = scope::Scope::new(&self.syntax, supplied);
        scope.hints.extend(self.hints.iter().map(|(name, hint)| (name.as_str(), *hint)));
        let graph = scope.run().map_err(|error| self.locate(error, &scope.expansion.trail))?;
        if let Some((name, _)) = self.hints.iter().find(|(name, _)| !scope.sizes.contains_key(name.as_str())) {
            let error = Error::invalid(format!("there is a hint for `{name}`, but the program has no such size"));
            return Err(error.suggest(name, scope.sizes.keys().copied()));
        }
        Ok(graph)
    }

    /// The error with its place, followed by the places of the calls and loops that led there.
    fn locate(&self, error: Error, trail: &[(String, Span)]) -> Error {
        let mut place = self.source.place(error.span());
        let left_out = SHOWN_CALLS..trail.len().saturating_sub(SHOWN_CALLS);
        for (position, (note, span)) in trail.iter().enumerate() {
            if !left_out.contains(&position) {
                place += &format!("\n  = {note}\n --> {}", self.source.place(Some(span.clone())));
            } else if position == left_out.start {
                place += &format!("\n  = in {} more", left_out.len());
            }
        }
        error.with_place(place)
    }

    /// The inputs and params, in the order of their first mention.
    pub fn given(&self) -> Vec<Given> {
        given::find(&self.syntax)
    }

    /// Whether the program has an `output` statement.
    pub fn lists_outputs(&self) -> bool {
        self.syntax.statements.iter().any(|statement| matches!(statement, Statement::Output(_)))
    }

    /// Whether the program reads or declares `name`.
    pub fn mentions(&self, name: &str) -> bool {
        self.syntax.mentions(name)
    }
}

impl Graph {
    /// The graph of another front end, whose outputs have their own names.
    #[doc(hidden)]
    pub fn of_tensors(inputs: Vec<Tensor>, params: Vec<Tensor>, outputs: Vec<Tensor>) -> Self {
        let output_names: Vec<String> = outputs.iter().map(|output| output.name().to_owned()).collect();
        Self { inputs, params, outputs, exported_names: output_names.clone(), output_names }
    }

    /// The tensors that each call is given, in the order of their first mention.
    pub fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    /// The tensors that `bind` is given.
    pub fn params(&self) -> &[Tensor] {
        &self.params
    }

    /// The results.
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    /// The name of each result.
    pub fn output_names(&self) -> &[String] {
        &self.output_names
    }

    /// What an exported library calls each result.
    #[doc(hidden)]
    pub fn exported_names(&self) -> &[String] {
        &self.exported_names
    }
}
