//! The `.te` language: a front end that only parses, and calls `te` and `topi`. Users import the `tenweft` crate instead.
//!
//! Text goes through `lexer` and `parser` to a `syntax` tree. `scope` then runs the statements in order:
//! `expression` evaluates each right side, and `index_statement` finds the axes of a statement such as `y[I] += x[I, K]`.

mod by_name;
mod calls;
mod expression;
mod given;
mod index_statement;
mod lexer;
mod parser;
mod scope;
mod syntax;
mod words;

use std::path::Path;

use tenweft_abi::{DType, Result, Source};
use tenweft_te::Tensor;

pub use by_name::call;
pub use given::Given;
use syntax::{Statement, Syntax};

/// A parsed program.
pub struct Program {
    source: Source,
    syntax: Syntax,
}

/// What the caller supplies for an input.
#[derive(Clone, Copy, Debug)]
pub enum Supply<'a> {
    /// A tensor that stands for the input.
    Tensor(&'a Tensor),
    /// The dtype and shape of the array that the input will be given.
    Type(DType, &'a [usize]),
}

/// The tensors of a program.
#[derive(Clone, Debug)]
pub struct Graph {
    inputs: Vec<Tensor>,
    params: Vec<Tensor>,
    outputs: Vec<Tensor>,
    output_names: Vec<String>,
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
        Ok(Self { source, syntax })
    }

    /// The program as it was written.
    pub fn text(&self) -> &str {
        self.source.text()
    }

    /// Runs the statements, with inputs supplied by name.
    pub fn graph(&self, supplied: Vec<(String, Supply<'_>)>) -> Result<Graph> {
        scope::Scope::new(&self.syntax, supplied).run().map_err(|error| self.source.locate(error))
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
}
