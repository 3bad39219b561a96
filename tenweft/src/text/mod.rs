//! The `.te` language. It only parses, and calls `te` and `topi`: it has no semantics of its own.

mod expression;
mod given;
mod index_statement;
mod lexer;
mod parser;
mod scope;
mod syntax;

use std::fmt;
use std::path::Path;

use tenweft_abi::plan::ArrayType;
use tenweft_abi::{Result, Source};
use tenweft_runtime::NdArray;
use tenweft_te::Tensor;
use tenweft_topi::table::Argument;

pub use given::Given;
use syntax::{Statement, Syntax};

/// A parsed program in the `.te` language.
pub struct Program {
    source: Source,
    syntax: Syntax,
}

/// The tensors of a [`Program`].
#[derive(Clone, Debug)]
pub struct Graph {
    inputs: Vec<Tensor>,
    params: Vec<Tensor>,
    outputs: Vec<Tensor>,
    output_names: Vec<String>,
}

/// What [`Program::graph_with`] is given for an input: a `&Tensor` to stand for it, or a `&NdArray` to take its type from.
#[derive(Clone, Copy, Debug)]
pub struct Supplied<'a>(scope::Supply<'a>);

impl<'a> From<&'a Tensor> for Supplied<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(scope::Supply::Tensor(tensor))
    }
}

impl<'a> From<&'a NdArray> for Supplied<'a> {
    fn from(array: &'a NdArray) -> Self {
        Self(scope::Supply::Type(array.dtype(), array.shape()))
    }
}

impl<'a> Supplied<'a> {
    /// For an array whose elements have not been read.
    #[doc(hidden)]
    pub fn of_type(ArrayType(dtype, shape): &'a ArrayType) -> Self {
        Self(scope::Supply::Type(*dtype, shape))
    }
}

impl Program {
    /// Parses a program's text.
    pub fn parse(text: &str) -> Result<Self> {
        Self::from_source(Source::new("program", text)?)
    }

    /// Reads and parses a file, in UTF-8 or UTF-16. Errors then name the file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_source(Source::read(path.as_ref())?)
    }

    fn from_source(source: Source) -> Result<Self> {
        let syntax = parser::parse(source.text()).map_err(|error| source.locate(error))?;
        Ok(Self { source, syntax })
    }

    /// The graph of a program that declares the type of every input.
    pub fn graph(&self) -> Result<Graph> {
        self.graph_with::<&str, &Tensor>([])
    }

    /// The graph, with inputs supplied by name. Names that the program does not read are ignored.
    pub fn graph_with<'a, N: AsRef<str>, S: Into<Supplied<'a>>>(
        &self,
        supplied: impl IntoIterator<Item = (N, S)>,
    ) -> Result<Graph> {
        let supplied = supplied.into_iter().map(|(name, supply)| (name.as_ref().to_owned(), supply.into().0)).collect();
        scope::graph(&self.syntax, supplied).map_err(|error| self.source.locate(error))
    }

    /// The inputs and params, in the order of their first mention.
    #[doc(hidden)]
    pub fn given(&self) -> Vec<Given> {
        given::of(&self.syntax)
    }

    /// Whether the program has an `output` statement.
    #[doc(hidden)]
    pub fn lists_outputs(&self) -> bool {
        self.syntax.statements.iter().any(|statement| matches!(statement, Statement::Output(_)))
    }

    /// Whether the program reads or declares `name`.
    #[doc(hidden)]
    pub fn mentions(&self, name: &str) -> bool {
        self.syntax.mentions(name)
    }
}

/// The value of text such as `(2, 4)` or `1e-5`. Anything that needs more than numbers stands for itself, as a string.
pub(crate) fn constant(text: &str) -> Argument {
    let evaluate = || {
        let syntax = parser::parse(&format!("value = {text}")).ok()?;
        let [Statement::Operator(_, value)] = &syntax.statements[..] else { return None };
        scope::Scope::new(&syntax, Vec::new()).evaluate(value, None).ok()
    };
    evaluate().unwrap_or_else(|| Argument::Text(text.trim().to_owned()))
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.source.text())
    }
}

impl Graph {
    /// What each call is given, in the order of their first mention.
    pub fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    /// What `bind` is given.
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
